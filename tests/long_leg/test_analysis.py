"""Tests of the long-leg analysis with the shipped networks, on variants of the demo radiograph."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from demo_films import MODELS, TRUTH, analyse_images, load_demo_pixels, make_series
from factories import build_radiograph, build_texture
from kneemetry.analyses.base import Hints
from kneemetry.analyses.long_leg import uncertainty
from kneemetry.analyses.long_leg.analysis import LongLegAnalysis
from kneemetry.analyses.long_leg.detection import detect_legs
from kneemetry.analyses.long_leg.orientation_search import search_orientations
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.errors import ModelError
from kneemetry.imaging import Series
from kneemetry.inference import Manifest, Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.measurements import AnalysisResult, Side


@pytest.fixture(scope="module")
def legs() -> np.ndarray:
    return load_demo_pixels()


@pytest.fixture(scope="module")
def right_leg(legs) -> np.ndarray:
    return legs[:, : legs.shape[1] // 2]


@pytest.fixture(scope="module")
def reference_result(legs) -> AnalysisResult:
    return analyse_images(make_series(legs))


def get_hka_values(result: AnalysisResult) -> dict:
    return {report.side: report.measurements["HKA"].value for report in result.reports if "HKA" in report.measurements}


def get_knee_points(result: AnalysisResult) -> np.ndarray:
    return np.array([(report.landmarks["v4"].x, report.landmarks["v4"].y) for report in result.reports])


def get_numeric_values(report) -> dict:
    return {key: measurement.value for key, measurement in report.measurements.items() if key != "CPAK"}


def test_all_measurements_of_both_legs_match_ground_truth(reference_result):
    sides = [(report.side, report.side_assumed) for report in reference_result.reports]
    assert sides == [("right", False), ("left", False)]
    for report in reference_result.reports:
        expected = {key: value for key, value in TRUTH[report.side].items() if key != "miniaci_angle"}
        assert (report.osteotomy, list(report.withheld)) == (None, ["miniaci_angle"])
        assert get_numeric_values(report) == pytest.approx(expected, abs=1.5)
        for key, truth in expected.items():
            assert abs(report.measurements[key].value - truth) <= report.measurements[key].uncertainty
        assert report.measurements["CPAK"].value == "V"
        assert set(report.landmarks) >= {f"v{number}" for number in range(1, 11)}
        assert report.implants == []
        assert "Lengths are as at the detector, and so magnified." in report.notes


@pytest.mark.parametrize(
    ("attributes", "spacing_mm", "factor"),
    [
        ({"ImagerPixelSpacing": [0.7, 0.7], "EstimatedRadiographicMagnificationFactor": 1.1}, None, 1 / 1.1),
        ({"ImagerPixelSpacing": None}, 0.77, 1.1),
        ({"ImagerPixelSpacing": [0.35, 0.35], "PatientBirthDate": "20190101"}, None, 0.5),
    ],
)
def test_calibration_scales_lengths_but_not_angles(right_leg, reference_result, attributes, spacing_mm, factor):
    (report,) = analyse_images(make_series(right_leg, **attributes), spacing_mm=spacing_mm).reports
    for key in ("femur_length", "tibia_length", "leg_length"):
        assert get_numeric_values(report)[key] == pytest.approx(TRUTH["right"][key] * factor, abs=2)
    assert get_numeric_values(report)["HKA"] == pytest.approx(get_hka_values(reference_result)["right"], abs=0.21)
    assert "other leg is not shown" in report.withheld["LLD"]


@pytest.mark.parametrize(
    ("spacing", "expected_text"),
    [(None, "states no pixel spacing"), ([0.14, 0.14], "in doubt"), ([1.4, 1.4], "in doubt")],
)
def test_missing_or_implausible_spacing_withholds_lengths(right_leg, spacing, expected_text):
    (report,) = analyse_images(make_series(right_leg, ImagerPixelSpacing=spacing)).reports
    length_keys = {"MAD", "femur_length", "tibia_length", "leg_length", "LLD"}
    assert report.withheld.keys() == length_keys | {"pelvic_obliquity", "miniaci_angle"}
    assert all(expected_text in reason for reason in map(report.withheld.get, length_keys - {"LLD"}))


def test_shortened_femur_changes_lld_of_both_legs(legs):
    rows, columns = np.indices(legs.shape, np.float32)
    shifts = np.interp(rows, (400, 700), (30, 0)).astype(np.float32) * (columns < legs.shape[1] // 2)
    shortened = cv2.remap(legs, columns, rows - shifts, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    right, left = (get_numeric_values(report)["LLD"] for report in analyse_images(make_series(shortened)).reports)
    assert right == -left == pytest.approx(TRUTH["right"]["LLD"] - 21, abs=2)


def test_high_resolution_radiograph_gives_same_measurements(right_leg):
    upsampled = cv2.resize(right_leg, None, fx=7, fy=7, interpolation=cv2.INTER_CUBIC)
    (report,) = analyse_images(make_series(upsampled, ImagerPixelSpacing=[0.1, 0.1])).reports
    (reference_report,) = analyse_images(make_series(right_leg)).reports
    assert get_numeric_values(report) == pytest.approx(get_numeric_values(reference_report), abs=0.6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_hka_is_invariant_to_declared_and_undeclared_inversion(legs, reference_result, photometric):
    result = analyse_images(make_series(255 - legs, PhotometricInterpretation=photometric))
    assert get_hka_values(result) == pytest.approx(get_hka_values(reference_result), abs=0.11)


def test_finder_searches_the_second_polarity_only_if_the_first_has_no_leg(legs, monkeypatch):
    bundle, batch_sizes = MODELS.get_bundle("long-leg"), []
    finder = bundle.runners["finder"]
    monkeypatch.setitem(bundle.runners, "finder", lambda images: batch_sizes.append(len(images)) or finder(images))
    radiograph = Radiograph.from_frame(make_series(legs).frames[0])
    direct = detect_legs(radiograph, bundle)
    assert (direct.polarity, len(direct.legs), batch_sizes) == (1, 2, [2])
    inverted = detect_legs(replace(radiograph, pixels=-radiograph.pixels), bundle)
    assert (inverted.polarity, batch_sizes) == (-1, [2, 2, 2])
    assert np.array_equal([leg.joints for leg in inverted.legs], [leg.joints for leg in direct.legs])


def test_padding_only_shifts_the_landmarks(legs, reference_result):
    padded = analyse_images(
        make_series(np.pad(np.pad(legs, ((0, 0), (500, 40)), constant_values=255), ((700, 90), (0, 0))))
    )
    assert get_knee_points(padded) - (500, 700) == pytest.approx(get_knee_points(reference_result), abs=0.5)


def test_hka_is_invariant_to_anisotropic_pixel_spacing(legs, reference_result):
    resized = cv2.resize(legs, None, fx=1, fy=0.5, interpolation=cv2.INTER_AREA)
    result = analyse_images(make_series(resized, ImagerPixelSpacing=[1.4, 0.7]))
    assert get_hka_values(result) == pytest.approx(get_hka_values(reference_result), abs=0.4)
    assert get_knee_points(result) * (1, 2) == pytest.approx(get_knee_points(reference_result), abs=2)


def test_mirrored_radiograph_with_orientation_keeps_sides(legs, reference_result):
    result = analyse_images(make_series(legs[:, ::-1], PatientOrientation=["R", "F"]))
    assert get_hka_values(result) == pytest.approx(get_hka_values(reference_result), abs=0.11)
    unmirrored_points = (legs.shape[1], 0) + get_knee_points(result) * (-1, 1)
    assert unmirrored_points == pytest.approx(get_knee_points(reference_result), abs=0.5)


def test_mirrored_radiograph_without_orientation_swaps_sides_and_sets_side_assumed(legs, reference_result):
    result = analyse_images(make_series(legs[:, ::-1], PatientOrientation=None))
    swapped = {side.opposite: hka for side, hka in get_hka_values(result).items()}
    assert swapped == pytest.approx(get_hka_values(reference_result), abs=0.11)
    assert all(report.side_assumed for report in result.reports)


@pytest.mark.parametrize(
    ("rotation_count", "orientation", "side_assumed"), [(1, ["F", "R"], False), (1, None, True), (2, ["L", "F"], True)]
)
def test_rotated_radiograph_is_measured_despite_wrong_orientation(
    legs, reference_result, rotation_count, orientation, side_assumed
):
    result = analyse_images(make_series(np.rot90(legs, rotation_count), PatientOrientation=orientation))
    assert get_hka_values(result) == pytest.approx(get_hka_values(reference_result), abs=0.11)
    assert {report.side_assumed for report in result.reports} == {side_assumed}


def test_rotation_of_lower_leg_changes_hka_by_that_angle(right_leg, reference_result):
    knee = get_knee_points(reference_result)[0]
    rotated = cv2.warpAffine(right_leg, cv2.getRotationMatrix2D(knee.tolist(), 4, 1), right_leg.shape[::-1])
    bent = np.vstack([right_leg[: int(knee[1]) + 8], rotated[int(knee[1]) + 8 :]])
    expected = {"right": get_hka_values(reference_result)["right"] - 4}
    assert get_hka_values(analyse_images(make_series(bent))) == pytest.approx(expected, abs=0.6)


@pytest.mark.parametrize(("attributes", "side_hint"), [({"ImageLaterality": "L"}, None), ({}, Side.LEFT)])
def test_side_conflict_with_anatomy_withholds_all_measurements(right_leg, attributes, side_hint):
    (report,) = analyse_images(make_series(right_leg, **attributes), side=side_hint).reports
    assert (report.side, report.measurements) == (None, {})
    assert "stated as left, but the anatomy shows a right leg" in report.withheld["HKA"]


@pytest.mark.parametrize(("is_unilateral", "side_assumed"), [(True, False), (False, True)])
def test_stated_side_replaces_assumption_only_for_single_leg(legs, right_leg, is_unilateral, side_assumed):
    series = make_series(right_leg if is_unilateral else legs, PatientOrientation=None, Laterality="R")
    assert {report.side_assumed for report in analyse_images(series).reports} == {side_assumed}


def test_side_conflict_between_hint_and_header_withholds_all_measurements(right_leg):
    (report,) = analyse_images(make_series(right_leg, ImageLaterality="R"), side=Side.LEFT).reports
    assert report.measurements == {}
    assert "the user says left and the image laterality tag says right" in report.withheld["HKA"]


def test_stated_side_on_bilateral_radiograph_is_not_a_conflict(legs, reference_result):
    assert get_hka_values(analyse_images(make_series(legs, ImageLaterality="L"))) == get_hka_values(reference_result)


@pytest.mark.parametrize(("rows", "missing_joint"), [(np.s_[350:], "hip"), (np.s_[:-280], "ankle")])
def test_truncated_leg_is_skipped_with_a_reason(legs, rows, missing_joint):
    result = analyse_images(make_series(legs[rows]))
    assert result.reports == []
    assert f"no {missing_joint} was found" in result.skipped[0].reason


def test_ankle_just_outside_the_image_gives_no_hka(legs, reference_result):
    result = analyse_images(make_series(legs[: int(reference_result.reports[0].landmarks["v10"].y) - 5]))
    assert get_hka_values(result) == {}


def test_second_right_leg_is_not_reported_as_left(right_leg):
    result = analyse_images(make_series(np.hstack([right_leg, right_leg])))
    assert [report.side for report in result.reports] == ["right"]


def test_occluded_hip_withholds_measurements_of_that_leg_only(legs, reference_result):
    hip = reference_result.reports[1].landmarks["v1"]
    occluded = cv2.circle(legs.copy(), (int(hip.x), int(hip.y)), 110, 255, -1)
    right, left = analyse_images(make_series(occluded)).reports
    assert "HKA" in right.measurements
    assert {"HKA", "AMA", "mLDFA"} <= set(left.withheld)


def test_low_resolution_radiograph_reports_hka_and_withholds_jlca(legs):
    downsampled = cv2.resize(legs, None, fx=0.33, fy=0.33, interpolation=cv2.INTER_AREA)
    report = analyse_images(make_series(downsampled)).reports[0]
    assert report.measurements["HKA"].value == pytest.approx(TRUTH["right"]["HKA"], abs=1)
    assert "too coarse" in report.withheld["JLCA"]


def test_unusable_and_duplicate_radiographs_are_skipped_without_affecting_others(legs, reference_result):
    truncated = build_radiograph()
    truncated.PixelData = truncated.PixelData[:100]
    duplicate = cv2.resize(255 - legs, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    unusable_series = [
        make_series(duplicate),
        make_series(build_texture(400, 150)),
        make_series(np.zeros((300, 100), np.uint8)),
        Series.from_datasets(truncated),
    ]
    result = analyse_images(*unusable_series, make_series(legs))
    assert get_hka_values(result) == get_hka_values(reference_result)
    assert len(result.reports) == 2
    reasons = " ".join(skipped.reason for skipped in result.skipped)
    assert all(expected_text in reasons for expected_text in ("A copy of", "hip to ankle", "blank", "cannot be read"))


@pytest.mark.parametrize(
    ("attributes", "expected_text"),
    [
        ({"Modality": "MR"}, "Not a radiograph"),
        ({"ViewPosition": "LL"}, "lateral view"),
        ({"PatientOrientation": ["A", "F"]}, "lateral view"),
        ({"Modality": "RF", "NumberOfFrames": 40}, "run of frames"),
    ],
)
def test_unsuitable_headers_give_a_rejection_reason(attributes, expected_text):
    assert expected_text in LongLegAnalysis().get_rejection_reason(Series.from_datasets(build_radiograph(**attributes)))
    assert LongLegAnalysis().get_rejection_reason(Series.from_datasets(build_radiograph())) is None


def test_bundle_with_different_crop_spacing_is_rejected(legs, tmp_path):
    manifest = Manifest.from_directory(shutil.copytree(SHIPPED_DIRECTORY / "long-leg", tmp_path / "long-leg"))
    manifest.networks["refiner"].contract["pitch_mm"]["knee"] = 0.8
    manifest.write_file(tmp_path / "long-leg")
    with pytest.raises(ModelError, match=r"refiner network whose input specification differs .* pitch_mm"):
        LongLegAnalysis().analyse_series([make_series(legs)], Models("cpu", directory=tmp_path), Hints())


@pytest.mark.parametrize("margin", [0, 6000])
def test_binning_does_not_shift_landmarks(legs, reference_result, margin):
    zoom = 2 if margin else 5
    upsampled = np.pad(
        cv2.resize(legs, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC), ((margin + 1, 0), (3, 0))
    )
    series = make_series(upsampled, ImagerPixelSpacing=[0.7 / zoom] * 2)
    assert Radiograph.from_frame(series.frames[0]).binning == (1 if margin else 2)
    result = analyse_images(series)
    rescaled_points = (get_knee_points(result) - (3, margin + 1)) / zoom
    assert rescaled_points == pytest.approx(get_knee_points(reference_result), abs=0.3)
    assert get_hka_values(result) == pytest.approx(get_hka_values(reference_result), abs=0.11)


@pytest.mark.parametrize(
    ("probability", "sd_mm", "is_rejected"), [(0.75, 2.2, True), (0.75, 0.9, False), (1, 2.2, False)]
)
def test_joint_with_moderate_probability_and_high_sd_is_rejected(right_leg, probability, sd_mm, is_rejected):
    frame = make_series(right_leg).frames[0]
    radiograph, _, (leg,) = search_orientations(frame, Radiograph.from_frame(frame), MODELS.get_bundle("long-leg"))
    hip = leg.regions["hip"]
    estimates = hip.landmarks | {"v1": replace(hip.landmarks["v1"], sd_mm=np.full(2, sd_mm))}
    leg = replace(leg, regions=leg.regions | {"hip": replace(hip, joint_probability=probability, landmarks=estimates)})
    assert ("v1" in uncertainty.find_landmark_errors(leg, radiograph)) is is_rejected
