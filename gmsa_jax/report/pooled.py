"""The report of pooled runs."""

from collections.abc import Mapping
from typing import Any

from gmsa_jax.evals.pooling import Pool
from gmsa_jax.evals.run import BUILTIN_TASKS, TASK_KEY
from gmsa_jax.report import findings, overall, persistence
from gmsa_jax.report.blocks import Section, Table, format_interval
from gmsa_jax.report.eval import describe_metrics
from gmsa_jax.tasks import Mean, TaskConfig, group_by


def build_sections(pool: Pool) -> list[Section]:
    configs = dict(pool.task_configs)
    for name, records in group_by(pool.records, TASK_KEY).items():
        if "origin" in records[0] and isinstance(count := getattr(configs[name], "conversations", None), int):
            configs[name] = configs[name].model_copy(update={"conversations": count * len(group_by(records, "seed"))})
    sections = describe_metrics(configs, pool.metrics, pool.records, pool.seed_metrics)
    if pool.seed_metrics:
        first_task_index = next(index for index, section in enumerate(sections) if section.anchor)
        sections.insert(first_task_index, _build_seed_section(configs, pool.seed_metrics))
    return sections


def _select_headline_columns(configs: Mapping[str, TaskConfig], metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return estimates by column title and arm."""
    columns = overall.get_score_columns(metrics)
    if "persistence" in metrics:
        columns |= persistence.get_deepest_rates(configs["persistence"].to_dict(), metrics["persistence"])
    for name in (name for name in metrics if name in configs and name not in BUILTIN_TASKS):
        specs = [spec for spec in configs[name].build_task().metrics if isinstance(spec, Mean) and not spec.group_by]
        columns |= {f"{name} {spec.name}": findings.select_column(metrics[name]["models"], spec.name) for spec in specs}
    return columns


def _build_seed_section(configs: Mapping[str, TaskConfig], seed_metrics: Mapping[int, Any]) -> Section:
    by_seed = {seed: _select_headline_columns(configs, metrics) for seed, metrics in seed_metrics.items()}
    titles = sorted(dict.fromkeys(title for columns in by_seed.values() for title in columns), key=overall.MEAN.__eq__)
    arms = dict.fromkeys(arm for columns in by_seed.values() for column in columns.values() for arm in column)
    rows = [
        [arm, str(seed), *(format_interval(columns.get(title, {}).get(arm)) for title in titles)]
        for arm in arms
        for seed, columns in by_seed.items()
        if any(arm in column for column in columns.values())
    ]
    text = (
        "The pooled intervals resample conversations, not seeds, so they exclude the variance between training "
        "seeds. Headroom is computed from the pooled records."
    )
    return Section("Each seed", text, Table(["", "seed", *titles], rows), in_terminal=True)
