"""The dashboard. Its pages are read-only: the browser submits changes to the REST API."""

from fastapi import FastAPI

from kneemetry.web.dashboard import (
    administration,
    backfills,
    discards,
    job_list,
    jobs,
    labelling,
    models,
    sign_in,
    trends,
    viewer,
)
from kneemetry.web.dashboard.rendering import RevalidatedStaticFiles, render_error_page


def register_routes(app: FastAPI) -> None:
    """Add the dashboard's routes, static files and error page to `app`."""
    # The fixed paths under /jobs must precede /jobs/{job_id}.
    for module in (sign_in, job_list, trends, discards, jobs, viewer, labelling, models, administration, backfills):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/static", RevalidatedStaticFiles(packages=[(__name__, "static")]))
    app.state.render_error_page = render_error_page
