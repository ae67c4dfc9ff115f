"""The summary of a training run's records."""

import math
from typing import Any

from gmsa_jax.runs.records import Record
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.runs.statistics import estimate_mean


def read_step_records(run: Run) -> list[Record]:
    """Return the records of `run` in step order."""
    return sorted(run.records(), key=lambda record: record["step"])


def compute_metrics(run: Run) -> dict[str, Any]:
    """Return means over the last tenth of the steps of `run`, and its latest validation results."""
    records = read_step_records(run)
    tail = records[-math.ceil(len(records) / 10) :]
    means = {
        name: estimate_mean([r[name] for r in tail]) for name in ("loss", "kl", "mfu") if all(name in r for r in tail)
    }
    throughput = estimate_mean([record["tokens"] / record["seconds"] for record in tail])
    validation = {name: value for record in records for name, value in record.items() if isinstance(value, dict)}
    return {"steps": len(records), **means, "tokens_per_second": throughput, **validation}
