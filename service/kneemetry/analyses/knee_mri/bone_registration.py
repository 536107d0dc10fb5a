"""Registration of a mean femur or tibia to segmented surface points.

The pose of a bone is the similarity transform that best fits the mean bone near the joint. Shape modes absorb the
individual shape, so that the pose does not depend on which part of the bone a series covers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from kneemetry.analyses.knee_mri.contract import Surface
from kneemetry.analyses.knee_mri.slice_sampler import Floats
from kneemetry.analyses.knee_mri.surfaces import ContourPoints

TEMPLATE_FILE = "bone_templates.npz"
_MAX_POINT_COUNT, _MAX_COMPANION_POINT_COUNT = 450, 150
_OUTLIER_SCALES_MM = (14, 10, 8, 6, 5, 4, 3, 2, 2, 2)
"""The residual at which a point has a quarter of its weight, for each iteration."""
_FIXED_SCALE_ITERATION_COUNT, _RIGID_ITERATION_COUNT = 2, 5
_POINT_SD_MM, _MAX_INDEPENDENT_POINT_COUNT = 0.7, 250
"""Segmentation errors are spatially correlated, so more points than this count add no information."""
_SD_PER_SLICE_STEP = 0.7
"""The additional error of a surface that is parallel to the slices."""
_POSE_PRIOR_SDS = np.array([0.05, 0.05, 0.05, 5, 5, 5])
"""Limits the rotation in radians and the translation in millimetres of one iteration."""
_LOG_SCALE_SDS = {Surface.FEMUR: 0.2, Surface.TIBIA: 0.04}
"""The prior SD of the scale about that of the start pose. The tibia starts from the fitted femur."""
_MOTION_SDS = np.array([0.009, 0.009, 0.015, 1, 1, 1])
"""The typical rotation in radians and translation in millimetres of a knee between two series."""
_MOTION_DEGREES_OF_FREEDOM = 3
_MAX_INLIER_MM, _MIN_SHAFT_HEIGHT_MM = 1.5, 15


class BoneTemplate(NamedTuple):
    """A mean left bone in millimetres. The axes are lateral, posterior and superior along the mechanical axis."""

    vertices: Floats
    normals: Floats
    weights: Floats
    """The weight of each vertex in the registration. It is 0 far from the joint and on the fibula."""
    modes: Floats
    """Vertices x modes: the displacement along the normal at one standard deviation."""


@cache
def load_template(bone: Surface) -> BoneTemplate:
    with (files(__package__) / TEMPLATE_FILE).open("rb") as file, np.load(file) as arrays:
        return BoneTemplate(*(arrays[f"{bone.name}_{name}".lower()].astype(float) for name in BoneTemplate._fields))


@dataclass(frozen=True)
class BonePose:
    """A similarity transform from the coordinates of a template to patient coordinates."""

    axes: Floats
    """The rows are the lateral, posterior and superior directions. They are left-handed for a right knee."""
    origin: Floats
    scale: float = 1.0

    def to_patient(self, template_points: ArrayLike) -> Floats:
        return np.asarray(self.origin + self.scale * np.asarray(template_points) @ self.axes)

    def to_template(self, points: Floats) -> Floats:
        return np.asarray((points - self.origin) @ self.axes.T / self.scale)

    def apply_step(self, step: Floats) -> BonePose:
        """Return the pose after the rotation vector, translation and log scale in `step`, in template coordinates."""
        rotation = cv2.Rodrigues(step[:3])[0]
        return BonePose(rotation.T @ self.axes, self.to_patient(step[3:6]), self.scale * float(np.exp(step[6])))


class BoneFit(NamedTuple):
    pose: BonePose
    rotation_covariance: Floats
    """The covariance of the rotation about the axes of `pose`, in radians squared."""
    inlier_fraction: float
    """The fraction of the points of the first series that lie on the fitted shape."""


def compute_pose_jacobian(points: Floats, normals: Floats) -> Floats:
    """Return the displacement of `points` along `normals` for a unit rotation, translation and log scale."""
    return np.column_stack([np.cross(points, normals), normals, (points * normals).sum(1)])


def register_bone(bone: Surface, contours: Sequence[ContourPoints], pose: BonePose) -> BoneFit:
    """Fit the template of `bone` to `contours`, the surface points of each series, starting from `pose`.

    The result is the pose in the first series. The knee can have moved before each other series.
    """
    template, start_scale = load_template(bone), pose.scale
    pose_precisions = np.append(_POSE_PRIOR_SDS, _LOG_SCALE_SDS[bone]) ** -2
    point_sets = [
        _select_points(template, pose, points, _MAX_COMPANION_POINT_COUNT if index else _MAX_POINT_COUNT)
        for index, (points, _) in enumerate(contours)
    ]
    series_indices = np.repeat(np.arange(len(point_sets)), [len(points) for points in point_sets])
    is_in_companion = series_indices[:, None] == np.arange(1, len(point_sets))
    points, motions, shape = np.vstack(point_sets), np.zeros((len(point_sets), 6)), np.zeros(template.modes.shape[1])
    slice_steps = np.array([slice_step for _, slice_step in contours])[series_indices]
    for iteration, outlier_mm in enumerate(_OUTLIER_SCALES_MM):
        local = pose.to_template(points)
        local -= np.cross(motions[series_indices, :3], local) + motions[series_indices, 3:]
        surface = template.vertices + template.normals * (template.modes @ shape)[:, None]
        # While the pose is approximate, every third vertex is enough.
        stride = 3 if iteration < _RIGID_ITERATION_COUNT else 1
        nearest = stride * _find_nearest(local, surface[::stride])
        offsets, normals = local - surface[nearest], template.normals[nearest]
        residuals = (offsets * normals).sum(1)
        # Vertices are about 3 mm apart, so a larger tangential offset means that the point is not on the bone.
        misfits = np.maximum(np.abs(residuals), np.linalg.norm(offsets, axis=1) - 3 * stride**0.5)
        partial_volume_mm = _SD_PER_SLICE_STEP * (slice_steps @ pose.axes.T * normals).sum(1)
        relative_sds = np.hypot(1, partial_volume_mm / _POINT_SD_MM)
        is_rigid = iteration < _RIGID_ITERATION_COUNT
        weights = template.weights[nearest] / (1 + misfits**2 / (outlier_mm**2 + partial_volume_mm**2)) ** 2
        totals = np.bincount(series_indices, weights, len(point_sets))
        weights /= (_POINT_SD_MM * relative_sds) ** 2 * np.maximum(totals / _MAX_INDEPENDENT_POINT_COUNT, 1)[
            series_indices
        ]
        pose_jacobian = compute_pose_jacobian(surface[nearest], normals)
        pose_jacobian[:, 6] *= iteration >= _FIXED_SCALE_ITERATION_COUNT
        motion_jacobian = (is_in_companion[..., None] * pose_jacobian[:, None, :6]).reshape(
            len(points), motions[1:].size
        )
        modes = template.modes[nearest] * (not is_rigid)
        jacobian = np.hstack([pose_jacobian, modes, motion_jacobian])
        precisions = np.concatenate([pose_precisions, np.ones_like(shape), _compute_motion_precisions(motions[1:])])
        state = np.concatenate([np.zeros(6), [np.log(pose.scale / start_scale)], shape, motions[1:].ravel()])
        information = jacobian.T * weights @ jacobian + np.diag(precisions)
        step = np.linalg.solve(information, jacobian.T @ (weights * residuals) - precisions * state)
        pose, shape = pose.apply_step(step), (state + step)[7 : 7 + len(shape)]
        motions[1:] = (state + step)[7 + len(shape) :].reshape(-1, 6)
    counted = (series_indices == 0) & ((template.weights[nearest] > 0) | (np.abs(local[:, 2]) < _MIN_SHAFT_HEIGHT_MM))
    inlier_fraction = float((misfits[counted] < _MAX_INLIER_MM).sum() / max(counted.sum(), 1))
    return BoneFit(pose, np.linalg.inv(information)[:3, :3], inlier_fraction)


def _select_points(template: BoneTemplate, pose: BonePose, points: Floats, max_count: int) -> Floats:
    """Return at most `max_count` evenly spread `points` within the height of `template`."""
    heights = pose.to_template(points)[:, 2]
    points = points[(heights > template.vertices[:, 2].min() - 10) & (heights < template.vertices[:, 2].max() + 10)]
    return points[np.linspace(0, len(points) - 1, min(len(points), max_count)).astype(int)]


def _find_nearest(points: Floats, vertices: Floats) -> np.typing.NDArray[np.intp]:
    homogeneous = np.column_stack([points, np.ones(len(points))]).astype(np.float32)
    scores = homogeneous @ np.vstack([vertices.T, -0.5 * np.square(vertices).sum(1)]).astype(np.float32)
    return np.asarray(scores.argmax(1))


def _compute_motion_precisions(motions: Floats) -> Floats:
    """Return the prior precision of `motions`. The prior has heavy tails, so a series with a large motion is free."""
    squared_distances = np.square(motions / _MOTION_SDS).sum(1, keepdims=True)
    return np.ravel(_MOTION_SDS**-2 / (1 + squared_distances / _MOTION_DEGREES_OF_FREEDOM))
