"""Retracts images from a study after a PACS has moved them to another study or rejected them.

Each function locks one study at a time. Instance rows are kept, so that a review can be carried over to a moved image.
"""

from collections.abc import Collection, Sequence

import numpy as np
from sqlalchemy import bindparam, select

from kneemetry.config.settings import Settings
from kneemetry.db.database import Database
from kneemetry.db.file_store import FileStore
from kneemetry.db.study_tables import (
    DeliveryState,
    Instance,
    Retraction,
    ReviewDecision,
    RevisionState,
    StoredSeries,
    StoredStudy,
)
from kneemetry.errors import UnreadableError
from kneemetry.imaging import read_studies
from kneemetry.measurements import is_stack_modality
from kneemetry.repositories import outbox, series_completion

_SELECT_COPIES = (
    select(
        Instance.file, Instance.received_at, StoredSeries.uid.label("series_uid"), StoredStudy.uid.label("study_uid")
    )
    .join_from(Instance, StoredSeries)
    .join(StoredStudy)
    .where(Instance.uid == bindparam("uid"), Instance.retraction.is_(None))
)


def retract_moved_copies(
    database: Database,
    settings: Settings,
    file_store: FileStore,
    association_id: str,
    study_uid: str,
    instance_uid: str,
) -> None:
    """Retract image `instance_uid` from every study except the one that received it last.

    Call it after the image is committed to `study_uid`, so that at least one of two concurrent calls reads both rows.
    """
    with database.begin_read() as session:
        rows = session.execute(_SELECT_COPIES, {"uid": instance_uid}).all()
    if len(rows) < 2:
        return
    *previous_rows, latest = sorted(rows, key=lambda row: (row.received_at, row.study_uid == study_uid))
    for row in previous_rows:
        if row.series_uid == latest.series_uid or not _have_different_pixels(file_store, row.file, latest.file):
            retract_instances(database, settings, association_id, row.study_uid, [instance_uid], Retraction.MOVED)


def _have_different_pixels(file_store: FileStore, *files: str) -> bool:
    """Return whether two `files` with one SOP Instance UID are different images, or False if decoding fails."""
    try:
        first, second = (
            read_studies([file_store.get_path(file)])[0][0].series[0].frames[0].stored_pixels for file in files
        )
    except IndexError, UnreadableError:
        return False
    return not np.array_equal(first, second)


def retract_instances(
    database: Database,
    settings: Settings,
    association_id: str,
    study_uid: str,
    instance_uids: Collection[str],
    retraction: Retraction,
) -> None:
    """Hide the revisions that reference `instance_uids`, and reopen their jobs so that workers create withdrawals."""
    with database.begin_write(study_uid) as session:
        for series in session.scalars(select(StoredSeries).join(StoredStudy).where(StoredStudy.uid == study_uid)).all():
            present = series.present_instances
            if matching := [instance for instance in present if instance.uid in instance_uids]:
                # The slices of a moved series may arrive separately, but they all belong to one patient.
                is_entire_series = retraction is Retraction.MOVED and is_stack_modality(series.modality)
                _retract_from_series(series, present if is_entire_series else matching, retraction)
                series_completion.reopen_series(database, settings, series)
                series_completion.open_transfer(
                    session, association_id, series, database.now() + database.lease_duration
                )


def _retract_from_series(series: StoredSeries, instances: Sequence[Instance], retraction: Retraction) -> None:
    uids = {instance.uid for instance in instances}
    for instance in instances:
        instance.retraction = retraction
    for job in series.jobs:
        job.inputs = {uid: file for uid, file in job.inputs.items() if uid not in uids}
        for revision in job.revisions:
            is_active = revision.state is RevisionState.CURRENT or (
                revision.is_latest and revision.verdict is ReviewDecision.INVALIDATED
            )
            if is_active and not uids.isdisjoint(revision.report["images"]):
                outbox.retire_deliveries(revision, DeliveryState.PENDING, DeliveryState.PARKED)
                revision.state = RevisionState.REASSIGNED
