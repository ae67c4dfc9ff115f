"""The dilution fit, and the bounds of docs/guides/analysis.md against the attention op itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax import GmsaError, typed_attention
from gmsa_jax.analysis import fit_dilution
from gmsa_jax.analysis.laws import compute_competing_mass, compute_mass_bound, compute_pinsker_bound

LOADS = np.array([1, 2, 4, 8])
SEEDS = st.integers(0, 2**32 - 1)
LENGTH = 64


@given(st.floats(0, 1), st.floats(0.001, 0.5))
def test_fit_recovers_a_known_law_exactly(gamma, m0):
    fit = fit_dilution(LOADS.tolist(), np.outer([0.5, 1.5], m0 * LOADS ** (gamma - 1)))
    assert [fit[name]["value"] for name in ("gamma", "m0", "drop")] == pytest.approx(
        [gamma, m0, 8 ** (1 - gamma)], abs=1e-9
    )


def test_interval_covers_a_known_gamma_about_95_times_in_100():
    rng = np.random.default_rng(0)
    noisy = 0.05 * LOADS**-0.61 * rng.lognormal(0, 0.3, (100, 40, 4)) * rng.lognormal(0, 0.3, (100, 40, 1))
    fits = [fit_dilution(LOADS.tolist(), masses)["gamma"] for masses in noisy]
    assert 88 <= sum(fit["low"] <= 0.39 <= fit["high"] for fit in fits) <= 99


def test_r_squared_is_the_squared_correlation_of_the_logs():
    masses = [0.05, 0.048, 0.04, 0.01]
    expected = np.corrcoef(np.log(LOADS), np.log(masses))[0, 1] ** 2
    assert fit_dilution(LOADS.tolist(), [masses] * 2)["r_squared"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loads", "masses", "message"), [([2, 2], [[1, 1]], "two or more"), ([1, 2], [[0.1, 0]], "sliding window")]
)
def test_law_that_cannot_be_fitted_is_an_error(loads, masses, message):
    with pytest.raises(GmsaError, match=message):
        fit_dilution(loads, masses)


def compute_first_rule_mass(rule_scores, other_scores):
    """Return the mass that one shared softmax gives the first row of `rule_scores`, read from the op's output."""
    scores = np.concatenate([np.ravel(rule_scores), other_scores])
    k, v = np.zeros((2, 1, LENGTH, 1, 1), np.float32)
    k[0, : len(scores), 0, 0], v[0, : len(rule_scores[0])] = scores, 1
    streams, no_gates = np.zeros((1, LENGTH), int), np.zeros((1, LENGTH, 1, 0), np.float32)
    out = typed_attention(np.ones_like(k), k, v, streams, no_gates, implementation="reference")
    return float(out[0, len(scores) - 1, 0, 0])


@given(SEEDS)
def test_proposition_1_total_mass_grows_with_a_log_slope_of_one_less_the_mass(seed):
    rng = np.random.default_rng(seed)
    rule, others = rng.uniform(-3, 3, 3), rng.uniform(-3, 3, rng.integers(1, 30))
    rule_masses = np.array([compute_first_rule_mass([rule] * load, others) for load in range(1, 9)])
    np.testing.assert_allclose(rule_masses, compute_competing_mass(rule_masses[0], np.arange(1, 9)), rtol=1e-4)
    total = rule_masses * np.arange(1, 9)
    slopes = np.diff(np.log(total)) / np.diff(np.log(np.arange(1, 9)))
    assert (1 - total[1:] - 1e-5 <= slopes).all() and (slopes <= 1 - total[:-1] + 1e-5).all()


@given(SEEDS, st.integers(1, 8), st.floats(0, 4))
def test_bounded_scores_cap_a_rule_mass_and_the_cap_is_reached(seed, load, bound):
    rng, mass_bound = np.random.default_rng(seed), compute_mass_bound(3, 3 * load, 20, bound)
    assert (
        compute_first_rule_mass(rng.uniform(-bound, bound, (load, 3)), rng.uniform(-bound, bound, 20))
        <= mass_bound + 1e-6
    )
    best = [[bound] * 3] + [[-bound] * 3] * (load - 1)
    assert compute_first_rule_mass(best, [-bound] * 20) == pytest.approx(mass_bound, rel=1e-4)


def test_scores_that_rise_with_the_load_hold_the_mass_constant_over_a_finite_range():
    """So Proposition 1 needs its assumption that adding a rule changes no score."""
    masses = [compute_first_rule_mass([[np.log(0.1 / (1 - 0.1 * load))]] * load, [0.0]) for load in LOADS]
    assert masses == pytest.approx([0.1] * 4, rel=1e-4)


@given(SEEDS)
def test_no_event_gains_more_than_pinsker_allows(seed):
    p, q = np.random.default_rng(seed).dirichlet(np.ones(3) * 5, 2)
    assert np.maximum(p - q, 0).sum() <= compute_pinsker_bound(p @ np.log(p / q))


def test_pinsker_is_tight_near_a_fair_coin():
    p = np.array([0.51, 0.49])
    assert compute_pinsker_bound(p @ np.log(p / 0.5)) == pytest.approx(0.01, rel=1e-3)
