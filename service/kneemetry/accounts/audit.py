"""The audit log. A change is recorded in the transaction that makes it, and a read before its response is sent."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from kneemetry.db.database import Database
from kneemetry.db.site_tables import AuditedJob, AuditEntry
from kneemetry.db.study_tables import Job, StoredStudy

_DEDUPLICATION_WINDOW = timedelta(minutes=1)


@dataclass(frozen=True)
class Actor:
    """The user or program that performs an action, with its network address."""

    name: str
    """A user name, or a system name. A system name contains a colon, which a user name cannot."""
    address: str = ""


def record_event(
    session: Session, timestamp: datetime, actor: Actor, action: str, detail: str = "", job_ids: Iterable[int] = ()
) -> None:
    """Add an audit log entry to `session`. `detail` must not contain patient data."""
    entry = AuditEntry(at=timestamp, actor=actor.name, address=actor.address, action=action, detail=detail)
    entry.jobs = [AuditedJob(job_id=job_id) for job_id in job_ids]
    session.add(entry)


def select_entries(
    actor: str | None, action: str | None, job_id: int | None, patient_id: str | None
) -> Select[AuditEntry]:
    """Build a query for the audit log entries that match all of the filters that are given."""
    filters = {"actor": actor, "action": action}
    query = select(AuditEntry).filter_by(**{column: value for column, value in filters.items() if value})
    if job_id:
        query = query.where(AuditEntry.id.in_(select(AuditedJob.entry_id).filter_by(job_id=job_id)))
    if patient_id:
        patient_entry_ids = (
            select(AuditedJob.entry_id).join(Job).join(StoredStudy).where(StoredStudy.patient_id == patient_id)
        )
        query = query.where(AuditEntry.id.in_(patient_entry_ids))
    return query


class AuditLogger:
    """Records events that change no data. Identical events are recorded once per minute, to limit polling clients."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._recorded_events: set[object] = set()
        self._window_start = database.now()

    def record_event(self, actor: Actor, action: str, detail: str = "", job_ids: Iterable[int] = ()) -> None:
        """Record the event in a separate transaction, unless it has been recorded in the current one-minute window."""
        now, id_tuple = self._database.now(), tuple(job_ids)
        key = actor, action, detail, id_tuple
        with self._lock:
            if now - self._window_start >= _DEDUPLICATION_WINDOW:
                self._recorded_events, self._window_start = set(), now
            recorded_events = self._recorded_events
        if key not in recorded_events:
            with self._database.begin_write() as session:
                record_event(session, now, actor, action, detail, id_tuple)
            recorded_events.add(key)
