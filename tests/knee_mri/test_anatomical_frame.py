"""Tests that the values of the demo knee follow its anatomy and not its slices, and of the companion series."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from pydicom import dcmread, uid

from demo_scans import (
    MODELS,
    PIXEL_MM,
    TIBIAL_SLICE_COUNT,
    MrScan,
    analyse_images,
    get_reference_report,
    get_values,
    load_demo_scan,
    load_demo_series,
)
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import Series, Stack
from kneemetry.measurements import AnatomicalFrame, Report
from kneemetry_training.knee_mri.evaluation.reslicing import ROTATIONS, rotate_scan
from kneemetry_training.knee_mri.evaluation.volume import ScanVolume


@cache
def measure_trochlea(*companions: Series) -> Report:
    (report,) = analyse_study([load_demo_series("axial")], MODELS, Hints(companions=companions)).reports
    return report


def read_sagittal_images():
    return [dcmread(path) for path in sorted((SAMPLES_DIRECTORY / "knee").glob("sagittal-*.dcm"))]


def compute_rotation_degrees(first: AnatomicalFrame, second: AnatomicalFrame) -> float:
    first_axes, second_axes = (np.array([frame.left, frame.posterior, frame.superior]) for frame in (first, second))
    return np.degrees(np.linalg.norm(cv2.Rodrigues(first_axes @ second_axes.T)[0]))


@pytest.mark.slow
def test_companion_narrows_the_interval_of_the_frame():
    axial, sagittal = load_demo_series("axial"), load_demo_series("sagittal")
    single, combined = measure_trochlea(), measure_trochlea(sagittal)
    assert (single.frame.series, combined.frame.series) == ([axial.uid], [axial.uid, sagittal.uid])
    assert combined.frame.uncertainty_degrees < single.frame.uncertainty_degrees
    assert set(combined.images) <= {frame.source for frame in axial.frames}


def test_companion_in_another_frame_of_reference_is_ignored():
    images, frame_of_reference = read_sagittal_images(), uid.generate_uid()
    for image in images:
        image.FrameOfReferenceUID = frame_of_reference
    assert measure_trochlea(Series.from_datasets(*images)) == measure_trochlea()


@pytest.mark.parametrize("rotation_degrees", [(5, 0, 0), (0, 5, 0), (0, -5, 0), (0, 0, 5)], ids=str)
def test_companion_that_moved_does_not_rotate_the_frame(rotation_degrees):
    images, rotation = read_sagittal_images(), cv2.Rodrigues(np.radians(rotation_degrees))[0]
    for image in images:  # The origin of the patient coordinates is within the knee.
        image.ImagePositionPatient = (rotation @ image.ImagePositionPatient).round(6).tolist()
        orientation = np.reshape(image.ImageOrientationPatient, (2, 3)) @ rotation.T
        image.ImageOrientationPatient = orientation.round(6).ravel().tolist()
    report, expected = measure_trochlea(Series.from_datasets(*images)), measure_trochlea()
    assert len(report.frame.series) == 2
    assert compute_rotation_degrees(report.frame, expected.frame) < 1
    assert get_values(report)["TT-TG"] == pytest.approx(get_values(expected)["TT-TG"], abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("updates_header", [True, False], ids=["oblique-slices", "rotated-knee"])
@pytest.mark.parametrize(("axis", "degrees"), ROTATIONS)
def test_reslicing_preserves_tt_tg_and_sulcus_angle(axis, degrees, updates_header):
    scan = ScanVolume.from_stack(Stack.from_series(load_demo_series("axial")))
    rotated = rotate_scan(scan, axis, degrees)
    (report,) = analyse_images(
        (rotated if updates_header else replace(scan, pixels=rotated.pixels)).to_datasets()
    ).reports
    values, expected = get_values(report), get_values(measure_trochlea())
    assert values.keys() >= {"TT-TG", "SA"}, report.withheld
    assert values["TT-TG"] == pytest.approx(expected["TT-TG"], abs=1.5)
    assert values["SA"] == pytest.approx(expected["SA"], abs=3)


@pytest.mark.parametrize("lateral_shift_mm", [5, -5])
def test_shift_of_the_tibia_changes_tt_tg_by_the_same_distance(lateral_shift_mm):
    scan = load_demo_scan("axial")
    volume, translation = scan.volume.copy(), np.array([[1, 0, -lateral_shift_mm / PIXEL_MM], [0, 1, 0]])
    for pixels in volume[:TIBIAL_SLICE_COUNT]:
        pixels[:] = cv2.warpAffine(pixels, translation, pixels.shape[::-1])
    (report,) = analyse_images(replace(scan, volume=volume).build_images()).reports
    difference = get_values(report)["TT-TG"] - get_values(get_reference_report("axial"))["TT-TG"]
    assert difference == pytest.approx(lateral_shift_mm, abs=1)


def find_slice_index(name):
    """Return the index of the axial demo slice that has the landmark `name`."""
    images = load_demo_scan("axial").build_images()
    (report,) = analyse_images(images).reports
    return [image.SOPInstanceUID for image in images].index(report.landmarks[name].image)


@pytest.mark.parametrize("slices_above", [2, 4])
def test_stack_that_ends_above_the_tendon_attachment_withholds_tt_tg(slices_above):
    first_index = find_slice_index("TT") + slices_above
    (report,) = analyse_images(load_demo_scan("axial").select_slices(slice(first_index, None)).build_images()).reports
    assert "the tibial tuberosity" in report.withheld["TT-TG"]
    assert report.measurements.keys() >= {"SA", "patellar_tilt"}


def test_stack_that_ends_below_the_cortex_gives_type_0_without_the_bump():
    (report,) = analyse_images(
        load_demo_scan("axial").select_slices(slice(find_slice_index("B1") + 1)).build_images()
    ).reports
    assert report.withheld["central_bump"] == "The series does not cover the femoral cortex above the trochlea."
    assert report.measurements["dejour_type"].value == "0"


def test_tuberosity_at_the_blank_border_of_a_reformat_withholds_tt_tg():
    scan, index = load_demo_scan("axial"), find_slice_index("TT")
    volume = scan.volume.copy()
    volume[: index + 2, :, : round(get_reference_report("axial").landmarks["TT"].x - 4 / PIXEL_MM)] = 0
    (report,) = analyse_images(MrScan(volume, "axial").build_images()).reports
    assert "tuberosity" in report.withheld["TT-TG"]
    assert "SA" in report.measurements


@pytest.mark.parametrize("slices_beyond", [-1, 0, 1])
def test_stack_that_ends_near_the_widest_part_of_the_patella_withholds_its_tilt(slices_beyond):
    scan = load_demo_scan("axial").select_slices(slice(find_slice_index("PL") + slices_beyond + 1))
    (report,) = analyse_images(scan.build_images()).reports
    assert "the widest part of the patella" in report.withheld["patellar_tilt"]
