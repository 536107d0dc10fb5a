"""Creates back-fills and scheduled catch-ups, and pauses, resumes and cancels them."""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.fetching import DEFAULT_MODALITIES, MAX_CATCH_UP_DAYS, Descriptions, Modalities
from kneemetry.config.settings import Settings
from kneemetry.db.backfill_tables import Backfill, BackfillItem, BackfillState, ItemState
from kneemetry.db.database import Database
from kneemetry.errors import ConflictError, NotFoundError, UnsuitableError
from kneemetry.repositories.job_search import SearchDate

LOCK_KEY = "backfills"
_CATCH_UP_ACTOR = Actor("catch-up:")
_MAX_DAY_COUNT = 7_320
_OPEN_STATES = (BackfillState.RUNNING, BackfillState.PAUSED)


class BackfillRequest(BaseModel):
    """The studies to fetch."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"start_date": "2024-01-01", "end_date": "2024-12-31"}]}
    )

    start_date: SearchDate = Field(description="The first Study Date.")
    end_date: SearchDate = Field(description="The last Study Date, inclusive.")
    modalities: Modalities = DEFAULT_MODALITIES
    descriptions: Descriptions = Field(
        (), description="Only studies whose Study Description contains one of these texts, in any case. Default: all."
    )
    send_results: bool = Field(False, description="Whether the results are sent to the destinations.")

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if not 0 <= (self.end_date - self.start_date).days < _MAX_DAY_COUNT:
            raise ValueError("end_date must not be before start_date, nor more than 20 years after it")
        return self


def get_today(database: Database) -> date:
    """Return the date in this host's time zone, which is assumed to be that of the Study Dates."""
    return database.now().astimezone().date()


def get_last_unsent_date(database: Database, settings: Settings) -> date:
    """Return the latest `end_date` without `send_results`. A later study may still be routed here or caught up."""
    return get_today(database) - timedelta(days=1 + (settings.catch_up_days if settings.catch_up_minutes else 0))


def create_backfill(database: Database, settings: Settings, actor: Actor, request: BackfillRequest) -> int:
    """Start a back-fill and return its ID. If an equal one is running or paused, return its ID instead."""
    if request.end_date > (today := get_today(database)):
        raise UnsuitableError(f"The end date must not be after today, {today}.")
    if not request.send_results and request.end_date > (last_date := get_last_unsent_date(database, settings)):
        raise UnsuitableError(
            f"Unless the results are sent, the end date must not be after {last_date}. "
            "The results of later studies may still be expected in the PACS."
        )
    with database.begin_write(LOCK_KEY) as session:
        for other in session.scalars(select(Backfill).where(Backfill.state.in_(_OPEN_STATES), ~Backfill.is_scheduled)):
            if all(getattr(other, name) == value for name, value in _get_columns(request).items()):
                return other.id
        backfill_id = _add_backfill(session, database.now(), actor, request)
        detail = f"{backfill_id}: {request.model_dump_json()}"
        audit.record_event(session, database.now(), actor, "start-backfill", detail)
        return backfill_id


def _get_columns(request: BackfillRequest) -> dict[str, object]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in request}


def _add_backfill(session: Session, now: datetime, actor: Actor, request: BackfillRequest) -> int:
    backfill = Backfill(**_get_columns(request), created_at=now, created_by=actor.name, due_at=now)
    backfill.state, backfill.is_scheduled = BackfillState.RUNNING, actor is _CATCH_UP_ACTOR
    session.add(backfill)
    session.flush()
    return backfill.id


def schedule_catch_up(database: Database, settings: Settings) -> None:
    """Start a catch-up if the previous one has ended, and started at least `catch_up_minutes` ago."""
    now, interval = database.now(), timedelta(minutes=settings.catch_up_minutes)
    latest = select(Backfill).where(Backfill.is_scheduled).order_by(Backfill.id.desc()).limit(1)

    def is_due(previous: Backfill | None) -> bool:
        return previous is None or (previous.state not in _OPEN_STATES and previous.created_at + interval <= now)

    with database.begin_read() as session:
        if not (interval and is_due(session.scalar(latest))):
            return
    with database.begin_write(LOCK_KEY) as session:
        if is_due(previous := session.scalar(latest)):
            _add_backfill(session, now, _CATCH_UP_ACTOR, _build_catch_up(settings, get_today(database), previous))
            if previous:
                _delete_empty_catch_ups(session, previous.id)


def _build_catch_up(settings: Settings, today: date, previous: Backfill | None) -> BackfillRequest:
    """Return the request for the last `catch_up_days`, extended to the `previous` catch-up after an outage."""
    outage_days = (today - previous.end_date).days + 1 if previous else 0
    return BackfillRequest(
        start_date=today - timedelta(days=min(max(settings.catch_up_days, outage_days), MAX_CATCH_UP_DAYS)),
        end_date=today,
        modalities=settings.catch_up_modalities,
        descriptions=settings.catch_up_descriptions,
        send_results=True,
    )


def _delete_empty_catch_ups(session: Session, before_id: int) -> None:
    """Delete the finished catch-ups before `before_id` that have fetched nothing."""
    has_fetched = select(BackfillItem.id).filter_by(backfill_id=Backfill.id, state=ItemState.FETCHED).exists()
    is_finished = Backfill.state.not_in(_OPEN_STATES) & Backfill.lease.is_(None)
    session.execute(delete(Backfill).where(Backfill.is_scheduled, Backfill.id < before_id, is_finished, ~has_fetched))


def load_backfill(session: Session, backfill_id: int) -> Backfill:
    """Return back-fill `backfill_id`. Raise `NotFoundError` if it does not exist."""
    if (backfill := session.get(Backfill, backfill_id)) is None:
        raise NotFoundError(f"Back-fill {backfill_id} does not exist.")
    return backfill


def change_state(database: Database, actor: Actor, backfill_id: int, action: str) -> None:
    """Apply `action`, which is "pause", "resume" or "cancel". A study that is being retrieved is completed."""
    with database.begin_write(LOCK_KEY) as session:
        _ACTIONS[action](session, load_backfill(session, backfill_id), database.now())
        audit.record_event(session, database.now(), actor, f"{action}-backfill", str(backfill_id))


def _pause_backfill(_session: Session, backfill: Backfill, _now: datetime) -> None:
    if backfill.state not in _OPEN_STATES:
        raise ConflictError(f"Back-fill {backfill.id} is already {backfill.state}.")
    backfill.state = BackfillState.PAUSED


def _resume_backfill(session: Session, backfill: Backfill, now: datetime) -> None:
    """Continue `backfill` without delay, and try its failed studies again."""
    if backfill.state is BackfillState.CANCELLED:
        raise ConflictError(f"Back-fill {backfill.id} is cancelled. Start a new one: it skips the fetched studies.")
    failed_items = update(BackfillItem).filter_by(backfill_id=backfill.id, state=ItemState.FAILED)
    session.execute(failed_items.values(state=ItemState.PENDING, attempt_count=0, due_at=now))
    backfill.state, backfill.due_at, backfill.failure_count, backfill.reason = BackfillState.RUNNING, now, 0, None


def _cancel_backfill(session: Session, backfill: Backfill, _now: datetime) -> None:
    if backfill.state is BackfillState.DONE:
        raise ConflictError(f"Back-fill {backfill.id} is already done.")
    backfill.state, backfill.reason = BackfillState.CANCELLED, None
    pending_items = update(BackfillItem).filter_by(backfill_id=backfill.id, state=ItemState.PENDING)
    session.execute(pending_items.values(state=ItemState.CANCELLED, study_uid=None, description="", reason=None))


_ACTIONS: dict[str, Callable[[Session, Backfill, datetime], None]] = {
    "pause": _pause_backfill,
    "resume": _resume_backfill,
    "cancel": _cancel_backfill,
}
