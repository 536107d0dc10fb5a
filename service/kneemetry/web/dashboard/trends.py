"""The page with the weekly mean and withheld share of a measurement for each scanner."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from kneemetry.measurements import DEFINITIONS, QUANTITIES
from kneemetry.repositories.trends import MeasurementKey
from kneemetry.web.api import cohorts
from kneemetry.web.dashboard import charts
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AuditLoggerDependency, DatabaseDependency, ViewerCaller

router = APIRouter()

_MAX_PLOTTED_SCANNER_COUNT = 8


class TrendPageQuery(cohorts.TrendQuery):
    measurement: MeasurementKey = next(iter(DEFINITIONS))


@router.get("/jobs/trends", name="trends_page")
def render_trends_page(
    query: Annotated[TrendPageQuery, Query()],
    caller: ViewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    trend = cohorts.get_trend(query, caller, database, audit_logger)
    scanners = charts.rank_scanners(trend)
    return render_page(
        request,
        "trends.html",
        filters=query.model_dump(mode="json", exclude_none=True),
        definition=DEFINITIONS[query.measurement],
        quantity=QUANTITIES.get(query.measurement),
        scanners=scanners,
        scanner_charts=charts.build_scanner_charts(trend, scanners[:_MAX_PLOTTED_SCANNER_COUNT]),
    )
