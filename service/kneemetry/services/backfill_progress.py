"""The progress of back-fills, for the REST API, the dashboard and the command line."""

from datetime import date, datetime

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kneemetry.accounts.audit import Actor, AuditLogger
from kneemetry.db.backfill_tables import UNFINISHED_STATES, Backfill, BackfillItem, BackfillState, ItemState
from kneemetry.db.database import Database
from kneemetry.repositories.backfills import load_backfill

_MAX_LISTED_FAILURES = 100


class BackfillSummary(BaseModel):
    """A back-fill with its progress."""

    model_config = ConfigDict(from_attributes=True)

    id: int
    created_at: datetime
    created_by: str
    is_scheduled: bool = Field(description="Whether it is a scheduled catch-up.")
    start_date: date
    end_date: date
    modalities: list[str]
    descriptions: list[str]
    send_results: bool
    state: BackfillState
    reason: str | None = Field(description="Why the last step failed, or why no step can start.")
    day_count: int
    listed_day_count: int = Field(description="The number of dates whose studies have been listed.")
    incomplete_dates: list[date] = Field(description="The dates for which the PACS may not have listed all studies.")
    study_counts: dict[ItemState, int] = Field({}, description="The number of listed studies in each state.")

    @property
    def study_count(self) -> int:
        return sum(self.study_counts.values())

    @property
    def finished_count(self) -> int:
        unfinished_states = (*UNFINISHED_STATES, ItemState.CANCELLED)
        return self.study_count - sum(self.study_counts[state] for state in unfinished_states)


class FailedStudy(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    study_uid: str
    study_date: date
    reason: str


class BackfillDetail(BackfillSummary):
    failures: list[FailedStudy] = Field(description=f"The first {_MAX_LISTED_FAILURES} failed studies.")


def build_summary(session: Session, backfill: Backfill) -> BackfillSummary:
    counts = select(BackfillItem.state, func.count()).filter_by(backfill_id=backfill.id).group_by(BackfillItem.state)
    summary = BackfillSummary.model_validate(backfill)
    summary.study_counts = dict.fromkeys(ItemState, 0) | dict(session.execute(counts).all())
    return summary


def list_summaries(database: Database) -> list[BackfillSummary]:
    with database.begin_read() as session:
        return [build_summary(session, row) for row in session.scalars(select(Backfill).order_by(Backfill.id)).all()]


def read_detail(database: Database, audit_logger: AuditLogger, actor: Actor, backfill_id: int) -> BackfillDetail:
    """Return back-fill `backfill_id`, and audit the read of its failed studies. Raises `NotFoundError`."""
    failed_items = select(BackfillItem).filter_by(backfill_id=backfill_id, state=ItemState.FAILED)
    with database.begin_read() as session:
        summary = build_summary(session, load_backfill(session, backfill_id))
        items = session.scalars(failed_items.order_by(BackfillItem.id).limit(_MAX_LISTED_FAILURES))
        failures = [FailedStudy.model_validate(item) for item in items]
    if failures:
        audit_logger.record_event(actor, "view-backfill", str(backfill_id))
    return BackfillDetail(**dict(summary), failures=failures)
