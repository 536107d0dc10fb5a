"""Conversion of user-edited landmarks to a draft report."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Frame, Series, read_laterality
from kneemetry.measurements import MEASUREMENT_SETS, ErrorModel, Landmark, MeasurementSet, Report, Side
from kneemetry.measurements.report import ContralateralLeg

NO_MODEL = "none"
_SIDE_REASON_PREFIX = "The side is "
"""The start of each withholding reason that doubts the side, also in stored reports."""


class LandmarkFrames(NamedTuple):
    """The series and the frames that contain the landmarks of a report."""

    series: Series
    frames: Mapping[str, Frame]
    """The frame of each landmark, by landmark name."""
    reference_frame: Frame
    """One frame of the report. It is set even if the report has no landmarks."""

    @classmethod
    def from_landmarks(
        cls, study: Sequence[Series], landmarks: Mapping[str, Landmark], images: Collection[str]
    ) -> LandmarkFrames:
        """Look up the frames of `landmarks` in `study`. Without landmarks, use the first frame of `images`.

        Raise `UnsuitableError` unless the frames exist and belong to one series.
        """
        frame_index = {(frame.source, frame.number): (series, frame) for series in study for frame in series.frames}
        locations = {name: _locate_landmark(name, landmark, frame_index) for name, landmark in landmarks.items()}
        if len({series for series, _ in locations.values()}) > 1:
            raise UnsuitableError("The landmarks must all lie in one series: the patient can move between series.")
        image_locations = (location for (source, _), location in frame_index.items() if source in images)
        reference = next(chain(locations.values(), image_locations), None)
        if reference is None:
            raise UnsuitableError("There is no landmark on these images.")
        series, reference_frame = reference
        return cls(series, {name: frame for name, (_, frame) in locations.items()}, reference_frame)


def _locate_landmark(
    name: str, landmark: Landmark, frame_index: Mapping[tuple[str, int], tuple[Series, Frame]]
) -> tuple[Series, Frame]:
    if (landmark.image, landmark.frame) not in frame_index:
        raise UnsuitableError(f"Landmark {name} is on an image that is not in the study.")
    return frame_index[landmark.image, landmark.frame]


def apply_landmark_edits(
    measurement_set: MeasurementSet,
    study: Sequence[Series],
    landmarks: Mapping[str, Landmark],
    side: Side | None,
    previous: Report | None,
) -> tuple[Report, LandmarkFrames]:
    """Return a draft of `previous` with `landmarks` and `side`, and the frames of its landmarks.

    If `previous` is None, start from an empty report. Raise `UnsuitableError` if a landmark has an unknown name or lies
    outside its image.
    """
    if unknown := landmarks.keys() - measurement_set.landmarks.keys():
        valid_names = ", ".join(measurement_set.editable_landmarks)
        raise UnsuitableError(f"{min(unknown)!r} is not one of the landmarks {valid_names}.")
    landmarks = {name: landmarks[name] for name in measurement_set.editable_landmarks if name in landmarks}
    landmark_frames = LandmarkFrames.from_landmarks(study, landmarks, previous.images if previous else ())
    base_report = previous or _create_empty_report(measurement_set, landmark_frames)
    if base_report.images and all(frame.source not in base_report.images for frame in landmark_frames.series.frames):
        # The patient can have moved between the series, so the frame of the previous one does not apply.
        base_report = base_report.model_copy(update={"frame": None, "groove_profile": []})
    moved = {name for name, landmark in landmarks.items() if landmark != base_report.landmarks.get(name)}
    for name in moved:
        landmark, frame = landmarks[name], landmark_frames.frames[name]
        if not (0 <= landmark.x <= frame.columns and 0 <= landmark.y <= frame.rows):
            raise UnsuitableError(f"Landmark {name} lies outside its image of {frame.columns} x {frame.rows} pixels.")
    removed = base_report.landmarks.keys() - landmarks.keys()
    error_model = _revise_error_model(measurement_set, base_report, moved | removed, landmarks)
    changes = {
        "side": side or base_report.side,
        "side_assumed": base_report.side_assumed and side is None,
        "landmarks": landmarks,
        "osteotomy": None,  # It follows from the landmarks and from `osteotomy_request`, which is kept.
        "placed_by_hand": [name for name in landmarks if name in moved or name in base_report.placed_by_hand],
        "error_model": _remove_side_reasons(error_model) if side else error_model,
    }
    return base_report.model_copy(update=changes), landmark_frames


def _create_empty_report(measurement_set: MeasurementSet, landmark_frames: LandmarkFrames) -> Report:
    return Report(
        analysis=measurement_set.name,
        side=read_laterality(landmark_frames.reference_frame.header).side,
        study=landmark_frames.series.study,
        model=NO_MODEL,
        images=[landmark_frames.reference_frame.source],
    )


def _revise_error_model(
    measurement_set: MeasurementSet, previous: Report, changed: Collection[str], present: Collection[str]
) -> ErrorModel:
    """Return the error model of `previous` without the entries that depend on the `changed` landmarks.

    If `previous` has no error model, each withheld measurement stays withheld until one of its landmarks changes.
    """
    error_model = previous.error_model or ErrorModel(disputed=previous.withheld)
    affected_keys = {
        definition.key
        for definition in measurement_set.definitions
        if any(name in changed for name in measurement_set.get_source_landmarks(definition))
    }
    changes = {
        "sds": {name: sd for name, sd in error_model.sds.items() if name not in changed},
        "correlated_errors": [
            {name: shift for name, shift in error.items() if name not in changed}
            for error in error_model.correlated_errors
        ],
        "landmark_errors": {
            name: reason for name, reason in error_model.landmark_errors.items() if name not in present
        },
        "disputed": {key: reason for key, reason in error_model.disputed.items() if key not in affected_keys},
        "differences": {
            key: difference for key, difference in error_model.differences.items() if key not in affected_keys
        },
    }
    return error_model.model_copy(update=changes)


def _remove_side_reasons(error_model: ErrorModel) -> ErrorModel:
    def filter_reasons(reasons: Mapping[str, str]) -> dict[str, str]:
        return {name: reason for name, reason in reasons.items() if not reason.startswith(_SIDE_REASON_PREFIX)}

    return error_model.model_copy(
        update={
            "landmark_errors": filter_reasons(error_model.landmark_errors),
            "disputed": filter_reasons(error_model.disputed),
        }
    )


def attach_side_draft(report: Report, side_draft: Report) -> Report:
    """Return `report`, whose side is in doubt, with the `side_draft` that applies if a user states that side."""
    error_model = (report.error_model or ErrorModel()).model_copy(update={"side_draft": side_draft.to_stored_json()})
    return report.model_copy(update={"error_model": error_model})


def get_side_draft(report: Report) -> Report | None:
    """Return the draft that `attach_side_draft` stored in `report`, unless `report` has landmarks of its own."""
    if report.landmarks or not (report.error_model and report.error_model.side_draft):
        return None
    return Report.model_validate(report.error_model.side_draft | {"study": report.study})


def record_contralateral_leg(error_model: ErrorModel, contralateral_report: Report | None) -> ErrorModel:
    """Return `error_model` with the part of `contralateral_report` that `restore_other_reports` requires."""
    leg = None
    if report := contralateral_report:
        names = MEASUREMENT_SETS[report.analysis].editable_landmarks
        landmarks = {name: landmark for name, landmark in report.landmarks.items() if name in names}
        leg = ContralateralLeg(landmarks=landmarks, sds=(report.error_model or ErrorModel()).sds)
    return error_model.model_copy(update={"contralateral_leg": leg})


def restore_other_reports(draft: Report) -> list[Report]:
    """Return a draft of the other leg that `draft` was last computed with, or an empty list."""
    if not (draft.side and draft.error_model and (leg := draft.error_model.contralateral_leg)):
        return []
    changes = {"side": draft.side.opposite, "landmarks": leg.landmarks, "error_model": ErrorModel(sds=leg.sds)}
    return [draft.model_copy(update=changes)]
