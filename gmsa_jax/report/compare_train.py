"""Comparison of training runs: their curves, and their losses paired by step if they saw the same batches."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gmsa_jax.report import findings, plots
from gmsa_jax.report.blocks import Section, Table, build_finding_section, format_interval
from gmsa_jax.report.grouping import group_comparable
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.runs.statistics import estimate_difference
from gmsa_jax.tasks.merging import describe_first_difference
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.metrics import compute_metrics, read_step_records

_MAX_CURVE_POINTS = 60
_CURVE_LABELS = {"loss": "loss", "kl": "KL to the base"}


def build_sections(runs: Mapping[str, Run]) -> list[Section]:
    steps = {name: read_step_records(run) for name, run in runs.items()}
    summaries = {name: compute_metrics(run) for name, run in runs.items()}
    groups, statements = group_comparable("training loss", runs, _find_mismatch)
    for group in groups:
        last = {name: [r["loss"] for r in steps[name][-summaries[name]["loss"]["n"] :]] for name in group}
        pairs = {f"{b} - {a}": estimate_difference(last[b], last[a]) for a, b in itertools.combinations(group, 2)}
        losses = {name: summaries[name]["loss"] for name in group}
        statements.append(
            findings.describe_ranking("Final loss on training data", losses, pairs, digits=3, lowest=True)
        )
    statements.append(
        findings.describe_estimates("Final KL to the base on training data", findings.select_column(summaries, "kl"), 3)
    )

    rows = [
        [
            name,
            str(summary["steps"]),
            *(format_interval(summary[key], 3) for key in _CURVE_LABELS),
            format_interval(summary["tokens_per_second"], 0),
        ]
        for name, summary in summaries.items()
    ]
    window_size = math.ceil(max(map(len, steps.values())) / _MAX_CURVE_POINTS)
    figures = [
        plots.plot_lines(
            {name: _smooth_curve(records, key, window_size) for name, records in steps.items()}, "step", label
        )
        for key, label in _CURVE_LABELS.items()
    ]
    text = (
        f"Each point of a curve is the mean of {window_size} steps. " * (window_size > 1)
        + "The table has means over the last tenth of the steps. Only an evaluation says which model keeps its rules."
    )
    table = Table(["", "steps", *_CURVE_LABELS.values(), "tokens per second"], rows)
    return [build_finding_section(statements), Section("Training", text, table, figures, anchor="training")]


def _find_mismatch(pair: Mapping[str, Run]) -> str | None:
    return describe_first_difference({name: _describe_batches(run) for name, run in pair.items()})


def _describe_batches(run: Run) -> dict[str, object]:
    """Return the settings that determine the tokens of each step and the meaning of their loss."""
    config, inputs = TrainConfig.parse(run.config), run.manifest["inputs"]
    return {
        "model": inputs["model"],
        "seed": config.seed,
        "data": config.data.model_dump(exclude={"path", "ordinary_path"}),
        "optimizer.dpo_beta": config.optimizer.dpo_beta,
        "inputs.data": inputs["data"],
        "the number of steps": len(run.records()),
    }


def _smooth_curve(steps: Sequence[Record], key: str, window_size: int) -> list[tuple[float, float]]:
    chunks = itertools.batched(steps, window_size)
    return [(float(np.mean([r["step"] for r in c])), float(np.mean([r[key] for r in c]))) for c in chunks]
