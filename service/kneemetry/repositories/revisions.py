"""Reads the latest revision of each report, and stores the revisions that replace them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from kneemetry.config.endpoints import Destination, OutputType
from kneemetry.db.database import Database
from kneemetry.db.follow_up_tables import FollowUpCheck
from kneemetry.db.study_tables import (
    DeliveryState,
    Finding,
    Instance,
    Job,
    JobState,
    ResultObject,
    Retraction,
    ReviewDecision,
    Revision,
    RevisionState,
    StoredSeries,
    StoredStudy,
)
from kneemetry.measurements import BORDERLINE, is_stack_modality
from kneemetry.measurements.report import Report, SkippedInput
from kneemetry.repositories import job_state, outbox, prior_fetches, report_values, routing
from kneemetry.repositories.leases import JobClaim, lock_claimed_job


@dataclass(frozen=True)
class ReviewSignature:
    """The decision, reviewer and time of a review."""

    decision: ReviewDecision
    user_name: str
    full_name: str
    reviewed_at: datetime
    blind: bool = False

    @classmethod
    def from_row(cls, row: Revision) -> ReviewSignature | None:
        """Return the signature of `row`, or None for an automatic revision."""
        if row.verdict and row.reviewer and row.reviewer_name and row.reviewed_at:
            return cls(row.verdict, row.reviewer, row.reviewer_name, row.reviewed_at, row.blind)
        return None


@dataclass(frozen=True)
class PreviousRevision:
    """A snapshot of a stored revision, which a new revision may replace."""

    id: int
    state: RevisionState
    report: Report
    sr_file: str
    key_image_file: str
    unrejected_files: Mapping[str, Sequence[str]]
    """The files that a rejection note must list, by destination name."""
    reason: str | None
    signature: ReviewSignature | None
    automatic: Report
    """The model's report, without a reviewer's changes."""
    proposal: Report | None
    outdated: bool
    is_redacted: bool

    @classmethod
    def from_row(cls, session: Session, row: Revision) -> PreviousRevision:
        files, report = {result.output: result.file for result in row.results}, Report.model_validate(row.report)
        return cls(
            id=row.id,
            state=row.state,
            report=report,
            sr_file=files[OutputType.SR],
            key_image_file=files[OutputType.KEY_IMAGE],
            unrejected_files=routing.list_unrejected_files(session, row),
            reason=row.reason,
            signature=ReviewSignature.from_row(row),
            automatic=Report.model_validate(row.automatic) if row.automatic else report,
            proposal=Report.model_validate(row.proposal) if row.proposal else None,
            outdated=row.outdated,
            is_redacted=row.is_redacted,
        )


@dataclass(frozen=True)
class ModelProposal:
    """The model's latest output for a report that has been reviewed."""

    report: Report | None = None
    outdated: bool = False

    def compute_digest(self) -> str:
        """Return the version of a revision with this proposal. A run can change it without a new revision."""
        content = self.report and self.report.model_dump_json(include={"side", "landmarks", "measurements"})
        return sha256(f"{self.outdated}:{content}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RevisionChange:
    """A revision to create, before its DICOM objects are encoded."""

    report: Report
    replaces: PreviousRevision | None
    state: RevisionState = RevisionState.CURRENT
    reason: str | None = None
    signature: ReviewSignature | None = None
    automatic: Report | None = None
    proposal: ModelProposal = ModelProposal()
    request_digest: str | None = None
    """Identifies the review request that this change results from."""

    @property
    def is_identity_correction(self) -> bool:
        """Whether the replaced revision was created under another patient identity."""
        return self.replaces is not None and self.replaces.state is RevisionState.REASSIGNED


@dataclass(frozen=True)
class EncodedRevision:
    """A `RevisionChange` with its encoded DICOM objects."""

    change: RevisionChange
    results: Sequence[ResultObject]
    rejection_notes: Mapping[str, ResultObject]
    """The rejection notes by destination name."""


def _select_revisions(claim: JobClaim) -> Select[Revision]:
    """Build a query for the revisions of the analysis and study UID of `claim`, under all identities, oldest first."""
    same_analysis = StoredStudy.uid == claim.study_uid, Job.analysis == claim.analysis
    return select(Revision).join(Job).join(StoredStudy).where(*same_analysis).order_by(Revision.id)


def list_latest_revisions(database: Database, claim: JobClaim) -> list[PreviousRevision]:
    """Return the latest revisions of the job of `claim`, and those of its images under another patient identity."""
    unreplaced = _select_revisions(claim).where(Revision.state != RevisionState.SUPERSEDED)
    with database.begin_read() as session:
        rows = session.scalars(unreplaced).all()
        return [
            PreviousRevision.from_row(session, row)
            for row in rows
            if _belongs_to_claim(row, claim) or _is_blocking_rejection(session, row, claim)
        ]


def list_retracted(database: Database, claim: JobClaim) -> list[tuple[PreviousRevision, str]]:
    """Return each revision that references a retracted image of `claim` and is not yet withdrawn, with the reason."""
    reassigned = _select_revisions(claim).where(Revision.state == RevisionState.REASSIGNED)
    with database.begin_read() as session:
        return [
            (PreviousRevision.from_row(session, row), claim.retracted[min(referenced_uids)].reason)
            for row in session.scalars(reassigned).all()
            if (referenced_uids := claim.retracted.keys() & row.report["images"])
        ]


@dataclass(frozen=True)
class MovedReview:
    """A review that was made while the images were in another study."""

    revision: PreviousRevision
    instance_uids: Set[str]
    """The images that the review applies to: its radiograph, or every slice of its MRI series."""


def list_moved_reviews(database: Database, claim: JobClaim) -> list[MovedReview]:
    """Return the reviews in the studies that the images of `claim` were moved from, newest first."""
    moved = (
        select(StoredSeries)
        .join(Instance)
        .where(Instance.uid.in_([*claim.inputs]), Instance.retraction == Retraction.MOVED)
    )
    reviews = []
    with database.begin_read() as session:
        for series in session.scalars(moved.distinct()).all():
            uids = {instance.uid for instance in series.instances}
            for row in (row for job in series.jobs if job.analysis == claim.analysis for row in job.revisions):
                if row.verdict and (referenced_uids := uids.intersection(row.report["images"])):
                    reviewed_uids = uids if is_stack_modality(series.modality) else referenced_uids
                    reviews.append(MovedReview(PreviousRevision.from_row(session, row), reviewed_uids))
    return sorted(reviews, key=lambda review: review.revision.id, reverse=True)


def _is_blocking_rejection(session: Session, revision: Revision, claim: JobClaim) -> bool:
    """Return whether `revision` is a reassigned rejection of an MRI series of `claim`.

    It applies to any subset of the series, because corrected slices may arrive in several parts.
    """
    if revision.state is not RevisionState.REASSIGNED or revision.verdict is not ReviewDecision.REJECTED:
        return False
    series_uids = {
        series.uid for series in session.get_one(Job, claim.job_id).series if is_stack_modality(series.modality)
    }
    referenced_series = select(StoredSeries.uid).join(Instance).where(Instance.uid.in_(revision.report["images"]))
    return bool(claim.inputs) and not series_uids.isdisjoint(session.scalars(referenced_series))


def _belongs_to_claim(revision: Revision, claim: JobClaim) -> bool:
    if revision.state is RevisionState.REASSIGNED:
        return all(image in claim.inputs for image in revision.report["images"])
    return revision.job_id == claim.job_id


def commit_run(
    database: Database,
    claim: JobClaim,
    encoded_revisions: Sequence[EncodedRevision],
    skipped: Sequence[SkippedInput],
    destinations: Mapping[str, Destination],
    proposals: Mapping[int, ModelProposal] | None = None,
) -> JobState:
    """Store the outcome of a run and its deliveries in one transaction, and return the job's new state.

    `proposals` is keyed by revision ID. Raise `LeaseLostError` if the lease of `claim` has ended.
    """
    with lock_claimed_job(database, claim) as (session, job):
        now = database.now()
        job.inputs, job.skipped = claim.inputs, [item.model_dump() for item in dict.fromkeys(skipped)]
        job.rerun = job.is_follow_up_stale = False
        for revision_id, proposal in (proposals or {}).items():
            _set_proposal(session.get_one(Revision, revision_id), proposal)
        record_revisions(session, job, encoded_revisions, destinations, now)
        job_state.update_job_state(job, now)
        return job.state


def record_revisions(
    session: Session,
    job: Job,
    encoded_revisions: Sequence[EncodedRevision],
    destinations: Mapping[str, Destination],
    now: datetime,
) -> None:
    """Add `encoded_revisions` to `job`, create their deliveries, and rebuild the job's searchable findings."""
    if encoded_revisions or job.reassigned:
        job.is_prior = job.is_prior or prior_fetches.is_fetched_prior(session, job.study.uid)
        session.add(FollowUpCheck(job_id=job.id))
    for encoded in encoded_revisions:
        results = [*encoded.results, *encoded.rejection_notes.values()]
        revision = _add_revision(session, job, encoded.change, results, now)
        routing.create_missing_deliveries(session, revision, _filter_destinations(session, revision, destinations), now)
        destination_names = {delivery.destination_name for delivery in revision.deliveries if delivery.due_at}
        for name in destination_names.intersection(encoded.rejection_notes):
            routing.add_delivery(encoded.rejection_notes[name], name, destinations[name], now)
    report_values.rebuild_values(session, job)
    job.findings = [
        Finding(
            side=revision.report["side"],
            measurement=key,
            finding=(measurement.finding or BORDERLINE).lower(),
            borderline=measurement.borderline,
        )
        for revision in job.revisions
        if revision.state is RevisionState.CURRENT
        for key, measurement in Report.model_validate(revision.report).measurements.items()
        if measurement.finding or measurement.borderline
    ]


def _filter_destinations(
    session: Session, revision: Revision, destinations: Mapping[str, Destination]
) -> Mapping[str, Destination]:
    """Return `destinations` or, for a fetched prior, only those for which a user has requested its results."""
    if not revision.job.is_prior:
        return destinations
    chain = routing.get_revision_chain(session, revision)
    names = {delivery.destination_name for member in chain for delivery in member.job.deliveries}
    return {name: destination for name, destination in destinations.items() if name in names}


def _add_revision(
    session: Session, job: Job, change: RevisionChange, results: list[ResultObject], now: datetime
) -> Revision:
    revision = Revision(
        number=1, state=change.state, report=change.report.to_stored_json(), results=results, created_at=now
    )
    revision.withdraws = change.state is RevisionState.WITHDRAWAL
    revision.reason, revision.automatic = change.reason, _dump_model_report(change.automatic)
    revision.prior_study_uid = change.report.follow_up.prior.study if change.report.follow_up else None
    revision.request_digest = change.request_digest
    _set_proposal(revision, change.proposal)
    if signature := change.signature:
        revision.verdict = signature.decision
        revision.reviewer, revision.reviewer_name = signature.user_name, signature.full_name
        revision.reviewed_at, revision.blind = signature.reviewed_at, signature.blind
    if change.replaces:
        predecessor = session.get_one(Revision, change.replaces.id)
        predecessor.state = RevisionState.SUPERSEDED
        outbox.retire_deliveries(predecessor, DeliveryState.PARKED)
        if signature:
            outbox.cancel_unsent_deliveries(predecessor)
        revision.predecessor_id, revision.number = predecessor.id, predecessor.number + 1
    job.revisions.append(revision)
    return revision


def _set_proposal(revision: Revision, proposal: ModelProposal) -> None:
    revision.proposal = _dump_model_report(proposal.report)
    revision.outdated = proposal.outdated


def _dump_model_report(report: Report | None) -> dict[str, Any] | None:
    """Return `report` as stored JSON without its follow-up, so that only `Revision.report` has a prior's values."""
    return report.to_stored_json() | {"follow_up": None} if report else None
