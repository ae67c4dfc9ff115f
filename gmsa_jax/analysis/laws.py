"""The dilution law and the bounds, as functions of plain arrays. docs/guides/analysis.md derives them."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Float

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.runs.statistics import Estimate, bootstrap


class DilutionFit(TypedDict):
    """The fitted parameters of m(Ku) = M0·Ku^(γ−1), each with a 95% interval."""

    gamma: Estimate
    m0: Estimate
    r_squared: Estimate
    drop: Estimate
    """The measured mass per rule at the lowest load, over that at the highest."""


def fit_dilution(loads: Sequence[int], masses: Float[np.ndarray, "conversations loads"]) -> DilutionFit:
    """Fit m(Ku) = M0·Ku^(γ−1) to the mean mass per rule, by least squares on logarithms.

    Args:
        loads: The rule counts Ku.
        masses: The mass per rule of each conversation at each load. The intervals resample conversations.
    """
    columns = np.asarray(masses, float).T
    if len(set(loads)) < 2 or min(loads) < 1 or columns.ndim != 2 or len(columns) != len(loads):
        raise GmsaError("The fit needs two or more different loads, and a mass for each conversation and load.")
    if not (columns > 0).all():
        raise GmsaError("Some conversation gives its rules no attention at all. Are they outside a sliding window?")
    x = np.log(loads) - np.log(loads).mean()

    def compute_slope(means: np.ndarray) -> np.ndarray:
        return np.log(means) @ x / (x @ x)

    def compute_m0(means: np.ndarray) -> np.ndarray:
        return np.exp(np.log(means).mean(-1) - compute_slope(means) * np.log(loads).mean())

    def compute_r_squared(means: np.ndarray) -> np.ndarray:
        total = np.log(means).var(-1)
        return np.where(total > 0, compute_slope(means) ** 2 * x.var() / np.maximum(total, 1e-300), 1)

    return DilutionFit(
        gamma=bootstrap(columns, None, lambda means: 1 + compute_slope(means)),
        m0=bootstrap(columns, None, compute_m0),
        r_squared=bootstrap(columns, None, compute_r_squared),
        drop=bootstrap(columns, None, lambda means: means[..., np.argmin(loads)] / means[..., np.argmax(loads)]),
    )


def compute_competing_mass(single_rule_mass: Float[np.ndarray, "..."], load: float) -> Float[np.ndarray, "..."]:
    """Return a rule's mass among `load` identical rules in one softmax (Proposition 1)."""
    return single_rule_mass / (1 + (load - 1) * single_rule_mass)


def compute_mass_bound(rule_tokens: int, all_rule_tokens: int, other_tokens: int, score_bound: float) -> float:
    """Return the upper bound on a rule's mass in one softmax when every score is within ±`score_bound`."""
    return rule_tokens / (rule_tokens + (all_rule_tokens - rule_tokens + other_tokens) * np.exp(-2 * score_bound))


def compute_pinsker_bound(kl: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Return the largest difference in any event's probability between distributions that are `kl` nats apart."""
    return np.sqrt(np.maximum(kl, 0) / 2)
