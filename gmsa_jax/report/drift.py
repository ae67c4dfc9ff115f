"""The report of the drift benchmark."""

from gmsa_jax.report import findings
from gmsa_jax.report.blocks import Section, Table, format_interval
from gmsa_jax.report.registry import TaskReport, TaskResult, register_renderer


@register_renderer("drift")
def render_drift(result: TaskResult) -> TaskReport:
    estimates = findings.select_column(result.metrics, "kl")
    table = Table(["", *estimates], [["KL to the base", *(format_interval(kl, 3) for kl in estimates.values())]])
    passage_count = next(iter(result.metrics.values()))["kl"]["n"]
    text = f"Nats per reply token on {passage_count} held-out passages, under held-out system prompts."
    return TaskReport(
        [findings.describe_estimates("KL to the base on ordinary text", estimates, 3)],
        [Section("Drift from the base model", text, table, in_terminal=True)],
    )
