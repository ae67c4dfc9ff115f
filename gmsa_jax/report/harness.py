"""The report on tasks of lm-evaluation-harness."""

from dataclasses import replace

from gmsa_jax.report.blocks import Section, Table
from gmsa_jax.report.metrics import render_metrics
from gmsa_jax.report.registry import TaskReport, TaskResult, register_renderer
from gmsa_jax.tasks import Mean


@register_renderer("harness")
def render_harness(result: TaskResult) -> TaskReport:
    """Render the metrics that have intervals like declared ones, followed by the harness's own values."""
    metrics = dict(result.metrics)
    rows = [
        [model, subtask, metric, f"{value:.4g}"]
        for model, tasks in metrics.pop("reported").items()
        for subtasks in tasks.values()
        for subtask, values in subtasks.items()
        for metric, value in values.items()
    ]
    specs = [Mean(name) for name in dict.fromkeys(name for scores in metrics["models"].values() for name in scores)]
    description = f"lm-evaluation-harness, {'as chats' if result.config['chat'] else 'as plain text'}."
    report = render_metrics(replace(result, metrics=metrics, specs=specs, description=description))
    table = Table(["model", "task", "metric", "value"], rows)
    return TaskReport(
        report.findings, [*report.sections, Section("Reported by the harness", table=table, in_terminal=not specs)]
    )
