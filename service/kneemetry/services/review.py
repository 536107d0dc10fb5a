"""Preview, approval and rejection of a report."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import sha256

from kneemetry.accounts.audit import Actor
from kneemetry.analyses.base import Analysis, Hints
from kneemetry.analyses.long_leg.ruler_edit import RulerEdit, apply_ruler
from kneemetry.context import AppContext
from kneemetry.db.study_tables import ReviewDecision, RevisionState
from kneemetry.errors import ConflictError
from kneemetry.imaging import Series
from kneemetry.measurements import MEASUREMENT_SETS, Report
from kneemetry.repositories import endpoints, reviews
from kneemetry.repositories.job_actions import IMAGES_EXPIRED
from kneemetry.repositories.reviews import JobChangedError, ReviewTarget
from kneemetry.repositories.revision_diff import has_common_image
from kneemetry.repositories.revisions import ModelProposal, ReviewSignature, RevisionChange
from kneemetry.services import contralateral, result_encoding
from kneemetry.services.report_edit import ReportEdit, ReportEditor, is_review_stale
from kneemetry.services.result_encoding import CorruptFileError, RevisionEncoder

_HEADER_CACHE_SIZE, _MAX_ATTEMPTS = 8, 3


@dataclass(frozen=True)
class Reviewer:
    """The user who approves or rejects a report."""

    actor: Actor
    name: str
    """The name that the report shows."""


@dataclass(frozen=True)
class _ReviewRequest:
    """An approval or a rejection of one revision."""

    reviewer: Reviewer
    revision_id: int
    version: str | None
    action: str
    """The action in the audit trail."""
    content: str
    build_change: Callable[[ReviewTarget], RevisionChange]
    ruler: RulerEdit | None = None

    @property
    def digest(self) -> str:
        return sha256(repr((self.reviewer.actor.name, self.action, self.content)).encode()).hexdigest()


class ReviewService:
    """Applies reviews and creates the resulting revisions.

    A review is retried if the job changes concurrently. A request that its user repeats succeeds without an effect.
    """

    def __init__(self, context: AppContext, analyses: Mapping[str, Analysis]) -> None:
        self._context, self._analyses, self._hints = context, analyses, Hints(conventions=context.settings)
        self._read_headers = lru_cache(_HEADER_CACHE_SIZE)(partial(result_encoding.read_headers, context.file_store))

    def get_job_series(self, job_id: int) -> list[Series]:
        """Return the series of `job_id`, or an empty list if its images were removed.

        The series are cached, so decode pixels only on copies of the frames.
        """
        return self._read_headers(reviews.list_image_files(self._context.database, job_id))

    def apply_edit(self, target: ReviewTarget, edit: ReportEdit) -> Report:
        """Return the report of `target` with `edit` applied. Raise `ConflictError` if its images were removed."""
        if not target.files:
            raise ConflictError(IMAGES_EXPIRED)
        editor = ReportEditor(self._analyses[target.analysis], self._read_headers(target.files), self._hints, target)
        return editor.apply_edit(edit)

    def approve_report(self, reviewer: Reviewer, revision_id: int, edit: ReportEdit) -> int:
        """Approve `revision_id` with `edit`, and return the job ID."""

        def build_change(target: ReviewTarget) -> RevisionChange:
            report, base = self.apply_edit(target, edit), target.base
            names = MEASUREMENT_SETS[report.analysis].editable_landmarks
            has_moved = any(report.landmarks.get(name) != base.report.landmarks.get(name) for name in names)
            is_corrected = has_moved or report.side != base.report.side or edit.ruler is not None
            reason = f"{'Corrected and approved' if is_corrected else 'Approved'} by {reviewer.name}."
            signature = self._create_signature(reviewer, ReviewDecision.APPROVED, blind=edit.blind)
            return RevisionChange(
                report, base, RevisionState.CURRENT, reason, signature, base.proposal or base.automatic
            )

        content = json.dumps(edit.model_dump(mode="json", exclude={"blind", "version"}), sort_keys=True)
        return self._commit_once(
            _ReviewRequest(reviewer, revision_id, edit.version, "approve-report", content, build_change, edit.ruler)
        )

    def reject_report(self, reviewer: Reviewer, revision_id: int, reason: str, version: str | None) -> int:
        """Withdraw `revision_id` with `reason`, and return the job ID. This also works after the images were
        removed.
        """

        def build_change(target: ReviewTarget) -> RevisionChange:
            base = target.base
            if base.state is RevisionState.WITHDRAWAL and not is_review_stale(base):
                raise ConflictError("The report is already withdrawn.")
            full_reason = f"Rejected by {reviewer.name}: {reason}"
            signature = self._create_signature(reviewer, ReviewDecision.REJECTED)
            return RevisionChange(
                base.report, base, RevisionState.WITHDRAWAL, full_reason, signature, base.proposal or base.automatic
            )

        return self._commit_once(_ReviewRequest(reviewer, revision_id, version, "reject-report", reason, build_change))

    def _create_signature(
        self, reviewer: Reviewer, decision: ReviewDecision, *, blind: bool = False
    ) -> ReviewSignature:
        return ReviewSignature(decision, reviewer.actor.name, reviewer.name, self._context.database.now(), blind)

    def _commit_once(self, request: _ReviewRequest) -> int:
        """Commit `request` unless it has been committed before, and return the job ID."""
        database = self._context.database
        try:
            self._commit_with_retry(request)
        except ConflictError:
            if not reviews.has_review(database, request.revision_id, request.digest):
                raise
        return reviews.get_job_id(database, request.revision_id)

    def _commit_with_retry(self, request: _ReviewRequest) -> None:
        for _ in range(_MAX_ATTEMPTS - 1):
            with suppress(JobChangedError):
                return self._commit_review(request)
        return self._commit_review(request)

    def _commit_review(self, request: _ReviewRequest) -> None:
        database = self._context.database
        target = reviews.get_review_target(database, request.revision_id, request.version)
        destinations = endpoints.get_destinations(database, self._context.settings)
        change = replace(request.build_change(target), request_digest=request.digest)
        try:
            series = result_encoding.read_verified_series(self._context.file_store, target.files)
        except CorruptFileError:
            if change.state is RevisionState.CURRENT:
                raise
            series = []
        changes = [change]
        if series:
            changes += self._generate_contralateral_changes(target, change, series, request)
        encoder = RevisionEncoder(self._context, target.study_uid, destinations)
        encoded_revisions = [encoder.encode_revision(pending_change, series) for pending_change in changes]
        reviews.commit_review(database, request.reviewer.actor, request.action, target, encoded_revisions, destinations)

    def _generate_contralateral_changes(
        self, target: ReviewTarget, change: RevisionChange, series: Sequence[Series], request: _ReviewRequest
    ) -> Iterator[RevisionChange]:
        base, approved_report = target.base, change.report if change.state is RevisionState.CURRENT else None
        is_unchanged = (change.report.landmarks, change.report.side) == (base.report.landmarks, base.report.side)
        if approved_report and is_unchanged and base.state is RevisionState.CURRENT and not request.ruler:
            return
        analysis = self._analyses[target.analysis]
        swapped = approved_report and contralateral.find_swapped_revision(target, approved_report.side)
        for other in (revision for revision in target.others if has_common_image(revision.report, base.report)):
            report, hints = other.report, self._hints
            if other is swapped and report.side:
                hints = replace(hints, side=report.side.opposite)
            if request.ruler and report.measurements:
                report = apply_ruler(report, request.ruler, other.automatic, series)
            if approved_report and (hints.side or report is not other.report):
                report = analysis.measure_landmarks(series, report.landmarks, hints, report, [approved_report])
            else:
                report = contralateral.update_contralateral_values(analysis, series, hints, report, approved_report)
            if hints.side or (report.measurements, report.notes) != (other.report.measurements, other.report.notes):
                subject = "The side" if hints.side else "A value"
                reason = f"{subject} follows {request.reviewer.name}'s review of the other side."
                proposal = ModelProposal(other.proposal, other.outdated)
                yield RevisionChange(report, other, other.state, reason, other.signature, other.automatic, proposal)
