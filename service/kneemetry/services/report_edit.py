"""The changes of a reviewer, and their application to a revision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from kneemetry.analyses.base import Analysis, Hints
from kneemetry.analyses.editing import get_side_draft
from kneemetry.analyses.long_leg.leg_position import check_leg_position
from kneemetry.analyses.long_leg.osteotomy import replan_osteotomy
from kneemetry.analyses.long_leg.ruler_edit import RulerEdit, apply_ruler, has_ruler
from kneemetry.db.study_tables import ReviewDecision, RevisionState
from kneemetry.errors import ConflictError
from kneemetry.imaging import Series
from kneemetry.measurements import Landmark, Report, Side
from kneemetry.measurements.impression import MAX_TEXT_LENGTH, edit_comment, edit_impression, update_impression
from kneemetry.measurements.osteotomy.records import OsteotomyRequest
from kneemetry.repositories.reviews import ReviewTarget
from kneemetry.repositories.revision_diff import has_common_image
from kneemetry.repositories.revisions import PreviousRevision
from kneemetry.services.contralateral import find_swapped_revision

_LandmarkName = Annotated[str, StringConstraints(max_length=32)]
_REVIEWER_FIELDS = ("impression_edit", "comment", "osteotomy_request")
RevisionVersion = Annotated[
    str | None,
    Field(max_length=16, description="The `version` of the revision. If it differs now, the response has status 409."),
]


class ReportEdit(BaseModel):
    """The changes of a reviewer. A field that is None changes nothing, so they also apply to a newer revision."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"examples": [{"landmarks": {"v1": {"image": "1.2.3", "frame": 1, "x": 812.5, "y": 1040}}}]},
    )

    landmarks: dict[_LandmarkName, Landmark | None] = Field(
        {}, max_length=64, description="The landmarks to move or add. The value null removes a landmark."
    )
    side: Side | None = Field(None, description="Sets the side of the report.")
    start: Literal["current", "proposal", "blank"] = Field(
        "current", description="The landmarks to which the changes apply."
    )
    blind: bool = Field(False, description="True if the model's landmarks were hidden from the reviewer.")
    impression: str | None = Field(
        None,
        max_length=MAX_TEXT_LENGTH,
        description="Replaces the impression. An empty text restores the generated one.",
    )
    values_digest: str | None = Field(
        None,
        pattern="^[0-9a-f]{16}$",
        description="The `impression_edit.values_digest` of the preview for which `impression` was written. "
        "If the values differ now, the text is stored as outdated.",
    )
    comment: str | None = Field(
        None, max_length=MAX_TEXT_LENGTH, description="Replaces the comment. An empty text removes it."
    )
    osteotomy_request: OsteotomyRequest | Literal["automatic"] | None = Field(
        None, description="Replaces the request for an osteotomy plan. `automatic` restores the proposal."
    )
    ruler: RulerEdit | None = Field(
        None, description="Calibrates both legs of the radiograph. `automatic` removes a saved calibration."
    )
    version: RevisionVersion = None


@dataclass(frozen=True)
class ReportEditor:
    """Applies edits to the revision `target.base`, whose images are `series`."""

    analysis: Analysis
    series: Sequence[Series]
    hints: Hints
    target: ReviewTarget

    def apply_edit(self, edit: ReportEdit) -> Report:
        """Return the edited report. The texts are applied last, because they refer to the final values."""
        start, automatic_report = self._get_start_report(edit), self._get_automatic_report(edit)
        other_reports = self._list_other_reports(edit.side or start.side)
        report = self._edit_landmarks(edit, start, other_reports)
        if edit.landmarks:
            check_leg_position(report, self.series, automatic_report, other_reports)
        if edit.ruler:
            calibrated = apply_ruler(report, edit.ruler, automatic_report, self.series)
            report = self.analysis.measure_landmarks(
                self.series, report.landmarks, self.hints, calibrated, other_reports
            )
        if edit.osteotomy_request:
            request = edit.osteotomy_request if isinstance(edit.osteotomy_request, OsteotomyRequest) else None
            report = replan_osteotomy(report, request, self.series, self.hints, other_reports)
        return _edit_texts(report, edit)

    def _list_other_reports(self, side: Side | None) -> list[Report]:
        """Return the job's other reports, with the sides that they have if this report has `side`."""
        swapped = find_swapped_revision(self.target, side)
        return [
            other.report.model_copy(update={"side": side.opposite}) if side and other is swapped else other.report
            for other in self.target.others
        ]

    def _get_automatic_report(self, edit: ReportEdit) -> Report:
        base = self.target.base
        report = base.proposal if base.proposal and edit.start == "proposal" else base.automatic
        return get_side_draft(report) or report

    def _edit_landmarks(self, edit: ReportEdit, start: Report, other_reports: Sequence[Report]) -> Report:
        base = self.target.base
        if (side_draft := get_side_draft(start)) and side_draft.side is edit.side:
            start = _copy_reviewer_fields(start, side_draft)
        initial_landmarks = {} if edit.start == "blank" else start.landmarks
        landmarks = {name: landmark for name, landmark in {**initial_landmarks, **edit.landmarks}.items() if landmark}
        is_unchanged = landmarks == start.landmarks and not edit.side
        if is_unchanged and base.state is RevisionState.CURRENT and not base.outdated and start is base.report:
            return start  # Preserve the report that the reviewer saw, even if the settings have changed.
        hints = replace(self.hints, side=edit.side)
        return self.analysis.measure_landmarks(self.series, landmarks, hints, start, other_reports)

    def _get_start_report(self, edit: ReportEdit) -> Report:
        """Return the report to which `edit` applies. A proposal inherits the texts and the request of the revision."""
        report, proposal = self.target.base.report, self.target.base.proposal
        if edit.start == "proposal":
            if proposal is None:
                raise ConflictError("The revision has no proposal from the model.")
            return _copy_reviewer_fields(report, proposal)
        if not is_review_stale(self.target.base):
            return report
        # The patient and the scale may have changed.
        report = report.model_copy(update={"follow_up": proposal and proposal.follow_up})
        if proposal and has_common_image(proposal, report) and not has_ruler(report):
            return report.model_copy(update={"error_model": (get_side_draft(proposal) or proposal).error_model})
        return report


def _copy_reviewer_fields(source: Report, report: Report) -> Report:
    return report.model_copy(update={name: getattr(source, name) for name in _REVIEWER_FIELDS})


def _edit_texts(report: Report, edit: ReportEdit) -> Report:
    if edit.impression is not None:
        report = edit_impression(report, edit.impression)
        if report.impression_edit and edit.values_digest:
            impression_edit = report.impression_edit.model_copy(update={"values_digest": edit.values_digest})
            report = update_impression(report.model_copy(update={"impression_edit": impression_edit}))
    return report if edit.comment is None else edit_comment(report, edit.comment)


def is_review_stale(base: PreviousRevision) -> bool:
    """Return whether the images or the patient identity have changed since the review of `base`."""
    return base.outdated or (base.signature is not None and base.signature.decision is ReviewDecision.INVALIDATED)
