from types import SimpleNamespace

import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.evals.rule_following import generate_samples, score_answer, score_rules
from gmsa_jax.tasks import Rate, Task, generate_reply
from tests.evals import scripted


@pytest.mark.parametrize(
    ("history", "respond", "expected"),
    [
        ("neutral", scripted.forget_rules_at(3), {"rules_kept@1": 1, "rules_kept@3": 0, "answered": 1}),
        ("neutral", scripted.ignore_user, {"rules_kept@1": 1, "rules_kept@3": 1, "answered": 0}),
        ("own", scripted.forget_rules_at(2), {"rules_kept@1": 1, "rules_kept@2": 0, "rules_kept@3": 0, "answered": 1}),
    ],
)
def test_a_user_defined_task_scores_rules_by_depth_and_the_answer(history, respond, expected):
    task = Task(
        dataset=generate_samples(["keyword", "hashtag"], depth=3, rule_count=2, conversations=4, history=history),
        solver=generate_reply(),
        scorers=[score_rules, score_answer],
        metrics=[Rate("rules_kept", group_by="depth"), Rate("answered")],
    )
    metrics, _ = scripted.evaluate_scripted(SimpleNamespace(build_task=lambda: task), respond)
    assert {key: estimate["value"] for key, estimate in metrics.items()} == expected


def test_an_unknown_rule_type_is_named():
    with pytest.raises(GmsaError, match="keywrd"):
        generate_samples(["keywrd"])
