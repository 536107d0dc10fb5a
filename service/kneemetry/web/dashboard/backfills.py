"""The pages of back-fills and scheduled catch-ups."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from kneemetry.config.fetching import DEFAULT_MODALITIES, MODALITIES
from kneemetry.repositories import endpoints, heartbeats
from kneemetry.repositories.backfills import get_today
from kneemetry.web.api import backfills
from kneemetry.web.api.paging import RowId
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, ContextDependency, DatabaseDependency

router = APIRouter(prefix="/admin/backfills")


@router.get("", name="backfills_page")
def render_backfills_page(
    query: Annotated[backfills.BackfillQuery, Query()],
    caller: AdminCaller,
    request: Request,
    context: ContextDependency,
) -> Response:
    roles = {process.role for process in heartbeats.list_live_processes(context.database)}
    return render_page(
        request,
        "admin/backfills.html",
        page=backfills.list_backfills(query, caller, request, context.database),
        state=query.state,
        source=endpoints.get_retrieval_source(context.database, context.settings),
        settings=context.settings,
        missing_roles=[role for role in ("sweeper", "worker") if role not in roles],
        today=get_today(context.database),
        modalities=MODALITIES,
        default_modalities=DEFAULT_MODALITIES,
    )


@router.get("/{backfill_id}", name="backfill_page")
def render_backfill_page(
    backfill_id: RowId,
    caller: AdminCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    backfill = backfills.get_backfill(backfill_id, caller, database, audit_logger)
    return render_page(request, "admin/backfill.html", backfill=backfill)
