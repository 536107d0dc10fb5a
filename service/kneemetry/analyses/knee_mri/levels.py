"""The levels at which landmarks are measured, and the refiner's slices around them."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from kneemetry.analyses.knee_mri.contract import (
    CHANNELS,
    LONGEST_PATELLA,
    REFINER_INPUT,
    WIDEST_PATELLA,
    LandmarkGroup,
    SliceClass,
)
from kneemetry.analyses.knee_mri.localization import CoarseLocalization
from kneemetry.analyses.knee_mri.slice_sampler import Floats, SliceWindow, WindowPredictions
from kneemetry.analyses.knee_mri.surfaces import SegmentedSlices
from kneemetry.imaging import Lps

VOTED_LEVEL_SD_MM = 1.4
# The x and y shift in mm, the rotation in degrees and the zoom of consecutive windows. They decorrelate the errors.
_WINDOW_TRANSFORMS = ((2.6, 1.9, 3.0, 1.04), (0.0, 0.0, 0.0, 1.0), (-2.3, -2.1, -3.0, 0.96))
_TYPICAL_ROTATION_DEGREES = {SliceClass.AXIAL: 0.0, SliceClass.SAGITTAL: 5.0}
"""The rotation of the femur in the refiner's training images. A knee lies slightly flexed in the scanner."""
_MIN_STRIDE_MM = 2.5
_GRADIENT_STEP_MM, _MAX_LEVEL_SHIFT_MM, _MIN_RELIABILITY = 5.0, 3.0, 0.3
_SPAN_ENDPOINTS = {WIDEST_PATELLA: ("PL", "PM"), LONGEST_PATELLA: ("P1", "P4")}


class RefinementRegion(NamedTuple):
    """The slices through `points`, and those within `margin_steps` slice steps beyond them."""

    points: Floats
    margin_steps: float = 1.3


def refine_regions(
    localization: CoarseLocalization, x_axis: Lps, regions: Sequence[RefinementRegion]
) -> list[SegmentedSlices]:
    """Run the refiner on the slices of each of `regions`, in windows that follow `x_axis` of the measured plane."""
    sampler = localization.sampler
    dx, dy = sampler.compute_axes(localization.mirrored) @ x_axis
    degrees = math.degrees(math.atan2(dy, dx)) - _TYPICAL_ROTATION_DEGREES[localization.slice_class]
    windows = [_build_windows(localization, degrees, region) for region in regions]
    return [SegmentedSlices(sampler.stack, rows) for rows in sampler.predict_groups(REFINER_INPUT, windows)]


def _build_windows(localization: CoarseLocalization, degrees: float, region: RefinementRegion) -> list[SliceWindow]:
    sampler, (points, margin_steps) = localization.sampler, region
    offsets, targets = sampler.stack.offsets, points @ sampler.stack.normal
    distances = np.maximum(targets.min() - offsets, offsets - targets.max())
    margin_mm = max(margin_steps * max(sampler.stack.step, _MIN_STRIDE_MM), distances.min())
    mirrored = localization.mirrored
    return [
        SliceWindow(index, points.mean(0) + (x, y) @ sampler.compute_axes(mirrored), mirrored, degrees + rotation, zoom)
        for index, (x, y, rotation, zoom) in zip(
            np.flatnonzero(distances <= margin_mm).tolist(), cycle(_WINDOW_TRANSFORMS)
        )
    ]


def move_to_level(points: Floats, level: Lps, normal: Lps) -> Floats:
    """Return the projection of `points` on the plane through `level` with the unit vector `normal`."""
    return np.asarray(points - np.multiply.outer((points - level) @ normal, normal))


def vote_for_level(
    localization: CoarseLocalization, group: LandmarkGroup, slices: SegmentedSlices | None = None
) -> Lps:
    """Return a point on the last level of `group`, from the votes of the coarse network and of any refined `slices`."""
    normal, centre = localization.sampler.stack.normal, localization.estimate_landmarks(group).mean(0)
    offset = localization.estimate_level_offset(group.levels[-1], slices.predictions if slices else None)
    if slices and group in _SPAN_ENDPOINTS:
        offset += _compute_level_shift(_SPAN_ENDPOINTS[group], slices.predictions, offset)
    return move_to_level(centre, offset * normal, normal)


def _compute_level_shift(endpoints: Sequence[str], predictions: WindowPredictions, level_offset: float) -> float:
    """Return the shift of `level_offset`, in millimetres, toward the slice where `endpoints` are farthest apart.

    Level voting alone assumes a typical patellar shape.
    """
    start, end = (CHANNELS[name] for name in endpoints)
    is_reliable = ((predictions.visibilities * predictions.masses)[:, [start, end]] > _MIN_RELIABILITY).all(1)
    if is_reliable.sum() < 2:
        return 0.0
    spans = np.linalg.norm(predictions.points[is_reliable, start] - predictions.points[is_reliable, end], axis=1)
    slope = np.polyfit(predictions.offsets[is_reliable] - level_offset, spans, min(len(spans) - 1, 2))[-2]
    return float(np.clip(_GRADIENT_STEP_MM * slope, -_MAX_LEVEL_SHIFT_MM, _MAX_LEVEL_SHIFT_MM))
