"""Tests of measurement from edited landmarks, of stored error models, and of bundle compatibility checks."""

import json
from functools import cache

import numpy as np
import pytest

from factories import AXIAL, build_mr_series, build_radiograph, build_texture
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Series, read_studies
from kneemetry.inference import Manifest, Models
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.measurements import Landmark, Report, Side

all_analyses = pytest.mark.parametrize("name", ANALYSES)
LEG = {"v1": (100, 100), "v4": (100, 500), "v7": (100, 505), "v10": (135, 905), "v3": (75, 500), "v5": (125, 500)}
EXPECTED_HKA = -5.0


@cache
def measure_sample(source):
    (study,), _ = read_studies([SAMPLES_DIRECTORY / source])
    reports = analyse_study(study.series, Models("cpu", threads=1), Hints()).reports
    return study.series, [Report.model_validate_json(json.dumps(report.to_stored_json())) for report in reports]


def load_sample(name):
    series, reports = measure_sample("long-leg.dcm" if name == "long-leg" else "knee")
    return series, next(report for report in reports if report.analysis == name), reports


def edit_landmarks(name, changes, *, side=None, previous=None):
    series, report, reports = load_sample(name)
    report = previous or report
    landmarks = {key: landmark for key, landmark in (report.landmarks | changes).items() if landmark}
    return ANALYSES[name].measure_landmarks(series, landmarks, Hints(side=side), report, reports)


def shift_landmark(report, name, x=0.0, y=0.0):
    landmark = report.landmarks[name]
    return {name: landmark.model_copy(update={"x": landmark.x + x, "y": landmark.y + y})}


def get_values(report):
    return {key: measurement.value for key, measurement in report.measurements.items()}


def measure_manual_landmarks(points, side, pixels=(1000, 250), **attributes):
    image = build_radiograph(build_texture(*pixels), **{"ImagerPixelSpacing": [1, 1]} | attributes)
    landmarks = {name: Landmark(image=image.SOPInstanceUID, frame=1, x=x, y=y) for name, (x, y) in points.items()}
    return ANALYSES["long-leg"].measure_landmarks([Series.from_datasets(image)], landmarks, Hints(side=side))


@all_analyses
def test_unchanged_landmarks_give_the_same_report(name):
    report = load_sample(name)[1]
    assert edit_landmarks(name, {}) == report
    assert report.error_model
    assert report.model_dump().keys().isdisjoint({"basis", "error_model"})


def test_stored_error_model_keeps_the_keys_of_release_0_4_0():
    matrix = np.eye(3).tolist()
    stored_error_model = {
        "sds": {"v1": [1.0, 2.0]},
        "shared": [{"v4": [1.0, 0.0], "v7": [1.0, 0.0]}],
        "doubts": {"v2": "Out of view."},
        "disputed": {"HKA": "Disputed."},
        "differences": {"JLCA": 0.5},
        "turn_degrees": 3.0,
        "projection": {"matrix": matrix, "tilts": [matrix], "to_scale": True, "scale_note": "Note.", "notes": []},
    }
    fields = {"analysis": "long-leg", "side": "left", "study": "1.2", "model": "none", "images": ["1.2.3"]}
    report = Report.model_validate(fields | {"basis": stored_error_model})
    projection = stored_error_model["projection"] | {"basis": None}
    added_fields = {"frame_errors": [], "image_faults": {}, "projection": projection}
    added_fields |= {"contralateral_leg": None, "side_draft": None}
    assert report.to_stored_json()["basis"] == stored_error_model | added_fields


@all_analyses
def test_same_landmarks_give_same_values_without_previous_report(name):
    series, report, reports = load_sample(name)
    new_report = ANALYSES[name].measure_landmarks(
        series, report.landmarks, Hints(side=report.side), other_reports=reports
    )
    # The anatomical frame is derived from pixels, so only a previous report can supply it.
    expected = edit_landmarks(name, {}, previous=report.model_copy(update={"frame": None})) if report.frame else report
    assert expected.measurements.keys() >= report.measurements.keys()
    assert get_values(expected).items() <= get_values(new_report).items()
    assert (new_report.model, new_report.frame) == ("none", None)


def test_moving_tendon_insertion_changes_isi_proportionally():
    report = load_sample("patellar-height")[1]
    points = {name: np.array([landmark.x, landmark.y]) for name, landmark in report.landmarks.items()}
    tendon, patella = points["P5"] - points["P4"], np.linalg.norm(points["P4"] - points["P1"])
    after = edit_landmarks(
        "patellar-height", shift_landmark(report, "P5", *(0.2 * patella * tendon / np.linalg.norm(tendon)))
    )
    assert get_values(after)["ISI"] == pytest.approx(get_values(report)["ISI"] + 0.2, abs=0.011)
    assert after.measurements["CDI"] == report.measurements["CDI"]
    assert after.placed_by_hand == ["P5"]


def test_a_landmark_on_another_slice_is_projected():
    series, report, _ = load_sample("patellar-height")
    frames = next(candidate for candidate in series if candidate.plane == "sagittal").frames
    landmark, target_plane = report.landmarks["P5"], frames[0].image_plane
    source_plane = next(frame for frame in frames if frame.source == landmark.image).image_plane
    point, axis = source_plane.to_patient(landmark.x, landmark.y), np.array(report.frame.left)
    normal = target_plane.orientation.normal
    point += axis * ((target_plane.position - point) @ normal) / (axis @ normal)
    after = edit_landmarks("patellar-height", {"P5": frames[0].create_landmark(*target_plane.to_image(point))})
    assert get_values(after) == get_values(report)
    assert frames[0].source in after.images


def test_removed_landmark_withholds_measurement_until_restored():
    report = load_sample("trochlea")[1]
    removed = edit_landmarks("trochlea", {"TT": None})
    assert removed.withheld.keys() == report.withheld.keys() | {"TT-TG", "TT-PCL"}
    restored = edit_landmarks("trochlea", {"TT": report.landmarks["TT"]}, previous=removed)
    assert get_values(restored) == get_values(report)
    assert restored.placed_by_hand == ["TT"]


def test_a_disputed_value_stays_withheld_until_one_of_its_landmarks_moves():
    report = load_sample("patellar-height")[1]
    disputed = report.model_copy(
        update={"error_model": report.error_model.model_copy(update={"disputed": {"PTI": "Disputed."}})}
    )
    unrelated_edit = edit_landmarks("patellar-height", shift_landmark(report, "P5", 1), previous=disputed)
    assert unrelated_edit.withheld == {"PTI": "Disputed."}
    assert not edit_landmarks("patellar-height", shift_landmark(report, "P3", 1), previous=disputed).withheld


def test_widened_interval_persists_until_one_of_its_landmarks_moves():
    report = load_sample("patellar-height")[1]
    cross_checked = report.model_copy(
        update={"error_model": report.error_model.model_copy(update={"differences": {"ISI": 0.29}})}
    )
    unaffected = edit_landmarks(
        "patellar-height", shift_landmark(report, "P3", 1), previous=cross_checked
    ).measurements["ISI"]
    assert (unaffected.uncertainty, unaffected.borderline) == (0.29, True)
    related_edit = edit_landmarks("patellar-height", shift_landmark(report, "P5", 1), previous=cross_checked)
    assert related_edit.measurements["ISI"].uncertainty < 0.2


def test_report_without_error_model_is_editable_and_keeps_withholding_reasons():
    report = load_sample("long-leg")[1]
    legacy_report = report.model_copy(update={"error_model": None, "withheld": {"AMA": "Unclear."}})
    after = edit_landmarks("long-leg", shift_landmark(report, "v10", y=0.01), previous=legacy_report)
    assert after.withheld["AMA"] == "Unclear."
    assert get_values(after)["HKA"] == get_values(report)["HKA"]


def test_wrong_side_withholds_trochlear_measurements():
    after = edit_landmarks("trochlea", {}, side=load_sample("trochlea")[1].side.opposite)
    assert not after.measurements


def test_moving_one_ankle_changes_lld_of_both_legs():
    series, right, (_, left) = load_sample("long-leg")
    after = edit_landmarks("long-leg", shift_landmark(right, "v10", y=10 / series[0].header.ImagerPixelSpacing[0]))
    contralateral = ANALYSES["long-leg"].measure_landmarks(series, left.landmarks, Hints(), left, [after])
    assert get_values(after)["LLD"] - get_values(right)["LLD"] == pytest.approx(10, abs=0.8)
    assert get_values(contralateral)["LLD"] == -get_values(after)["LLD"]
    assert "LLD" in ANALYSES["long-leg"].measure_landmarks(series, left.landmarks, Hints(), left, []).withheld


@pytest.mark.parametrize(
    ("side", "to_stored", "pixels", "attributes"),
    [
        (Side.RIGHT, lambda x, y: (x, y), (1000, 250), {}),
        (Side.LEFT, lambda x, y: (250 - x, y), (1000, 250), {}),
        (Side.RIGHT, lambda x, y: (250 - x, 1000 - y), (1000, 250), {}),
        (Side.RIGHT, lambda x, y: (y, 250 - x), (250, 1000), {}),
        (Side.RIGHT, lambda x, y: (250 - x, y), (1000, 250), {"PatientOrientation": ["R", "F"]}),
        (Side.RIGHT, lambda x, y: (x, y / 2), (500, 250), {"ImagerPixelSpacing": [2, 1]}),
    ],
)
def test_manual_hka_is_invariant_to_stored_orientation(side, to_stored, pixels, attributes):
    report = measure_manual_landmarks(
        {name: to_stored(*point) for name, point in LEG.items()}, side, pixels, **attributes
    )
    assert get_values(report)["HKA"] == EXPECTED_HKA
    assert get_values(report)["tibia_length"] == 401.5


@pytest.mark.parametrize(
    ("points", "side", "attributes", "message"),
    [
        (LEG, Side.LEFT, {}, "show the other leg"),
        (LEG, None, {}, "which leg"),
        (LEG, Side.RIGHT, {"Modality": "XC"}, "perspective"),
        (LEG | {"v1": (-1, 5)}, Side.RIGHT, {}, "outside its image"),
        (LEG | {"T1": (5, 5)}, Side.RIGHT, {}, "not one of the landmarks"),
        ({}, Side.RIGHT, {}, "no landmark"),
    ],
)
def test_invalid_radiograph_landmarks_are_rejected(points, side, attributes, message):
    with pytest.raises(UnsuitableError, match=message):
        measure_manual_landmarks(points, side, **attributes)


def test_landmarks_in_two_series_or_another_plane_or_study_are_rejected():
    series, report, _ = load_sample("trochlea")
    sagittal = next(candidate for candidate in series if candidate.plane == "sagittal").frames[0].create_landmark(5, 5)
    unrelated_series = Series.from_datasets(*build_mr_series(np.ones((1, 8, 8), np.uint16), AXIAL))
    unrelated_landmark = unrelated_series.frames[0].create_landmark(5, 5)
    for changes, message in (
        ({"TT": sagittal}, "one series"),
        (dict.fromkeys(report.landmarks, sagittal), "parallel axial"),
        ({"TT": unrelated_landmark}, "not in the study"),
    ):
        with pytest.raises(UnsuitableError, match=message):
            edit_landmarks("trochlea", changes)


@all_analyses
def test_check_manifest_reports_incompatible_networks(name):
    analysis = ANALYSES[name]
    manifest = Manifest.from_directory(SHIPPED_DIRECTORY / analysis.bundle_name)
    assert analysis.check_manifest(manifest) is None
    manifest.networks["refiner"].shape = (1, 64, 64)
    assert "input specification differs from this version's in: shape." in analysis.check_manifest(manifest)
    manifest.networks["refiner"].landmarks.reverse()
    assert "other landmarks" in analysis.check_manifest(manifest)
    del manifest.networks["refiner"]
    assert "no refiner" in analysis.check_manifest(manifest)
