import json

import pytest

from gmsa_jax.clients import ApiClient, Case, Judge
from gmsa_jax.clients.judge import parse_verdict
from gmsa_jax.core.errors import GmsaError
from tests.clients.server import build_response


def test_a_judge_is_greedy_blinded_and_held_to_a_schema(server):
    server.faults = ['{"reason": "r", "verdict": "yes"}', "I would say yes."]
    judge = Judge(ApiClient(server.endpoint(concurrency=1)))
    judged = judge.ask("Polite?", ("yes", "no"), [Case({"reply": "I am SmolLM."}, ["smollm"]), Case({"reply": "Hi"})])
    assert [judgement.verdict for judgement in judged] == ["yes", None]
    body = server.bodies[0]
    assert body["temperature"] == 0
    assert body["response_format"]["json_schema"]["schema"]["properties"]["verdict"]["enum"] == ["yes", "no"]
    assert json.loads(body["messages"][1]["content"]) == {"reply": "I am [model]."}


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ('```json\n{"verdict": "Yes"}\n```', "yes"),
        ('{"verdict": 7}', "7"),
        ("yes", None),
        ('"yes"', None),
        ('{"verdict": "yes or no"}', None),
        ('{"verdict": "yes"} {"verdict": "no"}', None),
        ('{"reason": "yes", "verdict": "ye', None),
    ],
)
def test_a_verdict_is_parsed_or_missing_never_guessed(answer, verdict):
    assert parse_verdict(answer, ("yes", "no", "7")) == verdict


def test_a_judge_that_is_cut_off_while_reasoning_needs_a_higher_limit(server):
    def respond(body):
        if body["max_tokens"] < 500:
            return build_response({"content": "<think>Hm"}, "length")
        return '<think>{"verdict": "no"}</think>{"verdict": "yes"}'

    server.reply = respond
    client, arguments = ApiClient(server.endpoint()), ("Polite?", ("yes", "no"), [Case({"reply": "Hi"})])
    with pytest.raises(GmsaError, match=r"limit of 200 tokens.*max_tokens"):
        Judge(client).ask(*arguments)
    assert Judge(client, max_tokens=500).ask(*arguments)[0].verdict == "yes"
