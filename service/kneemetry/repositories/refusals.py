"""Records refused senders, with limits on memory, rows and transactions that do not depend on the request rate."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from kneemetry.db.database import Database
from kneemetry.db.refusal_tables import Refusal

MAX_ROW_COUNT, MAX_BUFFERED_COUNT = 1000, 100


class Peer(NamedTuple):
    calling_ae: str
    address: str


@dataclass
class _BufferedRefusal:
    first_at: datetime
    last_at: datetime
    request_count: int = 0


class RefusalRecorder:
    """Aggregates refusals in memory until `flush_buffer` is called, so that a refused request causes no write."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._refusals: dict[tuple[Peer, str], _BufferedRefusal] = {}
        self._acceptance_times: dict[Peer, datetime] = {}

    def record_refusal(self, peer: Peer, reason: str) -> None:
        """Count a refused request, unless `MAX_BUFFERED_COUNT` other pairs of `peer` and `reason` are buffered."""
        now = self._database.now()
        with self._lock:
            if (peer, reason) in self._refusals or len(self._refusals) < MAX_BUFFERED_COUNT:
                buffered = self._refusals.setdefault((peer, reason), _BufferedRefusal(now, now))
                buffered.last_at, buffered.request_count = now, buffered.request_count + 1

    def record_acceptance(self, peer: Peer) -> None:
        """Resolve the earlier refusals of `peer` at the next flush."""
        with self._lock:
            self._acceptance_times[peer] = self._database.now()

    def flush_buffer(self) -> None:
        """Write the buffered events in one transaction. They are lost if it fails."""
        with self._lock:
            refusals, self._refusals = self._refusals, {}
            acceptance_times, self._acceptance_times = self._acceptance_times, {}
        if refusals or acceptance_times:
            with self._database.begin_write(Refusal.__tablename__) as session:
                _store_refusals(session, refusals)
                _resolve_refusals(session, acceptance_times.items())


def _store_refusals(session: Session, refusals: Mapping[tuple[Peer, str], _BufferedRefusal]) -> None:
    """Add `refusals` to the rows of their day, and delete the least recent rows above `MAX_ROW_COUNT`."""
    for (peer, reason), buffered in refusals.items():
        key = peer._asdict() | {"reason": reason}
        row = session.scalar(select(Refusal).filter_by(**key).order_by(Refusal.id.desc()).limit(1))
        if row is None or row.first_at.astimezone().date() != buffered.first_at.astimezone().date():
            session.add(row := Refusal(**key, first_at=buffered.first_at, last_at=buffered.last_at, request_count=0))
        row.request_count += buffered.request_count
        row.last_at, row.is_resolved = max(row.last_at, buffered.last_at), False
    if refusals:
        excess_ids = select(Refusal.id).order_by(Refusal.last_at.desc(), Refusal.id.desc()).offset(MAX_ROW_COUNT)
        session.execute(delete(Refusal).where(Refusal.id.in_(excess_ids)))


def _resolve_refusals(session: Session, acceptance_times: Iterable[tuple[Peer, datetime]]) -> None:
    for peer, accepted_at in acceptance_times:
        is_peer = Refusal.calling_ae.in_([peer.calling_ae, ""]) & (Refusal.address == peer.address)
        is_earlier = ~Refusal.is_resolved & (Refusal.last_at < accepted_at)
        session.execute(update(Refusal).where(is_peer, is_earlier).values(is_resolved=True))
