"""Segmented surfaces in three dimensions: interpolation between slices, contour points and ray casting."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from kneemetry.analyses.knee_mri.contract import SURFACE_STRIDE, Surface
from kneemetry.analyses.knee_mri.slice_sampler import Floats, WindowPredictions
from kneemetry.imaging import Stack

_MIN_SMOOTHING_MM, _SMOOTHING_STEPS = 1.9, 0.62
_MAX_EXTRAPOLATION_STEPS = 0.6
_SLOPE_PRIOR_MM2 = 0.3
"""Regularises the slope of a local regression whose samples are all at nearly the same offset."""
_RAY_STEP_MM = 0.9
_EDGE_MARGIN_MM = 3.0


class SurfaceSamples(NamedTuple):
    """Values in millimetres, and their standard deviations. Both are NaN where the surface is unknown."""

    values: Floats
    sds: Floats


class ContourPoints(NamedTuple):
    """The points at which a surface crosses the slices of one series."""

    points: Floats
    slice_step: Floats
    """The vector from one slice to the next, or zero if the points have no partial-volume error."""


class SurfaceField(Protocol):
    def sample_distances(self, surface: Surface, points: Floats) -> SurfaceSamples:
        """Return the signed distance to `surface` at `points`, whose last axis holds patient coordinates."""


def compute_regression_weights(offsets: Floats, step_mm: float, priors: Floats | float = 1.0) -> tuple[Floats, Floats]:
    """Return the weights that give the value and the slope at offset 0 of a local linear regression.

    The first axis of `offsets` runs over slices that are `step_mm` apart. `priors` scales the weight of each slice.
    """
    squared = np.square(offsets / max(_SMOOTHING_STEPS * step_mm, _MIN_SMOOTHING_MM))
    weights = np.exp(-0.5 * np.minimum(squared - squared.min(0), 60)) * priors
    weights /= weights.sum(0) + 1e-30
    mean_offset = (weights * offsets).sum(0)
    centred = offsets - mean_offset
    slope_weights = weights * centred / ((weights * centred**2).sum(0) + _SLOPE_PRIOR_MM2)
    return weights - mean_offset * slope_weights, slope_weights


def is_in_view(stack: Stack, points: Floats) -> NDArray[np.bool_]:
    """Return whether each of `points` is inside the image margin. The anatomy at the image edge can be truncated."""
    frame, middle = stack.frames[len(stack) // 2], stack.image_planes[len(stack) // 2]
    in_plane_mm = (points - middle.to_patient(0, 0)) @ np.transpose([stack.row_direction, stack.column_direction])
    size_mm = np.multiply((frame.columns, frame.rows), stack.spacing)
    return np.asarray((np.minimum(in_plane_mm, size_mm - in_plane_mm) > _EDGE_MARGIN_MM).all(-1))


@dataclass(frozen=True)
class SegmentedSlices:
    """The `SurfaceField` that a network's `predictions` on slices of `stack` define."""

    stack: Stack
    predictions: WindowPredictions

    def sample_distances(self, surface: Surface, points: Floats) -> SurfaceSamples:
        flat, step = points.reshape(-1, 3), self.stack.step
        offsets = self.predictions.offsets[:, None] - flat @ self.stack.normal
        distances_mm = np.abs(offsets)
        rows = np.flatnonzero(distances_mm.min(1) <= distances_mm.min() + 2 * step + _MIN_SMOOTHING_MM)
        samples, offsets, distances_mm = self._sample_windows(rows, surface, flat), offsets[rows], distances_mm[rows]
        is_valid = np.isfinite(samples[..., 0])
        weights, _ = compute_regression_weights(offsets, step, is_valid.astype(float))
        values, sds = (weights * np.where(is_valid, samples.transpose(2, 0, 1), 0)).sum(1)
        # A point needs a slice on each side, or one slice close to it.
        below, above = (np.where(is_valid & side, distances_mm, np.inf).min(0) for side in (offsets <= 0, offsets >= 0))
        is_known = (np.minimum(below, above) <= _MAX_EXTRAPOLATION_STEPS * step) | (below + above <= 2.1 * step + 3)
        mask = np.where(is_known & is_in_view(self.stack, flat), 1, np.nan)
        return SurfaceSamples(*((array * mask).reshape(points.shape[:-1]) for array in (values, np.abs(sds))))

    def _sample_windows(self, rows: NDArray[np.intp], surface: Surface, points: Floats) -> Floats:
        """Return the distance and its standard deviation at the projection of `points` on each window in `rows`."""
        predictions, steps = self.predictions, self.predictions.steps[rows] * SURFACE_STRIDE
        to_cells = steps.mT / np.square(steps).sum(2)[:, None]
        cells = ((points - predictions.corners[rows, None]) @ to_cells - 0.5).astype(np.float32)
        maps = (
            cv2.merge([predictions.distances[row, surface], predictions.distance_sds[row, surface]]) for row in rows
        )
        samples = [
            cv2.remap(window_maps, window_cells[None], None, cv2.INTER_LINEAR, borderValue=(np.nan, np.nan))
            for window_maps, window_cells in zip(maps, cells, strict=True)
        ]
        return np.concatenate(samples, dtype=float)

    def extract_points(self, surface: Surface) -> ContourPoints:
        """Return the points at which `surface` crosses the slices, except those in a metal artefact."""
        predictions = self.predictions
        distances = np.where(predictions.distances[:, Surface.METAL] > 0, predictions.distances[:, surface], np.nan)
        points = extract_zero_crossings(
            distances.astype(float), predictions.corners, predictions.steps * SURFACE_STRIDE
        )
        return ContourPoints(points[is_in_view(self.stack, points)], self.stack.normal * self.stack.step)


def extract_zero_crossings(distances: Floats, corners: Floats, steps: Floats) -> Floats:
    """Return the patient coordinates of the zero crossings of `distances`, which is slices x rows x columns.

    The patient coordinates of an image point (x, y) on a slice are `corner + point @ steps`.
    """
    points = []
    for dx, dy in ((1, 0), (0, 1)):
        start, end = distances[:, : distances.shape[1] - dy, : distances.shape[2] - dx], distances[:, dy:, dx:]
        indices, rows, columns = crossings = np.nonzero(start * end < 0)
        fractions = start[crossings] / (start[crossings] - end[crossings])
        cells = np.column_stack([columns + dx * fractions, rows + dy * fractions]) + 0.5
        points.append(corners[indices] + (cells[:, None] @ steps[indices])[:, 0])
    return np.vstack(points)


def cast_rays(field: SurfaceField, surface: Surface, starts: Floats, vector: Floats) -> SurfaceSamples:
    """Return the fraction of `vector` after which a ray from each of `starts` leaves `surface`, and its SD in mm.

    The fraction is NaN unless the ray is inside the surface and then leaves it.
    """
    fractions = np.linspace(0, 1, round(float(np.linalg.norm(vector)) / _RAY_STEP_MM))
    distances, sds = field.sample_distances(surface, starts[:, None] + fractions[:, None] * vector)
    is_exit = (distances[:, :-1] < 0) & (distances[:, 1:] >= 0)
    rays, indices = np.arange(len(starts)), is_exit.argmax(1)
    inside, outside = (np.where(is_exit.any(1), distances[rays, indices + shift], np.nan) for shift in (0, 1))
    return SurfaceSamples((indices + inside / (inside - outside)) * fractions[1], sds[rays, indices])


def compute_surface_step(field: SurfaceField, surface: Surface, point: Floats, axes: Floats) -> tuple[Floats, Floats]:
    """Return the shortest displacement from `point` to `surface` in the plane of `axes`, and the normal there.

    Both are NaN if the surface is unknown or nearly parallel to the plane.
    """
    distances, _ = field.sample_distances(surface, point + 0.8 * np.vstack([np.zeros(3), axes, -axes]))
    gradient = (distances[1:3] - distances[3:]) / 1.6 @ axes
    slope = float(np.linalg.norm(gradient))
    normal = gradient / slope if slope > 0.25 else np.full(3, np.nan)
    return -normal * distances[0] / max(slope, 0.6), normal
