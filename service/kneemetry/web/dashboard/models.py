"""The pages that list model versions and compare them with each other and with the reviews."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from kneemetry.evaluation.comparison import WeekComparison
from kneemetry.measurements import QUANTITIES
from kneemetry.repositories import bundles
from kneemetry.services import model_comparison
from kneemetry.services.model_comparison import ComparisonScope
from kneemetry.web.api import models
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AdminCaller, ContextDependency

router = APIRouter(prefix="/models")


@dataclass(frozen=True)
class ErrorTrend:
    """The weekly mean absolute error of one measurement against the reviews, as a polyline for each model.

    Both coordinates are normalised to [0, 1]: x over the weeks, and y from zero to `max_error`.
    """

    active: list[tuple[float, float]]
    candidate: list[tuple[float, float]]
    max_error: float

    @classmethod
    def from_weeks(cls, weeks: Sequence[WeekComparison], key: str) -> ErrorTrend:
        """Build the trend of the measurement `key` from `weeks`, which must be in chronological order."""
        first_monday, span_days = weeks[0].monday, (weeks[-1].monday - weeks[0].monday).days
        x_positions = [(week.monday - first_monday).days / span_days if span_days else 0.5 for week in weeks]
        errors = [(week.active_vs_reviewers.mae.get(key), week.candidate_vs_reviewers.mae.get(key)) for week in weeks]
        max_error = max((error for pair in errors for error in pair if error), default=0)

        def build_polyline(model_index: int) -> list[tuple[float, float]]:
            pairs = zip(x_positions, (pair[model_index] for pair in errors), strict=True)
            return [(x, error / (max_error or 1)) for x, error in pairs if error is not None]

        return cls(build_polyline(0), build_polyline(1), max_error)


@router.get("", name="models_page")
def render_models_page(request: Request, caller: AdminCaller, context: ContextDependency) -> Response:
    return render_page(request, "models.html", models=models.list_models(caller, context).models)


@router.get("/{name}", name="comparison_page")
def render_comparison_page(
    name: str, scope: Annotated[ComparisonScope, Query()], request: Request, _: AdminCaller, context: ContextDependency
) -> Response:
    """Render the comparison form.

    The browser loads the metrics separately, as they take seconds for thousands of jobs.
    """
    bundles.get_bundle(context.database, context.file_store, name)
    versions = [
        bundle_info.version
        for bundle_info in bundles.list_bundles(context.database, context.file_store)
        if bundle_info.manifest.name == name
    ]
    return render_page(request, "comparison.html", name=name, scope=scope, versions=versions)


@router.get("/{name}/figures", name="comparison_figures")
def render_comparison_metrics(
    name: str, scope: Annotated[ComparisonScope, Query()], request: Request, _: AdminCaller, context: ContextDependency
) -> Response:
    """Render the HTML fragment that contains the comparison metrics."""
    comparison = model_comparison.compare_models(context, name, scope)
    return render_page(
        request,
        "comparison_metrics.html",
        comparison=comparison,
        scope=scope,
        quantities=QUANTITIES,
        compute_trend=ErrorTrend.from_weeks,
    )
