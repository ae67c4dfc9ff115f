"""Warnings at the top of a report."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from gmsa_jax.analysis.run import load_task_configs as load_experiments
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.evals.run import load_task_configs
from gmsa_jax.report.blocks import Section
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.runs.status import RunStatus
from gmsa_jax.tasks import TaskConfig
from gmsa_jax.tasks.stored import StoredTaskConfig


def build_status_sections(runs: Sequence[Run]) -> list[Section]:
    """Return a section that names each unfinished or damaged run and each missing plug-in, or no section."""
    warnings = [text for run in runs for text in (get_run_status(run).message, *list_missing_metrics(run)) if text]
    return [Section("Warning", points=list(dict.fromkeys(warnings)), in_terminal=True)] if warnings else []


def get_run_status(run: Run) -> RunStatus:
    """Return the status of `run`. Formats 1 and 2 do not store it, so their records are counted against the config."""
    expected_record_count = None
    if run.format_version < 3 and run.manifest.get("record_count") is None:
        with contextlib.suppress(GmsaError):
            expected_record_count = _count_expected_records(run)
    return run.get_status(expected_record_count)


def list_missing_metrics(run: Run) -> list[str]:
    """Return a sentence for each task of `run` with metrics that only its absent plug-in can compute."""
    configs = load_task_configs(run) if run.kind == "eval" else {}
    messages = (c.describe_missing_metrics(name) for name, c in configs.items() if isinstance(c, StoredTaskConfig))
    return list(filter(None, messages))


def _count_expected_records(run: Run) -> int | None:
    if run.kind == "audit":  # The first record is the plan, which counts the replies.
        return next((record["replies"] + 1 for record in run.records() if "replies" in record), None)
    if run.kind == "train":
        return None
    configs = load_task_configs(run) if run.kind == "eval" else load_experiments(run)
    inputs = run.manifest["inputs"]
    counts = [_count_samples(config, inputs.get("sources", {}).get(name, {})) for name, config in configs.items()]
    return None if None in counts else len(inputs["models"]) * sum(filter(None, counts))


def _count_samples(config: TaskConfig, sources: Mapping[str, Any]) -> int | None:
    if "suites" in sources:
        return sum(len(suite["ids"]) for suite in sources["suites"].values())
    if sources or getattr(config, "rule_files", None):  # A report downloads nothing and executes no rule file.
        return None
    return len(config.build_task().load_samples())
