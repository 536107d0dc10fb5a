"""Routes that start, show, pause, resume and cancel back-fills."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, status
from pydantic import BaseModel
from sqlalchemy import select

from kneemetry.accounts.audit import Actor
from kneemetry.db.backfill_tables import Backfill, BackfillState
from kneemetry.db.database import Database
from kneemetry.repositories import backfills
from kneemetry.repositories.backfills import BackfillRequest
from kneemetry.services import backfill_progress, retrieval
from kneemetry.services.backfill_progress import BackfillDetail, BackfillSummary
from kneemetry.web.api.paging import PageQuery, RowId, fetch_page
from kneemetry.web.api.schemas import describe_errors
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, ContextDependency, DatabaseDependency

router = APIRouter(prefix="/backfills", tags=["back-fills"])


class BackfillQuery(PageQuery):
    state: BackfillState | None = None


class BackfillPage(BaseModel):
    backfills: list[BackfillSummary]
    next: str | None


def _read_summary(database: Database, backfill_id: int) -> BackfillSummary:
    with database.begin_read() as session:
        return backfill_progress.build_summary(session, backfills.load_backfill(session, backfill_id))


def _change_state(database: Database, actor: Actor, backfill_id: int, action: str) -> BackfillSummary:
    backfills.change_state(database, actor, backfill_id, action)
    return _read_summary(database, backfill_id)


@router.post("", status_code=status.HTTP_201_CREATED, responses=describe_errors(400, 409))
def start_backfill(body: BackfillRequest, caller: AdminCaller, context: ContextDependency) -> BackfillSummary:
    """Fetch the studies of a range of dates in the background. Repeating the request returns the same back-fill."""
    retrieval.require_source(context)
    backfill_id = backfills.create_backfill(context.database, context.settings, caller.actor, body)
    return _read_summary(context.database, backfill_id)


@router.get("")
def list_backfills(
    query: Annotated[BackfillQuery, Query()], _: AdminCaller, request: Request, database: DatabaseDependency
) -> BackfillPage:
    """List the back-fills and scheduled catch-ups."""
    statement = select(Backfill).filter_by(state=query.state) if query.state else select(Backfill)
    with database.begin_read() as session:
        rows, next_url = fetch_page(session, Backfill, statement, query, request)
        return BackfillPage(backfills=[backfill_progress.build_summary(session, row) for row in rows], next=next_url)


@router.get("/{backfill_id}", responses=describe_errors(404))
def get_backfill(
    backfill_id: RowId, caller: AdminCaller, database: DatabaseDependency, audit_logger: AuditLoggerDependency
) -> BackfillDetail:
    """Return a back-fill with its failed studies."""
    return backfill_progress.read_detail(database, audit_logger, caller.actor, backfill_id)


@router.post("/{backfill_id}/pause", responses=describe_errors(404, 409))
def pause_backfill(backfill_id: RowId, caller: AdminCaller, database: DatabaseDependency) -> BackfillSummary:
    """Pause after the current study."""
    return _change_state(database, caller.actor, backfill_id, "pause")


@router.post("/{backfill_id}/resume", responses=describe_errors(404, 409))
def resume_backfill(backfill_id: RowId, caller: AdminCaller, database: DatabaseDependency) -> BackfillSummary:
    """Continue without delay, and try the failed studies again."""
    return _change_state(database, caller.actor, backfill_id, "resume")


@router.post("/{backfill_id}/cancel", responses=describe_errors(404, 409))
def cancel_backfill(backfill_id: RowId, caller: AdminCaller, database: DatabaseDependency) -> BackfillSummary:
    """Stop after the current study. The fetched studies are kept."""
    return _change_state(database, caller.actor, backfill_id, "cancel")
