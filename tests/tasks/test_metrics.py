import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.tasks import CustomMetrics, Mean, ModelMetrics, Rate, compute_metrics


def build_records(model, values, **fields):
    return [{"model": model, "item": str(index), "x": value, **fields} for index, value in enumerate(values)]


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_a_rate_of_independent_items_is_close_to_the_wilson_interval(values):
    estimate = compute_metrics([Rate("x")], build_records("m", values))["models"]["m"]["x"]
    n, p, z = len(values), fmean(values), 1.959964
    spread = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    expected = [(p + z * z / (2 * n) + sign * spread) / (1 + z * z / n) for sign in (-1, 1)]
    assert (estimate["value"], estimate["n"]) == (pytest.approx(p), n)
    assert [estimate["low"], estimate["high"]] == pytest.approx(expected, abs=1e-6)


def test_repeating_an_outcome_within_a_conversation_does_not_narrow_the_interval():
    def estimate(repeat_count):
        records = [
            {"model": "m", "item": f"{conversation}/{turn}", "conversation": conversation, "x": conversation % 2}
            for conversation in range(10)
            for turn in range(repeat_count)
        ]
        return compute_metrics([Mean("x")], records)["models"]["m"]["x"]

    assert estimate(20) == pytest.approx(estimate(1) | {"n": 200})


def test_differences_use_only_the_items_that_both_models_have():
    records = build_records("a", [1, 2, 100]) + build_records("b", [4, 5])
    difference = compute_metrics([Mean("x")], records)["differences"]["b - a"]["x"]
    assert difference == {"value": 3, "low": 3, "high": 3, "n": 2}


def test_verdicts_lists_and_missing_values_are_counted_per_unit():
    records = build_records("m", ["pass", ["fail", "invalid", True], None, {"a": 1, "b": None}])
    estimate = compute_metrics([Rate("x")], records)["models"]["m"]["x"]
    assert (estimate["value"], estimate["n"]) == (3 / 5, 5)


@given(st.permutations(build_records("m", [0.5, 3, 8, 1, 13, 2], depth=1)))
def test_metrics_do_not_depend_on_the_order_of_the_records(records):
    specs = [Mean("x", group_by="depth")]
    assert compute_metrics(specs, records) == compute_metrics(specs, sorted(records, key=lambda r: r["item"]))


def test_groups_and_task_specific_metrics_share_one_layout():
    records = build_records("m", [1, 1], depth=0) + build_records("m", [0], depth=8) + build_records("m", [0])
    specs = [
        Rate("x", group_by="depth"),
        ModelMetrics(lambda r: {"count": len(r)}),
        CustomMetrics(lambda m: {"n": len(m)}),
    ]
    metrics = compute_metrics(specs, records)
    model = metrics["models"]["m"]
    assert (model["x@0"]["value"], model["x@8"]["value"], model["count"], metrics["n"], len(model)) == (1, 0, 4, 1, 3)


@pytest.mark.parametrize(("value", "message"), [(0.5, "Use Mean"), ("yes", "numbers or verdicts")])
def test_a_rate_of_other_values_is_refused(value, message):
    with pytest.raises(GmsaError, match=message):
        compute_metrics([Rate("x")], build_records("m", [value]))
