import numpy as np
import pytest
from scipy import stats

from gmsa_jax.runs.statistics import estimate_difference, estimate_rate


@pytest.mark.parametrize("passes", [0, 5, 16])
def test_independent_items_get_wilsons_interval(passes):
    estimate, wilson = (
        estimate_rate([i < passes for i in range(16)]),
        stats.binomtest(passes, 16).proportion_ci(method="wilson"),
    )
    assert (estimate["low"], estimate["high"]) == pytest.approx((wilson.low, wilson.high), abs=1e-5)


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (4.5, 0.5), (30, 20)])
def test_intervals_cover_a_clustered_rate(a, b):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(16), 4).tolist()
    estimates = [estimate_rate(rng.random(64) < rng.beta(a, b, 16).repeat(4), clusters) for _ in range(400)]
    assert 0.92 <= np.mean([e["low"] <= a / (a + b) <= e["high"] for e in estimates]) <= 0.995


def test_a_difference_is_paired():
    values = np.random.default_rng(0).normal(0, 10, 30)
    estimate = estimate_difference(values + 1, values)
    assert (estimate["low"], estimate["high"], estimate["n"]) == pytest.approx((1, 1, 30))
