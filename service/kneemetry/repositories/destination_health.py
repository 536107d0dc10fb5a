"""Derives the health of each destination from its deliveries."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import StrEnum

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, and_, case, func, select
from sqlalchemy.orm import Session

from kneemetry.config.endpoints import Destination
from kneemetry.db.database import Database
from kneemetry.db.study_tables import Delivery, DeliveryState
from kneemetry.repositories import job_state, outbox
from kneemetry.repositories.delivery_rules import REMOVED_DESTINATION
from kneemetry.repositories.outbox import UNINDEXED_NAME

_OVERDUE_SECONDS = 10
_OVERDUE = f"An attempt has had no result for more than {_OVERDUE_SECONDS} seconds."


class Health(StrEnum):
    UNUSED = "unused"
    WORKING = "working"
    FAILING = "failing"
    REMOVED = "removed"


class DestinationStatus(BaseModel):
    """The health and the delivery counts of a destination."""

    name: str
    address: str = Field(description="Empty if the destination has been removed.")
    after_review: bool
    health: Health = Field(description="A `removed` destination is listed while it has unsent results.")
    pending: int
    parked: int
    held: int
    last_sent_at: datetime | None
    reason: str | None = Field(description="The error of a pending or parked delivery.")


def list_statuses(database: Database, destinations: Mapping[str, Destination]) -> list[DestinationStatus]:
    """Return the status of each of `destinations`, and of each removed destination that has unfinished deliveries."""
    error = _build_error_column(database)
    groups = (
        select(UNINDEXED_NAME, Delivery.state, func.count(), func.max(case((error.is_not(None), Delivery.id))))
        .where(Delivery.state.in_([*outbox.UNDELIVERED_STATES, DeliveryState.HELD]))
        .group_by(UNINDEXED_NAME, Delivery.state)
    )
    counts: dict[str, Counter[DeliveryState]] = defaultdict(Counter, {name: Counter() for name in destinations})
    failed_ids: dict[str, int] = defaultdict(int)
    with database.begin_read() as session:
        for name, state, count, failed_id in session.execute(groups):
            counts[name][state], failed_ids[name] = count, max(failed_ids[name], failed_id or 0)
        errors = {name: session.scalar(select(error).where(Delivery.id == failed_ids[name])) for name in counts}
        return [_build_status(session, name, destinations.get(name), counts[name], errors[name]) for name in counts]


def _build_error_column(database: Database) -> ColumnElement[str | None]:
    """Return the SQL expression for the last error of an unfinished delivery, which persists during an attempt."""
    reason = func.coalesce(Delivery.reason, Delivery.previous_reason)
    is_overdue = and_(
        Delivery.state == DeliveryState.PENDING,
        Delivery.attempts > 0,
        Delivery.due_at < database.now() + database.lease_duration - timedelta(seconds=_OVERDUE_SECONDS),
    )
    return case((~reason.startswith(job_state.AWAITING_CONFIRMATION_PREFIX), reason), (is_overdue, _OVERDUE))


def _build_status(
    session: Session, name: str, destination: Destination | None, counts: Counter[DeliveryState], error: str | None
) -> DestinationStatus:
    last_sent_at = session.scalar(select(func.max(Delivery.sent_at)).filter_by(destination_name=name))
    if destination is None:
        health, error = Health.REMOVED, REMOVED_DESTINATION.format(name)
    else:
        health = Health.FAILING if error else Health.WORKING if last_sent_at else Health.UNUSED
    return DestinationStatus(
        name=name,
        address=str(destination.address) if destination else "",
        after_review=bool(destination and destination.after_review),
        health=health,
        pending=sum(counts[state] for state in outbox.ACTIVE_STATES),
        parked=counts[DeliveryState.PARKED],
        held=counts[DeliveryState.HELD],
        last_sent_at=last_sent_at,
        reason=error,
    )
