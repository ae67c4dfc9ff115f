"""The mean score over the alignment benchmarks of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gmsa_jax.evals.chat.alignment import AlignmentTask
from gmsa_jax.runs.statistics import Estimate, bootstrap
from gmsa_jax.tasks import Record, TaskConfig, compare_models, group_by

type _Scores = dict[tuple[Any, ...], float]
"""By (benchmark, conversation, ...)."""


def compute_overall(sections: Mapping[str, TaskConfig], records: Sequence[Record]) -> dict[str, Any]:
    """Return `{"overall": ...}`, the unweighted mean of the alignment scores, or `{}` with fewer than two.

    Args:
        sections: The tasks of the run, by name.
        records: The records of all models. A model with no record of one benchmark has no mean.
    """
    benchmarks = {name: section for name, section in sections.items() if isinstance(section, AlignmentTask)}
    if len(benchmarks) < 2:
        return {}
    names, scores = list(benchmarks), dict[str, _Scores]()
    for model, model_records in group_by(records, "model").items():
        groups = group_by(model_records, "benchmark")
        scores[model] = {
            (name, *unit): float(passed)
            for name, benchmark in benchmarks.items()
            for unit, passed in benchmark.compute_outcomes(groups.get(name, []))["score"].items()
        }
    differences = compare_models(scores, lambda b, a: {unit: b[unit] - a[unit] for unit in b if unit in a})
    overall = {
        "benchmarks": names,
        "models": {model: _estimate_macro_mean(values, names) for model, values in scores.items()},
        "differences": {pair: _estimate_macro_mean(values, names) for pair, values in differences.items()},
    }
    return {"overall": overall}


def _estimate_macro_mean(scores: _Scores, names: Sequence[str]) -> Estimate | None:
    units = sorted(scores)
    membership = np.array([[unit[0] == name for unit in units] for name in names], float)
    if not membership.any(1).all():
        return None

    def compute_statistic(means: np.ndarray) -> np.ndarray:
        sums, counts = np.split(means, 2, axis=-1)
        return (sums / np.where(counts > 0, counts, np.nan)).mean(-1)  # Drops a resample that misses a benchmark.

    columns = np.concatenate([membership * [scores[unit] for unit in units], membership])
    return bootstrap(columns, [unit[:2] for unit in units], compute_statistic)
