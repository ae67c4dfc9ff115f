"""Estimates with 95% intervals. The items of one cluster, such as a conversation, are resampled together."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000
_Z = 1.959964


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    n: int


type Clusters = Sequence[Hashable] | None
"""Each item's cluster. None makes every item its own cluster."""

type Statistic = Callable[[Float[np.ndarray, "... columns"]], Float[np.ndarray, "..."]]
"""Maps the column means to the estimated quantity."""

type Observations = Mapping[tuple[Any, ...], float]
"""Values by (cluster, ...). A key identifies the same observation under every model."""


def bootstrap(columns: ArrayLike, clusters: Clusters, statistic: Statistic) -> Estimate:
    """Return a percentile interval for `statistic` of the means of `columns`, which is [columns, items]."""
    value, resamples, _ = _resample(columns, clusters, statistic)
    low, high = np.nanpercentile(resamples, [2.5, 97.5])
    return Estimate(value=value, low=float(low), high=float(high), n=np.shape(columns)[1])


def estimate_mean(values: ArrayLike, clusters: Clusters = None) -> Estimate:
    return bootstrap(np.asarray(values)[None], clusters, lambda means: means[..., 0])


def estimate_difference(a: ArrayLike, b: ArrayLike, clusters: Clusters = None) -> Estimate:
    """Return the mean of `a` − `b`, paired by item."""
    return estimate_mean(np.asarray(a, float) - np.asarray(b, float), clusters)


def estimate_rate(passed: Sequence[bool], clusters: Clusters = None) -> Estimate:
    """Return a proportion with a Wilson interval at the effective sample size under clustering.

    A percentile interval would have zero width whenever all items pass or all fail.
    """
    p, resamples, cluster_count = _resample(np.asarray(passed)[None], clusters, lambda means: means[..., 0])
    variance = resamples.var() * cluster_count / max(cluster_count - 1, 1)
    n = float(np.clip(p * (1 - p) / variance, cluster_count, len(passed))) if variance > 1e-12 else cluster_count
    center, spread = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n * n))
    low, high = ((center + sign * spread) / (1 + _Z**2 / n) for sign in (-1, 1))
    return Estimate(value=p, low=min(p, max(0.0, low)), high=max(p, min(1.0, high)), n=len(passed))


def estimate_keyed_rate(values: Observations) -> Estimate | None:
    return estimate_rate(list(map(bool, values.values())), [key[0] for key in values]) if values else None


def estimate_keyed_mean(values: Observations) -> Estimate | None:
    return estimate_mean(list(values.values()), [key[0] for key in values]) if values else None


def estimate_keyed_difference(first: Observations, second: Observations) -> Estimate | None:
    """Return the mean of `first` − `second` over their common keys, or None if there are none."""
    return estimate_keyed_mean({key: float(value) - second[key] for key, value in first.items() if key in second})


def estimate_agreement(
    first: Sequence[str | None], second: Sequence[str | None], clusters: Clusters = None
) -> dict[str, Any]:
    """Return the rate of equal verdicts ("raw") and Cohen's κ, over the items where neither verdict is None."""
    indices = [i for i, pair in enumerate(zip(first, second, strict=True)) if None not in pair]
    result: dict[str, Any] = {"unparsed": len(first) - len(indices), "raw": None, "kappa": None}
    if not indices:
        return result
    clusters = None if clusters is None else [clusters[i] for i in indices]
    is_equal = [first[i] == second[i] for i in indices]
    labels = sorted({str(verdicts[i]) for verdicts in (first, second) for i in indices})
    result["raw"] = estimate_rate(is_equal, clusters)

    def compute_kappa(means: np.ndarray) -> np.ndarray:
        chance = (means[..., 1 : 1 + len(labels)] * means[..., 1 + len(labels) :]).sum(-1)
        return (means[..., 0] - chance) / np.where(chance < 1, 1 - chance, np.nan)

    if len(labels) > 1:
        indicators = [[verdicts[i] == label for i in indices] for verdicts in (first, second) for label in labels]
        result["kappa"] = bootstrap([is_equal, *indicators], clusters, compute_kappa)
    return result


def estimate_agreements(verdicts: Mapping[str, Sequence[str | None]], clusters: Clusters) -> dict[str, Any]:
    """Return `estimate_agreement` for each pair of judges in `verdicts`, by "A and B"."""
    pairs = itertools.combinations(verdicts, 2)
    return {f"{a} and {b}": estimate_agreement(verdicts[a], verdicts[b], clusters) for a, b in pairs}


def _resample(columns: ArrayLike, clusters: Clusters, statistic: Statistic) -> tuple[float, np.ndarray, int]:
    """Return the statistic of the data, its value in each resample, and the number of clusters."""
    values = np.asarray(columns, float).T
    index_of: dict[Hashable, int] = {}
    indices = [index_of.setdefault(c, len(index_of)) for c in (range(len(values)) if clusters is None else clusters)]
    sums = np.zeros((len(index_of), values.shape[1]))
    np.add.at(sums, indices, values)
    sizes, counts = np.bincount(indices), _sample_cluster_counts(len(index_of))
    return float(statistic(values.mean(0))), statistic(counts @ sums / (counts @ sizes)[:, None]), len(sizes)


@functools.lru_cache(4)
def _sample_cluster_counts(cluster_count: int) -> Float[np.ndarray, "resamples clusters"]:
    """Return how often each resample contains each cluster."""
    rng = np.random.default_rng(0)
    resamples = (rng.integers(cluster_count, size=cluster_count) for _ in range(RESAMPLE_COUNT))
    return np.array([np.bincount(indices, minlength=cluster_count) for indices in resamples], np.float32)
