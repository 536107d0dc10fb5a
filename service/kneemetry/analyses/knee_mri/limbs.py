"""Detection of the limbs in a series: one limb, two limbs in one stack, or one stack for each limb."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kneemetry.analyses.knee_mri.slice_sampler import Floats
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Lps, Stack
from kneemetry.measurements import Side

_GRID_MM, _STRIP_MM = 4.0, 8.0
_MIN_LIMB_WIDTH_MM, _MIN_LIMB_SEPARATION_MM = 72.0, 85.0
_MAX_GAP_DEPTH_RATIO = 0.6
"""Maximum anteroposterior tissue depth between two limbs, relative to the depth of the smaller limb."""


@dataclass(frozen=True)
class Limb:
    """The slices of `stack` that contain one limb, and the centroid of its tissue."""

    stack: Stack
    slice_indices: NDArray[np.intp]
    centre: Lps
    side: Side | None = None
    """Derived from the position of the limb if the series contains both limbs."""


def find_limbs(stacks: Sequence[Stack]) -> list[Limb]:
    """Return the limbs in `stacks`, ordered from the patient's right to left."""
    limbs = sorted((limb for stack in stacks for limb in _split_stack(stack)), key=lambda limb: float(limb.centre[0]))
    if len(limbs) == 2 and limbs[1].centre[0] - limbs[0].centre[0] > _MIN_LIMB_SEPARATION_MM:
        return [replace(limbs[0], side=Side.RIGHT), replace(limbs[1], side=Side.LEFT)]
    return limbs


def _split_stack(stack: Stack) -> list[Limb]:
    points, slice_indices = _sample_tissue(stack)
    split_x = _find_split_x(points)
    masks = [np.full(len(points), True)] if split_x is None else [points[:, 0] < split_x, points[:, 0] > split_x]
    return [Limb(stack, np.unique(slice_indices[mask]), points[mask].mean(0)) for mask in masks]


def _find_split_x(points: Floats) -> float | None:
    """Return the x coordinate of the gap between two limbs in `points`, or None if there is no gap.

    The total width is not sufficient to distinguish two limbs from one large limb.
    """
    x, y, _ = points.T
    low, high = np.percentile(x, (0.5, 99.5))
    if high - low <= 2 * _MIN_LIMB_WIDTH_MM:
        return None
    candidates = np.arange(low, high, _STRIP_MM / 2)
    strips = (y[np.abs(x - candidate) < _STRIP_MM / 2] for candidate in candidates)
    depths = np.array([np.ptp(np.percentile(strip, (2, 98))) if len(strip) else 0 for strip in strips])
    neighbour_depths = np.minimum(np.maximum.accumulate(depths), np.maximum.accumulate(depths[::-1])[::-1])
    is_interior = np.minimum(candidates - low, high - candidates) > _MIN_LIMB_WIDTH_MM
    is_gap = (depths < _MAX_GAP_DEPTH_RATIO * neighbour_depths) & is_interior
    return float(candidates[is_gap].mean()) if is_gap.any() else None


def _sample_tissue(stack: Stack) -> tuple[Floats, NDArray[np.intp]]:
    """Return the patient coordinates and the slice indices of the points on a coarse grid that are not air."""
    step_x, step_y = (max(1, round(_GRID_MM / spacing)) for spacing in stack.spacing)
    grid = np.stack([frame.get_pixels()[::step_y, ::step_x].copy() for frame in stack.frames])
    air_intensity, peak_intensity = np.percentile(grid, (5, 99))
    slice_indices, rows, columns = np.nonzero(grid > air_intensity + 0.12 * (peak_intensity - air_intensity))
    if not len(slice_indices):
        raise UnsuitableError("The images are blank.")
    x_mm, y_mm = columns * step_x * stack.spacing.x, rows * step_y * stack.spacing.y
    in_plane_offsets = np.outer(x_mm, stack.row_direction) + np.outer(y_mm, stack.column_direction)
    origins = np.array([image_plane.position for image_plane in stack.image_planes])
    return origins[slice_indices] + in_plane_offsets, slice_indices
