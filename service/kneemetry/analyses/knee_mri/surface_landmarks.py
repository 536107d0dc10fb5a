"""Landmarks that are defined on the segmented surfaces alone. The training code applies the same definitions to exact
surfaces. Coordinates are those of the bone templates: x lateral, y posterior and z superior, in millimetres."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kneemetry.analyses.knee_mri.bone_registration import BonePose
from kneemetry.analyses.knee_mri.contract import Surface
from kneemetry.analyses.knee_mri.slice_sampler import Floats
from kneemetry.analyses.knee_mri.surfaces import SurfaceField, cast_rays

SULCUS_HEIGHT_MM, CONDYLE_HEIGHT_MM, CORTEX_HEIGHTS_MM = 21.0, 21.0, (47.0, 68.0)
_MIN_SULCUS_CLEARANCE_MM = 2.2
_ANTERIOR_RAY_MM = (-10, -44)
_RIDGE_SEARCH_MM = np.arange(-5, 5.1, 0.5)
_RIDGE_PENALTY, _RIDGE_TEMPERATURE_MM = 0.08, 0.1
_MIN_CARTILAGE_MM, _HALF_SLICE_MM = 0.8, 1.5
_PATELLA_SEARCH_MM, _MIN_CORNER_DEPTH_MM, _GAP_THICKNESS_RATIO = 7.0, 2.0, 0.6
_PLATEAU_POINTS_MM = {"S3": (-20, -12), "S4": (-20, 18), "S5": (22, -2), "S6": (22, 18)}
"""The ends of the articular surfaces. In front of the lateral one, the bone falls away toward Gerdy's tubercle."""
SLOPE_PLANES_MM = (0, *sorted({x for x, _ in _PLATEAU_POINTS_MM.values()}))
_AXIS_DEPTHS_MM = {"S1": 22, "S2": 43}
_TIBIAL_CONDYLE_XS_MM, _CONDYLE_DEPTH_MM, _CRUCIATE_DEPTH_MM = {"C1": 20, "C2": -17}, 11.0, 8.0
_TENDON_EDGE_MM, _MIN_TENDON_WIDTH_MM = 0.6, 15.0
_MAX_CRUCIATE_DISTANCE_MM = 1.5
_BORDER_THRESHOLDS_MM, _MAX_BORDER_SPREAD_MM = np.array([0.3, 0, -0.3]), 5.0
"""The PCL's border is ambiguous if these changes of the distance threshold move it by more than the spread."""


class SurfacePoint(NamedTuple):
    """A point in patient coordinates, which is NaN if it was not found, and its error at one standard deviation."""

    point: Floats
    error: Floats


def _trace_surface(
    field: SurfaceField, surface: Surface, pose: BonePose, starts: ArrayLike, vector: ArrayLike
) -> tuple[Floats, Floats]:
    """Return the template points at which rays from `starts` along `vector` leave `surface`, and their SDs."""
    fractions, sds = cast_rays(field, surface, pose.to_patient(starts), pose.to_patient(vector) - pose.origin)
    return np.asarray(starts) + np.outer(fractions, np.asarray(vector)), sds


def trace_anterior_surface(
    field: SurfaceField, surface: Surface, pose: BonePose, x: ArrayLike, z: ArrayLike
) -> tuple[Floats, Floats]:
    """Return the template points on the front of the femur at `x` and `z`, and their SDs."""
    start_y, end_y = _ANTERIOR_RAY_MM
    starts = np.stack(np.broadcast_arrays(x, start_y, z), -1).reshape(-1, 3)
    return _trace_surface(field, surface, pose, starts, (0, end_y - start_y, 0))


def _select_extremum(points: Floats, scores: Floats, temperature_mm: float) -> Floats:
    """Return the point of the contour `points` at the soft maximum of `scores`, or NaN if much of it is unknown."""
    is_known = np.isfinite(scores)
    if is_known.mean() < 0.7:
        return np.full(3, np.nan)
    points, scores = points[is_known], scores[is_known]
    x = np.average(points[:, 0], weights=np.exp((scores - scores.max()) / temperature_mm))
    return np.array([np.interp(x, points[:, 0], coordinates) for coordinates in points.T])


def limit_sulcus_height(proximal_height: float) -> float:
    """Return the height of the sulcus level, which is lower than usual in a short trochlea."""
    return min(SULCUS_HEIGHT_MM, proximal_height - _MIN_SULCUS_CLEARANCE_MM)


def find_groove(field: SurfaceField, surface: Surface, pose: BonePose, xs: Floats, height: float) -> list[SurfacePoint]:
    """Return the lateral ridge, the floor and the medial ridge of `surface` at `height`, near their `xs`."""
    points, sds = trace_anterior_surface(field, surface, pose, xs[:, None] + _RIDGE_SEARCH_MM, height)
    penalties, groove = _RIDGE_PENALTY * _RIDGE_SEARCH_MM**2, []
    for sign, contour, contour_sds in zip((-1, 1, -1), points.reshape(3, -1, 3), sds.reshape(3, -1), strict=True):
        extremum = _select_extremum(contour, sign * contour[:, 1] - penalties, _RIDGE_TEMPERATURE_MM)
        sd = np.interp(extremum[0], contour[:, 0], contour_sds)
        groove.append(SurfacePoint(pose.to_patient(extremum), sd * pose.axes[1]))
    return groove


def find_covered_height(field: SurfaceField, pose: BonePose, xs: Floats, heights: tuple[float, float]) -> float:
    """Return the greatest height within `heights` at which cartilage covers both facets at `xs`, in a whole slice."""
    candidates, (lateral, floor, medial) = np.linspace(*heights, 12), xs
    facet_xs = floor + np.outer((lateral - floor, medial - floor), (0.4, 0.6, 0.8))
    points, _ = trace_anterior_surface(
        field, Surface.FEMORAL_CARTILAGE, pose, facet_xs, candidates[:, None, None] + _HALF_SLICE_MM
    )
    thicknesses, _ = field.sample_distances(Surface.FEMUR, pose.to_patient(np.nan_to_num(points)))
    is_covered = thicknesses.reshape(len(candidates), 2, -1).mean(2).min(1) > _MIN_CARTILAGE_MM
    return float(candidates[is_covered].max(initial=heights[0]))


def has_cartilage_gap(field: SurfaceField, top: Floats, bottom: Floats, posterior: Floats) -> bool:
    """Return whether the cartilage from `top` to `bottom` thins out at a lower corner of the patella, and then resumes.

    Below that corner is the apex, behind which fluid or fat can be taken for cartilage.
    """
    chord, ray = np.linspace((top + bottom) / 2, bottom, 30), 2 * _PATELLA_SEARCH_MM * posterior
    fractions, _ = cast_rays(field, Surface.PATELLA, chord - ray / 2, ray)
    depths = _PATELLA_SEARCH_MM * (2 * np.nan_to_num(fractions, nan=0.5) - 1)
    thicknesses = -field.sample_distances(Surface.PATELLAR_CARTILAGE, chord + np.outer(depths, posterior)).values
    distal_maxima = np.fmax.accumulate(thicknesses[::-1])[::-1]
    is_gap = (distal_maxima > _MIN_CARTILAGE_MM) & (thicknesses < _GAP_THICKNESS_RATIO * distal_maxima)
    return bool((is_gap & (depths > _MIN_CORNER_DEPTH_MM)).any())


def find_tendon_offset(field: SurfaceField, point: Floats, axes: Floats) -> float:
    """Return the offset of the middle of the patellar tendon from `point` along the first of the in-plane `axes`.

    Return 0 if the segmented tendon is too narrow to be complete.
    """
    step_mm = 0.5
    xs, ys = np.arange(-24, 24.1, step_mm), np.arange(-10.0, 14)
    distances, _ = field.sample_distances(
        Surface.PATELLAR_TENDON, point + xs[:, None, None] * axes[0] + ys[:, None] * axes[1]
    )
    coverage = np.nan_to_num(np.clip(1 - np.fmin.reduce(distances, 1) / _TENDON_EDGE_MM, 0, 1))
    return float(np.average(xs, weights=coverage)) if coverage.sum() * step_mm > _MIN_TENDON_WIDTH_MM else 0.0


def find_cortex_point(field: SurfaceField, pose: BonePose, x: float, height: float) -> SurfacePoint:
    """Return the point on the anterior femoral cortex at `x` and `height`."""
    points, sds = trace_anterior_surface(field, Surface.FEMUR, pose, x + np.array([-2, 0, 2]), height)
    return SurfacePoint(pose.to_patient(points.mean(0)), sds.mean() * pose.axes[1])


def find_bump(
    field: SurfaceField, pose: BonePose, x: float, heights: tuple[float, float], cortex: Floats
) -> SurfacePoint:
    """Return the point of the cartilage at `x` and within `heights` that is farthest in front of the line `cortex`."""
    points, sds = trace_anterior_surface(field, Surface.FEMORAL_CARTILAGE, pose, x, np.linspace(*heights, 16))
    (_, y0, z0), (_, y1, z1) = pose.to_template(cortex)
    prominences = y0 + (points[:, 2] - z0) * (y1 - y0) / (z1 - z0) - points[:, 1]
    peak = _select_extremum(points[:, ::-1], prominences, 0.2)[::-1]
    return SurfacePoint(pose.to_patient(peak), np.interp(peak[2], points[:, 2], sds) * pose.axes[1])


def find_slope_landmarks(field: SurfaceField, tibia: BonePose) -> Mapping[str, SurfacePoint]:
    """Return the ends of the medial and the lateral plateau, and two points of the axis of the proximal tibia."""
    landmarks, spread = {}, np.array([(dx, dy, 0) for dx in (-2, 2) for dy in (-2, 0, 2)])
    for name, (x, y) in _PLATEAU_POINTS_MM.items():
        points, sds = _trace_surface(field, Surface.TIBIA, tibia, spread + np.array([x, y, -15]), (0, 0, 22))
        landmarks[name] = SurfacePoint(tibia.to_patient(points.mean(0)), sds.mean() * tibia.axes[2])
    for name, depth in _AXIS_DEPTHS_MM.items():
        (front, front_slope, front_sd), (back, back_slope, back_sd) = (
            _fit_tibial_cortex(field, tibia, depth, length) for length in (-36, 42)
        )
        # The centre of the inscribed circle is equally far from both cortices.
        y = np.average([front, back], weights=1 / np.hypot(1, np.nan_to_num([front_slope, back_slope])))
        landmarks[name] = SurfacePoint(
            tibia.to_patient((0, y, -depth)), np.hypot(front_sd, back_sd) / 2 * tibia.axes[1]
        )
    return landmarks


def _fit_tibial_cortex(field: SurfaceField, tibia: BonePose, depth: float, ray_mm: float) -> tuple[float, float, float]:
    """Return the y, the slope and the SD of the cortex that a ray of `ray_mm` meets at `depth`, or NaN if unknown."""
    offsets = np.arange(-6, 7, 1.5)
    points, sds = _trace_surface(field, Surface.TIBIA, tibia, [(0, -4, z - depth) for z in offsets], (0, ray_mm, 0))
    if (is_known := np.isfinite(points[:, 1])).mean() < 0.5:
        return math.nan, math.nan, math.nan
    slope, y = np.polyfit(offsets[is_known], points[is_known, 1], 1)
    return y, slope, sds[is_known].mean()


def find_cruciate_landmarks(field: SurfaceField, tibia: BonePose) -> Mapping[str, SurfacePoint]:
    """Return the backs of the tibial condyles and the medial border of the PCL at its attachment."""
    landmarks = {}
    for name, x in _TIBIAL_CONDYLE_XS_MM.items():
        starts = [(x + dx, 8, -_CONDYLE_DEPTH_MM) for dx in range(-8, 9)]
        points, sds = _trace_surface(field, Surface.TIBIA, tibia, starts, (0, 32, 0))
        landmarks[name] = SurfacePoint(
            tibia.to_patient(_select_extremum(points, points[:, 1], 0.5)), sds[8] * tibia.axes[1]
        )
    xs, ys = np.arange(-20, 16, 0.5), np.arange(12.0, 38)
    grid = np.stack(np.broadcast_arrays(xs[:, None], ys, -_CRUCIATE_DEPTH_MM), -1)
    distances, sds = field.sample_distances(Surface.POSTERIOR_CRUCIATE, tibia.to_patient(grid))
    profile = distances.min(1)
    outer, index, inner = (profile[:, None] < max(0, profile.min() + 0.8) + _BORDER_THRESHOLDS_MM).argmax(0)
    is_seen = index > 0 and profile.min() < _MAX_CRUCIATE_DISTANCE_MM and xs[inner] - xs[outer] <= _MAX_BORDER_SPREAD_MM
    y_index = distances[index].argmin()
    border = grid[index, y_index] if is_seen else np.full(3, np.nan)
    return landmarks | {"PCL": SurfacePoint(tibia.to_patient(border), sds[index, y_index] * tibia.axes[0])}
