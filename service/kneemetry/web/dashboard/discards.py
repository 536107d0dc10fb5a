"""The page of refused senders and discarded objects. It is a tab of both the job list and the administration."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from kneemetry.repositories.job_search import StudyFilter
from kneemetry.web.api import discards
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, DatabaseDependency, ViewerCaller

router = APIRouter()

_MAX_REFUSAL_COUNT = 50


@router.get("/jobs/discards", name="discard_search_page")
def render_discards_page(
    query: Annotated[discards.DiscardQuery, Query()],
    caller: ViewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    filters = query.model_dump(mode="json", include=set(StudyFilter.model_fields), exclude_none=True)
    refusal_query = discards.DiscardQuery(**filters, limit=_MAX_REFUSAL_COUNT)
    return render_page(
        request,
        "admin/discards.html" if request.url.path.startswith("/admin/") else "discards.html",
        filters=filters,
        discard_page=discards.list_discards(query, caller, request, database, audit_logger),
        refusal_page=None if query.before or query.after else discards.find_refusals(database, refusal_query, request),
    )


@router.get("/admin/discards", name="discards_page")
def render_admin_discards_page(
    query: Annotated[discards.DiscardQuery, Query()],
    caller: AdminCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    return render_discards_page(query, caller, request, database, audit_logger)
