"""Tests of the registration of the bone templates to surface points with a known pose."""

import cv2
import numpy as np
import pytest

from kneemetry.analyses.knee_mri.anatomical_frame import KneeFrame
from kneemetry.analyses.knee_mri.bone_registration import BonePose, load_template, register_bone
from kneemetry.analyses.knee_mri.contract import Surface
from kneemetry.analyses.knee_mri.surfaces import ContourPoints
from kneemetry.errors import UnsuitableError

START_ERROR = np.array([*np.radians((5, -4, 6)), 3, -4, 3, 0])
both_sides = pytest.mark.parametrize("lateral_sign", [1, -1], ids=["left", "right"])


def build_pose(lateral_sign=1) -> BonePose:
    axes = np.diag([lateral_sign, 1, 1]) @ cv2.Rodrigues(np.radians((8.0, -6, 12)))[0]
    return BonePose(axes, np.array([70.0, -20, 35]), 0.92)


def sample_contour(bone, pose, *, seed=0, max_height_mm=np.inf, outlier_fraction=0.0) -> ContourPoints:
    """Return the template vertices within `max_height_mm` of the joint at `pose`, with noise and outliers."""
    vertices, generator = load_template(bone).vertices, np.random.default_rng(seed)
    points = pose.to_patient(vertices[np.abs(vertices[:, 2]) < max_height_mm])
    sds_mm = np.where(generator.random((len(points), 1)) < outlier_fraction, 12, 0.5)
    return ContourPoints(points + generator.normal(0, sds_mm, points.shape), np.zeros(3))


def compute_rotation_degrees(first: BonePose, second: BonePose) -> float:
    return np.degrees(np.linalg.norm(cv2.Rodrigues(first.axes @ second.axes.T)[0]))


@both_sides
@pytest.mark.parametrize("bone", [Surface.FEMUR, Surface.TIBIA], ids=["femur", "tibia"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_height_mm": 30}, {"outlier_fraction": 0.2}, {"max_height_mm": 30, "outlier_fraction": 0.2}],
    ids=["noise", "partial", "outliers", "partial-outliers"],
)
def test_known_pose_is_recovered(bone, lateral_sign, options):
    pose = build_pose(lateral_sign)
    fit = register_bone(bone, [sample_contour(bone, pose, **options)], pose.apply_step(START_ERROR))
    assert np.linalg.det(fit.pose.axes) == pytest.approx(lateral_sign)
    assert compute_rotation_degrees(fit.pose, pose) < 1
    assert np.linalg.norm(fit.pose.origin - pose.origin) < 1
    assert fit.pose.scale == pytest.approx(pose.scale, abs=0.02)
    assert fit.inlier_fraction == pytest.approx(1 - options.get("outlier_fraction", 0), abs=0.1)


def test_femur_scale_is_recovered_from_the_template_scale():
    pose = build_pose()
    start = BonePose(pose.axes, pose.origin).apply_step(START_ERROR)
    fit = register_bone(Surface.FEMUR, [sample_contour(Surface.FEMUR, pose)], start)
    assert fit.pose.scale == pytest.approx(pose.scale, abs=0.02)


def test_second_series_reduces_the_rotation_variance():
    pose = build_pose()
    contours = [sample_contour(Surface.FEMUR, pose, max_height_mm=30), sample_contour(Surface.FEMUR, pose, seed=1)]
    single, combined = (register_bone(Surface.FEMUR, contours[:count], pose) for count in (1, 2))
    assert (np.diag(combined.rotation_covariance) < np.diag(single.rotation_covariance)).all()


@pytest.mark.parametrize("axis", range(3))
def test_second_series_that_moved_does_not_change_the_pose(axis):
    pose = build_pose()
    moved = pose.apply_step(np.radians(5) * np.eye(7)[axis])
    contours = [sample_contour(Surface.FEMUR, pose), sample_contour(Surface.FEMUR, moved, seed=1)]
    single, combined = (register_bone(Surface.FEMUR, contours[:count], pose) for count in (1, 2))
    assert compute_rotation_degrees(combined.pose, single.pose) < 0.5


@pytest.mark.parametrize("point_count", [0, 500])
def test_points_that_are_not_a_femur_give_no_frame(point_count):
    pose = build_pose()
    points = pose.to_patient(np.random.default_rng(0).uniform((-40, -40, 0), (40, 40, 60), (point_count, 3)))
    contours = [ContourPoints(points, np.zeros(3))]
    with pytest.raises(UnsuitableError, match="femur could not be outlined"):
        KneeFrame.from_points(contours, contours, pose)


@both_sides
def test_frame_is_right_handed_and_needs_no_tibia(lateral_sign):
    pose, no_points = build_pose(lateral_sign), ContourPoints(np.zeros((0, 3)), np.zeros(3))
    frame = KneeFrame.from_points([sample_contour(Surface.FEMUR, pose)], [no_points], pose)
    assert frame.tibia is None
    assert frame.to_record().left == pytest.approx(lateral_sign * pose.axes[0], abs=0.02)
