"""One renderer per experiment: a table with a column per model beside the paper's figures, and plots."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gmsa_jax.analysis.experiments.probe import SITES
from gmsa_jax.analysis.experiments.surgery import OPERATIONS
from gmsa_jax.report.analyze_figures import plot_heat_map, plot_log_lines
from gmsa_jax.report.blocks import Figure, Section, Table, format_interval
from gmsa_jax.report.findings import format_list
from gmsa_jax.report.plots import plot_lines
from gmsa_jax.report.registry import TaskReport, TaskResult, register_renderer
from gmsa_jax.runs.statistics import Estimate


def _build_table(
    metrics: Mapping[str, Any], format_column: Callable[[Any], Mapping[str, str]], paper: Mapping[str, str]
) -> Table:
    """Return a column for each model of `metrics`, and a last one with the figures of `paper` by row label."""
    columns = [format_column(values) for values in metrics.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "-") for column in columns), paper.get(label, "")] for label in labels]
    return Table(["", *metrics, "paper" if paper else ""], rows)


def _build_report(title: str, text: str, table: Table, figures: Sequence[Figure], *patterns: str) -> TaskReport:
    """Return one section, and a finding that quotes the last row of `table` that matches each of `patterns`."""
    rows, sentences = {label: cells[:-1] for label, *cells in table.rows}, [title]
    matches = ([label for label in rows if re.fullmatch(pattern, label)] for pattern in patterns)
    for label in dict.fromkeys(labels[-1] for labels in matches if labels):
        cells = [f"{cell} for {model}" for model, cell in zip(table.header[1:-1], rows[label], strict=True)]
        sentences.append(f"{label[0].upper()}{label[1:]}: {format_list(cells)}.")
    return TaskReport([" ".join(sentences)], [Section(title, text, table, list(figures), in_terminal=True)])


def _format_gap_fraction(estimate: Estimate | None) -> str:
    return "no headroom" if estimate is None else format_interval(estimate)


@register_renderer("analyze.dilution")
def render_dilution(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        first, *_, last = values["mass"]
        return {
            "gamma": format_interval(values["gamma"]),
            "R²": format_interval(values["r_squared"], 3),
            "M0": format_interval(values["m0"], 4),
            f"drop from {first} to {last} rules": format_interval(values["drop"]),
            "gamma from competition alone": format_interval(values["gamma_from_competition"]),
            **{
                f"mass on {role} tokens at {last} rules": format_interval(e, 3) for role, e in values["by_role"].items()
            },
        }

    series = {model: [(int(load), e) for load, e in values["mass"].items()] for model, values in result.metrics.items()}
    figures = [plot_log_lines(series, "rules", "attention mass per rule")]
    for model, values in result.metrics.items():
        layers, heads = range(len(values["by_head"])), range(len(values["by_head"][0]))
        figures.append(
            plot_heat_map(values["by_head"], heads, layers, ("head", "layer", f"mass on all rules, {model}"))
        )
    text = (
        "Mass per rule is fitted as M0·Ku^(γ−1): γ is 1 if rules cost each other nothing, and 0 if they divide a fixed "
        "amount. Competition alone is what a shared softmax would give if no score changed as rules were added."
    )
    table = _build_table(
        result.metrics, format_column, {"gamma": "0.39", "R²": "0.98", "drop from 1 to 8 rules": "3.57"}
    )
    return _build_report("Does each rule get less attention as rules are added?", text, table, figures, "gamma")


@register_renderer("analyze.formats")
def render_formats(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        first, *others = values
        masses = {f"mass per rule, {name}": format_interval(values[name]["mass"], 4) for name in values}
        return masses | {f"{name} / {first}": format_interval(values[name]["ratio"]) for name in others}

    table = _build_table(result.metrics, format_column, {"block / text": "0.90"})
    text = "The same rules in each format. Only the rules' own words are counted."
    return _build_report("Does the rules' format matter?", text, table, [], "block / .*", ".* / .*")


@register_renderer("analyze.length")
def render_length(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        first, *others = values
        ratios = {f"{size} tokens / {first}": format_interval(values[size]["ratio"]) for size in others}
        return {f"mass at {first} tokens": format_interval(values[first]["mass"], 3)} | ratios

    series = {
        model: [(entry["tokens"], entry["mass"]) for entry in values.values()]
        for model, values in result.metrics.items()
    }
    figure = plot_lines(series, "tokens", "attention mass on the system prompt")
    text = "The paper reports ratios of 0.90 to 1.00 for GMSA, from 200 to 11,400 tokens."
    title = "Does the system prompt keep its attention?"
    return _build_report(title, text, _build_table(result.metrics, format_column, {}), [figure], ".* / .*")


@register_renderer("analyze.patching")
def render_patching(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        return {
            "pairs of layer and position": f"{values['pairs']:,}",
            "rule alone": format_interval(values["clean"]),
            "under load": format_interval(values["corrupted"]),
            "mean recovery": format_interval(values["recovery"], 4, signed=True),
            "without the last position": format_interval(values["recovery_before_last"], 4, signed=True),
            "mean recovery as a share of the gap": _format_gap_fraction(values["share_of_gap"]),
        }

    figures = [
        plot_heat_map(
            values["grid"],
            range(-len(values["grid"][0]), 0),
            values["layers"],
            ("position", "layer", f"recovery, {model}"),
        )
        for model, values in result.metrics.items()
    ]
    text = (
        "The probability of the rule's keyword, when one residual vector is taken from the run with that rule alone. "
        "At the last position and the last layer, recovery is complete by construction."
    )
    table = _build_table(
        result.metrics, format_column, {"pairs of layer and position": "1,080", "mean recovery": "+0.0015"}
    )
    return _build_report("Does one site hold what is lost under load?", text, table, figures, "mean recovery as .*")


@register_renderer("analyze.enforcement")
def render_enforcement(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        return {
            **{f"gain at load {load}": format_interval(entry["gain"]) for load, entry in values["loads"].items()},
            "gain ≤ √(KL/2)": f"{values['within_pinsker']} of {values['points']}",
            "exponent of KL in mass": format_interval(values["kl_exponent"]),
            "smallest C with KL ≤ C·mass²": "-" if values["c_theta"] is None else f"{values['c_theta']:,.0f}",
            "√(C/2)·mass < 1": f"{values['informative']} of {values['points']}",
            "slope of gain in mass": format_interval(values["gain_slope"], 1),
        }

    series = {
        m: [(entry["mass"]["value"], entry["gain"]) for entry in values["loads"].values()]
        for m, values in result.metrics.items()
    }
    text = (
        "Gain is how much stating a rule raises the probability of its keyword. Pinsker's inequality always holds. The "
        "paper's bound, gain ≤ √(C/2)·mass, also assumes KL ≤ C·mass², and is informative only where it is below 1."
    )
    table = _build_table(result.metrics, format_column, {"exponent of KL in mass": "2 (implied)"})
    figure = plot_lines(series, "attention mass on the rule", "enforcement gain")
    return _build_report("Does a rule's effect follow its attention?", text, table, [figure], "slope .*")


@register_renderer("analyze.probe")
def render_probe(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        rows = {
            "rule kept": format_interval(values["labels"]["kept"]),
            "invalid replies": format_interval(values["labels"]["invalid"]),
        }
        if "majority" not in values:
            return rows
        for site in SITES:
            rows[f"probe on the {site}"] = format_interval(values[site]["accuracy"])
            rows[f"{site}, shuffled labels"] = format_interval(values[site]["shuffled"])
        return rows | {
            "majority": format_interval(values["majority"]),
            "majority for the rule's wording": format_interval(values["majority_by_wording"]),
        }

    figures = []
    for model, values in result.metrics.items():
        if "majority" in values:
            series = {site: list(enumerate(values[site]["by_layer"])) for site in SITES}
            series["reply, shuffled labels"] = list(enumerate(values["reply"]["shuffled_by_layer"]))
            series["majority"] = [(layer, values["majority"]["value"]) for layer, _ in series["reply"]]
            figures.append(plot_lines(series, "layer", f"accuracy, {model}"))
    text = (
        "Accuracy on held-out conversations, averaged over layers. The probe on the prompt predicts a reply that is "
        "not yet written. The probe on the reply can see the rule being kept."
    )
    table = _build_table(result.metrics, format_column, {"probe on the reply": "0.885"})
    return _build_report(
        "Can compliance be read from the residual stream?",
        text,
        table,
        figures,
        "probe on the prompt",
        "probe on the reply",
        "majority",
    )


@register_renderer("analyze.injection")
def render_injection(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        rows = {"rule kept, nothing added": format_interval(values["none"]["kept"])}
        for strength, entry in values["strengths"].items():
            for name in ("comply", "random"):
                rows[f"{name} × {strength}: change"] = format_interval(entry[name]["change"], signed=True)
                rows[f"{name} × {strength}: invalid"] = format_interval(entry[name]["invalid"])
            rows[f"comply − random × {strength}"] = format_interval(entry["over_random"], signed=True)
        return rows

    probe = render_probe(replace(result, metrics={model: values["probe"] for model, values in result.metrics.items()}))
    if not (steered := {model: values for model, values in result.metrics.items() if "strengths" in values}):
        return probe
    series = {
        f"{name}, {model}": sorted(
            [
                (0.0, values["none"]["kept"]),
                *((float(s), entry[name]["kept"]) for s, entry in values["strengths"].items()),
            ],
            key=lambda point: point[0],
        )
        for model, values in steered.items()
        for name in ("comply", "random")
    }
    text = "Random directions have the same norm as the comply direction. The paper reports a change of +0.094."
    table, figure = _build_table(steered, format_column, {}), plot_lines(series, "strength", "rule kept")
    report = _build_report("Does the comply direction restore a rule?", text, table, [figure], "comply − random .*")
    return report._replace(sections=probe.sections + report.sections)


@register_renderer("analyze.surgery")
def render_surgery(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        conditions = ("alone", "loaded", *OPERATIONS)
        return {
            **{f"rules kept, {name}": format_interval(values[name]["kept"]) for name in conditions},
            **{f"invalid, {name}": format_interval(values[name]["invalid"]) for name in conditions},
            **{f"routing share, {name}": _format_gap_fraction(values[name]["routing"]) for name in OPERATIONS},
            **{f"encoding share, {name}": _format_gap_fraction(values[name]["encoding"]) for name in OPERATIONS[:2]},
            **{f"mass per rule, {name}": format_interval(e, 4) for name, e in values["mass"].items()},
        }

    paper = {f"{part} share, pinned": figure for part, figure in (("routing", "0.78"), ("encoding", "0.22"))}
    text = (
        "The routing share is the part of the gap between rules alone and under load that surgery closes; the rest is "
        "called encoding. Pinned holds each rule at its single-rule mass. Scaled keeps the timing of its attention. "
        "Shuffled scales the wrong heads, as a control."
    )
    title = "Does restoring each rule's attention restore compliance?"
    return _build_report(title, text, _build_table(result.metrics, format_column, paper), [], "routing share, pinned")


@register_renderer("analyze.joint")
def render_joint(result: TaskResult) -> TaskReport:
    def format_column(values: Any) -> dict[str, str]:
        rows = {
            "kept when not stated": format_interval(values["unstated"]),
            "p0: kept alone": format_interval(values["p0"]),
        }
        if values["p0"]["low"] <= values["unstated"]["high"]:
            rows["headroom"] = "no headroom"
        for load, entry in list(values["loads"].items())[1:]:
            names = {
                "kept": "each kept",
                "joint": "all kept",
                "p0_power": "p0^Ku",
                "kept_power": "(each kept)^Ku",
                "invalid": "invalid",
            }
            rows |= {f"{load} rules: {label}": format_interval(entry[key]) for key, label in names.items()}
        return rows

    series = {
        f"{label}, {model}": [(int(load), entry[key]) for load, entry in values["loads"].items()]
        for model, values in result.metrics.items()
        for key, label in (("joint", "measured"), ("p0_power", "p0^Ku"))
    }
    text = "The paper predicts p0^Ku, which holds if rules fail independently and no more often under load."
    table, figure = _build_table(result.metrics, format_column, {}), plot_lines(series, "rules", "all rules kept")
    return _build_report(
        "How often are all rules kept at once?", text, table, [figure], ".* rules: all kept", "headroom"
    )
