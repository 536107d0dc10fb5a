"""Tests of the knee MRI analyses with the shipped networks, on variants of the demo study and on real studies."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from demo_scans import (
    MODELS,
    PIXEL_MM,
    TIBIAL_SLICE_COUNT,
    MrScan,
    analyse_images,
    assert_matches_reference,
    get_reference_report,
    get_values,
    load_demo_scan,
)
from factories import AXIAL, CORONAL, SAGITTAL, build_enhanced_mr, build_mr_series
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import read_studies
from kneemetry.measurements import Side

REAL_STUDIES_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "mri"
TRUTH = json.loads((SAMPLES_DIRECTORY / "knee.truth.json").read_text())["right"]
both_planes = pytest.mark.parametrize("plane", ["axial", "sagittal"])


def assert_no_measurements(result, expected_text):
    assert not any(report.measurements for report in result.reports)
    reasons = [skipped.reason for skipped in result.skipped]
    reasons += [reason for report in result.reports for reason in report.withheld.values()]
    assert any(expected_text in reason for reason in reasons), reasons


@both_planes
def test_intervals_contain_ground_truth_and_side_is_detected(plane):
    report = get_reference_report(plane)
    assert (report.side, report.withheld) == (Side.RIGHT, {})
    relative_errors = {}
    for key, measurement in report.measurements.items():
        if key == "dejour_type":
            assert measurement.value == "0"  # The true SA_proximal is below 157° and the true LTI is above 14°.
        else:
            relative_errors[key] = abs(measurement.value - TRUTH[key]) / measurement.uncertainty
    # One of up to eleven 95% intervals can be expected to miss, but not by much.
    *_, second_largest, largest = sorted(relative_errors.values())
    assert second_largest <= 1, relative_errors
    assert largest <= 1.15, relative_errors


@both_planes
def test_mirrored_scan_gives_opposite_side_and_same_values(plane):
    (report,) = analyse_images(load_demo_scan(plane).mirror_volume().build_images(Laterality="L")).reports
    assert_matches_reference(report, plane, Side.LEFT)


@both_planes
def test_result_is_invariant_to_stored_orientation_and_slice_order(plane):
    row_direction, column_direction = np.reshape(AXIAL if plane == "axial" else SAGITTAL, (2, 3))
    volume = load_demo_scan(plane).volume if plane == "axial" else load_demo_scan(plane).volume[::-1]
    transposed = np.ascontiguousarray(volume.transpose(0, 2, 1)[::-1])
    (report,) = analyse_images(
        build_mr_series(transposed, (*column_direction, *row_direction), spacing=load_demo_scan(plane).spacing)
    ).reports
    assert_matches_reference(report, plane)
    for name, point in get_reference_report(plane).landmarks.items():
        assert (report.landmarks[name].y, report.landmarks[name].x) == pytest.approx((point.x, point.y), abs=0.7)


@both_planes
def test_result_is_invariant_to_anisotropic_pixels_in_enhanced_mr(plane):
    stretched = np.stack(
        [
            cv2.resize(pixels, None, fx=2, fy=1.25, interpolation=cv2.INTER_CUBIC)
            for pixels in load_demo_scan(plane).volume
        ]
    )
    (report,) = analyse_images(
        [build_enhanced_mr(MrScan(stretched, plane, (PIXEL_MM / 2, PIXEL_MM / 1.25)).build_images())]
    ).reports
    assert_matches_reference(report, plane)
    assert len(report.images) == 1
    assert min(point.frame for point in report.landmarks.values()) > 1


@both_planes
def test_off_centre_knee_in_large_field_of_view_is_measured(plane):
    padded = np.pad(load_demo_scan(plane).volume, ((0, 0), (120, 10), (20, 130)))
    (report,) = analyse_images(MrScan(padded, plane).build_images()).reports
    assert_matches_reference(report, plane)


@pytest.mark.slow
@both_planes
def test_bilateral_stack_gives_two_reports(plane):
    right, left = load_demo_scan(plane).volume, load_demo_scan(plane).mirror_volume().volume
    if plane == "axial":
        volume = np.concatenate([right, left], 2)
    else:
        volume = np.concatenate([right, np.zeros_like(right), left])
    reports = analyse_images(MrScan(volume, plane).build_images()).reports
    assert len(reports) == 2
    for report, side in zip(reports, (Side.RIGHT, Side.LEFT), strict=True):
        assert_matches_reference(report, plane, side)


@pytest.mark.slow
@both_planes
def test_series_with_one_stack_per_knee_gives_two_reports(plane):
    right = load_demo_scan(plane).build_images(centre=(-75, 0, 0))
    left = load_demo_scan(plane).mirror_volume().build_images(centre=(75, 0, 0))
    for report, side in zip(analyse_images(left + right).reports, (Side.RIGHT, Side.LEFT), strict=True):
        assert_matches_reference(report, plane, side)


@both_planes
def test_result_is_invariant_to_obliquity_echoes_repeats_and_instance_order(plane):
    axes = np.reshape(AXIAL if plane == "axial" else SAGITTAL, (2, 3)).astype(float)
    orientation = (axes @ cv2.Rodrigues(axes[1] * np.radians(22))[0]).ravel()
    volume = load_demo_scan(plane).volume if plane == "axial" else load_demo_scan(plane).volume[::-1]
    first_echo, second_echo = (
        build_mr_series(echo_volume, orientation, spacing=load_demo_scan(plane).spacing, EchoTime=echo_time)
        for echo_volume, echo_time in ((volume, 9), (volume % 7, 90))
    )
    images = second_echo + first_echo + first_echo[5:9]
    for image, number in zip(images, np.random.default_rng(0).permutation(len(images)).tolist(), strict=True):
        image.InstanceNumber = number
    assert_matches_reference(*analyse_images(images).reports, plane)


@pytest.mark.slow
@both_planes
def test_thin_noisy_slices_of_3d_acquisition_are_measured(plane):
    volume = load_demo_scan(plane).volume
    flattened = volume.reshape(len(volume), -1).astype(np.float32)
    thin = cv2.resize(flattened, None, fx=1, fy=5).reshape(-1, *volume.shape[1:])
    noisy = np.abs(thin + np.random.default_rng(0).normal(0, 8, thin.shape)).astype(np.uint16)
    reports = analyse_images(replace(load_demo_scan(plane), volume=noisy, step=0.8).build_images()).reports
    (report,) = (report for report in reports if report.analysis == get_reference_report(plane).analysis)
    assert_matches_reference(report, plane, tolerance_factor=3)


def test_missing_slice_withholds_only_dependent_measurements():
    images = load_demo_scan("axial").build_images()
    (complete_report,) = analyse_images(images).reports
    (report,) = analyse_images(
        [image for image in images if image.SOPInstanceUID != complete_report.landmarks["TT"].image]
    ).reports
    assert report.withheld == dict.fromkeys(
        ("TT-TG", "TT-PCL"), "The series has no slice through the tibial tuberosity."
    )


def test_stack_truncated_below_proximal_trochlea_withholds_lti():
    images = load_demo_scan("axial").build_images()
    (complete_report,) = analyse_images(images).reports
    proximal_index = [image.SOPInstanceUID for image in images].index(complete_report.landmarks["T6"].image)
    (report,) = analyse_images(images[:proximal_index]).reports
    assert "the top of the trochlea" in report.error_model.landmark_errors["T6"]
    assert "The series" in report.withheld["LTI"]


def test_metal_artifact_withholds_only_nearby_measurements():
    landmark, volume = get_reference_report("sagittal").landmarks["P5"], load_demo_scan("sagittal").volume
    rows, columns = np.indices(volume.shape[1:])
    distance_mm = np.hypot(columns - landmark.x - 12, rows - landmark.y - 6) * PIXEL_MM
    distorted = np.where(
        distance_mm < 11, 2, np.where((distance_mm < 13) & (rows < landmark.y + 6), 330, volume)
    ).astype(np.uint16)
    (report,) = analyse_images(MrScan(distorted, "sagittal").build_images()).reports
    assert report.withheld["ISI"] == "Metal distorts the images at the insertion of the patellar tendon."
    assert "PTI" in report.measurements


def test_screw_beside_the_tuberosity_withholds_only_its_distances():
    scan, landmark = load_demo_scan("axial"), get_reference_report("axial").landmarks["TT"]
    rows, columns = np.indices(scan.volume.shape[1:])
    x, y = (columns - landmark.x) * PIXEL_MM - 12, (rows - landmark.y) * PIXEL_MM - 14
    volume, distance_mm = scan.volume.copy(), np.hypot(x, y)
    volume[:TIBIAL_SLICE_COUNT, (distance_mm < 8) & (y > 0)] = 2 * volume.max()
    volume[:TIBIAL_SLICE_COUNT, distance_mm < 5.6] = 0
    (report,) = analyse_images(MrScan(volume, "axial").build_images()).reports
    assert report.withheld == dict.fromkeys(("TT-TG", "TT-PCL"), "Metal distorts the images at the tibial tuberosity.")


@both_planes
def test_motion_artifact_withholds_all_measurements(plane):
    volume = load_demo_scan(plane).volume
    k_space, shifted_k_space = np.fft.fft2(volume), np.fft.fft2(np.roll(volume, (5, 5), (1, 2)))
    is_shifted_line = np.abs(np.fft.fftfreq(volume.shape[2], 1 / volume.shape[2])) % 12 > 5
    blurred = np.abs(np.fft.ifft2(np.where(is_shifted_line, shifted_k_space, k_space))).astype(np.uint16)
    assert_no_measurements(analyse_images(MrScan(blurred, plane).build_images()), "Movement blurs")


@both_planes
def test_side_conflict_with_anatomy_withholds_all_measurements(plane):
    images = load_demo_scan(plane).build_images(Laterality="L")
    assert_no_measurements(analyse_images(images), "looks like a right knee")


def test_side_conflict_with_hint_or_description_withholds_all_measurements():
    scan = load_demo_scan("axial")
    images = scan.build_images(Laterality="R")
    assert_no_measurements(analyse_images(images, hints=Hints(Side.LEFT)), "the user says left")
    images = scan.build_images(Laterality="R", SeriesDescription="left knee")
    assert_no_measurements(analyse_images(images), "in conflict")


def test_longer_tendon_increases_insall_salvati_index_proportionally():
    before = get_reference_report("sagittal")
    upper_pole, apex, insertion = (
        np.array([before.landmarks[name].x, before.landmarks[name].y]) for name in ("P1", "P4", "P5")
    )
    rows, added_pixels = np.arange(load_demo_scan("sagittal").volume.shape[1], dtype=np.float32), 11
    source = np.interp(
        rows,
        (0, apex[1] + 6, insertion[1] - 12 + added_pixels, rows[-1]),
        (0, apex[1] + 6, insertion[1] - 12, rows[-1] - added_pixels),
    )
    xs, ys = np.meshgrid(rows, source.astype(np.float32))
    stretched = np.stack([cv2.remap(pixels, xs, ys, cv2.INTER_LINEAR) for pixels in load_demo_scan("sagittal").volume])
    (after,) = analyse_images(MrScan(stretched, "sagittal").build_images()).reports
    length_increase = np.linalg.norm(insertion - apex + (0, added_pixels)) - np.linalg.norm(insertion - apex)
    expected = length_increase / np.linalg.norm(apex - upper_pole)
    assert get_values(after)["ISI"] - get_values(before)["ISI"] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("plane", "selection"), [("axial", slice(0, 8)), ("axial", slice(-5, None)), ("sagittal", slice(14, None))]
)
def test_stack_without_required_slices_gives_no_measurements(plane, selection):
    assert_no_measurements(
        analyse_images(load_demo_scan(plane).select_slices(selection).build_images(Laterality="R")), ""
    )


def test_field_of_view_without_tuberosity_withholds_tendon_ratios():
    end = int(get_reference_report("sagittal").landmarks["P5"].y) - 10
    (report,) = analyse_images(MrScan(load_demo_scan("sagittal").volume[:, :end], "sagittal").build_images()).reports
    assert {"ISI", "MISI"} <= report.withheld.keys()
    assert "PTI" in report.measurements


@both_planes
def test_noise_and_blank_images_give_no_measurements(plane):
    noise = np.random.default_rng(0).integers(0, 999, (20, 192, 192), np.uint16)
    assert_no_measurements(analyse_images(MrScan(noise, plane).build_images()), "not recognised as a knee")
    assert_no_measurements(analyse_images(MrScan(noise * 0, plane).build_images()), "blank")


@both_planes
def test_wrong_stated_orientation_gives_no_measurements(plane):
    other_plane_scan = load_demo_scan("sagittal" if plane == "axial" else "axial")
    assert_no_measurements(
        analyse_images(replace(other_plane_scan, plane=plane).build_images()), "not recognised as a knee"
    )
    assert_no_measurements(
        analyse_images(MrScan(load_demo_scan(plane).volume[:, ::-1], plane).build_images()), "not recognised as a knee"
    )


def test_unsuitable_series_are_skipped_without_affecting_others():
    volume = load_demo_scan("axial").volume
    result = analyse_images(
        build_mr_series(volume, CORONAL, SeriesNumber=1),
        build_mr_series(volume[:3], SeriesNumber=2),
        build_mr_series(volume, step=9, SeriesNumber=3),
        build_mr_series(volume, spacing=(1.6, 1.6), SeriesNumber=4),
        build_mr_series(volume, (1, 0, 0, 0, 0.8, 0.6), SeriesNumber=5),
        load_demo_scan("axial").build_images(SeriesNumber=6),
    )
    assert_matches_reference(*result.reports, "axial")
    expected = ["Coronal", "Too few slices", "9.0 mm apart", "pixels are 1.60 mm", "37° off axial"]
    for number, (skipped, expected_text) in enumerate(zip(result.skipped, expected, strict=True), 1):
        assert skipped.source == f"Series {number}"
        assert expected_text in skipped.reason


@pytest.mark.skipif(not REAL_STUDIES_DIRECTORY.exists(), reason="the real MRI studies are not here")
def test_two_sagittal_series_of_a_real_knee_agree():
    (study,), _ = read_studies([REAL_STUDIES_DIRECTORY / "knee-1"])
    sagittal = [series for series in study.series if series.description.startswith("SAG")]
    first, second = (analyse_study([series], MODELS, Hints()).reports[0].measurements for series in sagittal)
    assert first["ISI"].value == pytest.approx(second["ISI"].value, abs=0.0501)
    assert first["CDI"].value == pytest.approx(second["CDI"].value, abs=0.1001)


@pytest.mark.skipif(not REAL_STUDIES_DIRECTORY.exists(), reason="the real MRI studies are not here")
def test_real_multi_echo_series_with_minimal_header_is_measured():
    (study,), _ = read_studies([REAL_STUDIES_DIRECTORY / "knee-2"])
    (report,) = analyse_study(study.series, MODELS, Hints()).reports
    assert list(report.measurements)[:4] == ["ISI", "MISI", "CDI", "PTI"]
