"""The sign-in and account pages, and the creation of the first user."""

import secrets

from fastapi import APIRouter, HTTPException, Request, Response, status
from pydantic import BaseModel, ConfigDict, SecretStr

from kneemetry.accounts import users
from kneemetry.accounts.audit import Actor
from kneemetry.config.roles import UserRole
from kneemetry.context import AppContext
from kneemetry.errors import ConflictError
from kneemetry.web.api import sessions
from kneemetry.web.dashboard import single_sign_on
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    AuthenticatedCaller,
    ContextDependency,
    get_client_address,
    read_or_create_secret,
    sanitize_next_url,
)

router = APIRouter()
router.include_router(single_sign_on.router)

SETUP_CODE_FILE = "set-up-code"


class FirstUserRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    code: SecretStr
    name: users.UserName
    full_name: users.DisplayLabel = ""
    password: users.Password


def _get_setup_code(context: AppContext) -> str | None:
    """Return the code that authorises creating the first user, or None if a user exists.

    The site token cannot serve as this code, because a RIS may have it and must not gain the administrator role.
    """
    if users.list_users(context.database):
        return None
    return read_or_create_secret(context.settings.data_dir / SETUP_CODE_FILE)


@router.get("/sign-in", name="sign_in_page")
def render_sign_in_page(request: Request, context: ContextDependency, next: str = "/") -> Response:
    """Render the sign-in form, which loads the local path `next` on success."""
    return render_page(
        request,
        "sign_in.html",
        next_url=sanitize_next_url(next),
        needs_setup=_get_setup_code(context) is not None,
        oidc_start_url=context.settings.oidc_start_url,
        oidc_error=None,
    )


@router.post("/sign-in/first")
def add_first_user(
    body: FirstUserRequest,
    request: Request,
    response: Response,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> sessions.SignInResponse:
    """Create the first administrator, delete the set-up code and start a session."""
    submitted_code = body.code.get_secret_value().strip().encode(errors="replace")
    if (setup_code := _get_setup_code(context)) is None:
        raise ConflictError("A user already exists. Sign in, or ask the administrator for an account.")
    if not secrets.compare_digest(submitted_code, setup_code.encode()):
        audit_logger.record_event(Actor("unknown:", get_client_address(request)), "refused", "set-up code")
        raise HTTPException(status.HTTP_403_FORBIDDEN, "The set-up code is incorrect.")
    new_user = users.NewUser(name=body.name, full_name=body.full_name, role=UserRole.ADMIN, password=body.password)
    users.add_user(context.database, Actor("set-up:", get_client_address(request)), new_user)
    (context.settings.data_dir / SETUP_CODE_FILE).unlink(missing_ok=True)
    credentials = sessions.Credentials(name=body.name, password=body.password)
    return sessions.sign_in(credentials, request, response, context.database)


@router.get("/account", name="account_page")
def render_account_page(request: Request, _: AuthenticatedCaller) -> Response:
    return render_page(request, "account.html")
