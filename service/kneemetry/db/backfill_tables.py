"""Tables for back-fills and scheduled catch-ups. Every change to them needs a migration."""

from datetime import date, datetime
from enum import StrEnum

from sqlalchemy import JSON, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from kneemetry.db.base import OrmBase


class BackfillState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    DONE = "done"


class ItemState(StrEnum):
    PENDING = "pending"
    RETRIEVING = "retrieving"
    """No worker may measure the study, because some of its series have not arrived."""
    MEASURING = "measuring"
    FETCHED = "fetched"
    KNOWN = "known"
    """The study had been received before, and nothing was retrieved."""
    UNSUITABLE = "unsuitable"
    REMOVED = "removed"
    """The study has been erased, or retention has removed its images or the record of its failure."""
    FAILED = "failed"
    CANCELLED = "cancelled"


IN_FLIGHT_STATES = (ItemState.RETRIEVING, ItemState.MEASURING)
UNFINISHED_STATES = (ItemState.PENDING, *IN_FLIGHT_STATES)


class Backfill(OrmBase):
    """A request to fetch the studies of a range of dates. Each step lists one date or fetches one study."""

    __tablename__ = "backfills"

    created_at: Mapped[datetime]
    created_by: Mapped[str]
    is_scheduled: Mapped[bool]
    """Whether it is a catch-up that the schedule has started."""
    start_date: Mapped[date]
    end_date: Mapped[date]
    modalities: Mapped[list[str]] = mapped_column(JSON)
    descriptions: Mapped[list[str]] = mapped_column(JSON)
    send_results: Mapped[bool]
    state: Mapped[BackfillState] = mapped_column(index=True)
    reason: Mapped[str | None]
    """Why the last step failed, or why no step can start."""
    listed_day_count: Mapped[int] = mapped_column(default=0)
    incomplete_dates: Mapped[list[str]] = mapped_column(JSON, default=list)
    """The dates for which the PACS may have more studies than it has listed."""
    failure_count: Mapped[int] = mapped_column(default=0)
    """The number of consecutive failed steps."""
    due_at: Mapped[datetime]
    step_started_at: Mapped[datetime | None] = mapped_column(index=True)
    lease: Mapped[str | None]
    lease_expires_at: Mapped[datetime | None] = mapped_column(index=True)

    @property
    def day_count(self) -> int:
        return (self.end_date - self.start_date).days + 1


class BackfillItem(OrmBase):
    """One study that the PACS has listed for a back-fill."""

    __tablename__ = "backfill_items"
    __table_args__ = (Index(None, "backfill_id", "state", "id"), Index(None, "state", "study_uid"))

    backfill_id: Mapped[int] = mapped_column(ForeignKey(Backfill.id, ondelete="CASCADE"))
    study_uid: Mapped[str | None] = mapped_column(index=True)
    """None when the item is finished, unless it has failed. `description` is cleared with it."""
    study_date: Mapped[date]
    description: Mapped[str]
    instance_count: Mapped[int]
    """The number of instances that the PACS has stated, or 0."""
    state: Mapped[ItemState]
    reason: Mapped[str | None]
    attempt_count: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime]
    """The time of the next attempt or, for a failed item, of the failure."""

    backfill: Mapped[Backfill] = relationship()

    def finish(self, state: ItemState) -> None:
        """Set the final `state`, and clear the data that identifies the study."""
        self.state, self.study_uid, self.description, self.reason = state, None, "", None


class StudyMarker(OrmBase):
    """What fetching must remember about a study in the PACS. It outlives erasure, so its key is a digest."""

    __tablename__ = "study_markers"

    uid_digest: Mapped[str] = mapped_column(unique=True)
    is_erased: Mapped[bool] = mapped_column(default=False)
    is_unsent: Mapped[bool] = mapped_column(default=False)
    """Whether a back-fill without `send_results` has fetched the study."""
    listed_count: Mapped[int | None]
    """The number of instances that the PACS stated in the last catch-up."""
    checked_count: Mapped[int | None]
    """The value of `listed_count` when a catch-up last found no missing series."""
    series_counts: Mapped[dict[str, int | None]] = mapped_column(JSON, default=dict)
    """The stated number of instances of each retrieved series, by UID. It is None until the retrieval has succeeded."""
