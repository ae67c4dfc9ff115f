"""The default renderer: tables, plots and paired comparisons from a task's declared metrics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gmsa_jax.report import findings, plots
from gmsa_jax.report.blocks import Example, Figure, Section, Table, format_interval
from gmsa_jax.report.registry import TaskReport, TaskResult
from gmsa_jax.runs.statistics import Estimate
from gmsa_jax.tasks import Mean, Rate, Record, group_by

_MAX_FINDINGS_PER_METRIC = 4
_MAX_EXAMPLES = 50
_MAX_EXAMPLE_MESSAGES = 6


class _Row(NamedTuple):
    """One key of a declared metric. `group` is the value of its `group_by` field, or ""."""

    spec: Mean
    key: str
    group: str

    @property
    def label(self) -> str:
        return (self.spec.label or self.spec.name) + (f", {self.spec.group_by} {self.group}" if self.group else "")

    @property
    def digits(self) -> int:
        return 2 if isinstance(self.spec, Rate) else 3


def render_metrics(result: TaskResult) -> TaskReport:
    """Return the findings, tables, plots and example replies of any task."""
    models, pairs = result.metrics.get("models", {}), result.metrics.get("differences", {})
    specs = [spec for spec in result.specs if isinstance(spec, Mean)]
    rows_by_spec = [(spec, _list_rows(spec, models)) for spec in specs]
    rows = [row for _, spec_rows in rows_by_spec for row in spec_rows]

    def build_table(columns: Mapping[str, Any], signed: bool) -> Table:
        cells = [
            [row.label, *(format_interval(values.get(row.key), row.digits, signed) for values in columns.values())]
            for row in rows
            if any(row.key in values for values in columns.values())
        ]
        return Table(["", *columns], cells)

    text = f"{result.description} Brackets are 95% intervals.".lstrip()
    table = build_table(models, signed=False) if rows else None
    sections = [Section(result.name, text, table, list(_plot_rows(rows, models)), in_terminal=True)]
    if (table := build_table(pairs, signed=True)).rows:
        text = "Over the items that both models have."
        sections.append(Section(f"{result.name}: paired differences", text, table, in_terminal=True))
    shown = {(part, name, row.key) for row in rows for part in ("models", "differences") for name in (*models, *pairs)}
    if other := [[" / ".join(path), value] for path, value in _format_leaves(result.metrics) if path not in shown]:
        sections.append(Section(f"{result.name}: other metrics", table=Table(["", "value"], other), in_terminal=True))
    if items := list(group_by([record for record in result.records if "reply" in record], "item").values()):
        examples = [_build_example(records, specs) for records in items[:_MAX_EXAMPLES]]
        text = f"The first {len(examples)} of {len(items)} items. records.jsonl holds all of them."
        sections.append(Section(f"Replies: {result.name}", text, examples=examples))
    measured = {row.spec.name for row in rows}
    statements = [f"{spec.name}: no record has a value for this metric." for spec in specs if spec.name not in measured]
    for spec, spec_rows in rows_by_spec:
        statements += _describe_metric(spec, spec_rows, models, pairs)
    return TaskReport([f"{result.name}, {statement}" for statement in statements], sections)


def _list_rows(spec: Mean, models: Mapping[str, Mapping[str, Any]]) -> list[_Row]:
    keys = dict.fromkeys(key for values in models.values() for key in values)
    if not spec.group_by:
        return [_Row(spec, spec.name, "")] if spec.name in keys else []
    rows = [_Row(spec, key, key.removeprefix(f"{spec.name}@")) for key in keys if key.startswith(f"{spec.name}@")]
    return sorted(rows, key=lambda row: float(row.group)) if _has_numeric_groups(rows) else rows


def _has_numeric_groups(rows: Sequence[_Row]) -> bool:
    return all(row.group.removeprefix("-").replace(".", "", 1).isdecimal() for row in rows)


def _describe_metric(
    spec: Mean, rows: Sequence[_Row], models: Mapping[str, Any], pairs: Mapping[str, Any]
) -> Iterator[str]:
    label = spec.label or spec.name
    if len(rows) > _MAX_FINDINGS_PER_METRIC:
        yield f"{label}: the table has an estimate for each of {len(rows)} values of {spec.group_by}."
        return
    for row in rows:
        estimates, differences = (findings.select_column(table, row.key) for table in (models, pairs))
        if spec.compare:
            yield findings.describe_ranking(row.label, estimates, differences, (), row.digits, spec.lower_is_better)
        else:
            yield findings.describe_estimates(row.label, estimates, row.digits)


def _plot_rows(rows: Sequence[_Row], models: Mapping[str, Mapping[str, Any]]) -> Iterator[Figure]:
    """Yield one figure for all ungrouped rates, and one for each other metric."""
    if rates := [row for row in rows if isinstance(row.spec, Rate) and not row.group]:
        columns = {row.label: findings.select_column(models, row.key) for row in rates}
        yield plots.plot_rate_panels(columns, "Lines are 95% intervals.")
    for spec in dict.fromkeys(row.spec for row in rows if row not in rates):
        spec_rows, label = [row for row in rows if row.spec == spec], spec.label or spec.name
        points = {
            model: [(row.group, values[row.key]) for row in spec_rows if values.get(row.key)]
            for model, values in models.items()
        }
        if len(spec_rows) > 1 and _has_numeric_groups(spec_rows):
            series = {model: [(float(group), value) for group, value in points[model]] for model in points}
            yield plots.plot_lines(series, str(spec.group_by), label)
        else:
            named = [(f"{m}, {group}" if group else m, value, True) for m in points for group, value in points[m]]
            yield plots.plot_intervals(named, label, f"{label}, by model")


def _format_leaves(metrics: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in metrics.items():
        if not isinstance(value, Mapping):
            yield (*path, str(key)), _format_value(value)
        elif value.keys() >= Estimate.__required_keys__:
            yield (*path, str(key)), format_interval(Estimate(**value), 3)  # type: ignore[typeddict-item]
        else:
            yield from _format_leaves(value, (*path, str(key)))


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _build_example(records: Sequence[Record], specs: Sequence[Mean]) -> Example:
    """Return one item's prompt with each model's reply and scores."""
    prompt = [
        (m["role"], _format_value(m.get("content") or m.get("tool_calls"))) for m in records[0].get("messages", ())
    ]
    if len(prompt) > _MAX_EXAMPLE_MESSAGES:
        prompt[1:-1] = [("…", f"{len(prompt) - 2} messages")]
    fields = dict.fromkeys(spec.value if isinstance(spec.value, str) else spec.name for spec in specs)
    replies = [
        (
            record["model"],
            record["reply"] or _format_value(record.get("tool_calls", "")),
            ", ".join(f"{field}: {_format_value(record[field])}" for field in fields if record.get(field) is not None),
        )
        for record in records
    ]
    return Example(records[0]["item"], prompt, replies)
