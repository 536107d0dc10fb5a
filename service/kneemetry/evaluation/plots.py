"""Bland-Altman plots and box plots."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kneemetry.evaluation.statistics import ReportedValues, ValuePair, compute_agreement

_MAX_COLUMNS = 5
_LINEAR_THRESHOLD_MM = 5
"""The axis is logarithmic above this error, so that one outlier does not compress the boxes."""
_DATA_COLOR, _LINE_COLOR = "#1f6fb2", "0.25"


def plot_bland_altman(
    comparisons: Mapping[str, Sequence[ValuePair]], reference: str, unit: str | None = None
) -> Figure:
    """Return a figure with one Bland-Altman panel for each item of `comparisons`.

    With `unit`, the panels share the y-axis. Without it, each key of `comparisons` should include its unit.
    """
    columns = min(len(comparisons), _MAX_COLUMNS if unit else _MAX_COLUMNS - 1)
    rows = math.ceil(len(comparisons) / columns)
    figure = Figure((max(3.0 * columns, 6), 2.4 * rows + 0.8), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=bool(unit), squeeze=False).ravel()
    for axes, (name, pairs) in zip(panels, comparisons.items(), strict=False):
        _draw_panel(axes, name, pairs)
    for axes in panels[len(comparisons) :]:
        axes.remove()
    suffix = f" ({unit})" if unit else ""
    figure.supxlabel(f"Mean of the model and {reference}{suffix}", fontsize=10)
    figure.supylabel(f"Model minus {reference}{suffix}", fontsize=10)
    return figure


def _draw_panel(axes: Axes, name: str, pairs: Sequence[ValuePair]) -> None:
    """Draw the differences of the reported `pairs`, their mean and their 95% limits of agreement."""
    (reference, predicted, _), agreement_stats = ReportedValues.from_pairs(pairs), compute_agreement(pairs)
    axes.scatter((predicted + reference) / 2, predicted - reference, s=14, alpha=0.6, linewidths=0, color=_DATA_COLOR)
    axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    title = f"{name}, n = {len(predicted)}"
    if agreement_stats.bias and agreement_stats.limits:
        (low, high), mean = agreement_stats.limits, agreement_stats.bias.value
        for level, style in ((low, "--"), (mean, "-"), (high, "--")):
            axes.axhline(level, color=_LINE_COLOR, linestyle=style, linewidth=0.8)
        title += f"\n{mean:+.2f} ({low:+.2f} to {high:+.2f})"
    axes.set_title(title, fontsize=10)


def plot_error_boxes(errors_mm: Mapping[str, Sequence[float | None]]) -> Figure:
    """Return a box plot of each landmark's errors, with whiskers up to 1.5 times the interquartile range."""
    error_lists = [[error for error in errors if error is not None] for errors in errors_mm.values()]
    figure = Figure((max(0.7 * len(error_lists) + 1, 6), 3.4), layout="constrained")
    axes = figure.subplots()
    axes.boxplot(
        error_lists, tick_labels=list(errors_mm), medianprops={"color": _DATA_COLOR}, flierprops={"markersize": 3}
    )
    if (max_error := max((error for errors in error_lists for error in errors), default=0)) > 2 * _LINEAR_THRESHOLD_MM:
        axes.set_yscale("symlog", linthresh=_LINEAR_THRESHOLD_MM, linscale=2)
        ticks = [tick for tick in (0, 1, 2, 3, 4, 5, 10, 20, 50, 100, 500) if tick <= max_error]
        axes.set_yticks(ticks, list(map(str, ticks)))
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Distance from the reference (mm)")
    axes.grid(axis="y", color="0.9")
    return figure
