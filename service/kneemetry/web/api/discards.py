"""Routes for discarded objects and refused senders."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, status
from pydantic import Field

from kneemetry.db.database import Database
from kneemetry.db.refusal_tables import Refusal
from kneemetry.db.study_tables import DiscardedObject
from kneemetry.repositories import discard_search
from kneemetry.repositories.discard_search import RefusalView
from kneemetry.repositories.job_search import StudyFilter
from kneemetry.services import retention
from kneemetry.web.api.paging import PageQuery, RowId, fetch_page
from kneemetry.web.api.schemas import BaseView, describe_errors
from kneemetry.web.dependencies import (
    AdminCaller,
    AuditLoggerDependency,
    ContextDependency,
    DatabaseDependency,
    ViewerCaller,
)

router = APIRouter(tags=["jobs"])


class DiscardQuery(PageQuery, StudyFilter):
    pass


class DiscardView(BaseView):
    """A received object that was not added to a series. An identifier is empty if it could not be read."""

    id: int
    uid: str
    study_uid: str | None
    accession: str
    patient_id: str
    patient_name: str
    calling_ae: str
    reason: str
    is_refused: bool = Field(description="Whether the sender was told that the object was not stored.")
    received_at: datetime


class DiscardPage(BaseView):
    discards: list[DiscardView]
    next: str | None = Field(description="The path and query of the next page.")


class RefusalPage(BaseView):
    refusals: list[RefusalView]
    next: str | None = Field(description="The path and query of the next page.")


def find_refusals(database: Database, query: DiscardQuery, request: Request) -> RefusalPage:
    """Return one page of the refusals that match `query`."""
    with database.begin_read() as session:
        refusals, next_url = fetch_page(session, Refusal, discard_search.select_refusals(query), query, request)
        return RefusalPage.model_validate({"refusals": refusals, "next": next_url})


@router.get("/discards")
def list_discards(
    query: Annotated[DiscardQuery, Query()],
    caller: ViewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> DiscardPage:
    """List the received objects that were not added to a series, with the reasons, newest first by default."""
    audit_logger.record_event(caller.actor, "list-discards", query.active_filter_names)
    with database.begin_read() as session:
        discards, next_url = fetch_page(session, DiscardedObject, discard_search.select_discards(query), query, request)
        return DiscardPage.model_validate({"discards": discards, "next": next_url})


@router.delete("/discards/{discard_id}", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(404))
def erase_discard(
    discard_id: RowId, caller: AdminCaller, context: ContextDependency, received_at: datetime | None = None
) -> None:
    """Erase the record and the file of a discarded object, and those of the other discarded objects of its study.

    The ID of an erased object can be used again. With `received_at`, only the object with that time is erased.
    """
    retention.erase_discards(context, caller.actor, discard_id, received_at)


@router.get("/refusals")
def list_refusals(
    query: Annotated[DiscardQuery, Query()], _: ViewerCaller, request: Request, database: DatabaseDependency
) -> RefusalPage:
    """List the refused senders, with one entry for each sender, reason and day. `q` is an AE title or an IP address."""
    return find_refusals(database, query, request)
