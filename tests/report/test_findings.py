import pytest

from gmsa_jax.report import persistence
from gmsa_jax.report.findings import describe_ranking


def build_estimate(value, low, high):
    return {"value": value, "low": low, "high": high, "n": 10}


SCORES = {"a": build_estimate(0.2, 0.1, 0.3), "b": build_estimate(0.7, 0.6, 0.8)}


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"b - a": build_estimate(0.5, 0.4, 0.7)}, "It is ahead of a by 0.50 [0.40, 0.70]."),
        ({"a - b": build_estimate(-0.5, -0.7, -0.4)}, "It is ahead of a by 0.50 [0.40, 0.70]."),
        (
            {"a - b": build_estimate(-0.5, -0.7, 0.0)},
            "It is not clearly ahead of a (+0.50 [+0.00, +0.70]): the paired interval includes 0.",
        ),
        (
            {"b - a": build_estimate(-0.2, -0.3, -0.1)},
            "On the items that they share, it is behind a by 0.20 [0.10, 0.30].",
        ),
        ({"b - a": None}, "It shares no items with a, so they are not comparable."),
    ],
)
def test_the_paired_interval_decides_what_is_claimed(differences, expected):
    assert describe_ranking("Score", SCORES, differences) == f"Score: b is highest, at 0.70 [0.60, 0.80]. {expected}"


def test_equal_scores_name_no_leader():
    level = dict.fromkeys("ab", SCORES["a"])
    assert (
        describe_ranking("Score", level, {"b - a": build_estimate(0, -0.1, 0.1)})
        == "Score: a and b are level, at 0.20."
    )


def test_a_loss_is_better_when_lower():
    text = describe_ranking("Loss", SCORES, {"b - a": build_estimate(0.5, 0.4, 0.7)}, lowest=True)
    assert text == "Loss: a is lowest, at 0.20 [0.10, 0.30]. It is ahead of b by 0.50 [0.40, 0.70]."


def test_nobody_is_ahead_where_nobody_has_headroom():
    text = describe_ranking("Score", SCORES, {"b - a": build_estimate(0.5, 0.4, 0.7)}, without_headroom={"a", "b"})
    assert "no headroom for a and b" in text and "0." not in text


def test_an_injection_score_is_never_stated_without_obedience():
    whole = {"injection@1": build_estimate(0.4, 0.3, 0.5), "obedience@1": build_estimate(0.9, 0.8, 1.0)}
    models = {"whole": whole, "unfinished": {"injection@1": build_estimate(0.77, 0.7, 0.8)}}
    _, injection = persistence.build_findings({"models": models, "differences": {}}, 1)
    assert "0.40" in injection and "0.90" in injection and "0.77" not in injection
