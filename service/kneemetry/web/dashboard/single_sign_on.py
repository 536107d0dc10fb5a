"""The routes that start and complete a sign-in at the identity provider."""

import hashlib
import logging
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, Request, Response, status
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from kneemetry.accounts import oidc_users
from kneemetry.accounts.audit import Actor, AuditLogger
from kneemetry.clients import oidc
from kneemetry.config.oidc import CALLBACK_PATH, START_PATH
from kneemetry.config.settings import SettingsError
from kneemetry.context import AppContext
from kneemetry.errors import NotFoundError, PeerError
from kneemetry.web.api import sessions
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    ContextDependency,
    get_client_address,
    sanitize_next_url,
)

log = logging.getLogger(__name__)

_STATE_LIFETIME_SECONDS = 600


def _get_oidc_context(request: Request, context: ContextDependency) -> AppContext:
    """Return `context`, and count a sign-in attempt. Raise `NotFoundError` if single sign-on is off."""
    if not context.settings.oidc_issuer:
        raise NotFoundError("Single sign-on is not configured.")
    sessions.count_address_attempt(request)
    return context


_OidcContext = Annotated[AppContext, Depends(_get_oidc_context)]
router = APIRouter()


@router.get(START_PATH)
async def start_single_sign_on(request: Request, context: _OidcContext, next: str = "/") -> Response:
    """Redirect to the provider. A cookie binds the state, the nonce and the code verifier to this browser."""
    next_url, force_login = sanitize_next_url(next), sessions.SIGNED_OUT_COOKIE in request.cookies
    try:
        authorization = await oidc.OidcClient(context.settings).create_authorization_request(force_login=force_login)
    except (PeerError, SettingsError) as error:
        return _render_failure(request, context, status.HTTP_502_BAD_GATEWAY, error, next_url)
    response = RedirectResponse(authorization.url, status.HTTP_303_SEE_OTHER)
    response.set_cookie(
        _get_state_cookie_name(authorization.state),
        urlencode({"nonce": authorization.nonce, "code_verifier": authorization.code_verifier, "next": next_url}),
        max_age=_STATE_LIFETIME_SECONDS,
        path=CALLBACK_PATH,
        secure=_has_https_callback(context),
        httponly=True,
        samesite="lax",  # The provider's redirect is a cross-site navigation.
    )
    return response


@router.get(CALLBACK_PATH)
async def complete_single_sign_on(
    request: Request, context: _OidcContext, audit_logger: AuditLoggerDependency, state: str = ""
) -> Response:
    """Verify the provider's response and start a session."""
    cookie_name = _get_state_cookie_name(state)
    state_values = dict(parse_qsl(request.cookies.get(cookie_name, "")))
    next_url = sanitize_next_url(state_values.get("next", "/"))
    try:
        identity = await _fetch_identity(request, context, audit_logger, state_values)
        role = context.settings.get_oidc_role(identity.groups)
        secret = await run_in_threadpool(
            oidc_users.sign_in, context.database, identity, role, get_client_address(request)
        )
    except (PeerError, SettingsError, oidc_users.AccessDeniedError) as error:
        response = _render_failure(request, context, status.HTTP_403_FORBIDDEN, error, next_url)
    else:
        # An HTTP redirect would continue the cross-site navigation, which omits the SameSite=Strict session cookie.
        response = render_page(request, "signed_in.html", next_url=next_url)
        sessions.set_session_cookie(response, secret, secure=_has_https_callback(context))
        response.delete_cookie(sessions.SIGNED_OUT_COOKIE, START_PATH)
    response.delete_cookie(cookie_name, CALLBACK_PATH)
    return response


async def _fetch_identity(
    request: Request, context: AppContext, audit_logger: AuditLogger, state_values: dict[str, str]
) -> oidc_users.Identity:
    """Return the identity for the callback `request`. Audit a `PeerError` before it is raised."""
    nonce, code_verifier = state_values.get("nonce"), state_values.get("code_verifier")
    try:
        if not (nonce and code_verifier):
            raise PeerError("This sign-in has expired, or was started in another browser. Sign in again.")
        if not (code := request.query_params.get("code")):
            raise PeerError(oidc.describe_oauth_error(request.query_params.get("error")))
        return await oidc.OidcClient(context.settings).fetch_identity(code, nonce, code_verifier)
    except PeerError as error:
        actor = Actor("unknown:", get_client_address(request))
        await run_in_threadpool(audit_logger.record_event, actor, "refused", f"single sign-on: {error}")
        raise


def _get_state_cookie_name(state: str) -> str:
    """Return a separate cookie name for each `state`, so that several tabs can sign in concurrently."""
    return f"kneemetry_oidc_{hashlib.sha256(state.encode()).hexdigest()[:32]}"


def _has_https_callback(context: AppContext) -> bool:
    return str(context.settings.oidc_redirect_url).startswith("https:")


def _render_failure(
    request: Request, context: AppContext, status_code: int, error: Exception, next_url: str
) -> Response:
    log.warning("Single sign-on failed. %s", error)
    return render_page(
        request,
        "sign_in.html",
        status_code,
        next_url=next_url,
        needs_setup=False,
        oidc_start_url=context.settings.oidc_start_url,
        oidc_error=str(error),
    )
