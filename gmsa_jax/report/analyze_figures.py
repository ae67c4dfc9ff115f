"""The figures that only analysis reports use."""

from collections.abc import Mapping, Sequence

import numpy as np

from gmsa_jax.report.blocks import Figure
from gmsa_jax.report.plots import add_legend, export_figure, open_axes
from gmsa_jax.runs.statistics import Estimate


def plot_heat_map(
    values: Sequence[Sequence[float]], x: Sequence[int], y: Sequence[int], labels: Sequence[str]
) -> Figure:
    """Plot values[y][x]. `labels` name x, y and the colour scale, which is centred on 0 if any value is negative."""
    array = np.asarray(values)
    limit = float(np.abs(array).max()) or 1.0
    color_options = {"cmap": "RdBu", "vmin": -limit} if array.min() < 0 else {"cmap": "Blues", "vmin": 0}
    with open_axes() as axes:
        mesh = axes.pcolormesh(x, y, array, shading="nearest", vmax=limit, rasterized=True, **color_options)
        axes.figure.colorbar(mesh, label=labels[2])
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.locator_params(integer=True)
        return export_figure(axes, f"{labels[2]} by {labels[0]} and {labels[1]}")


def plot_log_lines(series: Mapping[str, Sequence[tuple[float, Estimate]]], x_label: str, y_label: str) -> Figure:
    """Plot points with their intervals on logarithmic axes, where a power law is a straight line."""
    with open_axes() as axes:
        for points in series.values():
            x = [point[0] for point in points]
            value, low, high = np.array([[e["value"], e["low"], e["high"]] for _, e in points]).T
            axes.errorbar(x, value, np.abs([value - low, high - value]), marker="o", capsize=3)
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):  # The default labels use mathtext, which the style disables.
            axis.set_major_locator(type(axis.get_major_locator())(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        add_legend(axes, axes.containers, list(series))
        return export_figure(axes, f"{y_label} against {x_label}")
