"""Tests of the checks for wrong stitches, stretches, mirroring and the pose of the leg."""

import cv2
import numpy as np
import pytest

from bundles import copy_shipped_bundle
from demo_films import (
    TRUTH,
    analyse_images,
    assert_values_are_true,
    load_demo_pixels,
    make_series,
    shift_rows,
)
from kneemetry.analyses.base import Hints
from kneemetry.analyses.long_leg.analysis import LongLegAnalysis
from kneemetry.analyses.long_leg.pose import Estimate, LegPose
from kneemetry.inference import Manifest, Models
from kneemetry.measurements import QUANTITIES

LEGS = load_demo_pixels()
RIGHT_LEG = LEGS[:, : LEGS.shape[1] // 2]


def draw_text(pixels, text, column, row=900):
    return cv2.putText(pixels.copy(), text, (column, row), cv2.FONT_HERSHEY_SIMPLEX, 1.4, 255, 4)


def build_pose(rotation, flexion):
    return LegPose([], Estimate(rotation, 3), Estimate(flexion, 4))


@pytest.mark.parametrize(
    ("height_fraction", "shift_mm", "part", "kept_keys"),
    [(0.7, 7, "lower leg", {"mLDFA", "AMA", "femur_length"}), (0.35, -15, "thigh", {"mMPTA", "tibia_length"})],
)
def test_sideways_stitch_withholds_the_values_that_span_it(height_fraction, shift_mm, part, kept_keys):
    reports = analyse_images(make_series(shift_rows(LEGS, height_fraction, shift_mm))).reports
    assert [report.side for report in reports] == ["right", "left"]
    assert_values_are_true(reports)
    for report in reports:
        assert f"do not join up in the {part}. Stitch them again" in report.withheld["HKA"]
        assert report.measurements.keys() >= kept_keys | {"JLCA"}
        assert report.osteotomy is None


@pytest.mark.parametrize(("first_row", "key"), [(480, "femur_length"), (1000, "tibia_length")])
@pytest.mark.slow
def test_omitted_rows_withhold_the_lengths_that_span_them(first_row, key):
    reports = analyse_images(make_series(np.delete(LEGS, np.s_[first_row : first_row + 40], axis=0))).reports
    assert_values_are_true(reports)
    assert ["do not join up" in report.withheld[key] for report in reports] == [True, True]


@pytest.mark.slow
def test_rows_omitted_beside_the_knee_withhold_its_joint_line_angles():
    knee_row = round(analyse_images(make_series(RIGHT_LEG)).reports[0].landmarks["v7"].y)
    reports = analyse_images(make_series(np.delete(LEGS, np.s_[knee_row + 20 : knee_row + 60], axis=0))).reports
    assert ["do not join up" in report.withheld["JLCA"] for report in reports] == [True, True]


def test_correct_seam_with_a_step_in_exposure_withholds_nothing():
    pixels = LEGS.copy()
    pixels[1100:] = 20 + 0.7 * pixels[1100:]
    pixels[1099:1101] = 255
    reports = analyse_images(make_series(pixels)).reports
    assert_values_are_true(reports)
    assert [report.withheld.keys() - {"miniaci_angle"} for report in reports] == [set(), set()]


@pytest.mark.slow
def test_moving_a_landmark_does_not_release_a_value_that_spans_a_faulty_seam():
    series = make_series(shift_rows(RIGHT_LEG, 0.7, 15))
    (report,) = analyse_images(series).reports
    ankle = report.landmarks["v10"]
    landmarks = report.landmarks | {"v10": ankle.model_copy(update={"x": ankle.x + 1})}
    edited = LongLegAnalysis().measure_landmarks([series], landmarks, Hints(), report)
    assert "do not join up" in edited.withheld["HKA"]


@pytest.mark.slow
def test_bundle_of_an_earlier_release_uses_the_shipped_checks(tmp_path):
    directory = copy_shipped_bundle("long-leg", tmp_path / "long-leg")
    manifest = Manifest.from_directory(directory)
    manifest.networks = {name: manifest.networks[name] for name in ("finder", "refiner")}
    manifest.write_file(directory)
    models = Models("cpu", {"long-leg": directory}, threads=1)
    (report,) = LongLegAnalysis().analyse_series([make_series(shift_rows(RIGHT_LEG, 0.7, 15))], models, Hints()).reports
    assert "do not join up" in report.withheld["HKA"]
    assert "mLDFA" in report.measurements


@pytest.mark.parametrize(("factor", "expected_text"), [(1.4, "too wide"), (0.7, "too narrow")])
@pytest.mark.slow
def test_stretched_image_is_withheld(factor, expected_text):
    reports = analyse_images(
        make_series(cv2.resize(LEGS, None, fx=factor, fy=1, interpolation=cv2.INTER_CUBIC))
    ).reports
    assert [report.measurements for report in reports] == [{}, {}]
    assert all(expected_text in report.withheld["HKA"] for report in reports)


def test_slightly_stretched_image_gives_no_wrong_value():
    reports = analyse_images(make_series(cv2.resize(LEGS, None, fx=1.14, fy=1, interpolation=cv2.INTER_CUBIC))).reports
    assert len(reports) == 2
    assert_values_are_true(reports)


@pytest.mark.parametrize(
    ("pixels", "text", "column"), [(LEGS, "R", LEGS.shape[1] - 50), (LEGS, "L", 15), (RIGHT_LEG, "L", 15)], ids="RLl"
)
def test_marker_on_the_wrong_side_withholds_all_values(pixels, text, column):
    (report,) = analyse_images(make_series(draw_text(pixels, text, column))).reports
    assert (report.side, report.measurements) == (None, {})
    assert "side marker contradicts the anatomy" in report.withheld["HKA"]


@pytest.mark.slow
def test_marker_beside_a_joint_is_not_ignored():
    ankle = analyse_images(make_series(RIGHT_LEG)).reports[0].landmarks["v10"]
    (report,) = analyse_images(make_series(draw_text(LEGS, "L", round(ankle.x) - 55, round(ankle.y)))).reports
    assert "side marker contradicts the anatomy" in report.withheld["HKA"]


@pytest.mark.parametrize(("text", "column"), [("R", 15), ("AP", LEGS.shape[1] - 80), ("FULL", 5)])
@pytest.mark.slow
def test_correct_marker_and_other_text_change_nothing(text, column):
    reports = analyse_images(make_series(draw_text(LEGS, text, column))).reports
    assert ["HKA" in report.measurements for report in reports] == [True, True]


@pytest.mark.parametrize("width_fraction", [0.68, 0.8])
@pytest.mark.slow
def test_mirrored_leg_beside_part_of_the_other_conflicts_with_its_stated_side(width_fraction):
    pixels = LEGS[:, : round(width_fraction * LEGS.shape[1])]
    (report,) = analyse_images(make_series(pixels[:, ::-1], ImageLaterality="R")).reports
    assert "stated as right, but the anatomy shows a left leg" in report.withheld["HKA"]
    right = analyse_images(make_series(pixels, ImageLaterality="R")).reports[0]
    assert right.measurements["HKA"].value == pytest.approx(TRUTH["right"]["HKA"], abs=0.4)


@pytest.mark.parametrize(
    ("rotation", "flexion", "expected_text"),
    [
        (-40, 0, "rotated inward by about 40°."),
        (0, 45, "flexed by about 45°."),
        (22, 25, "outward by about 20° and flexed"),
    ],
)
def test_extreme_pose_has_a_withholding_reason(rotation, flexion, expected_text):
    assert expected_text in build_pose(rotation, flexion).describe_fault()


def test_tolerated_pose_is_noted_only_if_it_is_clearly_not_standard():
    assert (build_pose(-12, 15).describe_fault(), build_pose(-12, 15).list_notes()) == (None, [])
    assert build_pose(-24, 5).list_notes() == ["The knee appears rotated inward by about 25°."]


def test_knee_error_of_a_pose_gives_its_hka_error_as_the_half_width():
    pose = build_pose(15, 20)
    points = {"v1": np.zeros(2), "v4": np.array([0, 400.0]), "v7": np.array([0, 400.0]), "v10": np.array([0, 800.0])}
    shifted = {name: point + pose.knee_error.get(name, 0) for name, point in points.items()}
    assert 1.96 * abs(QUANTITIES["HKA"].formula(shifted)) == pytest.approx(pose.hka_error_degrees, rel=0.01)
    assert pose.hka_error_degrees == pytest.approx(1.9, abs=0.1)
