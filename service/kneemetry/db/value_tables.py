"""The table of searchable measurement values. Every change to it needs a migration."""

from datetime import date

from sqlalchemy import Double, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from kneemetry.db.base import OrmBase
from kneemetry.db.study_tables import Job, Revision


class ReportValue(OrmBase):
    """A measurement of a current revision, copied from its report for cohorts and trends.

    `value` and `type_name` are both None if it is withheld. The indexes cover the queries, so that they need no join.
    """

    __tablename__ = "report_values"
    __table_args__ = (
        Index(None, "job_id", "side"),
        Index(
            "ix_report_values_cohort", "measurement", "job_id", "side", "value", "type_name", "finding", "borderline"
        ),
        Index("ix_report_values_trend", "measurement", "week", "scanner", "side", "value", "type_name"),
    )

    job_id: Mapped[int] = mapped_column(ForeignKey(Job.id))
    revision_id: Mapped[int] = mapped_column(ForeignKey(Revision.id), index=True)
    side: Mapped[str | None]
    scanner: Mapped[str]
    week: Mapped[date]
    """The Monday of the week of the study date or, if that is invalid, of the receipt date."""
    measurement: Mapped[str]
    value: Mapped[float | None] = mapped_column(Double)
    type_name: Mapped[str | None]
    """The value of a classification."""
    finding: Mapped[str | None]
    """The finding in lower case."""
    borderline: Mapped[bool]
