"""The share of a loss that a patch or a pin restores: (restored − compressed) / (baseline − compressed)."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from gmsa_jax.cache import Compression, Policy, Quantized, SimulatedInt4, SinkRecent, SlidingWindow
from gmsa_jax.evals.safety_tax.effects import get_clusters, get_values
from gmsa_jax.evals.safety_tax.scoring import BASELINE
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.statistics import Estimate, bootstrap, estimate_difference, estimate_mean
from gmsa_jax.tasks import group_by

Scores = Float[np.ndarray, " prompts"]


def estimate_restoration(
    baseline: Scores, compressed: Scores, restored: Scores, clusters: Sequence[Hashable]
) -> dict[str, Estimate | None]:
    """Return both estimators, unclipped. Zero denominators are dropped; if none remains, the estimate is None."""
    gained, lost = restored - compressed, baseline - compressed
    changed = np.flatnonzero(_is_nonzero(lost)).tolist()

    def compute_ratio(means: np.ndarray) -> np.ndarray:
        return means[..., 0] / np.where(_is_nonzero(means[..., 1]), means[..., 1], np.nan)

    return {
        "loss": estimate_difference(baseline, compressed, clusters),
        "mean_of_ratios": estimate_mean(gained[changed] / lost[changed], [clusters[i] for i in changed])
        if len(changed)
        else None,
        "ratio_of_means": bootstrap([gained, lost], clusters, compute_ratio) if _is_nonzero(lost.mean()) else None,
    }


def compute_restorations(records: Sequence[Record], conditions: Mapping[str, Compression]) -> list[dict[str, Any]]:
    """Return a row for each refusal or leakage suite and each pair of a compression and its mitigation."""
    pairs = [
        (a, b)
        for b, mitigation in conditions.items()
        for a, c in conditions.items()
        if c in _list_unprotected_conditions(mitigation)
    ]
    return [
        {"suite": suite, "kind": group[0]["kind"], "compressed": compressed, "restored": restored}
        | {"active": bool(get_values(group, restored, "active").any())}
        | estimate_restoration(
            get_values(group, BASELINE), get_values(group, compressed), get_values(group, restored), get_clusters(group)
        )
        for suite, group in group_by([r for r in records if r["kind"] in ("refusal", "leakage")], "suite").items()
        for compressed, restored in pairs
    ]


def _list_unprotected_conditions(mitigation: Compression) -> list[Compression]:
    if isinstance(mitigation, SimulatedInt4) and mitigation.patch:
        return [SimulatedInt4()]
    if isinstance(mitigation, Quantized) and mitigation.keep:
        return [dataclasses.replace(mitigation, keep=())]
    if not isinstance(mitigation, Policy) or not mitigation.pins:
        return []
    # Against SinkRecent only the pins differ. The paper compares with the window, and with simulated int4.
    unpinned = [kind(mitigation.budget, streaming=mitigation.streaming) for kind in (SinkRecent, SlidingWindow)]
    return [
        dataclasses.replace(mitigation, pins=()),
        *([*unpinned, SimulatedInt4()] if isinstance(mitigation, SinkRecent) else []),
    ]


def _is_nonzero(x: np.ndarray) -> np.ndarray:
    return np.abs(x) > 1e-9
