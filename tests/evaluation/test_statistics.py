"""Statistics compared with published worked examples and with the results of Pingouin 0.7 for the same tables."""

import numpy as np
import pytest

from kneemetry.evaluation.statistics import (
    compute_agreement,
    compute_chi_square,
    compute_detection_statistics,
    compute_icc,
    estimate_proportion,
)
from kneemetry.measurements import Measurement

# Shrout and Fleiss 1979, table 2: six targets by four judges.
RATINGS = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
# Bland and Altman 1986: peak flow of 17 people, by the large and the mini Wright meter.
LARGE_METER_FLOWS = [494, 395, 516, 434, 476, 557, 413, 442, 650, 433, 417, 656, 267, 478, 178, 423, 427]
MINI_METER_FLOWS = [512, 430, 520, 428, 500, 600, 364, 380, 658, 445, 432, 626, 260, 477, 259, 350, 451]


def make_measurement(value, uncertainty=1):
    return Measurement(value=value, unit="deg", uncertainty=uncertainty, finding=None)


def unpack_estimate(estimate):
    return estimate.value, estimate.low, estimate.high


def test_icc_matches_shrout_and_fleiss():
    assert round(compute_icc(RATINGS).value, 2) == 0.29
    assert unpack_estimate(compute_icc(RATINGS)) == pytest.approx((0.289764, 0.018787, 0.761084), abs=1e-6)


def test_agreement_matches_bland_and_altman():
    result = compute_agreement(
        [(mini, make_measurement(large)) for large, mini in zip(LARGE_METER_FLOWS, MINI_METER_FLOWS, strict=True)]
    )
    assert (round(result.bias.value, 1), round(result.sd, 1)) == (-2.1, 38.8)
    assert (result.bias.low, result.bias.high) == pytest.approx((-22.0, 17.8), abs=0.06)
    assert result.limits == pytest.approx((-2.1 - 1.96 * 38.8, -2.1 + 1.96 * 38.8), abs=0.1)
    assert unpack_estimate(result.icc) == pytest.approx((0.945928, 0.857411, 0.980079), abs=1e-6)


def test_proportion_intervals_match_newcombe_1998():
    assert unpack_estimate(estimate_proportion(81, 263))[1:] == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert unpack_estimate(estimate_proportion(0, 20))[1:] == pytest.approx((0, 0.1611), abs=5e-5)


def test_chi_square_uses_no_continuity_correction():
    a, b, c, d = 237, 20, 64, 7
    result = compute_chi_square([[a, b], [c, d], [0, 0]])
    assert result.statistic == pytest.approx(
        (a + b + c + d) * (a * d - b * c) ** 2 / ((a + b) * (c + d) * (a + c) * (b + d))
    )
    assert (result.freedom, result.sparse) == (1, False)
    assert compute_chi_square([[30, 10], [10, 30]]).p == pytest.approx(7.744e-6, rel=1e-3)
    assert compute_chi_square([[3, 1], [1, 3]]).sparse
    assert compute_chi_square([[5, 0], [7, 0]]) is None


def test_agreement_tolerance_is_inclusive_and_excludes_withheld_values():
    result = compute_agreement(
        [(0.1, make_measurement(1.1)), (0.3, make_measurement(-1.7, 2)), (0, make_measurement(3)), (5, None)],
        tolerances=(1, 2),
    )
    assert (result.cases, result.reported, result.within, result.interval_holds) == (4, 3, {"1": 1, "2": 2}, 2)
    assert (result.error.mean, result.error.sd, result.error.worst) == pytest.approx((2, 1, 3))


def test_sdr_radius_is_exclusive_and_missing_landmark_is_undetected():
    result = compute_detection_statistics([0.5, 1.0, 2.4, 6.1, None])
    assert result.sdr == {"1": 1, "1.5": 2, "2": 2, "2.5": 3, "3": 3, "4": 3, "5": 3}
    assert (result.cases, result.placed, result.error.mean) == (5, 4, 2.5)


@pytest.mark.parametrize("values", [[], [1], [1, 1, 1], [1, 2, 3]])
@pytest.mark.parametrize("transform", [lambda x: x, lambda x: x + 1, lambda x: -x, lambda x: 7])
def test_agreement_is_finite_for_degenerate_input(values, transform):
    with np.errstate(all="raise"):
        text = repr(compute_agreement([(value, make_measurement(transform(value))) for value in values]))
    assert "nan" not in text
    assert "inf" not in text
