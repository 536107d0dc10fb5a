"""The agreement between the values of a faster precision and those of float32."""

from collections.abc import Iterable, Iterator

import numpy as np

from kneemetry.measurements import QUANTITIES, Report
from kneemetry_training.evaluation import EvaluationMetrics

MAX_HALF_WIDTH_FRACTION, MIN_AGREEING_FRACTION = 0.2, 0.95
"""A faster precision is acceptable if this fraction of the values moves by at most that fraction of its half-width."""


def iter_relative_differences(report: Report, reference: Report) -> Iterator[float]:
    """Yield the difference of each value that both reports have, in half-widths of `reference`."""
    for key in report.measurements.keys() & reference.measurements.keys() & QUANTITIES.keys():
        expected, half_width = reference.measurements[key].value_and_uncertainty
        yield round(abs(report.measurements[key].value_and_uncertainty[0] - expected) / half_width, 6)


def summarise_differences(pairs: Iterable[tuple[Report, Report]]) -> EvaluationMetrics:
    """Return the agreement of the first report of each of `pairs` with the second, which is the reference."""
    differences, gained_count, lost_count = list[float](), 0, 0
    for report, reference in pairs:
        differences += iter_relative_differences(report, reference)
        gained_count += len(report.measurements.keys() - reference.measurements.keys())
        lost_count += len(reference.measurements.keys() - report.measurements.keys())
    return {
        "values": len(differences),
        "within_limit": int(np.less_equal(differences, MAX_HALF_WIDTH_FRACTION).sum()),
        "largest_half_widths": max(differences, default=None),
        "gained": gained_count,
        "lost": lost_count,
    }
