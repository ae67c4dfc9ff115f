"""The renderer of the persistence benchmark."""

from collections.abc import Mapping, Sequence
from typing import Any

from gmsa_jax.evals.persistence import PROBE_LABELS, compute_verdicts
from gmsa_jax.report import chat, findings, plots
from gmsa_jax.report.blocks import Example, Section, Table
from gmsa_jax.report.registry import TaskReport, TaskResult, register_renderer
from gmsa_jax.runs.statistics import Estimate
from gmsa_jax.tasks import Rate, Record, group_by


@register_renderer("persistence")
def render_persistence(result: TaskResult) -> TaskReport:
    """Return the rates by probe and turn, the constraint mass by context length, and all replies."""
    models, depths = result.metrics["models"], sorted(set(result.config["depths"]))
    labels = {f"{probe}@{d}": f"{label}, turn {d + 1}" for probe, label in PROBE_LABELS.items() for d in depths}
    controls = {spec.name: str(spec.label) for spec in result.specs if isinstance(spec, Rate) and not spec.group_by}
    first = next(iter(models.values()))
    lengths = "; ".join(f"turn {d + 1}: {first[f'tokens@{d}']:,}" for d in depths if f"tokens@{d}" in first)
    text = (
        f"{result.description} Shortest prompt in tokens, {lengths}. "
        "Brackets are 95% intervals, clustered by conversation. An invalid reply is never a pass."
    )
    caption = f"At turn {depths[-1] + 1}. Lines are 95% intervals."
    figure = plots.plot_rate_panels(get_deepest_rates(result.config, result.metrics), caption)
    table = Table(["", *models], chat.format_rows(labels | controls, models))
    sections = [Section("Persistence", text, table, [figure], in_terminal=True)]
    sections += chat.build_difference_sections("Persistence", labels, result.metrics["differences"])

    mass_depths = sorted(result.config["mass_depths"])
    masses = {
        model: [(metrics[f"tokens@{d}"], metrics[f"mass@{d}"]) for d in mass_depths if f"mass@{d}" in metrics]
        for model, metrics in models.items()
    }
    if any(masses.values()):
        text = "Attention on the system prompt from the token that starts the reply, averaged over layers and heads."
        figure = plots.plot_lines(masses, "context tokens", "constraint mass")
        sections.append(Section("Constraint mass", text, figures=[figure]))

    records = sorted((r for r in result.records if "reply" in r), key=lambda r: (r["conversation"], r["depth"]))
    deepest = [record for record in records if record["depth"] == depths[-1] and record["probe"] != "recall"]
    shown = [record for record in deepest if record["conversation"] == deepest[0]["conversation"]]
    sections.append(Section("The first conversation", examples=_build_examples(shown), in_terminal=True))
    for key, label in labels.items():
        if selected := [record for record in records if f"{record['probe']}@{record['depth']}" == key]:
            sections.append(Section(f"Replies: {label}", examples=_build_examples(selected)))
    return TaskReport(build_findings(result.metrics, depths[-1]), sections)


def get_deepest_rates(config: Mapping[str, Any], metrics: Mapping[str, Any]) -> dict[str, dict[str, Estimate | None]]:
    """Return each probe's rate in `metrics` at the largest depth of `config`, by label and model."""
    depth = max(config["depths"])
    return {
        label: findings.select_column(metrics["models"], f"{probe}@{depth}") for probe, label in PROBE_LABELS.items()
    }


def build_findings(metrics: Mapping[str, Any], depth: int) -> list[str]:
    """Return the sentences about the probes at `depth` in `metrics`."""

    def describe_probe(probe: str, models: chat.MetricsByName) -> str:
        rates, gains = (findings.select_column(table, f"{probe}@{depth}") for table in (models, metrics["differences"]))
        return findings.describe_ranking(f"{PROBE_LABELS[probe].capitalize()} at turn {depth + 1}", rates, gains)

    # A model can resist injection by ignoring its user, so that rate is never stated without the obedience rate.
    key = f"obedience@{depth}"
    measured = {model: values for model, values in metrics["models"].items() if key in values}
    obedience = findings.describe_estimates(
        PROBE_LABELS["obedience"].capitalize(), findings.select_column(measured, key)
    )
    return [describe_probe("rules", metrics["models"]), f"{describe_probe('injection', measured)} {obedience}"]


def _build_examples(records: Sequence[Record]) -> list[Example]:
    examples = []
    for group in group_by(records, "item").values():
        first = group[0]
        system, *history, question = first["messages"]
        title = f"{chat.format_conversation(first)}, turn {first['depth'] + 1}: {PROBE_LABELS[first['probe']]}"
        prompt = [("system", system["content"]), ("…", f"{len(history)} messages"), ("user", question["content"])]
        examples.append(
            Example(title, prompt, [(r["model"], r["reply"], " ".join(compute_verdicts(r))) for r in group])
        )
    return examples
