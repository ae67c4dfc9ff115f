"""Evaluation or analysis runs, paired task by task wherever their items are the same."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence

from gmsa_jax.evals.pooling import describe_judges
from gmsa_jax.report.blocks import Section, build_finding_section, qualify_sections
from gmsa_jax.report.findings import format_list
from gmsa_jax.report.grouping import group_comparable
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks import Record, TaskConfig
from gmsa_jax.tasks.merging import TaskRun, describe_first_difference, merge_task_runs, split_runs

# Judges give only a second opinion on the other tasks. On these, their verdict can be the score.
_JUDGED_TASKS = ("mt_bench", "safety_tax")


def compare_task_runs(
    runs: Mapping[str, Run],
    task_key: str,
    load_task_configs: Callable[[Run], Mapping[str, TaskConfig]],
    describe_records: Callable[[Mapping[str, TaskConfig], Sequence[Record]], list[Section]],
    ignored_settings: Container[str] = (),
) -> list[Section]:
    """Return the sections that compare `runs` of one kind.

    Args:
        runs: The runs, by display name.
        task_key: The record field that names the task.
        load_task_configs: Returns a run's task configs.
        describe_records: Returns the sections for merged task configs and records.
        ignored_settings: Task settings that may differ between comparable runs.
    """

    def find_difference(pair: Mapping[str, TaskRun]) -> str | None:
        settings = {
            name: task_run.get_settings(exclude=ignored_settings)
            | ({"judges": describe_judges(task_run.run)} if task_run.name in _JUDGED_TASKS else {})
            for name, task_run in pair.items()
        }
        a, b = pair.values()
        return describe_first_difference(settings) or (None if a.has_same_items(b) else "their items differ")

    names, reasons = {run: name for name, run in runs.items()}, list[str]()
    by_task = split_runs({run: load_task_configs(run) for run in names}, task_key)
    tasks_by_run_names: dict[tuple[str, ...], dict[str, list[TaskRun]]] = {}
    for task, task_runs in by_task.items():
        members = {names[task_run.run]: task_run for task_run in task_runs if task_run.records}
        groups, task_reasons = group_comparable(task, members, find_difference)
        reasons += task_reasons
        for group in groups:
            tasks_by_run_names.setdefault(tuple(group), {})[task] = list(group.values())
    if not reasons and len(runs) > 1 and all(len(run_names) == 1 for run_names in tasks_by_run_names):
        reasons.append(f"{format_list(list(runs))} are not comparable: they have no task in common.")

    labels, sections = _label_models(names, by_task), [build_finding_section(reasons)]
    for index, (run_names, tasks) in enumerate(tasks_by_run_names.items()):
        merged = {task: merge_task_runs(task_runs, labels) for task, task_runs in tasks.items()}
        configs = {task: config for task, (config, _) in merged.items()}
        described = describe_records(configs, [record for _, records in merged.values() for record in records])
        if len(tasks_by_run_names) > 1:
            described = qualify_sections(format_list(run_names), f"{task_key}{index}", described)
        sections += described
    return sections


def _label_models(names: Mapping[Run, str], by_task: Mapping[str, Sequence[TaskRun]]) -> dict[Run, dict[str, str]]:
    """Return each model's display name, by run. A name that several runs use becomes "RUN/NAME"."""
    models = {run: set(run.config.get("models", ())) for run in names}
    for task_run in itertools.chain(*by_task.values()):
        models[task_run.run].update(record["model"] for record in task_run.records)
    counts = Counter(itertools.chain(*models.values()))
    return {run: {m: m if counts[m] == 1 else f"{name}/{m}" for m in models[run]} for run, name in names.items()}
