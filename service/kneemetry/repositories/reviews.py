"""Stores reviews with optimistic locking: a review is encoded without a lock, and saved if its job is unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.endpoints import Destination
from kneemetry.db.database import Database, load_job
from kneemetry.db.study_tables import Job, Revision, RevisionState
from kneemetry.errors import ConflictError, NotFoundError, StaleRevisionError
from kneemetry.measurements.report import Report
from kneemetry.repositories import job_actions, job_state, revisions
from kneemetry.repositories.revisions import EncodedRevision, ModelProposal, PreviousRevision


class JobChangedError(ConflictError):
    """The job changed while the review was encoded, so the review must be computed again."""


@dataclass(frozen=True)
class ReviewTarget:
    """A snapshot of the revision to review (`base`) and of its job."""

    job_id: int
    analysis: str
    study_uid: str
    base: PreviousRevision
    others: Sequence[PreviousRevision]
    """The job's other current reports."""
    files: tuple[str, ...]
    """The files of the measured images. Empty after retention has removed them."""


def get_review_target(database: Database, revision_id: int, version: str | None = None) -> ReviewTarget:
    """Return the snapshot for `revision_id`.

    Raise `NotFoundError`, or `ConflictError` if the revision is not the latest or no longer has the given `version`.
    """
    with database.begin_read() as session:
        target = _load_review_target(session, revision_id)
    if version not in (None, ModelProposal(target.base.proposal, target.base.outdated).compute_digest()):
        raise StaleRevisionError("The images have been measured again since this revision was read.", revision_id)
    return target


def get_job_id(database: Database, revision_id: int) -> int:
    """Return the ID of the job of `revision_id`, or raise `NotFoundError`."""
    with database.begin_read() as session:
        return _load_revision(session, revision_id).job_id


def has_review(database: Database, revision_id: int, request_digest: str) -> bool:
    """Return whether the request with `request_digest` has replaced `revision_id`."""
    statement = select(Revision.id).filter_by(predecessor_id=revision_id, request_digest=request_digest)
    with database.begin_read() as session:
        return session.scalar(statement) is not None


def get_current_reports(database: Database, job_ids: Sequence[int]) -> dict[int, list[Report]]:
    """Return the current reports of `job_ids` by job ID, with the right side first. A job without one is omitted."""
    statement = select(Revision.job_id, Revision.report).where(
        Revision.job_id.in_(job_ids), Revision.state == RevisionState.CURRENT
    )
    reports: dict[int, list[Report]] = {}
    with database.begin_read() as session:
        rows = session.execute(statement.order_by(Revision.id))
        for job_id, stored_report in sorted(rows, key=lambda row: row.report["side"] != "right"):
            reports.setdefault(job_id, []).append(Report.model_validate(stored_report))
    return reports


def list_image_files(database: Database, job_id: int) -> tuple[str, ...]:
    """Return the files that job `job_id` last measured or, if there are none, the files that it has received."""
    with database.begin_read() as session:
        job = load_job(session, job_id)
        received_files = (
            instance.file for series in job.series for instance in series.present_instances if not instance.removed
        )
        return _list_measured_files(job) or tuple(received_files)


def _list_measured_files(job: Job) -> tuple[str, ...]:
    return tuple(job.inputs.values()) if job.study.images_since and job_actions.has_images(job) else ()


def _load_revision(session: Session, revision_id: int) -> Revision:
    if row := session.get(Revision, revision_id):
        return row
    raise NotFoundError("There is no such revision.")


def _load_review_target(session: Session, revision_id: int) -> ReviewTarget:
    row = _load_revision(session, revision_id)
    if not row.is_latest:
        raise _create_stale_revision_error(session, row)
    job = row.job
    other_rows = [
        revision for revision in job.revisions if revision.state is RevisionState.CURRENT and revision is not row
    ]
    base, *others = (PreviousRevision.from_row(session, revision) for revision in (row, *other_rows))
    return ReviewTarget(job.id, job.analysis, job.study.uid, base, others, _list_measured_files(job))


def _create_stale_revision_error(session: Session, row: Revision) -> ConflictError:
    latest = row
    while successor := session.scalar(select(Revision).filter_by(predecessor_id=latest.id)):
        latest = successor
    if latest.job_id != row.job_id or not latest.is_latest:
        return ConflictError("The images have since been sent under another patient identity.")
    description = f"{latest.reviewer_name} has {latest.verdict} it" if latest.verdict else "It has been measured again"
    return StaleRevisionError(f"This is no longer the current revision. {description} since.", latest.id)


def commit_review(
    database: Database,
    actor: Actor,
    action: str,
    target: ReviewTarget,
    encoded_revisions: Sequence[EncodedRevision],
    destinations: Mapping[str, Destination],
) -> None:
    """Store `encoded_revisions`, and audit `action`. Raise `JobChangedError` if `target` is out of date."""
    with database.lock_job(target.job_id) as (session, job):
        if _load_review_target(session, target.base.id) != target:
            raise JobChangedError("The job changed while the review was being saved. Try again.")
        if job.is_in_progress:
            raise ConflictError(job_actions.JOB_IN_PROGRESS)
        now, measuring_failed = database.now(), job_state.has_measurement_failed(job)
        revisions.record_revisions(session, job, encoded_revisions, destinations, now)
        job_state.reopen_job(job, now, measuring_failed=measuring_failed)
        audit.record_event(session, now, actor, action, f"revision {target.base.id}", [job.id])
