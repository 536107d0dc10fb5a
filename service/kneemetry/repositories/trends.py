"""The weekly statistics of one measurement for each scanner."""

import math
from datetime import date, timedelta
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kneemetry.db.value_tables import ReportValue
from kneemetry.measurements import DEFINITIONS, QUANTITIES, Side
from kneemetry.repositories.job_search import MIN_DATE, SearchDate, SearchTerm
from kneemetry.repositories.report_values import get_week_start

_DEFAULT_WEEK_OFFSET = timedelta(weeks=51)
"""The time from the first to the last of 52 weeks."""


def _check_measurement_key(key: str) -> str:
    if key not in DEFINITIONS:
        raise ValueError(f"the measurement must be one of {', '.join(DEFINITIONS)}")
    return key


MeasurementKey = Annotated[str, AfterValidator(_check_measurement_key)]


class TrendFilter(BaseModel):
    """Criteria for a trend. Each date selects its entire week."""

    measurement: MeasurementKey
    side: Side | None = None
    scanner: SearchTerm | None = None
    date_from: SearchDate | None = Field(None, description="By default, the trend has 52 weeks up to its last report.")
    date_to: SearchDate | None = Field(None, description="The default is today.")


class WeekStatistics(BaseModel):
    """The current reports of one scanner in one week of study dates."""

    scanner: str
    week: date = Field(description="The Monday of the week.")
    count: int = Field(description="The number of reports with a value.")
    withheld_count: int
    withheld_share: float = Field(description="The fraction of the reports that withhold the measurement.")
    mean: float | None = Field(description="Null for a type, and without values.")
    sd: float | None = Field(description="The sample standard deviation. Null for fewer than two values.")


class Trend(BaseModel):
    measurement: str
    unit: str | None = Field(description="Null for a type.")
    weeks: list[WeekStatistics] = Field(description="Ordered by week and scanner. Weeks without reports are omitted.")


def compute_trend(session: Session, trend_filter: TrendFilter, today: date) -> Trend:
    """Return the statistics of each scanner and week that match `trend_filter`."""
    key, value = trend_filter.measurement, ReportValue.value
    criteria = (ReportValue.measurement, key), (ReportValue.side, trend_filter.side)
    conditions = [column == term for column, term in (*criteria, (ReportValue.scanner, trend_filter.scanner)) if term]
    last_day = trend_filter.date_to or today
    latest_week = select(func.max(ReportValue.week)).where(*conditions, ReportValue.week.between(MIN_DATE, last_day))
    first_day = trend_filter.date_from or (session.scalar(latest_week) or last_day) - _DEFAULT_WEEK_OFFSET
    conditions.append(ReportValue.week.between(get_week_start(first_day), last_day))
    group = ReportValue.week, ReportValue.scanner
    reported_count = func.count(value) + func.count(ReportValue.type_name)
    statement = select(*group, func.count(), reported_count, func.avg(value), func.avg(value * value))
    rows = session.execute(statement.where(*conditions).group_by(*group).order_by(*group))
    unit = QUANTITIES[key].unit if key in QUANTITIES else None
    return Trend(measurement=key, unit=unit, weeks=[_build_week_statistics(*row) for row in rows])


def _build_week_statistics(
    week: date, scanner: str, report_count: int, count: int, mean: float | None, mean_square: float | None
) -> WeekStatistics:
    sd = None
    if mean is not None and mean_square is not None and count > 1:
        sd = round(math.sqrt(max(mean_square - mean**2, 0) * count / (count - 1)), 4)
    return WeekStatistics(
        scanner=scanner,
        week=week,
        count=count,
        withheld_count=report_count - count,
        withheld_share=round(1 - count / report_count, 4),
        mean=mean and round(mean, 4),
        sd=sd,
    )
