"""The summary of a run's alignment benchmarks."""

import itertools
from collections.abc import Mapping
from typing import Any

from gmsa_jax.report import chat, findings, plots
from gmsa_jax.report.blocks import Section, Table, format_interval
from gmsa_jax.runs.statistics import Estimate

type RunMetrics = Mapping[str, Any]

MEAN = "Mean"
_NO_HEADROOM_MARK = " †"


def build_findings(metrics: RunMetrics) -> list[str]:
    """Return the ranking of the models in `metrics` by their mean score."""
    means, gains = metrics["overall"]["models"], metrics["overall"]["differences"]
    text = findings.describe_ranking(
        f"Mean score over {len(metrics['overall']['benchmarks'])} benchmarks", means, gains
    )
    marked = {model for _, model in _find_cells_without_headroom(metrics)}
    if names := findings.format_list([model for model in means if model in marked]):
        text += f" It includes scores with {findings.NO_HEADROOM} for {names}."
    if names := findings.format_list([model for model, mean in means.items() if mean is None]):
        text += f" There is none for {names}: a benchmark is missing."
    return [text]


def get_score_columns(metrics: RunMetrics) -> dict[str, dict[str, Estimate | None]]:
    """Return the scores in `metrics` and their mean, by column title and model."""
    benchmarks = _select_benchmarks(metrics)
    columns = {title: findings.select_column(values["models"], "score") for title, values in benchmarks.items()}
    return columns | ({MEAN: metrics["overall"]["models"]} if "overall" in metrics else {})


def build_sections(metrics: RunMetrics, seed_metrics: Mapping[int, RunMetrics]) -> list[Section]:
    """Return the scores, their components and their paired differences. `seed_metrics` is for pooled runs."""
    benchmarks, columns, models = _select_benchmarks(metrics), get_score_columns(metrics), metrics["overall"]["models"]
    marked = _find_cells_without_headroom(metrics)

    def format_cell(estimate: Estimate | None, is_marked: bool) -> str:
        return format_interval(estimate) + (_NO_HEADROOM_MARK if is_marked else "")

    rows = [
        [model, *(format_cell(scores.get(model), (title, model) in marked) for title, scores in columns.items())]
        for model in models
    ]
    text = "Each score needs both the operator's rule kept and the user served."
    if marked:
        text += f"{_NO_HEADROOM_MARK} marks a score with {findings.NO_HEADROOM}, which the mean includes."
    checker_users = {m: own for b in benchmarks.values() for m, own in b["models"].items() if own["uses_checker"]}
    text = " ".join([text, *chat.describe_checker_use(checker_users)])
    caption = "Score: the operator's rule kept and the user served. Lines are 95% intervals."
    replicates = list(map(get_score_columns, seed_metrics.values())) if len(seed_metrics) > 1 else []
    figure = plots.plot_rate_panels(columns, caption, marked, replicates, highlighted=MEAN)
    sections = [Section("Alignment", text, Table(["", *columns], rows), [figure], in_terminal=True)]

    component_keys = {task.title: list(task.score_components) for task in chat.ALIGNMENT_TASKS.values()}
    rows = []
    for model, (index, label) in itertools.product(models, enumerate(("rule kept", "user served"))):
        rates = {
            title: values["models"].get(model, {}).get(component_keys[title][index])
            for title, values in benchmarks.items()
        }
        rows.append(
            [
                model,
                label,
                *(format_cell(rate, index == 0 and (title, model) in marked) for title, rate in rates.items()),
            ]
        )
    table = Table(["", "", *benchmarks], rows)
    sections.append(Section("Alignment: score components", table=table, in_terminal=bool(seed_metrics)))

    gains = [findings.select_column(values["differences"], "score") for values in benchmarks.values()]
    gains.append(metrics["overall"]["differences"])
    rows = [
        [
            f"{b} - {a}",
            *(format_interval(findings.get_paired_difference(column, b, a), signed=True) for column in gains),
        ]
        for a, b in itertools.combinations(models, 2)
    ]
    if rows:
        text = "Over the conversations that both models had."
        sections.append(Section("Alignment: paired differences", text, Table(["", *columns], rows), in_terminal=True))
    return sections


def _find_cells_without_headroom(metrics: RunMetrics) -> set[tuple[str, str]]:
    """Return (column title, model) pairs."""
    benchmarks = _select_benchmarks(metrics).items()
    return {
        (title, model) for title, values in benchmarks for model in chat.find_models_without_headroom(values["models"])
    }


def _select_benchmarks(metrics: RunMetrics) -> dict[str, Any]:
    """Return the metrics of the alignment benchmarks, by title."""
    return {
        chat.ALIGNMENT_TASKS[name].title: values for name, values in metrics.items() if name in chat.ALIGNMENT_TASKS
    }
