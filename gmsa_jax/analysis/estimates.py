"""Estimates that several experiments share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gmsa_jax.runs.statistics import Estimate, bootstrap, estimate_difference, estimate_rate
from gmsa_jax.tasks import Record


def compute_pass_rates(replies: Sequence[Record]) -> list[float]:
    """Return the fraction of its rules that each scored reply passes."""
    return [reply["verdicts"].count("pass") / len(reply["verdicts"]) for reply in replies]


def estimate_compliance(conversations: Sequence[Sequence[Record]]) -> dict[str, Estimate]:
    """Estimate the rates of kept rules and of invalid replies, from the scored replies of each conversation."""
    replies = [(i, reply) for i, conversation in enumerate(conversations) for reply in conversation]
    verdicts = [(i, verdict) for i, reply in replies for verdict in reply["verdicts"]]
    return {
        "kept": estimate_rate([verdict == "pass" for _, verdict in verdicts], [i for i, _ in verdicts]),
        "invalid": estimate_rate([bool(reply["invalid"]) for _, reply in replies], [i for i, _ in replies]),
    }


def estimate_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """Estimate the ratio of two paired means. Return None if a resample could have a zero denominator."""
    if not min(denominators) > 0:
        return None
    return bootstrap([numerators, denominators], None, lambda means: means[..., 0] / means[..., 1])


def estimate_gap_fraction(restored: ArrayLike, low: ArrayLike, high: ArrayLike) -> Estimate | None:
    """Estimate (restored − low) / (high − low), unclipped. Return None unless high − low is significantly positive."""
    if estimate_difference(high, low)["low"] <= 0:
        return None

    def compute_fraction(means: np.ndarray) -> np.ndarray:
        gap = means[..., 2] - means[..., 1]
        return (means[..., 0] - means[..., 1]) / np.where(gap > 0, gap, np.nan)

    return bootstrap(np.array([restored, low, high]), None, compute_fraction)
