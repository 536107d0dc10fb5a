"""Tests of Dejour's classification."""

import numpy as np
import pytest

from knee_factories import TROCHLEA, build_knee_report, build_knee_series
from kneemetry.measurements import DEFINITIONS, MEASUREMENT_SETS, evaluate_measurements, widen_intervals
from kneemetry.reports import write_results
from kneemetry.reports.drawing import Drawing


def measure_trochlea(angle=145, inclination=20, bump=3, sd=0.01, **options):
    """Measure a trochlea with the proximal sulcus `angle` and the `inclination` in degrees, and the `bump` in mm."""
    rise, lateral_rise = 15 * np.tan(np.radians([(180 - angle) / 2, inclination]))
    points = TROCHLEA | {"D3": (15, 60 + rise), "D4": (0, 60), "D5": (-15, 60 + rise), "T6": (17, 58 + lateral_rise)}
    points |= {"B3": (0, 56 + bump)}
    return evaluate_measurements("trochlea", points, dict.fromkeys(points, sd), **{"age_years": None} | options)


@pytest.mark.parametrize(
    ("angle", "inclination", "bump", "expected_type"),
    [
        *[(156.9, 14, 3, "0"), (145, 20, 8, "0"), (157, 20, 4.9, "1"), (145, 13.9, 3, "1"), (179.9, 0.1, 3, "1")],
        *[(180, 20, 3, "2"), (145, 0, 4.9, "2"), (157, 20, 5, "3"), (145, 10, 5, "3"), (190, -5, 6, "3")],
    ],
)
def test_type_follows_the_limits(angle, inclination, bump, expected_type):
    reported, _ = measure_trochlea(angle, inclination, bump)
    assert [reported[key].value for key in ("SA_proximal", "LTI", "central_bump")] == [angle, inclination, bump]
    assert reported["dejour_type"].value == expected_type


def test_findings_of_the_criteria_start_at_the_limits_of_the_type():
    reported, _ = measure_trochlea(angle=157.2, bump=5.1)
    assert [reported[key].finding for key in ("SA_proximal", "central_bump")] == ["dysplastic", "prominent"]
    assert (reported["dejour_type"].value, reported["dejour_type"].alternatives) == ("3", [])


@pytest.mark.parametrize("age_years", [None, 6])
def test_alternatives_list_the_types_within_the_intervals(age_years):
    result = measure_trochlea(angle=156, bump=4.8, sd=0.3, age_years=age_years)[0]["dejour_type"]
    assert (result.value, result.alternatives, result.borderline) == ("0", ["1", "3"], True)


def test_widened_interval_adds_alternatives():
    reported, _ = measure_trochlea(angle=150)
    result = widen_intervals(reported, {"SA_proximal": 8, "dejour_type": 1})["dejour_type"]
    assert (result.value, result.alternatives, result.borderline) == ("0", ["1"], True)
    assert widen_intervals(reported, {}) == reported


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"landmark_errors": {"D5": "Out of view."}}, "SA_proximal"),
        ({"landmark_errors": {"B2": "Out of view."}, "angle": 157}, "central_bump"),
        ({"landmark_errors": {"B2": "Out of view."}, "inclination": -5}, "central_bump"),
        ({"landmark_errors": {"B2": "Too low.", "D5": "Out of view."}}, "SA_proximal"),
        ({"blocked_measurements": {"central_bump": "Two series disagree."}, "angle": 185}, "central_bump"),
        ({"blocked_measurements": {"LTI": "Two series disagree."}}, "LTI"),
        ({"sd": 1.6}, "SA_proximal"),
        ({"angle": 240}, "SA_proximal"),
    ],
)
def test_withheld_criterion_withholds_the_type(options, key):
    _, withheld = measure_trochlea(**options)
    assert withheld["dejour_type"] == withheld[key]


@pytest.mark.parametrize(
    "options",
    [
        {"landmark_errors": {"B2": "Out of view."}},
        {"blocked_measurements": {"central_bump": "Disputed."}},
        {"bump": 20},
    ],
)
@pytest.mark.parametrize(("angle", "expected_alternatives"), [(145, []), (156, ["1", "3"])])
def test_type_0_is_reported_without_the_bump(options, angle, expected_alternatives):
    reported, withheld = measure_trochlea(angle, sd=0.2, **options)
    assert list(withheld) == ["central_bump"]
    assert (reported["dejour_type"].value, reported["dejour_type"].alternatives) == ("0", expected_alternatives)


def test_widened_interval_adds_every_type_that_an_unknown_bump_allows():
    reported, _ = measure_trochlea(angle=150, landmark_errors={"B2": "Out of view."})
    result = widen_intervals(reported, {"SA_proximal": 8})["dejour_type"]
    assert (result.value, result.alternatives, result.borderline) == ("0", ["1", "3"], True)


def test_source_landmarks_of_the_type_include_those_of_the_bump():
    assert MEASUREMENT_SETS["trochlea"].get_source_landmarks(DEFINITIONS["dejour_type"]) >= {"B1", "B2", "B3"}


def test_type_without_the_bump_landmarks_is_drawn_and_encoded(tmp_path):
    series = build_knee_series()
    measurements, withheld = measure_trochlea(landmark_errors={"B2": "Out of view."})
    report = build_knee_report("trochlea", series)
    landmarks = {name: landmark for name, landmark in report.landmarks.items() if not name.startswith("B")}
    report = report.model_copy(update={"measurements": measurements, "withheld": withheld, "landmarks": landmarks})
    drawing = Drawing(report, [series])
    (polyline,) = drawing.list_polylines("dejour_type")
    assert polyline.points == pytest.approx(np.array([drawing.get_landmark_point(name) for name in ("D3", "D4", "D5")]))
    assert write_results([report], [series], tmp_path)
