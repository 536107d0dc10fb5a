"""The administration pages: destinations, senders, users and the audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from kneemetry.config.roles import UserRole
from kneemetry.repositories import destination_health
from kneemetry.repositories.endpoints import ABSENT_VERSION
from kneemetry.web.api import accounts, endpoints
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, ContextDependency, DatabaseDependency

router = APIRouter(prefix="/admin")


@router.get("", name="first_page")
def redirect_to_destinations(_: AdminCaller) -> Response:
    return RedirectResponse("/admin/destinations")


@router.get("/destinations", name="destinations_page")
def render_destinations_page(request: Request, caller: AdminCaller, context: ContextDependency) -> Response:
    destinations = endpoints.list_destinations(caller, context).destinations
    statuses = destination_health.list_statuses(context.database, {view.name: view for view in destinations})
    return render_page(
        request,
        "admin/destinations.html",
        destinations=destinations,
        statuses={status.name: status for status in statuses},
        absent_version=ABSENT_VERSION,
    )


@router.get("/senders", name="senders_page")
def render_senders_page(request: Request, caller: AdminCaller, context: ContextDependency) -> Response:
    senders = endpoints.list_senders(caller, context).senders
    return render_page(request, "admin/senders.html", senders=senders, settings=context.settings)


@router.get("/users", name="users_page")
def render_users_page(request: Request, caller: AdminCaller, database: DatabaseDependency) -> Response:
    users, tokens = accounts.list_users(caller, database).users, accounts.list_tokens(caller, database).tokens
    return render_page(
        request, "admin/users.html", users=users, tokens=tokens, roles=list(UserRole), now=database.now()
    )


@router.get("/audit", name="audit_page")
def render_audit_page(
    query: Annotated[accounts.AuditQuery, Query()],
    caller: AdminCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    audit_page = accounts.read_audit(query, caller, request, database, audit_logger)
    return render_page(request, "admin/audit.html", page=audit_page, query=query)
