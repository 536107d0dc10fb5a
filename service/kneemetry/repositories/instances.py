"""Stores received images, and assigns them to studies, series and jobs."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from pydicom import Dataset
from sqlalchemy import Connection, Select, bindparam, insert, select, update
from sqlalchemy.orm import Session, aliased

from kneemetry import imaging
from kneemetry.config.endpoints import ANONYMOUS_PHOTO_AE_TITLE, PHOTO_AE_TITLE
from kneemetry.config.settings import Settings
from kneemetry.db.database import Database
from kneemetry.db.file_store import FileStore, PendingFile
from kneemetry.db.prepared_statements import execute_prepared
from kneemetry.db.study_tables import (
    NO_ANALYSIS,
    DeliveryState,
    DiscardedObject,
    Instance,
    Job,
    JobState,
    OpenTransfer,
    ResultObject,
    Retraction,
    RevisionState,
    StoredSeries,
    StoredStudy,
)
from kneemetry.imaging import tags
from kneemetry.imaging.identity import IDENTITY_KEYWORDS
from kneemetry.repositories import outbox, retractions
from kneemetry.repositories.series_completion import open_transfer, reopen_series

_IDENTITY_DIGEST_KEYWORDS = (*IDENTITY_KEYWORDS, "PatientSex", "AccessionNumber")
"""A change to any of these attributes is a correction. Their digest is stored, so editing this needs a migration."""
_IMAGE_COUNT_KEYWORDS = ("ImagesInAcquisition", "NumberOfSeriesRelatedInstances")
_SCANNER_KEYWORDS = ("Manufacturer", "ManufacturerModelName", "StationName", "DeviceSerialNumber")
_MAX_IMAGE_COUNT = 2**31 - 1
_MAX_TEXT_LENGTH = 400
_RETENTION_RESOLUTION = timedelta(minutes=1)
_QUIET_PERIOD_RESOLUTION = timedelta(seconds=1)  # Closing the association sets the exact time.
_INSERT_INSTANCE, _POSTPONE_COMPLETION = (
    insert(Instance).inline(),
    update(StoredSeries).where(StoredSeries.id == bindparam("series")),
)


@dataclass(frozen=True)
class InstanceSource:
    """The association on which an image was received."""

    association_id: str
    calling_ae: str


@dataclass(frozen=True)
class ReceivedImage:
    """A received file with its parsed header and the analyses that accept it."""

    file: Path | PendingFile
    """The file in the file store's incoming directory."""
    image: imaging.Series
    """A series that contains only this file."""
    analyses: Sequence[str]
    rejection_reason: str | None
    """Why `analyses` is empty."""


def store_image(
    database: Database, settings: Settings, file_store: FileStore, source: InstanceSource, received: ReceivedImage
) -> None:
    """Store `received`. Its file and its database row are durable when this function returns."""
    header, study_uid = received.image.header, _get_text(received.image.header, "StudyInstanceUID")
    row = _build_instance_row(source, received)
    series_key = {
        "study": study_uid,
        "identity": _hash_identity(header),
        "series": _get_text(header, "SeriesInstanceUID"),
    }
    staged = file_store.stage_file(received.file, study_uid)  # It waits for the fsync, so it follows the header reads.
    row["file"] = staged.file

    def append_instance(connection: Connection) -> bool:
        if appended := _append_to_open_series(database, settings, connection, row, series_key, received):
            file_store.commit_file(staged)
        return appended

    if not database.write_in_group(study_uid, append_instance):
        with database.begin_write(study_uid) as session:
            _register_instance(database, settings, session, source, received, row)
            # The file moves last, under the lock, so that a failure leaves no file and retention cannot remove it.
            file_store.commit_file(staged)
        retractions.retract_moved_copies(database, settings, file_store, source.association_id, study_uid, row["uid"])


def _build_instance_row(source: InstanceSource, received: ReceivedImage) -> dict[str, Any]:
    """Return the `Instance` column values that depend only on the header and its association."""
    counts = [tags.get_number(received.image.header, keyword) or 0 for keyword in _IMAGE_COUNT_KEYWORDS]
    return {
        "uid": _get_text(received.image.header, "SOPInstanceUID"),
        "association": source.association_id,
        "positions_mm": _compute_slice_positions(received.image),
        "stated_count": int(min(max(0, *counts), _MAX_IMAGE_COUNT)) or None,
    }


def _append_to_open_series(
    database: Database,
    settings: Settings,
    connection: Connection,
    row: dict[str, Any],
    series_key: dict[str, str],
    received: ReceivedImage,
) -> bool:
    """Insert a new image into an open series with few queries. This is the fast path for most images.

    Return False, without any change, if the image needs `_register_instance`.
    """
    now = database.now()
    parameters = {"uid": row["uid"], "association": row["association"], "since": now - _RETENTION_RESOLUTION}
    matches = execute_prepared(connection, _select_open_series(), series_key | parameters)
    analyses, states = {match.analysis for match in matches}, {match.state for match in matches}
    if analyses == {None}:  # No analysis accepts the series.
        rejection_reason = _sanitize_text(received.rejection_reason or "")
        can_append = (
            not received.analyses
            and matches[0].rejection_reason == rejection_reason
            and not matches[0].has_finished_job
        )
    else:
        can_append = states == {JobState.RECEIVING} and analyses.issuperset(received.analyses)
    if not can_append:
        return False
    series_id, complete_at = matches[0].id, now + timedelta(seconds=settings.quiet_seconds)
    initial_values = {"series_id": series_id, "first_file": row["file"], "received_at": now, "removed": False}
    execute_prepared(connection, _INSERT_INSTANCE, row | initial_values)
    if not matches[0].complete_at or complete_at - matches[0].complete_at >= _QUIET_PERIOD_RESOLUTION:
        execute_prepared(connection, _POSTPONE_COMPLETION, {"series": series_id, "complete_at": complete_at})
    return True


@cache
def _select_open_series() -> Select[*tuple[Any, ...]]:
    """Build the query for an association's open series, with one row per job. It is empty if the image exists."""
    job_alias, existing_instance = aliased(Job), select(Instance.id).where(Instance.uid == bindparam("uid"))
    finished_job = select(job_alias.id).where(
        job_alias.study_id == StoredStudy.id, job_alias.analysis == NO_ANALYSIS, job_alias.state != JobState.RECEIVING
    )
    return (
        select(
            StoredSeries.id,
            StoredSeries.rejection_reason.label("rejection_reason"),
            StoredSeries.complete_at,
            Job.analysis,
            Job.state,
            finished_job.exists().label("has_finished_job"),
        )
        .select_from(OpenTransfer)
        .join(StoredSeries)
        .join(StoredStudy)
        .outerjoin(StoredSeries.jobs)
        .where(OpenTransfer.association == bindparam("association"), StoredSeries.uid == bindparam("series"))
        .where(StoredStudy.uid == bindparam("study"), StoredStudy.identity == bindparam("identity"))
        .where(StoredStudy.images_since > bindparam("since"), ~existing_instance.exists())
    )


def _register_instance(
    database: Database,
    settings: Settings,
    session: Session,
    source: InstanceSource,
    received: ReceivedImage,
    row: dict[str, Any],
) -> None:
    """Insert or update an image, and create its study, series and jobs as needed."""
    header, now = received.image.header, database.now()
    # A query flushes the session, so this one precedes the changes.
    instance = _find_instance(session, header) or Instance(uid=row["uid"])
    series = _get_or_create_series(session, _get_or_create_study(session, header, now), received, source)
    is_new = instance.file != row["file"] or instance.removed or instance.retraction is Retraction.MOVED
    changed = _assign_to_series(instance, series, received, row, now) if is_new else []
    instance.association = source.association_id
    session.add(instance)
    for changed_series in changed:
        reopen_series(database, settings, changed_series)
    for changed_series in changed or [series]:
        open_transfer(session, source.association_id, changed_series, now + database.lease_duration)
    session.flush()


def record_discard(
    database: Database,
    file_store: FileStore,
    source: InstanceSource,
    uid: str,
    reason: str,
    header: Dataset,
    retained_file: Path | PendingFile | None = None,
    *,
    is_refused: bool = False,
) -> None:
    """Record why object `uid` was not added to a series, and store `retained_file`. `header` may be incomplete."""
    study_uid = _get_text(header, "StudyInstanceUID")
    staged = file_store.stage_file(retained_file, study_uid) if retained_file else None
    with database.begin_write(study_uid) as session:
        row = DiscardedObject(
            study_uid=study_uid or None,
            uid=_sanitize_text(uid),
            reason=_sanitize_text(reason),
            **_read_patient_columns(header),
        )
        row.calling_ae, row.received_at, row.is_refused = source.calling_ae, database.now(), is_refused
        session.add(row)
        if staged:
            row.file = staged.file
            session.flush()
            file_store.commit_file(staged)


def is_own_result(database: Database, uid: str) -> bool:
    """Return whether `uid` is the SOP Instance UID of a result that this service created."""
    with database.begin_read() as session:
        return session.scalar(select(ResultObject.id).filter_by(uid=uid)) is not None


def is_identified_photo(database: Database, uid: str) -> bool:
    """Return whether the uploaded photo with the SOP Instance UID `uid` is stored under a patient ID."""
    statement = select(Instance.id).filter_by(uid=uid).join(StoredSeries).filter_by(calling_ae=PHOTO_AE_TITLE)
    with database.begin_read() as session:
        return session.scalar(statement.limit(1)) is not None


def _sanitize_text(text: str) -> str:
    """Return `text` as the database will store it, so that directory names and lock keys match the stored value.

    It is truncated because PostgreSQL cannot index long values.
    """
    return text.replace("\0", "")[:_MAX_TEXT_LENGTH]


def _get_text(header: Dataset, keyword: str) -> str:
    return _sanitize_text(tags.get_text(header, keyword))


def _read_patient_columns(header: Dataset) -> dict[str, str]:
    keywords = {"patient_id": "PatientID", "patient_name": "PatientName", "accession": "AccessionNumber"}
    return {column: _get_text(header, keyword) for column, keyword in keywords.items()}


def _describe_scanner(header: Dataset, calling_ae: str) -> str:
    """Return a label for the device that acquired `header`, or for the sender if `header` names no device."""
    manufacturer, model, station, serial_number = (tags.get_text(header, keyword) for keyword in _SCANNER_KEYWORDS)
    label = " ".join(filter(None, (manufacturer, model, station or serial_number)))
    is_photo = calling_ae in (PHOTO_AE_TITLE, ANONYMOUS_PHOTO_AE_TITLE)
    return _sanitize_text(label if label and not is_photo else f"Sender {calling_ae}")


def _hash_identity(header: Dataset) -> str:
    """Return the digest of the patient identity. Trailing name delimiters are not significant (PS3.5 6.2.1).

    They are removed because archives drop them.
    """
    parts = [
        tags.get_text(header, keyword).rstrip("^=" if keyword == "PatientName" else "")
        for keyword in _IDENTITY_DIGEST_KEYWORDS
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _get_or_create_study(session: Session, header: Dataset, now: datetime) -> StoredStudy:
    uid, identity = _get_text(header, "StudyInstanceUID"), _hash_identity(header)
    study = session.scalar(select(StoredStudy).filter_by(uid=uid, identity=identity))
    if study is None:
        study = StoredStudy(
            uid=uid,
            identity=identity,
            **_read_patient_columns(header),
            date=_get_text(header, "StudyDate"),
            received_at=now,
        )
        _add_job(study, NO_ANALYSIS, now)
        session.add(study)
    if study.images_since is None or now - study.images_since >= _RETENTION_RESOLUTION:
        study.images_since = study.details_since = now
    return study


def _add_job(study: StoredStudy, analysis: str, now: datetime) -> Job:
    job = Job(analysis=analysis, created_at=now)
    job.set_state(JobState.RECEIVING, now)
    study.jobs.append(job)
    return job


def _get_or_create_series(
    session: Session, study: StoredStudy, received: ReceivedImage, source: InstanceSource
) -> StoredSeries:
    uid = _get_text(received.image.header, "SeriesInstanceUID")
    # A new study has no ID and no series. Querying it would flush the session.
    series = session.scalar(select(StoredSeries).filter_by(study=study, uid=uid)) if study.id else None
    if series is None:
        series = StoredSeries(
            uid=uid,
            modality=_sanitize_text(received.image.modality),
            label=_sanitize_text(received.image.label),
            calling_ae=source.calling_ae,
            scanner=_describe_scanner(received.image.header, source.calling_ae),
        )
        study.series.append(series)
    return series


def _find_instance(session: Session, header: Dataset) -> Instance | None:
    """Return the stored image with the same SOP Instance UID and Study Instance UID, under any patient identity."""
    conditions = (
        Instance.uid == _get_text(header, "SOPInstanceUID"),
        StoredStudy.uid == _get_text(header, "StudyInstanceUID"),
    )
    return session.scalar(select(Instance).join(StoredSeries).join(StoredStudy).where(*conditions))


def _assign_to_series(
    instance: Instance, series: StoredSeries, received: ReceivedImage, row: dict[str, Any], now: datetime
) -> list[StoredSeries]:
    """Assign a new or changed `instance` to `series`. Return `series`, and the previous series if it differs."""
    _route_to_jobs(series, received, now)
    previous_series = instance.series
    if previous_series and previous_series.study is not series.study:
        _reassign_patient(previous_series, series)
    if instance.retraction is Retraction.MOVED or (previous_series and previous_series.study is not series.study):
        instance.retraction = None
    instance.first_file = instance.first_file if previous_series is series and not instance.removed else row["file"]
    instance.series, instance.file, instance.received_at, instance.removed = series, row["file"], now, False
    instance.positions_mm, instance.stated_count = row["positions_mm"], row["stated_count"]
    return [series, previous_series] if previous_series and previous_series is not series else [series]


def _compute_slice_positions(image: imaging.Series) -> list[float]:
    planes = [frame.image_plane for frame in image.frames] if image.is_slice_stack else []
    positions = (float(plane.position @ plane.orientation.normal) for plane in planes if plane)
    return list(filter(math.isfinite, positions))


def _route_to_jobs(series: StoredSeries, received: ReceivedImage, now: datetime) -> None:
    """Add `series` to the job of each analysis that accepts `received`.

    One accepted image is sufficient, because some scanners start a series with a planning image.
    """
    for analysis in received.analyses:
        jobs = {job.analysis: job for job in series.study.jobs}
        job = jobs.get(analysis) or jobs.get(NO_ANALYSIS) or _add_job(series.study, analysis, now)
        job.analysis = analysis
        if job not in series.jobs:
            series.jobs.append(job)
    series.rejection_reason = None if series.jobs else _sanitize_text(received.rejection_reason or "")


def _reassign_patient(previous_series: StoredSeries, series: StoredSeries) -> None:
    """Hide the revisions of `previous_series` and cancel their deliveries, after a patient identity correction."""
    for job in series.jobs:
        job.reassigned = False
    for job in previous_series.jobs:
        job.reassigned, job.inputs = True, {}
        for revision in job.revisions:
            outbox.retire_deliveries(revision, DeliveryState.PENDING, DeliveryState.PARKED)
            if revision.state is not RevisionState.SUPERSEDED:
                revision.state = RevisionState.REASSIGNED
