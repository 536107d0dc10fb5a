"""Keyset pagination. The cursor is a row ID, so inserted rows do not shift the pages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import Path, Request
from pydantic import BaseModel, ConfigDict, Field, field_validator
from sqlalchemy import Select, select
from sqlalchemy.orm import Session
from sqlalchemy.sql.base import ExecutableOption

from kneemetry.db.base import OrmBase
from kneemetry.repositories.job_search import SearchTerm as SearchTerm

MAX_ROW_ID = 2**63 - 1
RowId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]


class FilterQuery(BaseModel):
    """Base class for query filters. Unknown parameters are rejected, and empty ones are treated as absent."""

    model_config = ConfigDict(extra="forbid")  # A misspelt filter must not return every patient.

    @field_validator("*", mode="before")
    @classmethod
    def _convert_empty_to_none(cls, value: Any) -> Any:
        return None if value == "" else value

    @property
    def active_filter_names(self) -> str:
        """The comma-separated names of the filters that are set.

        The values are omitted: they may identify a patient.
        """
        return ", ".join(self.model_dump(exclude_none=True, exclude=set(PageQuery.model_fields)))


class PageQuery(FilterQuery):
    """Query filters with pagination parameters."""

    before: int | None = Field(None, ge=1, le=MAX_ROW_ID, description="Only rows with a smaller id.")
    after: int | None = Field(None, ge=0, le=MAX_ROW_ID, description="Only rows with a larger id.")
    order: Literal["newest", "oldest"] = "newest"
    limit: int = Field(50, ge=1, le=500)


def fetch_page[R: OrmBase](
    session: Session,
    table: type[R],
    statement: Select[R],
    query: PageQuery,
    request: Request,
    *loader_options: ExecutableOption,
) -> tuple[Sequence[R], str | None]:
    """Return the page of `statement` that `query` selects, and the URL of the next page or None on the last page."""
    if query.before:
        statement = statement.where(table.id < query.before)
    if query.after:
        statement = statement.where(table.id > query.after)
    cursor, order = ("before", table.id.desc()) if query.order == "newest" else ("after", table.id.asc())
    # Selecting only the IDs allows an index-only scan.
    ids = statement.with_only_columns(table.id).order_by(order).limit(query.limit + 1)
    rows = session.scalars(select(table).where(table.id.in_(ids)).order_by(order).options(*loader_options)).all()
    if len(rows) <= query.limit:
        return rows, None
    next_query = urlencode({**request.query_params, cursor: rows[query.limit - 1].id})
    return rows[: query.limit], f"{request.scope['path']}?{next_query}"
