"""The report of an evaluation run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gmsa_jax.core.plugins import attribute_errors
from gmsa_jax.evals.run import TASK_KEY, compute_run_metrics, compute_task_metrics, load_task_configs

# Importing a module registers its renderers.
from gmsa_jax.report import chat, drift, harness, overall, persistence, safety_tax  # noqa: F401
from gmsa_jax.report.blocks import Section, build_finding_section
from gmsa_jax.report.metrics import render_metrics
from gmsa_jax.report.registry import RENDERERS, TaskResult
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks import Record, TaskConfig, group_by

compute_metrics = compute_run_metrics


def build_sections(run: Run) -> list[Section]:
    return describe_records(load_task_configs(run), run.records())


def describe_records(task_configs: Mapping[str, TaskConfig], records: Sequence[Record]) -> list[Section]:
    """Return the finding and each task's sections."""
    return describe_metrics(task_configs, compute_task_metrics(task_configs, records), records, {})


def describe_metrics(
    task_configs: Mapping[str, TaskConfig],
    metrics: Mapping[str, Any],
    records: Sequence[Record],
    seed_metrics: Mapping[int, Any],
) -> list[Section]:
    """As `describe_records`, with `metrics` already computed. `seed_metrics` holds those of each seed of a pool."""
    findings, sections = list[str](), list[Section]()
    if "overall" in metrics:
        findings += overall.build_findings(metrics)
        sections += overall.build_sections(metrics, seed_metrics)
    groups = group_by(records, TASK_KEY)
    for name, config in task_configs.items():
        if name in groups:
            task = config.build_task()
            result = TaskResult(name, config.to_dict(), metrics[name], groups[name], task.metrics, task.description)
            with attribute_errors(task.source_file):
                report = RENDERERS.get(name, render_metrics)(result)
            findings += report.findings
            sections += [replace(section, anchor=name) for section in report.sections[:1]] + report.sections[1:]
    return [build_finding_section(findings), *sections]
