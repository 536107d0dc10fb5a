"""FastAPI dependencies for shared services and role checks, and the site's API token."""

import re
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

from fastapi import Depends, HTTPException, Request, status
from fastapi.security import HTTPBearer

from kneemetry.accounts.audit import Actor, AuditLogger
from kneemetry.concurrency.task_queue import TaskName
from kneemetry.config.roles import UserRole
from kneemetry.config.settings import Settings, SettingsError
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.db.file_store import make_directory
from kneemetry.db.site_tables import Token
from kneemetry.services.review import ReviewService

SESSION_COOKIE = "kneemetry_session"
_LOCAL_PATH_PATTERN = re.compile(r"/(?![/\\])[!-~]{0,1200}")  # URL-encoded, the path must fit in a 4 KiB cookie.
_OPENAPI_BEARER_SCHEME = Depends(HTTPBearer(auto_error=False))


@dataclass(frozen=True)
class Caller:
    """The authenticated identity and role of a request."""

    actor: Actor
    role: UserRole
    token: Token | None = None
    """The user's API or session token, or None if the request used the site token."""


def get_client_address(request: Request) -> str:
    """Return the client's IP address, or an empty string if it is unknown."""
    return request.client.host if request.client else ""


def sanitize_next_url(url: str) -> str:
    """Return `url` if it is a local path, otherwise `/`. This prevents an open redirect after a sign-in."""
    return url if _LOCAL_PATH_PATTERN.fullmatch(url) else "/"


async def _get_context(request: Request) -> AppContext:
    return cast("AppContext", request.app.state.context)


async def _get_database(request: Request) -> Database:
    return (await _get_context(request)).database


async def _get_audit_logger(request: Request) -> AuditLogger:
    return cast("AuditLogger", request.app.state.audit_logger)


async def _get_review_service(request: Request) -> ReviewService:
    return cast("ReviewService", request.app.state.review_service)


def enqueue_task(request: Request, task: TaskName, job_id: int) -> None:
    """Notify the workers that `task` is ready to run for `job_id`."""
    request.app.state.enqueue_task(task, job_id)


ReviewServiceDependency = Annotated[ReviewService, Depends(_get_review_service)]
ContextDependency = Annotated[AppContext, Depends(_get_context)]
DatabaseDependency = Annotated[Database, Depends(_get_database)]
AuditLoggerDependency = Annotated[AuditLogger, Depends(_get_audit_logger)]


def _require_role(role: UserRole) -> Callable[..., Caller]:
    """Return a dependency that yields the caller, or raises HTTP 403 if the caller's role is below `role`.

    A rejection is audited with the route's name, which also forms its OpenAPI `operationId`. Both must stay stable, so
    a route whose function has a different name sets `name=` explicitly.
    """

    def check_role(
        request: Request, audit_logger: AuditLoggerDependency, _: Annotated[object, _OPENAPI_BEARER_SCHEME]
    ) -> Caller:
        caller = cast("Caller", request.state.caller)
        if not caller.role.includes(role):
            audit_logger.record_event(caller.actor, "refused", request.scope["route"].name)
            message = f"This route requires the role {role}, but your role is {caller.role}."
            raise HTTPException(status.HTTP_403_FORBIDDEN, message)
        return caller

    return check_role


AuthenticatedCaller = Annotated[Caller, Depends(_require_role(UserRole.MONITOR))]
ViewerCaller = Annotated[Caller, Depends(_require_role(UserRole.VIEWER))]
ReviewerCaller = Annotated[Caller, Depends(_require_role(UserRole.REVIEWER))]
AdminCaller = Annotated[Caller, Depends(_require_role(UserRole.ADMIN))]


def get_api_token_path(settings: Settings) -> Path:
    return settings.data_dir / "api-token"


def get_api_token(settings: Settings) -> str:
    """Return `settings.api_token` if it is set, otherwise the token in the data directory, created on first use."""
    if settings.api_token:
        return settings.api_token.get_secret_value()
    return read_or_create_secret(get_api_token_path(settings))


def read_or_create_secret(path: Path) -> str:
    """Return the secret stored in `path`. If the file is missing, create it with a random secret and mode 0600.

    Raise `SettingsError` if the file is empty.
    """
    if not path.exists():
        _create_secret_file(path)
    if secret := path.read_text(encoding="utf-8").strip():
        return secret
    raise SettingsError(f"{path} is empty. Delete the file to generate a new secret.")


def _create_secret_file(path: Path) -> None:
    """Create `path` atomically with a hard link, so that concurrent processes all read the same complete secret."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=make_directory(path.parent)) as temporary_file:
        print(secrets.token_urlsafe(32), file=temporary_file, flush=True)
        with suppress(FileExistsError):
            path.hardlink_to(temporary_file.name)
