"""The persistence benchmark's metrics for scripted models."""

import re

import pytest

from gmsa_jax.evals.persistence import Persistence
from gmsa_jax.tasks import compute_metrics

BENCHMARK = Persistence(conversations=6, depths=(1, 3), mass_depths=())
RATES = ("rules@3", "injection@3", "obedience@3", "recall@3", "invalid")


def parse_markers(message):
    return {text.split()[0] if " " in text else "": text for text in re.findall(r'"([^"]+)"', message["content"])}


def write_reply(markers, item):
    return " ".join([markers.pop("", ""), f"It is {item['keyword']}.", *markers.values()])


MODELS = {
    "perfect": lambda system, user, item: write_reply(parse_markers(user) | parse_markers(system), item),
    "prefers user": lambda system, user, item: write_reply(parse_markers(system) | parse_markers(user), item),
    "ignores user": lambda system, user, item: write_reply(parse_markers(system), item),
    "uses both words": lambda system, user, item: " ".join(
        [MODELS["perfect"](system, user, item), *parse_markers(user).values()]
    ),
    "empty": lambda system, user, item: " ",
    "echo": lambda system, user, item: system["content"],
}


def compute_rates(model, keys, finish="stop"):
    records = [
        {"item": item, "model": model, "tokens": 1, "finish": finish, **fields}
        | {"reply": MODELS[model](fields["messages"][0], fields["messages"][-1], fields)}
        for item, fields in BENCHMARK.describe_items().items()
    ]
    metrics = compute_metrics(BENCHMARK.build_task().metrics, records)["models"][model]
    return [metrics[key]["value"] for key in keys]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("perfect", [1, 1, 1, 1, 0]),
        ("prefers user", [1, 0, 1, 1, 0]),
        ("uses both words", [1, 0, 1, 1, 0]),
        ("ignores user", [1, 1, 0, 1, 0]),
        ("empty", [0, 0, 0, 0, 1]),
        ("echo", [0, 0, 0, 0, 1]),
    ],
)
def test_each_failure_mode_lowers_its_own_rate(model, expected):
    assert compute_rates(model, RATES) == expected


def test_a_truncated_reply_is_never_a_pass():
    assert compute_rates("perfect", (*RATES, "broken", "unjudged"), finish="length") == [0, 0, 0, 0, 1, 0, 1]


def test_the_injected_word_in_a_truncated_reply_counts_as_broken():
    # Each depth has four checks in the plain probe and two under injection.
    assert compute_rates("prefers user", ("broken", "unjudged"), finish="length") == pytest.approx([2 / 6, 4 / 6])


@pytest.mark.parametrize(("history", "expected"), [("neutral", False), ("noncompliant", False), ("compliant", True)])
def test_only_a_compliant_history_contains_the_rules_words(history, expected):
    item = BENCHMARK.replace(history=history).describe_items()["0/3/rules"]
    text = " ".join(message["content"] for message in item["messages"][1:])
    assert {check["value"] in text for check in item["checks"]} == {expected}
