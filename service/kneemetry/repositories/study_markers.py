"""What fetching remembers about a study in the PACS, and what the database holds of it."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kneemetry.db.backfill_tables import BackfillItem, ItemState, StudyMarker
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Instance, StoredSeries, StoredStudy


@dataclass(frozen=True)
class Holdings:
    """What has been received of one study."""

    is_removed: bool
    """Whether the study has been erased, or retention has removed its images."""
    is_present: bool
    is_unsent: bool
    is_in_progress: bool
    received_counts: dict[str, int]
    """The number of images of each received series, including retracted ones."""
    retrieved_counts: dict[str, int | None]
    """See `StudyMarker.series_counts`."""

    def lacks_series(self, series_uid: str, stated_count: int) -> bool:
        """Return whether series `series_uid`, of `stated_count` instances or 0 if unknown, must be retrieved.

        A series is not retrieved again for instances that a successful retrieval has discarded.
        """
        received_count = self.received_counts.get(series_uid, 0)
        if stated_count:
            return stated_count > max(received_count, self.retrieved_counts.get(series_uid) or 0)
        if series_uid in self.retrieved_counts:
            return self.retrieved_counts[series_uid] is None
        return not received_count


def _hash_uid(study_uid: str) -> str:
    return hashlib.sha256(study_uid.encode(errors="replace")).hexdigest()


def find_markers(session: Session, study_uids: Collection[str]) -> dict[str, StudyMarker]:
    """Return the existing markers of `study_uids`, by UID."""
    uids = {_hash_uid(uid): uid for uid in study_uids}
    return {
        uids[row.uid_digest]: row
        for row in session.scalars(select(StudyMarker).where(StudyMarker.uid_digest.in_(uids)))
    }


def get_or_create_marker(session: Session, study_uid: str) -> StudyMarker:
    """Return the marker of `study_uid`. `session` must hold the lock of that study."""
    if (marker := find_markers(session, [study_uid]).get(study_uid)) is None:
        marker = StudyMarker(uid_digest=_hash_uid(study_uid), is_erased=False, is_unsent=False, series_counts={})
        session.add(marker)
    return marker


def read_holdings(session: Session, study_uid: str) -> Holdings:
    """Return what has been received of `study_uid`, under all patient identities."""
    studies = session.scalars(select(StoredStudy).filter_by(uid=study_uid)).all()
    marker = find_markers(session, [study_uid]).get(study_uid)
    counts = (
        select(StoredSeries.uid, func.count())
        .select_from(Instance)
        .join(StoredSeries)
        .where(StoredSeries.study_id.in_([study.id for study in studies]))
        .group_by(StoredSeries.uid)
    )
    is_erased = bool(marker and marker.is_erased)
    return Holdings(
        is_removed=all(study.images_since is None for study in studies) if studies else is_erased,
        is_present=bool(studies),
        is_unsent=bool(marker and marker.is_unsent),
        is_in_progress=any(job.is_in_progress for study in studies for job in study.jobs),
        received_counts=dict(session.execute(counts).all()),
        retrieved_counts=dict(marker.series_counts) if marker else {},
    )


def is_unsent(session: Session, study_uid: str) -> bool:
    """Return whether a back-fill without `send_results` has fetched `study_uid`."""
    return any(marker.is_unsent for marker in find_markers(session, [study_uid]).values())


def release_absent_study(database: Database, study_uid: str) -> None:
    """Clear `is_unsent` if no image of `study_uid` has arrived, so that its results are sent if it is routed here."""
    with database.begin_write(study_uid) as session:
        if is_unsent(session, study_uid) and not read_holdings(session, study_uid).is_present:
            get_or_create_marker(session, study_uid).is_unsent = False


def expire_failed_items(database: Database, cutoff: datetime, limit: int) -> bool:
    """Delete the UIDs and descriptions of up to `limit` items that failed before `cutoff`. Return whether any did.

    A study of which no image has arrived has no row that `record_erasure` would be called for.
    """
    expired = select(BackfillItem).filter_by(state=ItemState.FAILED).where(BackfillItem.due_at < cutoff)
    with database.begin_read() as session:
        study_uids = {str(item.study_uid) for item in session.scalars(expired.limit(limit))}
    for study_uid in study_uids:
        with database.begin_write(study_uid) as session:
            for item in session.scalars(expired.filter_by(study_uid=study_uid).with_for_update()).all():
                item.finish(ItemState.REMOVED)
            if not read_holdings(session, study_uid).is_present:
                get_or_create_marker(session, study_uid).series_counts = {}
    return bool(study_uids)


def record_erasure(session: Session, study_uid: str) -> None:
    """Exclude `study_uid` from all back-fills and catch-ups, and delete the UIDs that they have stored for it."""
    marker = get_or_create_marker(session, study_uid)
    marker.is_erased, marker.is_unsent, marker.series_counts = True, False, {}
    for item in session.scalars(select(BackfillItem).filter_by(study_uid=study_uid)).all():
        item.finish(ItemState.FETCHED if item.state is ItemState.MEASURING else ItemState.REMOVED)
