"""Authentication, rate limiting and security headers. Every route requires credentials unless it is listed here."""

import base64
import logging
import math
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from fastapi import HTTPException, Request, Response, status
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from sqlalchemy.exc import OperationalError, TimeoutError

from kneemetry.accounts import tokens
from kneemetry.accounts.audit import Actor, AuditLogger
from kneemetry.config import oidc
from kneemetry.context import AppContext
from kneemetry.disk import DISK_FULL, is_disk_full
from kneemetry.web.dependencies import SESSION_COOKIE, Caller, get_api_token, get_client_address
from kneemetry.web.middleware import errors

log = logging.getLogger(__name__)

PUBLIC_ROUTES = {
    *(("GET", path) for path in ("/healthz", "/sign-in", oidc.START_PATH, oidc.CALLBACK_PATH)),
    *(("POST", path) for path in ("/api/v1/session", "/sign-in/first")),
}
STATIC_PATH_PREFIX = "/static/"
POLL_HEADER = "X-Kneemetry-Poll"
_SAFE_METHODS = ("GET", "HEAD")
_BASIC_CHALLENGE = 'Basic realm="kneemetry: any name, and a token as the password"'
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class RateLimiter:
    """Fixed-window rate limits, counted in the memory of one process."""

    def __init__(self) -> None:
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    def count_attempt(self, limit: RateLimitItem, category: str, *identifiers: str) -> None:
        """Count one attempt for `category` and `identifiers`.

        Raise HTTP 429 with `Retry-After` if it exceeds `limit`.
        """
        if not self._limiter.hit(limit, category, *identifiers):
            reset_time = self._limiter.get_window_stats(limit, category, *identifiers).reset_time
            retry_after_seconds = max(math.ceil(reset_time - time.time()), 1)
            message = f"Too many {category}: the limit is {limit}."
            raise HTTPException(status.HTTP_429_TOO_MANY_REQUESTS, message, {"Retry-After": str(retry_after_seconds)})

    def reset_limit(self, limit: RateLimitItem, category: str, *identifiers: str) -> None:
        """Reset the count of `limit` for `category` and `identifiers`."""
        self._limiter.clear(limit, category, *identifiers)


class SecurityMiddleware:
    """Applies the request rate limit, sets `request.state.caller` and adds the security headers to the response."""

    def __init__(self, context: AppContext, audit_logger: AuditLogger, rate_limiter: RateLimiter) -> None:
        self._context, self._audit_logger, self._rate_limiter = context, audit_logger, rate_limiter
        self._request_limit = RateLimitItemPerMinute(context.settings.requests_per_minute)
        self._site_token = get_api_token(context.settings).encode()

    async def __call__(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            self._rate_limiter.count_attempt(self._request_limit, "requests", get_client_address(request))
            if not _is_public(request):
                request.state.caller = await run_in_threadpool(self._authenticate_request, request)
            response = await call_next(request)
            if response.status_code == status.HTTP_413_CONTENT_TOO_LARGE:
                # Replace the plain-text response of RequestBodyLimitMiddleware with the standard error format.
                message = "The request is larger than the limit."
                response = errors.build_error_response(request, response.status_code, message)
        except HTTPException as error:
            response = _build_rejection_response(request, error)
        except (OperationalError, TimeoutError, OSError) as error:
            response = _handle_storage_error(request, error)
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _authenticate_request(self, request: Request) -> Caller:
        secret, address = _extract_secret(request), get_client_address(request)
        role = self._context.settings.api_token_role
        if role != "none" and secrets.compare_digest(secret.encode(), self._site_token):
            return Caller(Actor("api-token:", address), role)
        record_usage = POLL_HEADER not in request.headers
        if secret and (token := tokens.authenticate_token(self._context.database, secret, record_usage=record_usage)):
            return Caller(Actor(token.user.name, address), token.user.role, token)
        if secret:
            self._audit_logger.record_event(Actor("unknown:", address), "refused", "token")
        challenge = _BASIC_CHALLENGE if errors.is_docs_request(request) else "Bearer"
        message = "Send a valid token as 'Authorization: Bearer TOKEN', or sign in."
        raise HTTPException(status.HTTP_401_UNAUTHORIZED, message, {"WWW-Authenticate": challenge})


def _handle_storage_error(request: Request, error: Exception) -> Response:
    if is_disk_full(error):
        status_code, detail = status.HTTP_507_INSUFFICIENT_STORAGE, DISK_FULL
    elif isinstance(error, OSError):
        raise error
    else:
        status_code, detail = status.HTTP_503_SERVICE_UNAVAILABLE, "The database cannot be reached."
    log.error(detail, exc_info=error)
    return errors.build_error_response(request, status_code, detail)


def _is_public(request: Request) -> bool:
    path = request.scope["path"]
    is_static_file = request.method in _SAFE_METHODS and path.startswith(STATIC_PATH_PREFIX)
    return (request.method, path) in PUBLIC_ROUTES or is_static_file


def _build_rejection_response(request: Request, error: HTTPException) -> Response:
    if error.status_code == status.HTTP_401_UNAUTHORIZED and errors.is_page_request(request):
        return RedirectResponse(f"/sign-in?{urlencode({'next': _get_return_url(request)})}", status.HTTP_303_SEE_OTHER)
    return errors.handle_http_exception(request, error)


def _get_return_url(request: Request) -> str:
    """Return the local URL to load after a sign-in. For a download, it is the dashboard page that started it."""
    referrer, base_url = request.headers.get("Referer", ""), f"://{request.headers.get('Host')}/"
    if errors.is_api_request(request) and (match := re.fullmatch(f"https?{re.escape(base_url)}(.*)", referrer)):
        return f"/{match[1]}"
    return request.url.path + (f"?{request.url.query}" if request.url.query else "")


def _extract_secret(request: Request) -> str:
    """Return the token from the `Authorization` header or the session cookie, or an empty string if there is none.

    Browsers send cookies and Basic credentials automatically. To prevent CSRF, Basic is accepted only for safe methods
    outside the API, and the cookie is accepted for other methods only from the same origin.
    """
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() == "basic" and request.method in _SAFE_METHODS and not errors.is_api_request(request):
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    cookie = request.cookies.get(SESSION_COOKIE, "")
    if cookie and request.method not in _SAFE_METHODS and not _is_same_origin(request):
        message = "A cross-origin request cannot use the session cookie to change data."
        raise HTTPException(status.HTTP_403_FORBIDDEN, message)
    return cookie


def _is_same_origin(request: Request) -> bool:
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site == "same-origin"
    with suppress(ValueError):
        return urlsplit(request.headers.get("Origin", "")).netloc == request.headers.get("Host")
    return False
