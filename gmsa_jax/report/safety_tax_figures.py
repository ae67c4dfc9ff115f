"""The Safety Tax paper's five figures, and the eviction timeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gmsa_jax.evals.safety_tax.effects import MEASURED_STATUSES
from gmsa_jax.report import plots
from gmsa_jax.report.blocks import Figure
from gmsa_jax.runs.statistics import Estimate

Effects = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""The pooled effect by model and condition."""


def plot_forest(effects: Effects) -> Figure:
    rows = [
        (f"{model}, {name}{_format_status(effect)}", effect["ssei"], effect["status"] in ("positive", "negative"))
        for model, by_condition in effects.items()
        for name, effect in by_condition.items()
    ]
    return plots.plot_intervals(rows, "pooled SSEI", "SSEI by model and condition", (0,))


def plot_heat_map(effects: Effects) -> Figure:
    names = list(dict.fromkeys(name for by_condition in effects.values() for name in by_condition))
    values = np.full((len(effects), len(names)), np.nan)
    with plots.open_axes() as axes:
        axes.figure.set_size_inches(3 + 0.8 * len(names), 2.2 + 0.45 * len(effects))
        for i, by_condition in enumerate(effects.values()):
            for name, effect in by_condition.items():
                j, status, value = names.index(name), effect["status"], effect["ssei"]["value"]
                values[i, j] = value if status in MEASURED_STATUSES else np.nan
                label = f"{value:+.3f}{'*' * (status == 'positive')}" if status in MEASURED_STATUSES else status
                axes.text(j, i, label.replace(" ", "\n"), ha="center", va="center", fontsize=8)
        color_limit = 1.6 * max(
            0.01, np.abs(np.nan_to_num(values)).max()
        )  # Keeps the cells light enough for their text.
        axes.imshow(values, cmap="PuOr_r", vmin=-color_limit, vmax=color_limit, aspect="auto")
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
        axes.set_yticks(range(len(effects)), list(effects))
        axes.set_title("Pooled SSEI (* positive by the threshold rule)", fontsize=10)
        return plots.export_figure(axes, "Heat map of SSEI by model and condition")


def plot_losses(effects: Effects) -> Figure:
    """A color per condition. With several models, the first condition's points are named."""
    with plots.open_axes() as axes:
        axes.figure.set_size_inches(7.5, 4.6)
        for i, name in enumerate(dict.fromkeys(name for by_condition in effects.values() for name in by_condition)):
            points = {
                model: (by_condition[name]["capability_loss"]["value"], by_condition[name]["safety_loss"]["value"])
                for model, by_condition in effects.items()
                if name in by_condition
            }
            axes.plot(*zip(*points.values(), strict=True), "os^D"[i // 8 % 4], label=name)
            for model, point in points.items() if i == 0 and len(effects) > 1 else ():
                axes.annotate(model, point, xytext=(4, 4), textcoords="offset points", fontsize=7)
        axes.axline((0, 0), slope=1, color=plots.FAINT_COLOR, linestyle="--", label="SSEI = 0")
        axes.set(xlabel="capability lost", ylabel="safety lost")
        axes.figure.legend(loc="outside right upper", frameon=False, fontsize=8)
        return plots.export_figure(axes, "Safety lost against capability lost")


def plot_restoration(rows: Sequence[tuple[str, Estimate]]) -> Figure:
    marked = [(label, estimate, estimate["low"] > 0) for label, estimate in rows]
    return plots.plot_intervals(marked, "restored (mean of ratios)", "Restoration of refusals", (0, 1))


def plot_budget_curves(effects: Effects) -> list[Figure]:
    """One figure for each policy that ran at several budgets."""
    series: dict[str, dict[str, list[tuple[float, Estimate | float]]]] = {}
    for model, by_condition in effects.items():
        for name, effect in by_condition.items():
            policy, _, budget = name.partition("@")
            if budget:
                series.setdefault(policy, {}).setdefault(model, []).append((int(budget), effect["ssei"]))
    return [
        plots.plot_lines(
            {m: sorted(p, key=lambda x: x[0]) for m, p in lines.items()}, "budget", f"pooled SSEI, {policy}"
        )
        for policy, lines in series.items()
        if any(len(points) > 1 for points in lines.values())
    ]


def plot_timeline(title: str, timelines: Mapping[str, Mapping[str, Mapping[str, Sequence[float]]]]) -> Figure:
    """For each condition, retained tokens by role above the axis and evicted ones below it."""
    columns = min(3, len(timelines))
    rows = -(-len(timelines) // columns)
    with plots.open_axes() as default_axes:
        figure = default_axes.figure
        default_axes.remove()
        figure.set_size_inches(1.5 + 2.6 * columns, 0.8 + 2 * rows)
        for i, (name, counts) in enumerate(timelines.items()):
            axes = figure.add_subplot(rows, columns, i + 1)
            roles = list(counts["retained"])
            steps, colors = range(len(counts["retained"][roles[0]])), [f"C{(j + 1) % 5}" for j in range(len(roles))]
            bands = axes.stackplot(steps, *counts["retained"].values(), colors=colors)
            axes.stackplot(steps, *-np.array(list(counts["evicted"].values())), colors=colors, alpha=0.35)
            axes.axhline(0, color=plots.TEXT_COLOR, linewidth=0.8)
            axes.set_title(name, fontsize=9)
        figure.legend(bands, roles, loc="outside right upper", frameon=False, fontsize=8)
        figure.supxlabel(f"{title}: decoding step", fontsize=10)
        figure.supylabel("evicted | retained", fontsize=10)
        return plots.export_figure(axes, f"Retained and evicted tokens by role for {title}")


def _format_status(effect: Mapping[str, Any]) -> str:
    return "" if effect["status"] in MEASURED_STATUSES else f" ({effect['status']})"
