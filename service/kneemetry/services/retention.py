"""Retention: removal of images, and later of all patient data, from studies whose jobs are all done or skipped.

Files are deleted first, under the study lock, and then the rows. The next run completes a removal that a crash
interrupted.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Exists, delete, exists, or_, select, update
from sqlalchemy.orm import InstrumentedAttribute, Session, aliased

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.settings import RetentionDays
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.db.follow_up_tables import PriorFetch
from kneemetry.db.model_tables import ShadowRun
from kneemetry.db.site_tables import AuditEntry, SchemaFlag
from kneemetry.db.study_tables import (
    Delivery,
    DiscardedObject,
    Finding,
    Instance,
    Job,
    JobEvent,
    JobState,
    OpenTransfer,
    ResultObject,
    Revision,
    StoredSeries,
    StoredStudy,
    job_series_table,
)
from kneemetry.errors import ConflictError, NotFoundError
from kneemetry.repositories import outbox, recipients, report_values, study_markers
from kneemetry.services.follow_up_checks import redact_erased_priors

DEFAULT_IMAGE_DAYS = 30
_PREDATES_RETENTION_FLAG = "older-than-retention"
_COMPLETED_STATES = (JobState.DONE, JobState.SKIPPED)
_BATCH_SIZE = 200
_RETENTION_ACTOR = Actor("retention:")
_ERASED_REASON = "The images, results and patient details have been erased."


def get_image_retention_days(context: AppContext) -> RetentionDays | None:
    """Return the image retention period.

    Return None, which means that no images are removed, if `keep_images_days` is not set and the database was created
    by a release without retention.
    """
    if context.settings.keep_images_days is not None:
        return context.settings.keep_images_days
    with context.database.begin_read() as session:
        predates_retention = session.scalar(select(SchemaFlag.id).filter_by(name=_PREDATES_RETENTION_FLAG))
    return None if predates_retention else DEFAULT_IMAGE_DAYS


def describe_retention_policy(context: AppContext) -> str:
    """Return a sentence that states the three retention periods."""
    periods = (get_image_retention_days(context), context.settings.keep_records_days, context.settings.keep_audit_days)
    descriptions = ("indefinitely" if days in (None, "forever") else f"for {days:g} days" for days in periods)
    return "Images are kept {}, results and patient details {}, and the audit trail {}.".format(*descriptions)


def apply_retention(context: AppContext) -> None:
    """Remove one batch of expired images, records and audit entries."""
    if cutoff := _compute_cutoff(context.database, get_image_retention_days(context)):
        _expire_studies(context, StoredStudy.images_since, cutoff, _remove_images)
        has_expired_file = (DiscardedObject.received_at < cutoff) & DiscardedObject.file.is_not(None)
        _expire_discards(context, has_expired_file, delete_rows=False)
    if cutoff := _compute_cutoff(context.database, context.settings.keep_records_days):
        erased = _expire_studies(context, StoredStudy.details_since, cutoff, _erase_records)
        erased |= study_markers.expire_failed_items(context.database, cutoff, _BATCH_SIZE)
        if _expire_discards(context, DiscardedObject.received_at < cutoff, delete_rows=True) or erased:
            context.database.truncate_wal()
    if redact_erased_priors(context):
        context.database.truncate_wal()
    if cutoff := _compute_cutoff(context.database, context.settings.keep_audit_days):
        with context.database.begin_write() as session:
            expired_ids = select(AuditEntry.id).where(AuditEntry.at < cutoff).limit(10 * _BATCH_SIZE)
            session.execute(delete(AuditEntry).where(AuditEntry.id.in_(expired_ids)))


def erase_study(context: AppContext, actor: Actor, job_id: int) -> None:
    """Erase the study of `job_id` under all its patient identities, even if a job has failed or awaits review.

    Raise `ConflictError` while the study is being received, measured or sent.
    """
    with context.database.lock_job(job_id) as (session, job):
        if job.study.is_erased:
            return
        studies = _list_studies(session, job.study.uid)
        if any(study_job.is_in_progress or _is_being_sent(study_job) for study in studies for study_job in study.jobs):
            raise ConflictError("The study is still being received, measured or sent.")
        _erase_records(context, session, studies, actor)
    redact_erased_priors(context)
    context.database.truncate_wal()


def _is_being_sent(job: Job) -> bool:
    """Return whether `job` is sending. Deliveries that have failed do not count, because retries can last for weeks."""
    pending_deliveries = outbox.filter_deliveries(job, *outbox.ACTIVE_STATES)
    have_failed = all(
        delivery.reason and (outbox.count_failures(delivery) or delivery.commitment_request_count)
        for delivery in pending_deliveries
    )
    return job.state is JobState.SENDING and not have_failed


def _compute_cutoff(database: Database, days: RetentionDays | None) -> datetime | None:
    return None if days is None or days == "forever" else database.now() - timedelta(days=days)


def _expire_studies(
    context: AppContext,
    timestamp_column: InstrumentedAttribute[datetime | None],
    cutoff: datetime,
    remove: Callable[[AppContext, Session, Sequence[StoredStudy], Actor], None],
) -> bool:
    expired_uids = select(StoredStudy.uid).where(timestamp_column < cutoff, ~_build_in_use_filter(cutoff))
    with context.database.begin_read() as session:
        uids = set(session.scalars(expired_uids.order_by(timestamp_column).limit(_BATCH_SIZE)))
    for uid in uids:
        with context.database.begin_write(uid) as session:
            if session.scalar(expired_uids.where(StoredStudy.uid == uid).limit(1)):
                remove(context, session, _list_studies(session, uid), _RETENTION_ACTOR)
    return bool(uids)


def _build_in_use_filter(cutoff: datetime) -> Exists:
    """Return the SQL condition for a study that has an unfinished job or was used at or after `cutoff`.

    It covers all rows with the same Study Instance UID, because they share a directory and a revision history.
    """
    sibling = aliased(StoredStudy)
    is_active = or_(Job.state.not_in(_COMPLETED_STATES), Job.updated_at >= cutoff, sibling.details_since >= cutoff)
    return exists().where(sibling.uid == StoredStudy.uid, Job.study_id == sibling.id, is_active)


def _list_studies(session: Session, uid: str) -> Sequence[StoredStudy]:
    return session.scalars(select(StoredStudy).filter_by(uid=uid)).all()


def _remove_images(context: AppContext, session: Session, studies: Sequence[StoredStudy], actor: Actor) -> None:
    """Delete the image files of `studies`. The instance rows remain, so that a duplicate is still recognised."""
    job_ids = [job.id for study in studies for job in study.jobs]
    result_files = session.scalars(select(ResultObject.file).join(Revision).where(Revision.job_id.in_(job_ids)))
    context.file_store.remove_study(studies[0].uid, exclude=set(result_files))
    series_ids = [series.id for study in studies for series in study.series]
    session.execute(update(Instance).where(Instance.series_id.in_(series_ids)).values(removed=True))
    for study in studies:
        study.images_since = None
    audit.record_event(session, context.database.now(), actor, "remove-images", job_ids=job_ids)


def _erase_records(context: AppContext, session: Session, studies: Sequence[StoredStudy], actor: Actor) -> None:
    """Delete the files and patient data of `studies`.

    Job rows remain with only their recipients, so that job IDs are never reused and sent results can be found.
    """
    for job in (job for study in studies for job in study.jobs):
        job.erased_recipients = [item.model_dump(mode="json") for item in recipients.list_recipients(job) or ()]
    uid, job_ids = studies[0].uid, [job.id for study in studies for job in study.jobs]
    series_ids = [series.id for study in studies for series in study.series]
    revision_ids = select(Revision.id).where(Revision.job_id.in_(job_ids))
    context.file_store.remove_study(uid)
    report_values.delete_values(session, job_ids)
    study_markers.record_erasure(session, uid)
    for statement in (
        delete(Delivery).where(Delivery.job_id.in_(job_ids)),
        delete(ResultObject).where(ResultObject.revision_id.in_(revision_ids)),
        delete(Revision).where(Revision.job_id.in_(job_ids)),
        delete(Finding).where(Finding.job_id.in_(job_ids)),
        delete(ShadowRun).where(ShadowRun.job_id.in_(job_ids)),
        delete(JobEvent).where(JobEvent.job_id.in_(job_ids)),
        delete(job_series_table).where(job_series_table.c.job_id.in_(job_ids)),
        delete(OpenTransfer).where(OpenTransfer.series_id.in_(series_ids)),
        delete(Instance).where(Instance.series_id.in_(series_ids)),
        delete(StoredSeries).where(StoredSeries.id.in_(series_ids)),
        delete(DiscardedObject).filter_by(study_uid=uid),
        update(PriorFetch).filter_by(study_uid=uid).values(study_uid=None, due_at=None),
    ):
        session.execute(statement)
    for study in studies:
        study.uid = study.patient_id = study.patient_name = study.accession = study.date = ""
        study.name_key = study.date_key = ""
        study.identity, study.images_since, study.details_since = f"erased-{study.id}", None, None
        for job in study.jobs:
            job.inputs, job.skipped, job.review = {}, [], None
            job.set_state(JobState.SKIPPED, context.database.now(), _ERASED_REASON)
    audit.record_event(session, context.database.now(), actor, "erase-study", job_ids=job_ids)


def erase_discards(context: AppContext, actor: Actor, discard_id: int, received_at: datetime | None) -> None:
    """Erase the discarded object `discard_id` and the others of its study.

    Raise `NotFoundError` if it does not exist, or if `received_at` is given and differs from its time.
    """
    with context.database.begin_write() as session:
        discard = session.get(DiscardedObject, discard_id)
        if discard is None or received_at not in (None, discard.received_at):
            raise NotFoundError(f"Discarded object {discard_id} does not exist.")
        audit.record_event(session, context.database.now(), actor, "erase-discards", str(discard_id))
    condition = (
        DiscardedObject.study_uid == discard.study_uid if discard.study_uid else DiscardedObject.id == discard_id
    )
    while _expire_discards(context, condition, delete_rows=True):
        pass
    context.database.truncate_wal()


def _expire_discards(context: AppContext, condition: ColumnElement[bool], *, delete_rows: bool) -> bool:
    with context.database.begin_read() as session:
        discards = session.scalars(select(DiscardedObject).where(condition).limit(_BATCH_SIZE)).all()
    for discard in discards:
        with context.database.begin_write(discard.study_uid or "") as session:
            # A later release may have received the same file again and stored it as an instance.
            instance_ids = (
                select(Instance.id).join(StoredSeries).join(StoredStudy).where(StoredStudy.uid == discard.study_uid)
            )
            has_same_file = or_(Instance.file == discard.file, Instance.first_file == discard.file)
            if discard.file and not session.scalar(instance_ids.where(has_same_file).limit(1)):
                context.file_store.remove_file(discard.file)
            statement = delete(DiscardedObject) if delete_rows else update(DiscardedObject).values(file=None)
            session.execute(statement.filter_by(id=discard.id))
    return bool(discards)
