"""Error responses. Each has a human-readable `detail` and a machine-readable `code`."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from kneemetry.errors import (
    ConflictError,
    KneemetryError,
    ModelError,
    NotFoundError,
    PeerError,
    StaleRevisionError,
    UnsuitableError,
)
from kneemetry.services.result_encoding import CorruptFileError
from kneemetry.services.upload import DiskFullError
from kneemetry.web.middleware import validation_messages

ERROR_CODES = {
    400: "malformed",
    401: "unauthenticated",
    403: "forbidden",
    404: "not-found",
    405: "wrong-method",
    409: "conflict",
    413: "too-large",
    415: "wrong-media-type",
    422: "invalid",
    429: "too-many-requests",
    500: "internal",
    502: "peer-failed",
    503: "unavailable",
    507: "disk-full",
}
_STATUS_BY_ERROR_CLASS = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    CorruptFileError: HTTPStatus.CONFLICT,
    UnsuitableError: HTTPStatus.UNPROCESSABLE_ENTITY,
    ModelError: HTTPStatus.UNPROCESSABLE_ENTITY,
    PeerError: HTTPStatus.BAD_GATEWAY,
    DiskFullError: HTTPStatus.INSUFFICIENT_STORAGE,
}
_MONITORING_PATH_PREFIXES = ("/metrics", "/healthz")
_DOCS_PATH_PREFIXES = ("/docs", "/openapi.json", "/static-offline-docs")


def is_docs_request(request: Request) -> bool:
    """Return whether `request` is for the OpenAPI document or the Swagger UI."""
    return str(request.scope["path"]).startswith(_DOCS_PATH_PREFIXES)


def is_api_request(request: Request) -> bool:
    """Return whether `request` is for the REST API."""
    return str(request.scope["path"]).startswith("/api/")


def is_page_request(request: Request) -> bool:
    """Return whether `request` is a GET whose response a browser displays: a dashboard page, or a failed download."""
    if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
        return False
    if is_api_request(request):
        # Some HTTP libraries accept HTML by default. Unlike `Sec-Fetch-Mode`, this header is also sent without HTTPS.
        return "Upgrade-Insecure-Requests" in request.headers
    return not (str(request.scope["path"]).startswith(_MONITORING_PATH_PREFIXES) or is_docs_request(request))


def build_error_response(
    request: Request, status: int, detail: object, headers: Mapping[str, str] | None = None, **extra_fields: object
) -> Response:
    """Return an HTML error page for a dashboard page request, otherwise JSON with `detail`, `code` and
    `extra_fields`.
    """
    render_error_page = getattr(request.app.state, "render_error_page", None)
    if render_error_page and is_page_request(request):
        response: Response = render_error_page(request, status, str(detail))
        response.headers.update(headers or {})
        return response
    body = {"detail": detail, "code": ERROR_CODES.get(status, "error")} | extra_fields
    # `json.dumps` escapes to ASCII, so a lone surrogate in `detail` cannot cause a UTF-8 encoding error.
    return Response(json.dumps(body), status, headers, "application/json")


def register_handlers(app: FastAPI) -> None:
    """Register the exception handlers that convert errors to responses on `app`."""
    for error_class in _STATUS_BY_ERROR_CLASS:
        app.exception_handler(error_class)(_handle_application_error)
    app.exception_handler(HTTPException)(handle_http_exception)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(Exception)(
        lambda request, _: build_error_response(request, 500, "An unexpected error occurred. See the service log.")
    )


def handle_http_exception(request: Request, error: HTTPException) -> Response:
    return build_error_response(request, error.status_code, error.detail, error.headers)


def _handle_application_error(request: Request, error: KneemetryError) -> Response:
    status = next(status for error_class, status in _STATUS_BY_ERROR_CLASS.items() if isinstance(error, error_class))
    if isinstance(error, StaleRevisionError):
        return build_error_response(
            request, status, str(error), code="stale-revision", current_revision_id=error.current_revision_id
        )
    code = "unsuitable" if status == 422 else ERROR_CODES[status]
    return build_error_response(request, status, str(error), code=code)


def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Return HTTP 422 with the field errors. The input values are omitted because they may contain a password."""
    field_errors = [
        {"type": item["type"], "loc": item["loc"], "msg": validation_messages.format_message(item)}
        for item in error.errors()
    ]
    if is_page_request(request):
        reasons = "; ".join(": ".join([*map(str, item["loc"][1:2]), item["msg"]]) for item in field_errors)
        return build_error_response(request, HTTPStatus.UNPROCESSABLE_ENTITY, f"The URL is not valid ({reasons}).")
    return build_error_response(request, HTTPStatus.UNPROCESSABLE_ENTITY, field_errors)
