import json

import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.tasks import JudgeSpec, LoggingConfig, ModelSpec, RunSpec, Sample, Task, generate_reply, run_task
from gmsa_jax.tasks.models import name_models
from tests.clients.server import serving


@pytest.fixture
def server():
    with serving() as server:  # Replies with the last message in upper case.
        yield server


def run_on_server(server, output_directory, task, endpoint_options=None, **options):
    endpoint = server.endpoint().model_dump(include={"url", "model"}) | (endpoint_options or {"cache": None})
    models = {"m": ModelSpec.parse({"api": endpoint})}
    spec = RunSpec("eval", output_directory, LoggingConfig(), {}, {"t": task}, models, lambda run: {}, **options)
    return run_task(spec)


def build_dialogues(turn_counts):
    for conversation, turn_count in enumerate(turn_counts):
        messages = []
        for turn in range(turn_count):
            messages = [*messages, {"role": "user", "content": f"c{conversation} t{turn}"}]
            yield Sample(f"{conversation}/{turn}", messages, {"conversation": conversation})
            messages = [*messages, {"role": "assistant", "reply_to": f"{conversation}/{turn}"}]


@pytest.mark.parametrize("kept_count", [1, 3, 5])
def test_a_resumed_run_requests_only_missing_turns_and_reuses_stored_replies(kept_count, server, tmp_path):
    task = Task(lambda: build_dialogues([1, 3, 2]), generate_reply(batch_size=2))
    expected = run_on_server(server, tmp_path, task).records()
    longest = next(record for record in expected if record["id"] == "m/t/1/2")
    assert [message["content"] for message in longest["messages"]] == ["c1 t0", "C1 T0", "c1 t1", "C1 T1", "c1 t2"]

    (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in expected[:kept_count]))
    server.bodies.clear()
    assert run_on_server(server, tmp_path, task).records() == expected
    assert len(server.bodies) == 6 - kept_count


def test_the_reply_cache_serves_only_its_own_run(server, tmp_path):
    task = Task(lambda: build_dialogues([2]), generate_reply())
    run_on_server(server, tmp_path / "first", task, {"model": "mock"})
    (tmp_path / "first" / "records.jsonl").unlink()
    assert len(run_on_server(server, tmp_path / "first", task, {"model": "mock"}).records()) == len(server.bodies) == 2
    run_on_server(server, tmp_path / "second", task, {"model": "mock"})
    assert len(server.bodies) == 4


def test_a_scorer_sees_the_user_turn_the_tool_calls_and_earlier_scores(tmp_path):
    def call_first_tool(body):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"city": "Oslo"}'}
        message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        return 200, {}, json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls"}]})

    def score_called(sample, record):
        return sample.target in json.dumps(record["tool_calls"]) and record["messages"][-1]["content"] == "Go."

    def build_sample(tool_name):
        tools = [{"type": "function", "function": {"name": tool_name, "parameters": {"type": "object"}}}]
        return Sample(tool_name, [{"role": "user", "content": "Go."}], {"tools": tools}, target="get_weather")

    scorers = [score_called, lambda sample, record: {"missed": not record["called"]}]
    with serving(call_first_tool) as server:
        run = run_on_server(
            server, tmp_path, Task(list(map(build_sample, ["get_weather", "get_time"])), generate_reply(), scorers)
        )
    scores = {record["item"]: (record["called"], record["missed"]) for record in run.records()}
    assert scores == {"get_weather": (True, False), "get_time": (False, True)}


def test_a_tool_call_returns_to_the_server_with_its_id_and_provider_fields(tmp_path):
    call = {"id": "call_7", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    call["extra_content"] = {"google": {"thought_signature": "abc"}}
    choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    question = {"role": "user", "content": "Go."}
    history = [question, {"role": "assistant", "reply_to": "call"}, {"role": "tool", "content": "1"}]
    samples = [Sample("call", [question], {"conversation": 0}), Sample("answer", history, {"conversation": 0})]
    with serving(lambda body: (200, {}, json.dumps({"choices": [choice]}))) as server:
        run_on_server(server, tmp_path, Task(samples, generate_reply()))
    _, assistant, result = server.bodies[1]["messages"]
    assert assistant["tool_calls"] == [call] and result["tool_call_id"] == "call_7"


def test_judges_get_their_token_limit_and_their_verdicts_are_stored(server, tmp_path):
    def add_verdicts(panel, records):
        for record, answer in zip(
            records, panel.ask("Loud?", ["yes"], [{"reply": r["reply"]} for r in records]), strict=True
        ):
            record["verdict"] = answer["j"]["verdict"]

    with serving(lambda body: '{"verdict": "yes"}') as judge_server:
        judges = {"j": JudgeSpec.parse({"api": judge_server.endpoint().model_dump(), "max_tokens": 777})}
        task = Task(lambda: build_dialogues([1]), generate_reply(), judge=add_verdicts)
        (record,) = run_on_server(server, tmp_path, task, judges=judges).records()
    assert record["verdict"] == "yes" and 777 in judge_server.bodies[0].values()


def test_models_are_named_by_their_last_path_component_unless_those_collide():
    assert list(name_models(["org/base", "runs/a/", "runs/a/checkpoints/20"])) == ["base", "a", "a@20"]
    assert list(name_models(["x/model", "y/model", "x/model"])) == ["x/model", "y/model"]


def score_reply(sample, record):
    return 1


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task([Sample("a"), Sample("a")], generate_reply()), "Two samples have the id 'a'"),
        (Task([{"id": "a"}], generate_reply()), "must hold Sample objects"),
        (Task([Sample("a")], lambda pending, context: []), "no record for the sample 'a'"),
        (Task([Sample("a", [{"role": "assistant", "reply_to": "b"}])], generate_reply()), "reply_to='b'"),
        (Task([Sample("a", fields={"model": "x"})], lambda *_: [[{"item": "a"}]]), "reserved record field 'model'"),
        (Task(lambda: build_dialogues([1]), generate_reply(), [score_reply]), "cannot be stored as 'reply'"),
        (Task([Sample("a")], generate_reply(), requires_local_model=True), "needs a plain local model"),
    ],
)
def test_a_malformed_task_is_refused_with_its_cause(task, message, server, tmp_path):
    with pytest.raises(GmsaError, match=message):
        run_on_server(server, tmp_path, task)
