"""Routes for signing in, signing out and changing one's own password."""

from datetime import datetime
from typing import Annotated, cast

from fastapi import APIRouter, HTTPException, Request, Response, status
from limits import parse
from pydantic import BaseModel, ConfigDict, Field, SecretStr, StringConstraints

from kneemetry.accounts import tokens, users
from kneemetry.config.oidc import START_PATH
from kneemetry.config.roles import UserRole
from kneemetry.db.site_tables import Token
from kneemetry.errors import ConflictError
from kneemetry.web.api.schemas import describe_errors
from kneemetry.web.dependencies import (
    SESSION_COOKIE,
    AuthenticatedCaller,
    Caller,
    DatabaseDependency,
    get_client_address,
)
from kneemetry.web.middleware.security import RateLimiter

router = APIRouter(tags=["session"])

SIGNED_OUT_COOKIE = "kneemetry_signed_out"
"""Makes the next single sign-on ask for credentials. The provider's session may belong to a previous user."""
_SIGNED_OUT_LIFETIME_SECONDS = 90 * 86_400
_RATE_LIMIT_CATEGORY = "sign-ins"
# An attacker with one IP address can lock a user out only at that address. A global lockout needs many addresses.
_LIMIT_PER_ADDRESS_AND_USER = parse("10/15 minutes")
_LIMIT_PER_USER = parse("100/15 minutes")
_LIMIT_PER_ADDRESS = parse("100/minute")
_SubmittedPassword = Annotated[SecretStr, Field(max_length=256)]


class Credentials(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[
        str, StringConstraints(strip_whitespace=True, max_length=users.MAX_NAME_LENGTH, pattern=r"^[^\x00]*$")
    ]
    password: _SubmittedPassword


class PasswordChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    old: _SubmittedPassword
    new: users.Password


class CurrentUser(BaseModel):
    """The name and role of the authenticated caller."""

    name: str
    full_name: str
    role: UserRole


class SignInResponse(CurrentUser):
    token: str = Field(description="The session token. It is also set as a cookie.")
    expires_at: datetime | None


def count_address_attempt(request: Request) -> None:
    """Count a sign-in attempt against the rate limit of the client's address. Raise HTTP 429 if it is exceeded."""
    rate_limiter = cast("RateLimiter", request.app.state.rate_limiter)
    rate_limiter.count_attempt(_LIMIT_PER_ADDRESS, _RATE_LIMIT_CATEGORY, get_client_address(request))


def set_session_cookie(response: Response, secret: str, *, secure: bool) -> None:
    """Set the session cookie to `secret`. With `secure`, browsers send it only over HTTPS."""
    response.set_cookie(SESSION_COOKIE, secret, httponly=True, samesite="strict", secure=secure)


def _count_sign_in_attempt(request: Request, name: str) -> None:
    """Count a password attempt for the user `name` against each rate limit. Raise HTTP 429 if one is exceeded."""
    rate_limiter, address = cast("RateLimiter", request.app.state.rate_limiter), get_client_address(request)
    count_address_attempt(request)
    rate_limiter.count_attempt(_LIMIT_PER_ADDRESS_AND_USER, _RATE_LIMIT_CATEGORY, address, name.lower())
    rate_limiter.count_attempt(_LIMIT_PER_USER, _RATE_LIMIT_CATEGORY, name.lower())


def _reset_sign_in_limits(request: Request, name: str) -> None:
    rate_limiter, address = cast("RateLimiter", request.app.state.rate_limiter), get_client_address(request)
    rate_limiter.reset_limit(_LIMIT_PER_ADDRESS_AND_USER, _RATE_LIMIT_CATEGORY, address, name.lower())
    rate_limiter.reset_limit(_LIMIT_PER_USER, _RATE_LIMIT_CATEGORY, name.lower())


def _get_session_token(caller: Caller) -> Token:
    if caller.token and caller.token.is_session:
        return caller.token
    raise ConflictError("This route requires a session, not an API token.")


@router.post("/session", responses=describe_errors(400))
def sign_in(
    credentials: Credentials, request: Request, response: Response, database: DatabaseDependency
) -> SignInResponse:
    """Start a session. It ends after 12 hours, or after one hour without a request."""
    _count_sign_in_attempt(request, credentials.name)
    new_session = tokens.sign_in(database, credentials.name, credentials.password, get_client_address(request))
    if new_session is None:
        message = "The name or the password is wrong."
        raise HTTPException(status.HTTP_401_UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
    _reset_sign_in_limits(request, credentials.name)
    token, secret = new_session
    set_session_cookie(response, secret, secure=request.scope["scheme"] == "https")
    user = token.user
    return SignInResponse(
        name=user.name, full_name=user.full_name, role=user.role, token=secret, expires_at=token.expires_at
    )


@router.get("/session", name="whoami")
def get_current_user(caller: AuthenticatedCaller) -> CurrentUser:
    """Return the name and role of the caller."""
    return CurrentUser(
        name=caller.actor.name, full_name=caller.token.user.full_name if caller.token else "", role=caller.role
    )


@router.delete("/session", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(409))
def sign_out(caller: AuthenticatedCaller, response: Response, database: DatabaseDependency) -> None:
    """End the caller's session."""
    token = _get_session_token(caller)
    tokens.sign_out(database, caller.actor, token)
    response.delete_cookie(SESSION_COOKIE)
    if token.user.uses_single_sign_on:
        response.set_cookie(SIGNED_OUT_COOKIE, "1", _SIGNED_OUT_LIFETIME_SECONDS, path=START_PATH, httponly=True)


@router.put("/session/password", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(400, 409))
def change_password(
    change: PasswordChange, caller: AuthenticatedCaller, request: Request, database: DatabaseDependency
) -> None:
    """Change your own password. This ends all your sessions."""
    user = _get_session_token(caller).user
    _count_sign_in_attempt(request, user.name)
    if not users.verify_password(user, change.old):
        raise HTTPException(status.HTTP_403_FORBIDDEN, "The old password is wrong.")
    _reset_sign_in_limits(request, user.name)
    users.update_user(database, caller.actor, user.name, users.UserChange(password=change.new))
