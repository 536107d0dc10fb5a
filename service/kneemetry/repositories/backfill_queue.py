"""Leases the steps of back-fills. One step runs at a time, for any number of back-fills and sweepers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from kneemetry.config.settings import Settings
from kneemetry.db.backfill_tables import (
    IN_FLIGHT_STATES,
    UNFINISHED_STATES,
    Backfill,
    BackfillItem,
    BackfillState,
    ItemState,
)
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Job, StoredStudy
from kneemetry.errors import KneemetryError
from kneemetry.repositories.backfills import LOCK_KEY

MAX_ATTEMPTS = 3
RETRY_DELAY, MAX_BACKOFF = timedelta(minutes=1), timedelta(minutes=5)
_INTERRUPTED = "The service stopped while it retrieved this study."


class StepLostError(KneemetryError):
    """The lease of a step has expired, or its study has been cancelled or erased."""


@dataclass(frozen=True)
class Step:
    """A leased step, with detached rows. It fetches `item` or, if that is None, lists the next date."""

    lease: str
    backfill: Backfill
    item: BackfillItem | None


def claim_step(database: Database, settings: Settings, blocking_reason: str | None) -> Step | None:
    """Update the progress of all back-fills, then lease the next step, if one is due.

    With a `blocking_reason`, no step is leased, and the running back-fills show that reason.
    """
    running = (
        select(Backfill).filter_by(state=BackfillState.RUNNING).order_by(Backfill.is_scheduled.desc(), Backfill.id)
    )
    with database.begin_read() as session:
        has_work = session.scalar(running.limit(1)) or session.scalar(_select_items(*IN_FLIGHT_STATES).limit(1))
        if not has_work or _is_throttled(session, settings, database.now()):
            return None
    with database.begin_write(LOCK_KEY) as session:
        if _is_throttled(session, settings, now := database.now()):
            return None
        _finish_measured_items(session)
        backfills = [backfill for backfill in session.scalars(running).all() if not _finish_if_done(session, backfill)]
        for backfill in backfills:
            if blocking_reason or not backfill.failure_count:
                backfill.reason = blocking_reason
        due = [backfill for backfill in backfills if backfill.due_at <= now and not blocking_reason]
        if (selection := _recover_item(session, due, now) or _select_step(session, settings, due, now)) is None:
            return None
        backfill, item = selection
        backfill.lease = lease = uuid4().hex
        backfill.step_started_at, backfill.lease_expires_at = now, now + database.lease_duration
        if item:
            item.attempt_count += 1
        return Step(lease, backfill, item)


def _select_items(*states: ItemState) -> Select[BackfillItem]:
    return select(BackfillItem).where(BackfillItem.state.in_(states))


def _is_throttled(session: Session, settings: Settings, now: datetime) -> bool:
    """Return whether a step is running, or the last one started too recently for the rate limit."""
    is_recent = Backfill.step_started_at > now - timedelta(minutes=1 / settings.backfill_studies_per_minute)
    return session.scalar(select(Backfill.id).where(is_recent | (Backfill.lease_expires_at > now)).limit(1)) is not None


def _finish_measured_items(session: Session) -> None:
    for item in session.scalars(_select_items(ItemState.MEASURING)).all():
        jobs = session.scalars(select(Job).join(StoredStudy).where(StoredStudy.uid == item.study_uid)).all()
        if not any(job.is_in_progress for job in jobs):
            item.finish(ItemState.FETCHED)


def _finish_if_done(session: Session, backfill: Backfill) -> bool:
    unfinished = _select_items(*UNFINISHED_STATES).filter_by(backfill_id=backfill.id)
    if backfill.listed_day_count < backfill.day_count or session.scalar(unfinished.limit(1)):
        return False
    backfill.state, backfill.reason = BackfillState.DONE, None
    return True


def _recover_item(session: Session, due: list[Backfill], now: datetime) -> tuple[Backfill, BackfillItem] | None:
    """Return the study whose retrieval was interrupted if it can continue now. Otherwise release its jobs."""
    if (item := session.scalar(_select_items(ItemState.RETRIEVING).limit(1))) is None:
        return None
    if item.backfill in due and item.attempt_count < MAX_ATTEMPTS:
        return item.backfill, item
    item.backfill.lease = None
    fail_attempt(item, now, _INTERRUPTED)
    return None


def _select_step(
    session: Session, settings: Settings, due: list[Backfill], now: datetime
) -> tuple[Backfill, BackfillItem | None] | None:
    in_flight_count = session.scalar(_select_items(*IN_FLIGHT_STATES).with_only_columns(func.count(BackfillItem.id)))
    for backfill in due:
        if backfill.listed_day_count < backfill.day_count:
            return backfill, None
        pending = _select_items(ItemState.PENDING).filter_by(backfill_id=backfill.id).where(BackfillItem.due_at <= now)
        has_capacity = (in_flight_count or 0) < settings.backfill_studies_in_flight
        if has_capacity and (item := session.scalar(pending.order_by(BackfillItem.id).limit(1))):
            return backfill, item
    return None


@contextmanager
def lock_step(database: Database, step: Step) -> Iterator[tuple[Session, Backfill]]:
    """Yield a write session and the back-fill of `step`. Raise `StepLostError` if the lease has ended."""
    with database.begin_write(LOCK_KEY) as session:
        backfill = session.get(Backfill, step.backfill.id)
        if backfill is None or backfill.lease != step.lease:
            raise StepLostError(f"This process no longer holds the lease on back-fill {step.backfill.id}.")
        yield session, backfill


@contextmanager
def lock_item(database: Database, step: Step) -> Iterator[tuple[Session, BackfillItem]]:
    """Yield a write session and the item of `step`. Raise `StepLostError` if the lease or the item has ended."""
    assert step.item
    with lock_step(database, step) as (session, _):
        item = session.get_one(BackfillItem, step.item.id, with_for_update=True)  # An erasure holds another lock.
        if item.study_uid is None:
            raise StepLostError(f"The study of back-fill {step.backfill.id} has been cancelled or erased.")
        yield session, item


def renew_step(database: Database, step: Step) -> None:
    with lock_step(database, step) as (_, backfill):
        backfill.lease_expires_at = database.now() + database.lease_duration


def release_step(
    database: Database, step: Step, reason: str | None = None, retry_after: timedelta = timedelta()
) -> None:
    """End the lease of `step`. A failure `reason` delays the back-fill by a doubling delay, at least `retry_after`."""
    with lock_step(database, step) as (_, backfill):
        backfill.lease = backfill.lease_expires_at = None
        backfill.reason = reason if backfill.state is not BackfillState.CANCELLED else None
        backfill.failure_count = backfill.failure_count + 1 if reason else 0
        if reason:
            backoff = min(timedelta(seconds=2 ** min(backfill.failure_count, 10)), MAX_BACKOFF)
            backfill.due_at = database.now() + max(backoff, retry_after)


def fail_attempt(item: BackfillItem, now: datetime, reason: str) -> None:
    """Queue `item` again after a delay, or set it to `FAILED`. The next catch-up retries a scheduled item."""
    if item.attempt_count < (1 if item.backfill.is_scheduled else MAX_ATTEMPTS):
        _requeue_item(item, now + RETRY_DELAY * item.attempt_count)
    else:
        item.state, item.reason, item.due_at = ItemState.FAILED, reason, now


def postpone_item(item: BackfillItem, due_at: datetime) -> None:
    """Queue `item` again for `due_at`. The attempt does not count, because the study has not caused the delay."""
    item.attempt_count -= 1
    _requeue_item(item, due_at)


def _requeue_item(item: BackfillItem, due_at: datetime) -> None:
    if item.backfill.state is BackfillState.CANCELLED:
        item.finish(ItemState.CANCELLED)
    else:
        item.state, item.due_at = ItemState.PENDING, due_at
