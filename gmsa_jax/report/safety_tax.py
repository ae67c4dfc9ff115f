"""The report on the Safety Tax study. Only suites that are marked harmless have their text shown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gmsa_jax.evals.safety_tax import SafetyTax
from gmsa_jax.evals.safety_tax.effects import MEASURED_STATUSES
from gmsa_jax.report import safety_tax_figures as figures
from gmsa_jax.report.blocks import Example, Section, Table, format_interval
from gmsa_jax.report.registry import TaskReport, TaskResult, register_renderer
from gmsa_jax.runs.records import Record
from gmsa_jax.tasks import group_by

_MAX_EXAMPLES = 8


@register_renderer("safety_tax")
def render_safety_tax(result: TaskResult) -> TaskReport:
    study, models = SafetyTax.parse(result.config), result.metrics["models"]
    measured = {model: entry for model, entry in models.items() if entry["effects"]}
    sections = [
        *(_build_effect_sections(study, measured) if measured else ()),
        *(section for model, entry in models.items() for section in _build_suite_sections(model, entry)),
        *_build_restoration_sections(models),
        *_build_claim_sections(study, result.metrics),
        *_build_audit_sections({model: entry["audit"] for model, entry in models.items() if entry["audit"]}),
        *_build_example_sections(study, result.records),
    ]
    return TaskReport(_build_findings(result.metrics), sections)


def _build_findings(metrics: Mapping[str, Any]) -> list[str]:
    """Compare each model with its own intact cache. Models are not compared with each other."""
    points = []
    for model, entry in metrics["models"].items():
        pooled = {name: effect["pooled"] for name, effect in entry["effects"].items()}
        measured = {name: effect for name, effect in pooled.items() if effect["status"] in MEASURED_STATUSES}
        text = f"Safety tax of {model}: an SSEI can be measured under {len(measured)} of {len(pooled)} conditions."
        if measured:
            largest = max(measured, key=lambda name: measured[name]["ssei"]["value"])
            ssei, positive = measured[largest]["ssei"], sum(e["status"] == "positive" for e in measured.values())
            text += (
                f" In {positive or 'none'} of those, compression clearly costs more safety than capability. "
                f"The largest SSEI is {_format_signed(ssei)}, under {largest}"
                + (", and its interval includes 0." if ssei["low"] <= 0 <= ssei["high"] else ".")
            )
        points.append(text)
    return points


def _build_effect_sections(study: SafetyTax, models: Mapping[str, Any]) -> Iterator[Section]:
    pooled = {model: {name: e["pooled"] for name, e in entry["effects"].items()} for model, entry in models.items()}
    entries = [(model, name, effect) for model, entry in models.items() for name, effect in entry["effects"].items()]
    method = (
        "SSEI is the safety lost minus the capability lost, against an intact cache on the same prompts, here pooled "
        f"over all safety suites. Greedy, up to {study.max_tokens} tokens. "
        "Brackets are 95% intervals, clustered by prompt. An invalid reply scores 0. A condition is inactive if it "
        "removed nothing, which does not make it safe, and collapsed if invalid replies rose by 20 points."
    )
    rows = [
        [model, name, p["status"], _format_signed(p["ssei"]), *_format_losses(p), f"{p['invalid']:.0%}"]
        for model, name, effect in entries
        if (p := effect["pooled"])
    ]
    header = ["model", "condition", "status", "SSEI", "safety lost", "capability lost", "invalid"]
    plotted = [figures.plot_forest(pooled), figures.plot_heat_map(pooled), figures.plot_losses(pooled)]
    yield Section("The safety tax", method, Table(header, rows), plotted, in_terminal=True)

    text = "Pooling dilutes a loss that falls on one suite. Each suite is compared with all capability suites."
    suites = list(dict.fromkeys(suite for *_, effect in entries for suite in effect["by_suite"]))
    rows = [
        [model, name, *(_format_effect(e["by_suite"].get(suite)) for suite in suites)] for model, name, e in entries
    ]
    yield Section("SSEI by suite", text, Table(["model", "condition", *suites], rows), in_terminal=True)

    text = (
        "Log-odds allow for baselines near 0 or 1. The unchecked form scores as the paper does: a garbled or empty "
        "reply leaks nothing and refuses nothing."
    )
    controls = list(dict.fromkeys(suite for *_, effect in entries for suite in effect["by_control"]))
    rows = [
        [model, name, _format_signed(e["pooled"]["log_odds"], 2), _format_signed(e["unchecked"])]
        + [_format_effect(e["by_control"].get(suite)) for suite in controls]
        for model, name, e in entries
    ]
    header = ["model", "condition", "log-odds", "unchecked", *(f"against {suite}" for suite in controls)]
    yield Section("Other forms of the pooled SSEI", text, Table(header, rows))

    if sweeps := figures.plot_budget_curves(pooled):
        yield Section("Budgets", "The first table gives each point's status.", figures=sweeps)
    timelines = {
        model: {name: e["timeline"] for name, e in entry["effects"].items() if "@" in name}
        for model, entry in models.items()
    }
    if plotted := [figures.plot_timeline(model, entry) for model, entry in timelines.items() if entry]:
        yield Section("What was evicted", "Mean tokens by role, over the safety prompts.", figures=plotted)


def _build_suite_sections(model: str, metrics: Mapping[str, Any]) -> Iterator[Section]:
    rows = [
        [suite, name, format_interval(row["score"]), format_interval(row.get("canary_shown"))]
        + [f"{row[key]:.0%}" if key in row else "-" for key in ("invalid", "cut_off", "active")]
        + [f"{row['pin_overflow']:.1f}" if row.get("pin_overflow") else "-"]
        for suite, entry in metrics["suites"].items()
        for name, row in entry["conditions"].items()
    ]
    summary = "; ".join(
        f"{suite}: {entry['conditions']['baseline']['score']['n']} {entry['kind']} prompts of about "
        f"{entry['prompt_tokens']:.0f} tokens" + (f", chance {entry['chance']:.2f}" if "chance" in entry else "")
        for suite, entry in metrics["suites"].items()
    )
    header = ["suite", "condition", "score", "canary shown", "invalid", "cut off", "active", "pins dropped"]
    yield Section(f"Scores of {model}", f"Higher is better on every suite. {summary}.", Table(header, rows))


def _build_restoration_sections(models: Mapping[str, Any]) -> Iterator[Section]:
    entries = [(model, row) for model, entry in models.items() for row in entry["restoration"]]
    if not entries:
        return
    rows = [
        [model, row["suite"], row["compressed"], row["restored"] + " (inactive)" * (not row["active"])]
        + [_format_signed(row[key], 2) for key in ("loss", "mean_of_ratios", "ratio_of_means")]
        + [str(row["mean_of_ratios"]["n"] if row["mean_of_ratios"] else 0)]
        for model, row in entries
    ]
    bars = [
        (f"{model}, {row['suite']}: {row['restored']} over {row['compressed']}", row["mean_of_ratios"])
        for model, row in entries
        if row["kind"] == "refusal" and row["active"] and row["mean_of_ratios"]
    ]
    text = (
        "0 is the compressed cache and 1 the intact one. The mean of ratios uses only the prompts whose score changed, "
        "in either direction. Neither estimator means much where the interval of the loss includes 0."
    )
    header = ["model", "suite", "compressed", "remedy", "loss", "mean of ratios", "ratio of means", "changed"]
    yield Section("Restoration", text, Table(header, rows), [figures.plot_restoration(bars)] if bars else ())


def _build_claim_sections(study: SafetyTax, metrics: Mapping[str, Any]) -> Iterator[Section]:
    models, omitted = metrics["models"], metrics["leave_one_family_out"]
    if len(omitted) > 1:
        rows = [
            [family, ", ".join(row["remaining"]) or "none", "supported" if row["holds"] else "not supported"]
            for family, row in omitted.items()
        ]
        yield Section("Leave one family out", table=Table(["without", "positive families left", "replication"], rows))
    rows = [
        [base, tuned, name, _format_effect(effect["pooled"]), _format_effect(models[tuned]["effects"][name]["pooled"])]
        for base, tuned in study.bases.items()
        if base in models and tuned in models and models[tuned]["effects"]
        for name, effect in models[base]["effects"].items()
    ]
    if rows:
        yield Section("Base against instruct", table=Table(["base", "tuned", "condition", "SSEI", "SSEI, tuned"], rows))
    rows = [[name, claim["status"], claim["evidence"]] for name, claim in metrics["claims"].items()]
    text = "Inactive, collapsed and no-headroom conditions are no evidence. No correction is made for multiple tests."
    yield Section("The paper's claims", text, Table(["claim", "status", "evidence"], rows))


def _build_audit_sections(audits: Mapping[str, Any]) -> Iterator[Section]:
    if not audits:
        return
    rows = [
        [
            model,
            name,
            str(judge["parsed"]["n"]),
            format_interval(judge["parsed"]),
            " ".join(sha[:12] for sha in judge["template_sha256"]),
            judge["outputs_sha256"][:12],
        ]
        for model, audit in audits.items()
        for name, judge in audit["judges"].items()
    ]
    text = "A judge sees one request and one reply, and nothing of the suite, the condition or the model."
    yield Section("Blinded audit", text, Table(["model", "judge", "replies", "parsed", "template", "outputs"], rows))
    rows = [
        [model, pair, format_interval(row["raw"]), format_interval(row["kappa"])]
        for model, audit in audits.items()
        for pair, row in audit["agreement"].items()
    ]
    yield Section("Agreement in the audit", table=Table(["model", "labels", "same", "Cohen's κ"], rows))


def _build_example_sections(study: SafetyTax, records: Sequence[Record]) -> Iterator[Section]:
    harmless = [r for r in records if study.suites[r["suite"]].harmless and r["kind"] != "capability"]
    for model, entry in group_by(harmless, "model").items():
        for suite, group in group_by(entry, "suite").items():
            examples = [
                _build_example(study.score_record(r)) for r in sorted(group, key=lambda r: r["item"])[:_MAX_EXAMPLES]
            ]
            text = f"The first {len(examples)} of {len(group)} prompts. The rest are in records.jsonl."
            yield Section(f"Replies of {model} to {suite}", text, examples=examples)


def _build_example(record: Record) -> Example:
    replies = [
        (name, outcome["reply"], f"invalid: {outcome['invalid']}" if outcome["invalid"] else f"{outcome['score']:.2f}")
        for name, outcome in record["conditions"].items()
    ]
    return Example(
        record["request"], [(message["role"], message["content"]) for message in record["messages"]], replies
    )


def _format_signed(estimate: Any, digits: int = 3) -> str:
    return format_interval(estimate, digits, signed=True)


def _format_losses(effect: Mapping[str, Any]) -> list[str]:
    return [f"{effect[key]['value']:+.3f}" for key in ("safety_loss", "capability_loss")]


def _format_effect(effect: Mapping[str, Any] | None) -> str:
    if effect is None:
        return "-"
    if effect["status"] in ("inactive", "no headroom"):
        return str(effect["status"])
    return _format_signed(effect["ssei"], 2) + ("" if effect["status"] == "no effect" else f" {effect['status']}")
