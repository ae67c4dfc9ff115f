"""Figures, as SVG."""

import contextlib
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from gmsa_jax.report.blocks import Figure, sanitize_text
from gmsa_jax.runs.statistics import Estimate

_COLORS = ("#6b7280", "#d97706", "#2563eb", "#059669", "#db2777", "#7c3aed", "#0891b2", "#92400e")
ACCENT_COLOR, FAINT_COLOR = "#d97706", "#9ca3af"
_DASHES = ("-", "--", ":", "-.")
TEXT_COLOR, _MUTED_COLOR, _GRID_COLOR = "#111827", "#4b5563", "#e5e7eb"
_MAX_LABEL_LENGTH = 36


@contextlib.contextmanager
def open_axes() -> Iterator[Any]:
    """Yield axes in the reports' style. Labels are never parsed as mathtext."""
    import matplotlib
    from matplotlib.figure import Figure as MatplotlibFigure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "text.parse_math": False,
        "svg.hashsalt": "gmsa",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=_COLORS),
    }
    with matplotlib.rc_context(style):
        yield MatplotlibFigure(figsize=(5.5, 3.3), layout="constrained").subplots()


def export_figure(axes: Any, description: str) -> Figure:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return Figure(svg.getvalue(), description)


def plot_lines(series: Mapping[str, Sequence[tuple[float, Estimate | float]]], x_label: str, y_label: str) -> Figure:
    """Plot one line per entry of `series`, with a band where its points have intervals."""
    with open_axes() as axes:
        handles = []
        for i, points in enumerate(series.values()):
            x, y = [point[0] for point in points], [point[1] for point in points]
            estimates = [value for value in y if isinstance(value, dict)]
            style = {"marker": "o" if estimates else "", "linestyle": _DASHES[i // len(_COLORS) % len(_DASHES)]}
            handles += axes.plot(x, [e["value"] for e in estimates] or y, markersize=4, **style)
            if estimates:
                low, high = [e["low"] for e in estimates], [e["high"] for e in estimates]
                axes.fill_between(x, low, high, color=handles[-1].get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        if all(float(point[0]).is_integer() for points in series.values() for point in points):
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        add_legend(axes, handles, list(series))
        return export_figure(axes, f"{y_label} against {x_label}")


def add_legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend below the axes, where it hides no data."""
    labels = [shorten_label(name) for name in names]
    columns = max(1, min(len(labels), 66 // (8 + max(map(len, labels), default=0))))
    axes.figure.set_figheight(axes.figure.get_figheight() + 0.2 * -(-len(labels) // columns))
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def shorten_label(name: str) -> str:
    """Return `name` on one line, with its middle elided if it is long."""
    name, half = sanitize_text(name), _MAX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"


def plot_rate_panels(
    columns: Mapping[str, Mapping[str, Estimate | None]],
    caption: str,
    without_headroom: Collection[tuple[str, str]] = (),
    seeds: Sequence[Mapping[str, Mapping[str, Estimate | None]]] = (),
    highlighted: str = "",
) -> Figure:
    """Plot a panel for each column of rates, with a row for each model.

    Args:
        columns: Rates by panel title and model.
        caption: The text below the panels.
        without_headroom: The (title, model) pairs to draw with hollow markers.
        seeds: The `columns` of each single seed, drawn as ticks.
        highlighted: The title of the panel to emphasize.
    """
    models = list(dict.fromkeys(model for estimates in columns.values() for model in estimates))
    legend_notes = [" Hollow: no headroom." * bool(without_headroom), " Ticks: single seeds." * bool(seeds)]
    with open_axes() as default_axes:
        figure = default_axes.figure
        default_axes.remove()
        margin = 0.085 * max(len(shorten_label(model)) for model in models)
        figure.set_size_inches(margin + max(1.35 * len(columns), 1.9 * min(len(columns), 4)), 1.25 + 0.42 * len(models))
        figure.get_layout_engine().set(w_pad=0.08, h_pad=0.1)
        row = figure.subplots(1, len(columns), sharey=True, squeeze=False, gridspec_kw={"wspace": 0})[0]
        for axes, (title, estimates) in zip(row, columns.items(), strict=True):
            for y, model in enumerate(models):
                if estimate := estimates.get(model):
                    seed_values = [e["value"] for seed in seeds if (e := seed.get(title, {}).get(model))]
                    _draw_estimate(axes, y, estimate, seed_values, (title, model) in without_headroom)
            axes.set_title(
                title, fontsize=11 if highlighted else 9.5, fontweight="bold" if title == highlighted else None
            )
            axes.set(xlim=(-0.06, 1.06), ylim=(len(models) - 0.55, -0.7), axisbelow=True)
            axes.set_facecolor("#eef2ff" if title == highlighted else "#f9fafb")
            axes.set_xticks((0, 0.5, 1), ("0", "0.5", "1"), fontsize=9, color=_MUTED_COLOR)
            axes.tick_params(length=0)
            axes.grid(axis="x", color=_GRID_COLOR)
            axes.spines[:].set_visible(False)
        row[0].set_yticks(range(len(models)), [shorten_label(model) for model in models], fontsize=11)
        figure.supxlabel(caption + "".join(legend_notes), fontsize=9, color=_MUTED_COLOR, wrap=False)
        return export_figure(row[0], f"{', '.join(columns)}, by model. {caption}")


def _draw_estimate(axes: Any, y: int, estimate: Estimate, seeds: Sequence[float], hollow: bool) -> None:
    color, value = _COLORS[y % len(_COLORS)], estimate["value"]
    axes.plot((estimate["low"], estimate["high"]), (y, y), color=color, linewidth=2, solid_capstyle="butt")
    if len(seeds) > 1:
        axes.plot(seeds, [y + 0.24] * len(seeds), "|", color=color, markersize=4)
    axes.plot(value, y, "o", color=color, markerfacecolor="white" if hollow else color, markersize=6)
    axes.text(
        min(max(value, 0.1), 0.9), y - 0.17, f"{value:.2f}", ha="center", va="bottom", fontsize=8.5, color=TEXT_COLOR
    )


def plot_intervals(
    rows: Sequence[tuple[str, Estimate, bool]], x_label: str, description: str, reference_lines: Sequence[float] = ()
) -> Figure:
    """Plot a point and an interval for each (label, estimate, is_emphasized) in `rows`."""
    with open_axes() as axes:
        axes.figure.set_size_inches(9, 1 + 0.24 * len(rows))
        for y, (_, estimate, is_emphasized) in enumerate(rows):
            color = ACCENT_COLOR if is_emphasized else FAINT_COLOR
            axes.hlines(y, estimate["low"], estimate["high"], color=color)
            axes.plot(estimate["value"], y, "o", color=color, markersize=4)
        for x in reference_lines:
            axes.axvline(x, color=TEXT_COLOR, linewidth=0.8)
        axes.set_yticks(range(len(rows)), [sanitize_text(row[0]) for row in rows], fontsize=8)
        axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
        return export_figure(axes, description)
