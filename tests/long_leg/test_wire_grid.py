"""Tests of the detection of lost rows from a wire grid."""

import numpy as np
import pytest

from demo_films import analyse_images, assert_values_are_true, load_demo_pixels, make_series
from kneemetry.analyses.long_leg import seams
from kneemetry.analyses.long_leg.wire_grid import find_irregular_gaps

WIRES = np.arange(20) * 50.0


def draw_grid(slope=0.0):
    pixels = load_demo_pixels().astype(np.float32)
    rows, columns = np.indices(pixels.shape)
    return (0.9 * pixels + 20 * np.exp(-(((rows + slope * columns) % 71.3 - 30) ** 2))).astype(np.uint8)


@pytest.fixture
def without_network_evidence(monkeypatch):
    monkeypatch.setattr(seams.SeamProfile, "get_max_logit", lambda *_: -9.0)


@pytest.mark.parametrize("offset_mm", [-40, -20, -6, 6, 25])
@pytest.mark.parametrize("index", [2, 10, 18])
def test_lost_or_repeated_rows_give_one_irregular_gap(offset_mm, index):
    heights = WIRES + offset_mm * (np.arange(20) >= index)
    assert np.array(find_irregular_gaps(heights)).tolist() == [heights[index - 1 : index + 1].tolist()]


@pytest.mark.parametrize(
    "heights",
    [
        WIRES,
        np.delete(WIRES, [3, 8, 9]),
        np.sort([*WIRES, -20, 312, 644, 694, 985]),
        WIRES + np.random.default_rng(0).uniform(-1, 1, 20),
        np.array([0.0, 50, 100, 130, 180, 230]),
        np.zeros(0),
    ],
    ids=["regular", "hidden wires", "other lines", "jitter", "too few wires", "no lines"],
)
def test_grid_without_a_fault_has_no_irregular_gap(heights):
    assert find_irregular_gaps(heights) == []


@pytest.mark.parametrize("line_count", [20, 40, 80, 140])
def test_line_noise_is_not_a_broken_grid(line_count):
    for seed in range(25):
        gaps = 4 + np.random.default_rng(seed).exponential(1150 / line_count - 4, line_count)
        assert find_irregular_gaps(gaps.cumsum()) == []


@pytest.mark.usefixtures("without_network_evidence")
@pytest.mark.parametrize(
    ("first_row", "slope", "part", "key", "kept_key"),
    [(480, 0, "thigh", "femur_length", "tibia_length"), (1050, 0.01, "lower leg", "tibia_length", "femur_length")],
)
def test_grid_alone_withholds_the_lengths_that_span_lost_rows(first_row, slope, part, key, kept_key):
    reports = analyse_images(make_series(np.delete(draw_grid(slope), np.s_[first_row : first_row + 12], 0))).reports
    assert [f"do not join up in the {part}" in report.withheld[key] for report in reports] == [True, True]
    assert all(report.measurements.keys() >= {kept_key, "HKA", "JLCA"} for report in reports)


@pytest.mark.slow
def test_intact_grid_withholds_nothing():
    reports = analyse_images(make_series(draw_grid())).reports
    assert_values_are_true(reports)
    assert [report.withheld.keys() - {"miniaci_angle"} for report in reports] == [set(), set()]


@pytest.mark.slow
@pytest.mark.usefixtures("without_network_evidence")
def test_grid_break_at_the_knee_withholds_the_joint_line_angles():
    pixels = draw_grid()
    knee_row = round(analyse_images(make_series(pixels)).reports[0].landmarks["v7"].y)
    reports = analyse_images(make_series(np.delete(pixels, np.s_[knee_row + 8 : knee_row + 20], 0))).reports
    assert ["do not join up" in report.withheld["JLCA"] for report in reports] == [True, True]
