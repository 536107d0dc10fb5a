"""The measurements of a knee MRI report, from its landmarks, its frame and its error model."""

import numpy as np

from kneemetry.analyses.editing import LandmarkFrames
from kneemetry.analyses.knee_mri.contract import SULCUS
from kneemetry.analyses.knee_mri.projection import MeasuredPlane, can_project, project_onto_frame
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Frame, Lps, Plane, read_age_years
from kneemetry.measurements import (
    Conventions,
    ErrorModel,
    Report,
    evaluate_measurements,
    record_slice_obliquity,
    widen_intervals,
)

_MANUAL_SD_MM = (0.5, 0.5)
"""Assumed standard deviation of a manually placed landmark: about one pixel."""
_MIN_CORTEX_LENGTH_MM = 8.0


def measure_report(draft: Report, landmark_frames: LandmarkFrames, plane: Plane, conventions: Conventions) -> Report:
    """Return `draft` with the measurements of its landmarks, which are projected onto the anatomical `plane`."""
    error_model, measured = draft.error_model or ErrorModel(), MeasuredPlane.from_report(draft, landmark_frames, plane)
    if measured.points and plane is Plane.AXIAL and draft.side is None:
        raise UnsuitableError("The side is required: state which knee this is.")
    landmarks, sds = dict(draft.landmarks), dict.fromkeys(measured.points, _MANUAL_SD_MM) | error_model.sds
    errors = [{name: np.array(shift) for name, shift in error.items()} for error in error_model.correlated_errors]
    if weights := compute_cortex_weights(measured):
        point = measured.points["B0"] = np.sum([weight * measured.points[name] for name, weight in weights.items()], 0)
        landmarks["B0"] = project_onto_frame(
            _select_frame(landmark_frames, point, measured.normal), point, measured.normal
        )
        sds["B0"] = np.hypot(*(np.multiply(weight, sds[name]) for name, weight in weights.items())).tolist()
        for error in errors:
            error["B0"] = np.sum([weight * error.get(name, np.zeros(2)) for name, weight in weights.items()], 0)
    measurements, withheld = evaluate_measurements(
        draft.analysis,
        measured.project_vectors(measured.points),
        sds,
        age_years=read_age_years(landmark_frames.series.header),
        correlated_errors=errors
        + [measured.compute_rotation_error(rotation) for rotation in error_model.frame_errors if draft.frame],
        landmark_errors=error_model.landmark_errors,
        blocked_measurements=error_model.disputed,
        normal_ranges=conventions.normal_ranges,
    )
    # The profile would contradict a groove that a user has corrected or removed.
    has_profile = "SA" in measurements and set(SULCUS.landmarks).isdisjoint(draft.placed_by_hand)
    profile = draft.groove_profile if has_profile else []
    marks = [
        *(landmark for _, landmark in sorted(landmarks.items())),
        *(mark for row in profile for mark in row.points),
    ]
    changes = {
        "measurements": widen_intervals(measurements, error_model.differences),
        "withheld": withheld,
        "landmarks": landmarks,
        "groove_profile": profile,
        "images": list(dict.fromkeys(landmark.image for landmark in marks)) or draft.images,
    }
    report, orientation = draft.model_copy(update=changes), landmark_frames.reference_frame.orientation
    return record_slice_obliquity(report, orientation.normal) if orientation else report


def compute_cortex_weights(measured: MeasuredPlane) -> dict[str, float]:
    """Return the weights of B1 and B2 that give the point of their line at the height of B3, if there is one."""
    if not measured.points.keys() >= {"B1", "B2", "B3"}:
        return {}
    lower, upper, bump = (float(measured.points[name] @ measured.normal) for name in ("B1", "B2", "B3"))
    if abs(upper - lower) < _MIN_CORTEX_LENGTH_MM:
        return {}
    return {"B1": (upper - bump) / (upper - lower), "B2": (bump - lower) / (upper - lower)}


def _select_frame(landmark_frames: LandmarkFrames, point: Lps, normal: Lps) -> Frame:
    """Return the slice of B3 or, if the slices are in another plane than the measured one, the nearest to `point`."""
    bump_plane = landmark_frames.frames["B3"].image_plane
    assert bump_plane
    slice_normal = bump_plane.orientation.normal
    if can_project(slice_normal, normal):
        return landmark_frames.frames["B3"]
    distances = {
        frame: abs((frame.image_plane.position - point) @ slice_normal)
        for frame in landmark_frames.series.frames
        if frame.image_plane
    }
    return min(distances, key=distances.__getitem__)
