"""Routes for the distribution of a measurement and for its trend by scanner and week."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from kneemetry.reports.csv_table import BYTE_ORDER_MARK, format_csv
from kneemetry.repositories import cohorts, trends
from kneemetry.repositories.cohorts import Cohort
from kneemetry.repositories.job_search import JobFilter
from kneemetry.repositories.trends import MeasurementKey, Trend, TrendFilter, WeekStatistics
from kneemetry.web.api.paging import FilterQuery
from kneemetry.web.dependencies import AuditLoggerDependency, DatabaseDependency, ViewerCaller

router = APIRouter(tags=["reports"])


class CohortQuery(FilterQuery, JobFilter):
    measurement: MeasurementKey


class TrendQuery(FilterQuery, TrendFilter):
    pass


@router.get("/cohort")
def get_cohort(
    query: Annotated[CohortQuery, Query()],
    caller: ViewerCaller,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Cohort:
    """Return the count and the histogram of `measurement` in the current reports that match all given filters."""
    audit_logger.record_event(caller.actor, "read-cohort", query.active_filter_names)
    with database.begin_read() as session:
        return cohorts.describe_cohort(session, query.measurement, query)


@router.get("/trend")
def get_trend(
    query: Annotated[TrendQuery, Query()],
    caller: ViewerCaller,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Trend:
    """Return the mean and the withheld share of `measurement` for each scanner and week."""
    audit_logger.record_event(caller.actor, "read-trend", query.active_filter_names)
    with database.begin_read() as session:
        return trends.compute_trend(session, query, database.now().astimezone().date())


@router.get("/trend.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_trend(
    query: Annotated[TrendQuery, Query()],
    caller: ViewerCaller,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    """Return the trend as CSV, with one row for each scanner and week."""
    trend = get_trend(query, caller, database, audit_logger)
    rows = ([trend.measurement, trend.unit, *week.model_dump(mode="json").values()] for week in trend.weeks)
    text = BYTE_ORDER_MARK + format_csv([["measurement", "unit", *WeekStatistics.model_fields], *rows])
    headers = {"Content-Disposition": 'attachment; filename="kneemetry-trend.csv"'}
    return Response(text, headers=headers, media_type="text/csv")
