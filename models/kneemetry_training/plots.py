"""Plots for the model cards."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from kneemetry.evaluation import plots
from kneemetry.evaluation.statistics import ValuePair


def save_bland_altman_plot(
    comparisons: Mapping[str, Sequence[ValuePair]], unit: str, reference: str, path: Path
) -> None:
    """Save Bland-Altman plots of `comparisons` to the image file `path`."""
    plots.plot_bland_altman(comparisons, reference, unit).savefig(path, dpi=90)
