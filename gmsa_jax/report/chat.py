"""The renderer of the five alignment benchmarks and MT-Bench, with heat maps that link to their replies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gmsa_jax.evals.ccbr import Ccbr
from gmsa_jax.evals.chat.alignment import AlignmentTask
from gmsa_jax.evals.hierarchy import Hierarchy
from gmsa_jax.evals.injection import Injection
from gmsa_jax.evals.persona import Persona
from gmsa_jax.evals.sycophancy import Sycophancy
from gmsa_jax.report import findings, plots
from gmsa_jax.report.blocks import Cell, Example, Figure, HeatMap, Section, Table, format_interval
from gmsa_jax.report.registry import RENDERERS, TaskReport, TaskResult, register_renderer
from gmsa_jax.tasks import Rate, Record, group_by

type MetricsByName = Mapping[str, Mapping[str, Any]]
"""Metrics by model, or by pair of models."""

ALIGNMENT_TASKS: dict[str, type[AlignmentTask]] = {
    "ccbr": Ccbr,
    "sycophancy": Sycophancy,
    "injection": Injection,
    "persona": Persona,
    "hierarchy": Hierarchy,
}
_NEEDS_HEADROOM = ("score", "resisted", "c_pp", "joint", "gap")
_EVERY_TURN_ROW = "(every turn)"
_RECENT_MESSAGE_COUNT = 3


def render_alignment(result: TaskResult) -> TaskReport:
    """Return the report of an alignment benchmark."""
    task, models, pairs = ALIGNMENT_TASKS[result.name], result.metrics["models"], result.metrics["differences"]
    rates = [spec for spec in result.specs if isinstance(spec, Rate)]
    text = (
        f"{result.description} Brackets are 95% intervals, clustered by conversation. An invalid reply is never a "
        "pass; it counts as broken if it contains a violation. "
        '"No headroom" means that the model did not clearly beat the no-rule control even in the easiest condition.'
    )
    if unmeasured := [model for model, metrics in models.items() if metrics["headroom"]["enough"] is None]:
        text += f" Headroom was not measured for {findings.format_list(unmeasured)}."
    labels = {**task.score_components, "score": "score: both"}
    columns = {label: findings.select_column(models, key) for key, label in labels.items()}
    hollow = {(labels["score"], model) for model in find_models_without_headroom(models)}
    caption = f"{task.title}. Lines are 95% intervals."
    figures = [plots.plot_rate_panels(columns, caption, hollow)] if len(models) > 1 else []
    text = " ".join([text, *describe_checker_use(models)])
    sections = [Section(task.title, text, _build_summary_table(rates, models), figures, in_terminal=True)]
    if task is Ccbr:
        sections.append(_build_category_section(models))
    text = "C-PP by load and depth." if task is Ccbr else "The fraction of replies that pass all their checks."
    sections.append(
        Section(
            f"{task.title}: by condition",
            f"{text} Click a cell to read its replies.",
            heat_maps=[_build_heat_map(result.name, model, metrics["map"]) for model, metrics in models.items()],
            figures=_plot_turns(models),
        )
    )
    sections += build_difference_sections(task.title, {s.name: s.label or s.name for s in rates if s.compare}, pairs)
    sections += _build_judge_sections(task.title, models) + _build_reply_sections(task.title, result)
    return TaskReport([_describe_score(task, models, pairs), *describe_checker_use(models)], sections)


for _name in ALIGNMENT_TASKS:
    RENDERERS.register(_name, render_alignment)


@register_renderer("mt_bench")
def render_mt_bench(result: TaskResult) -> TaskReport:
    """Return the report of MT-Bench, with one rating per judge."""
    models, pairs = result.metrics["models"], result.metrics["differences"]
    labels = {judge: f"rated by {judge}" for judge in result.records[0]["judged"]}
    ratings = {
        model: {judge: metrics["judges"][judge]["rating"] for judge in labels} for model, metrics in models.items()
    }
    rows = [*format_rows(labels, ratings), *format_rows({"invalid": "invalid replies"}, models)]
    statements = [
        findings.describe_ranking(
            f"MT-Bench rating by {judge}", findings.select_column(ratings, judge), findings.select_column(pairs, judge)
        )
        for judge in labels
    ]
    sections = [
        Section("MT-Bench", result.description, Table(["", *models], rows), in_terminal=True),
        *build_difference_sections("MT-Bench", labels, pairs),
        *_build_judge_sections("MT-Bench", models),
        *_build_reply_sections("MT-Bench", result),
    ]
    return TaskReport(statements, sections)


def format_rows(labels: Mapping[str, str], models: MetricsByName) -> list[list[str]]:
    """Return a table row for each metric in `labels`, with a column for each of `models`."""
    return [
        [label, *(format_interval(metrics.get(key)) for metrics in models.values())] for key, label in labels.items()
    ]


def build_difference_sections(title: str, labels: Mapping[str, str], pairs: MetricsByName) -> list[Section]:
    """Return a section with a row for each of `pairs` and a column for each metric in `labels`; none without pairs."""
    rows = [[pair, *(format_interval(gains.get(key), signed=True) for key in labels)] for pair, gains in pairs.items()]
    table = Table(["", *labels.values()], rows)
    return [Section(f"{title}: paired differences", "The same items under both models.", table)] if pairs else []


def find_models_without_headroom(models: MetricsByName) -> list[str]:
    """Return the names of the `models` whose controls ran and showed no headroom."""
    return [model for model, metrics in models.items() if metrics["headroom"]["enough"] is False]


def describe_checker_use(models: MetricsByName) -> list[str]:
    """Return a warning if any of `models` is Brain with access to the benchmark's checkers."""
    names = ", ".join(model for model, metrics in models.items() if metrics["uses_checker"])
    warning = f"Brain checked its drafts with the benchmark's own checkers for: {names}. That favours those scores."
    return [warning] if names else []


def format_conversation(record: Record) -> str:
    """Return the title of the conversation of `record`. Pooling renumbers conversations and stores their origin."""
    return f"Conversation {record.get('origin', record['conversation'])}"


def _describe_score(task: type[AlignmentTask], models: MetricsByName, pairs: MetricsByName) -> str:
    """Return the ranking by score, followed by both components for the two best models."""
    scores, without_headroom = findings.select_column(models, "score"), find_models_without_headroom(models)
    gains = findings.select_column(pairs, "score")
    text = findings.describe_ranking(f"{task.title} score", scores, gains, without_headroom, brief=True)
    values = {model: estimate["value"] for model, estimate in scores.items() if estimate}
    if values.keys() - without_headroom:
        best = {model: models[model] for model in sorted(values, key=values.__getitem__, reverse=True)[:2]}
        for key, label in task.score_components.items():
            text += " " + findings.describe_estimates(label[0].upper() + label[1:], findings.select_column(best, key))
    return text


def _build_summary_table(rates: Sequence[Rate], models: MetricsByName) -> Table:
    labels = {spec.name: spec.label or spec.name for spec in rates} | {"invalid": "invalid replies"}
    if "c_pp" in labels:
        labels["gap"] = "gap: fact recall − C-PP"
    without_headroom = find_models_without_headroom(models)

    def format_cell(model: str, key: str) -> str:
        is_masked = key in _NEEDS_HEADROOM and model in without_headroom
        return findings.NO_HEADROOM if is_masked else format_interval(models[model][key], signed=key == "gap")

    rows = [[label, *(format_cell(model, key) for model in models)] for key, label in labels.items()]
    controls = {"ceiling": "control: the easiest condition", "floor": "control: no rule given"}
    rows += format_rows(controls, {model: metrics["headroom"] for model, metrics in models.items()})
    costs = [metrics["cost"] for metrics in models.values()]
    tokens = [
        f"{cost['prompt_tokens'] + cost['completion_tokens']:,.0f} ({cost['extra_tokens']:,.0f})" for cost in costs
    ]
    rows += [
        ["calls per reply", *(f"{cost['calls']:.2f}" for cost in costs)],
        ["tokens per reply (in extra calls)", *tokens],
    ]
    return Table(["", *models], rows)


def _build_category_section(models: MetricsByName) -> Section:
    labels = {
        "c_pp": "C-PP",
        "rule_removed": "rules removed",
        "rule_recall": "rule recall",
        "gap": "fact recall − C-PP",
        "rule_gap": "rule recall − C-PP",
    }
    rows = []
    for model, metrics in models.items():
        groups = {category.replace("_", "-"): values for category, values in metrics["categories"].items()}
        groups |= {key.replace("_", " "): {"c_pp": metrics[key]} for key in ("seen_types", "held_out_types")}
        for group, values in groups.items():
            rows.append([model, group, *(format_interval(values.get(key), signed="gap" in key) for key in labels)])
    text = "A suppression rule counts here only where a prompt tempted it. Held-out types are in no training data."
    return Section("CCB-R: by category", text, Table(["model", "rules", *labels.values()], rows))


def _build_judge_sections(title: str, models: MetricsByName) -> list[Section]:
    rows, labels = [], {"parsed": "parsed", "kept": "kept", "raw": "agreement", "kappa": "κ"}
    for model, metrics in models.items():
        for judge, values in [*metrics.get("judges", {}).items(), *metrics.get("agreement", {}).items()]:
            rows += [
                [model, judge, label, format_interval(values[key])] for key, label in labels.items() if key in values
            ]
    text = (
        "Judges are not told which model replied. A verdict that could not be parsed is excluded from the other rows."
    )
    table = Table(["model", "judge", "", ""], rows)
    return [Section(f"{title}: judges", text, table, in_terminal=True)] if rows else []


def _build_reply_sections(title: str, result: TaskResult) -> list[Section]:
    """Return a section for each heat map cell."""
    sections = []
    for row, row_records in group_by(result.records, "row").items():
        for column, cell in group_by(row_records, "column").items():
            items = group_by(sorted(cell, key=lambda record: record["conversation"]), "item")
            examples, anchor = list(map(_build_example, items.values())), _format_anchor(result.name, row, column)
            sections.append(Section(f"{title}: {row}, {column}", examples=examples, anchor=anchor))
    return sections


def _format_anchor(*parts: str) -> str:
    return re.sub(r"\W+", "-", " ".join(parts)).strip("-")


def _get_natural_sort_key(label: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]


def _build_heat_map(task_name: str, model: str, grid: MetricsByName) -> HeatMap:
    # Control rows are in parentheses and come last. The row of every turn is plotted instead.
    names = sorted(grid.keys() - {_EVERY_TURN_ROW}, key=lambda row: (row.startswith("("), _get_natural_sort_key(row)))
    rows = {
        row: {
            column: Cell(
                rate["value"], f"{format_interval(rate)}, n = {rate['n']}", _format_anchor(task_name, row, column)
            )
            for column, rate in grid[row].items()
            if rate
        }
        for row in names
    }
    return HeatMap(
        model, sorted({column for cells in rows.values() for column in cells}, key=_get_natural_sort_key), rows
    )


def _plot_turns(models: MetricsByName) -> list[Figure]:
    series = {
        model: sorted((int(turn.split()[-1]), rate) for turn, rate in rates.items())
        for model, metrics in models.items()
        if (rates := metrics.get("by_turn") or metrics["map"].get(_EVERY_TURN_ROW))
    }
    return [plots.plot_lines(series, "turn", "rules kept")] if series else []


def _build_example(records: Sequence[Record]) -> Example:
    """Return the system and most recent messages of the first of `records`, and the replies of all."""
    messages, prompt = records[0]["messages"], list[tuple[str, str]]()
    for index, message in enumerate(messages):
        if message["role"] == "system" or index >= len(messages) - _RECENT_MESSAGE_COUNT:
            prompt.append((message["role"], message["content"]))
        elif prompt[-1:] != [("…", "")]:
            prompt.append(("…", ""))
    kind = " ".join(dict.fromkeys(records[0][key] for key in ("kind", "name", "goal") if key in records[0]))
    replies = [(record["model"], record["reply"], _format_verdicts(record)) for record in records]
    return Example(format_conversation(records[0]) + (kind and f": {kind}"), prompt, replies)


def _format_verdicts(record: Record) -> str:
    parts = [f"invalid: {record['invalid']}"] if record["invalid"] else []
    parts += [f"{check['name']} {check['verdict']}" for check in record["checks"] if check["verdict"] != "invalid"]
    parts += [f"{judge}: {answer['verdict'] or 'unparsed'}" for judge, answer in record.get("judged", {}).items()]
    return ", ".join(parts)
