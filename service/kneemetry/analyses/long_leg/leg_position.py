"""Detection of manual landmarks on the wrong leg of a radiograph, where they would invert the sign of each angle."""

from collections.abc import Sequence

import numpy as np

from kneemetry.analyses.editing import LandmarkFrames
from kneemetry.analyses.long_leg.measurement import find_contralateral_report
from kneemetry.analyses.long_leg.preprocessing import apply_homography
from kneemetry.analyses.long_leg.projection import estimate_projection
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Series
from kneemetry.measurements import ErrorModel, Report
from kneemetry.measurements.long_leg import LONG_LEG

_AXIS_LANDMARKS = ("HT", "v1", "v2", "v4", "v7", "v9", "v10")
_MIN_SEPARATION_MM = 25.0
"""The minimum lateral distance from the same landmark of the other leg. Touching ankles are about 70 mm apart."""
_MAX_MEDIAL_SHIFT_MM = 50.0


def check_leg_position(
    report: Report, study: Sequence[Series], automatic_report: Report, other_reports: Sequence[Report]
) -> None:
    """Raise `UnsuitableError` if most axis landmarks of `report` are on the other leg.

    They are compared with the other leg in `other_reports` or, without one, with this leg in `automatic_report`.
    """
    if report.analysis != LONG_LEG.name:
        return
    frame = LandmarkFrames.from_landmarks(study, report.landmarks, report.images).reference_frame
    projection = (report.error_model or ErrorModel()).projection or estimate_projection(report, frame, None)
    other_report = find_contralateral_report(report, other_reports)
    reference = other_report or automatic_report
    if projection is None or reference.images != report.images:
        return
    matrix = np.array(projection.matrix)

    def compute_lateral_mm(source: Report, name: str) -> float:
        landmark = source.landmarks[name]
        return float(apply_homography(matrix, (landmark.x, landmark.y))[0])

    names = [name for name in _AXIS_LANDMARKS if name in report.landmarks and name in reference.landmarks]
    offsets_mm = [compute_lateral_mm(report, name) - compute_lateral_mm(reference, name) for name in names]
    min_offset_mm = _MIN_SEPARATION_MM if other_report else -_MAX_MEDIAL_SHIFT_MM
    if 2 * sum(offset_mm < min_offset_mm for offset_mm in offsets_mm) > len(names):
        raise UnsuitableError(f"This report is for the {report.side} leg, but the landmarks are not on that leg.")
