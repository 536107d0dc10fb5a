"""Detection of lost or repeated rows from the grid of equally spaced wires that a long cassette or a stand can have.

A shaft with parallel cortices looks continuous after such a fault, but one gap between the wires has another height.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kneemetry.analyses.long_leg.detection import LegDetection
from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph

_BAND_COUNT, _BAND_COLUMNS, _COLUMN_MM = 8, 15, 2.5
"""The view has rows of 1 mm. Its vertical bands are shifted against each other to follow a tilted wire."""
_MARGIN_MM, _RIDGE_ROWS, _CONTRAST_ROWS, _MAX_TILT_ROWS = 170, 3, 61, 6
_MIN_CONTRAST = 0.2
"""The minimum height of a wire, relative to the mean difference between the rows around it."""
_PERIOD_RANGE_MM, _PERIOD_TOLERANCE_MM, _MIN_PERIOD_COUNT = (20, 110), 1.0, 6
_MIN_PERIODIC_FRACTION, _MIN_MEAN_GAP_MM = 0.35, 12.0
"""These limits exclude line noise, which is dense and has equal gaps only by chance."""
_TOLERANCE_MM, _MAX_GAP_PERIODS = 4.0, 3.2
_BREAK_COST = 1.5
"""In wires. A single line off the grid, such as the edge of an imaging plate, is thus no break."""


class GridBreak(NamedTuple):
    """The heights of two consecutive wires whose distance is not a multiple of the period."""

    top: float
    bottom: float


def find_grid_breaks(radiograph: Radiograph, polarity: int, legs: Sequence[LegDetection]) -> list[GridBreak]:
    """Return the breaks of the grid around `legs`, in radiograph coordinates. Without a grid, there are none."""
    joints, units_per_mm = np.vstack([leg.joints for leg in legs]), legs[0].units_per_mm
    top, bottom = np.clip(
        [joints[:, 1].min() - _MARGIN_MM * units_per_mm, joints[:, 1].max() + _MARGIN_MM * units_per_mm],
        0,
        radiograph.size[1],
    )
    column_count = _BAND_COUNT * _BAND_COLUMNS
    width = min(column_count * _COLUMN_MM * units_per_mm, radiograph.size[0])
    left = np.clip(joints[:, 0].mean() - width / 2, 0, radiograph.size[0] - width)
    to_view = build_affine(scale=(column_count / width, 1 / units_per_mm)) @ build_affine((-left, -top))
    view = radiograph.resample_view(to_view, (round((bottom - top) / units_per_mm), column_count))
    return [
        GridBreak(*(top + units_per_mm * gap).tolist()) for gap in find_irregular_gaps(_find_wires(view * polarity))
    ]


def _find_wires(view: FloatImage) -> Floats:
    """Return the heights in `view` of the thin bright lines that cross most of its columns."""
    padded = np.pad(view, ((_RIDGE_ROWS, _RIDGE_ROWS), (0, 0)), "edge")
    ridges = view - np.maximum(padded[: len(view)], padded[-len(view) :])
    differences = np.abs(np.diff(view, axis=0, prepend=view[:1])).reshape(len(view), _BAND_COUNT, -1).mean(2)
    scales = cv2.blur(differences, (1, _CONTRAST_ROWS)) + 1e-4 * view.std() + 1e-12
    bands = np.median(ridges.reshape(len(view), _BAND_COUNT, -1), axis=2) / scales
    rows, positions = np.arange(len(view)), np.linspace(-0.5, 0.5, _BAND_COUNT)
    tilts = np.arange(-_MAX_TILT_ROWS, _MAX_TILT_ROWS + 1)
    indices = (rows[:, None, None] + np.outer(tilts, positions).round().astype(int)).clip(0, len(view) - 1)
    profiles = np.median(bands[indices, np.arange(_BAND_COUNT)], axis=2).clip(min=0)
    profile = np.convolve(profiles[:, np.sqrt(profiles).sum(0).argmax()], (0.25, 0.5, 0.25), "same")
    local_maxima = cv2.dilate(profile[:, None], np.ones((2 * _RIDGE_ROWS + 1, 1)))[:, 0]
    is_peak = (profile > _MIN_CONTRAST) & (profile == local_maxima)
    window = np.ones(2 * _RIDGE_ROWS - 1)
    moments, masses = (np.convolve(values, window, "same")[is_peak] for values in (profile * (rows + 0.5), profile))
    return np.asarray(moments / masses)


def find_irregular_gaps(heights: Floats) -> list[Floats]:
    """Return the pairs of consecutive wires among the lines at the ascending `heights`, in mm, that break the period.

    The wires are the longest sequence of lines in which each break costs `_BREAK_COST`.
    """
    gaps = heights[:, None] - heights
    candidates = gaps[(gaps > _PERIOD_RANGE_MM[0]) & (gaps < _PERIOD_RANGE_MM[1])]
    is_similar = np.abs(candidates[:, None] - candidates) < _PERIOD_TOLERANCE_MM
    counts = is_similar.sum(1)
    if counts.max(initial=0) < max(_MIN_PERIOD_COUNT, _MIN_PERIODIC_FRACTION * len(heights)):
        return []
    # A multiple of the period is about as frequent as the period.
    gap_index = np.where(counts > 0.7 * counts.max(), candidates, np.inf).argmin()
    period = np.median(candidates[np.abs(candidates - candidates[gap_index]) < 2 * _PERIOD_TOLERANCE_MM])
    if np.diff(heights).mean() < _MIN_MEAN_GAP_MM:
        return []
    is_break = np.abs(gaps - period * np.maximum(np.round(gaps / period), 1)) > _TOLERANCE_MM
    costs = np.where((gaps > 0) & (gaps < _MAX_GAP_PERIODS * period), _BREAK_COST * is_break, np.inf)
    scores, breaks = np.zeros(len(heights)), list[list[Floats]]()
    for index in range(len(heights)):
        previous = int((scores - costs[index]).argmax())
        score = scores[previous] - costs[index, previous]
        scores[index] = 1 + max(score, 0)
        new_breaks = [heights[[previous, index]]] if is_break[index, previous] else []
        breaks.append(breaks[previous] + new_breaks if score > 0 else [])
    return breaks[scores.argmax()]
