"""Routes for users, API tokens and the audit trail."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, status
from pydantic import AfterValidator, AliasPath, Field

from kneemetry.accounts import audit, tokens, users
from kneemetry.config.roles import UserRole
from kneemetry.config.url_secrets import mask_urls
from kneemetry.db.site_tables import AuditEntry
from kneemetry.web.api.paging import MAX_ROW_ID, PageQuery, RowId, SearchTerm, fetch_page
from kneemetry.web.api.schemas import BaseView, describe_errors
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, DatabaseDependency

router = APIRouter(tags=["administration"])


class UserView(BaseView):
    """A user account."""

    name: str
    full_name: str
    role: UserRole
    disabled: bool
    can_sign_in: bool
    uses_single_sign_on: bool
    created_at: datetime
    version: int = Field(description="Incremented by each change. Send it with a change to make that conditional.")


class UserList(BaseView):
    users: list[UserView]


class TokenView(BaseView):
    """An API token, without its secret."""

    id: int
    user: str = Field(validation_alias=AliasPath("user", "name"))
    label: str
    created_at: datetime
    expires_at: datetime | None
    used_at: datetime | None = Field(description="The time of last use, with a precision of one minute.")
    revoked_at: datetime | None


class TokenList(BaseView):
    tokens: list[TokenView]


class CreatedTokenView(TokenView):
    """A new API token, with its secret."""

    token: str = Field(description="The secret. It is returned only once.")


class AuditQuery(PageQuery):
    actor: SearchTerm | None = None
    action: SearchTerm | None = None
    job: int | None = Field(None, ge=1, le=MAX_ROW_ID)
    patient_id: SearchTerm | None = None


class AuditView(BaseView):
    """An entry of the audit trail."""

    id: int
    at: datetime
    actor: str
    address: str
    action: str
    detail: Annotated[str, AfterValidator(mask_urls)]  # Entries of earlier releases can contain a webhook's key.
    jobs: list[int] = Field(validation_alias="job_ids")


class AuditPage(BaseView):
    entries: list[AuditView]
    next: str | None


@router.get("/users")
def list_users(_: AdminCaller, database: DatabaseDependency) -> UserList:
    """List all users, including disabled ones."""
    return UserList.model_validate({"users": users.list_users(database)})


@router.post("/users", status_code=status.HTTP_201_CREATED, responses=describe_errors(400, 409))
def add_user(new_user: users.NewUser, caller: AdminCaller, database: DatabaseDependency) -> UserView:
    """Create a user."""
    return UserView.model_validate(users.add_user(database, caller.actor, new_user))


@router.patch("/users/{name}", responses=describe_errors(400, 404, 409))
def change_user(
    name: Annotated[users.UserName, Path()],
    changes: users.UserChange,
    caller: AdminCaller,
    database: DatabaseDependency,
) -> UserView:
    """Update a user. The change applies immediately, also to sessions and tokens. Users are disabled, not deleted."""
    return UserView.model_validate(users.update_user(database, caller.actor, name, changes))


@router.get("/tokens")
def list_tokens(_: AdminCaller, database: DatabaseDependency) -> TokenList:
    """List the API tokens, without their secrets."""
    return TokenList.model_validate({"tokens": tokens.list_api_tokens(database)})


@router.post("/tokens", status_code=status.HTTP_201_CREATED, responses=describe_errors(400, 404, 409))
def create_token(new_token: tokens.NewToken, caller: AdminCaller, database: DatabaseDependency) -> CreatedTokenView:
    """Create an API token. It has the identity and role of its user."""
    token, secret = tokens.create_token(database, caller.actor, new_token)
    return CreatedTokenView(**dict(TokenView.model_validate(token)), token=secret)


@router.delete("/tokens/{token_id}", responses=describe_errors(404))
def revoke_token(token_id: RowId, caller: AdminCaller, database: DatabaseDependency) -> TokenView:
    """Revoke an API token."""
    return TokenView.model_validate(tokens.revoke_token(database, caller.actor, token_id))


@router.get("/audit")
def read_audit(
    query: Annotated[AuditQuery, Query()],
    caller: AdminCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> AuditPage:
    """List the audit entries that match the filters, newest first by default."""
    statement = audit.select_entries(query.actor, query.action, query.job, query.patient_id)
    with database.begin_read() as session:
        entries, next_url = fetch_page(session, AuditEntry, statement, query, request)
        audit_page = AuditPage.model_validate({"entries": entries, "next": next_url})
    audit_logger.record_event(caller.actor, "read-audit", query.active_filter_names)
    return audit_page
