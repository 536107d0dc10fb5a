"""The FastAPI application factory, and the health and metrics routes."""

from collections.abc import Callable, Mapping
from typing import Annotated

from fastapi import APIRouter, FastAPI, HTTPException, Query, Response, status
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp

from kneemetry import __version__
from kneemetry.accounts.audit import AuditLogger
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Analysis
from kneemetry.concurrency.task_queue import TaskName, TaskQueue
from kneemetry.config.roles import Role
from kneemetry.context import AppContext
from kneemetry.imaging.limits import MB
from kneemetry.inference.bundle_copy import MAX_BUNDLE_BYTES
from kneemetry.repositories import heartbeats
from kneemetry.services.review import ReviewService
from kneemetry.web import dashboard
from kneemetry.web.api import (
    accounts,
    backfills,
    cohorts,
    csv_export,
    discards,
    endpoints,
    jobs,
    models,
    reports,
    retrieval,
    reviews,
    sessions,
    uploads,
)
from kneemetry.web.api.schemas import describe_errors
from kneemetry.web.dependencies import AuthenticatedCaller, ContextDependency
from kneemetry.web.metrics import SiteMetricsCollector
from kneemetry.web.middleware import errors
from kneemetry.web.middleware.security import RateLimiter, SecurityMiddleware

DEFAULT_MAX_BODY_BYTES = MB

monitoring_router = APIRouter(tags=["operation"])


def create_app(
    context: AppContext,
    analyses: Mapping[str, Analysis] = ANALYSES,
    enqueue_task: Callable[[TaskName, int], object] | None = None,
) -> FastAPI:
    """Create the application that serves the REST API and the dashboard.

    `enqueue_task(task, job_id)` notifies the workers. By default it uses the task queue in `context.settings`.
    """
    app = FastAPIOffline(
        title="kneemetry",
        version=__version__,
        description="Automatic results are preliminary and unverified. The models are not a cleared medical device.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # Swagger UI otherwise calls an online validator.
        responses=describe_errors(429, 503),
    )
    app.state.context = context
    app.state.audit_logger = AuditLogger(context.database)
    app.state.rate_limiter = RateLimiter()
    app.state.analyses = analyses
    app.state.review_service = ReviewService(context, analyses)
    app.state.enqueue_task = enqueue_task or TaskQueue(context.settings).enqueue_task
    for module in (
        jobs,
        discards,
        reports,
        csv_export,
        cohorts,
        reviews,
        uploads,
        retrieval,
        backfills,
        sessions,
        accounts,
        endpoints,
        models,
    ):
        app.include_router(module.router, prefix="/api/v1", responses=describe_errors(401, 403, 422))
    app.include_router(monitoring_router)
    errors.register_handlers(app)
    body_limits = dict.fromkeys(uploads.UPLOAD_PATH_PREFIXES, context.settings.largest_upload_mb * MB)
    app.add_middleware(_limit_body_size, body_limits=body_limits | {models.UPLOAD_PATH: MAX_BUNDLE_BYTES})
    app.middleware("http")(SecurityMiddleware(context, app.state.audit_logger, app.state.rate_limiter))
    dashboard.register_routes(app)
    return app


def _limit_body_size(app: ASGIApp, body_limits: Mapping[str, int]) -> ASGIApp:
    """Wrap `app` to limit the request body size. `body_limits` maps path prefixes to limits in bytes."""

    def get_limit(path: str) -> int:
        matching_limits = (max_bytes for prefix, max_bytes in body_limits.items() if path.startswith(prefix))
        return next(matching_limits, DEFAULT_MAX_BODY_BYTES)

    return lambda scope, *args: RequestBodyLimitMiddleware(app, get_limit(scope.get("path", "")))(scope, *args)


@monitoring_router.get("/healthz", name="health")
def check_health(
    context: ContextDependency, role: Annotated[tuple[Role, ...], Query()] = (Role.LISTENER,)
) -> dict[str, str]:
    """Return 200 if the database is reachable and every given `role` is running. No token is required.

    The listener role also requires free disk space.
    """
    if reason := heartbeats.get_unready_reason(context.database, context.file_store, role):
        raise HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE, reason)
    return {"status": "ok"}


@monitoring_router.get("/metrics", name="metrics", response_class=PlainTextResponse, responses=describe_errors(401))
def get_metrics(_: AuthenticatedCaller, context: ContextDependency) -> Response:
    """Return the metrics in the Prometheus text format."""
    return Response(generate_latest(SiteMetricsCollector(context)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
