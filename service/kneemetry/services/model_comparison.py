"""Comparison of the active model, a candidate and the reviewers from stored results. No model is run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from kneemetry.accounts.audit import Actor, AuditLogger
from kneemetry.context import AppContext
from kneemetry.datasets import Origin
from kneemetry.db.model_tables import ShadowRunState
from kneemetry.errors import ConflictError, KneemetryError
from kneemetry.evaluation import cases, comparison, summary
from kneemetry.evaluation.bundle_validation import list_bundle_analyses
from kneemetry.evaluation.cases import EvaluationCase
from kneemetry.evaluation.comparison import AnalysisComparison, CaseResults
from kneemetry.imaging import Series
from kneemetry.measurements import Report, SkippedInput
from kneemetry.repositories import bundles, reviews, shadow_runs
from kneemetry.repositories.bundles import BundleInfo
from kneemetry.services import result_encoding
from kneemetry.services.comparison_query import ComparisonData, query_comparison_data


class ComparisonScope(BaseModel):
    """The candidate and the jobs that a comparison includes."""

    model_config = ConfigDict(extra="forbid")

    version: Annotated[str | None, Field(max_length=64, description="The current or a former candidate.")] = None
    days: Annotated[int, Field(ge=1, le=36_500, description="The maximum age of a job in days.")] = 182
    blind: Annotated[bool, Field(description="Use only blind reviews as references.")] = False


class ModelComparison(BaseModel):
    """The comparison for one model name, with the status of the candidate's shadow runs."""

    name: str
    candidate: str | None = Field(description="The version of the candidate.")
    active: list[str] = Field(description="The models that were active for these jobs.")
    runs: int = Field(description="The number of finished shadow runs.")
    waiting: int = Field(description="The number of jobs that wait for a shadow run.")
    failures: dict[str, int] = Field(description="The number of failed shadow runs for each reason.")
    learned: int = Field(description="The number of shadow runs on patients that the candidate was trained on.")
    is_cut: bool = Field(description="True if the job limit was reached, so that only the newest jobs are included.")
    analyses: dict[str, AnalysisComparison]


def compare_models(context: AppContext, name: str, scope: ComparisonScope) -> ModelComparison:
    """Return the comparison for the model `name`. Without `scope.version`, use the current shadow candidate, if any."""
    candidates = bundles.list_candidates(context.database, context.file_store)
    candidate = next((bundle for bundle in candidates if bundle.manifest.name == name), None)
    if scope.version:
        candidate = bundles.get_bundle(context.database, context.file_store, name, scope.version)
    data = _load_comparison_data(context, name, candidate, scope)
    results_by_analysis = defaultdict[str, list[CaseResults]](list)
    for result in data.case_results:
        results_by_analysis[result.analysis].append(result)
    return ModelComparison(
        name=name,
        candidate=candidate.version if candidate else None,
        active=_list_active_labels(data.case_results),
        runs=sum(run.state is not ShadowRunState.RUNNING for run in data.runs),
        waiting=shadow_runs.count_due_jobs(context.database, candidate) if candidate and candidate.shadow_since else 0,
        failures=Counter(run.reason or "" for run in data.runs if run.state is ShadowRunState.FAILED),
        learned=sum(run.is_training_patient for run in data.runs),
        is_cut=data.is_truncated,
        analyses={analysis: comparison.compare_results(results) for analysis, results in results_by_analysis.items()},
    )


def render_review_report(
    context: AppContext, audit_logger: AuditLogger, actor: Actor, name: str, scope: ComparisonScope
) -> str:
    """Return the HTML evaluation against the reviews, for the shadow runs of `scope.version` or else the active model.

    Raise `ConflictError` if no approved review is available.
    """
    from kneemetry.evaluation.html_report import render_html_report

    candidate = bundles.get_bundle(context.database, context.file_store, name, scope.version) if scope.version else None
    case_results = _load_comparison_data(context, name, candidate, scope).case_results
    reviewed = [result for result in case_results if result.reviewed and (result.has_shadow_run or not candidate)]
    evaluation_cases = [
        _build_case_with_images(context, result, result.candidate if candidate else result.active, result.reviewed)
        for result in reviewed
        if result.reviewed and not result.is_training_patient
    ]
    if not evaluation_cases:
        raise ConflictError("There is no approved review to compare the model with.")
    audit_logger.record_event(actor, "evaluate-model", name, dict.fromkeys(result.job_id for result in reviewed))
    excluded = [
        SkippedInput(source=f"job {result.job_id}", reason=cases.TRAINING_PATIENT_REASON)
        for result in reviewed
        if result.is_training_patient
    ]
    labels = [candidate.label] if candidate else _list_active_labels(reviewed)
    reference = f"the {'blind reviews' if scope.blind else 'reviews'} of the last {scope.days} days"
    evaluation = summary.build_evaluation(evaluation_cases, labels, reference, excluded)
    return render_html_report(evaluation, evaluation_cases, context.database.now().date())


def _load_comparison_data(
    context: AppContext, name: str, candidate: BundleInfo | None, scope: ComparisonScope
) -> ComparisonData:
    active_bundle = bundles.get_bundle(context.database, context.file_store, name)
    analyses = [analysis.name for analysis in list_bundle_analyses(active_bundle.manifest.name)]
    since = context.database.now() - timedelta(scope.days)
    data = query_comparison_data(context.database, analyses, candidate.version if candidate else None, since)
    if not scope.blind:
        return data
    unreviewed = {"reviewed": None, "origin": None}
    case_results = [
        result if result.origin is Origin.BLIND else result.model_copy(update=unreviewed)
        for result in data.case_results
    ]
    return replace(data, case_results=case_results)


def _list_active_labels(case_results: Sequence[CaseResults]) -> list[str]:
    return list(dict.fromkeys(result.active.model for result in case_results if result.active))


def _build_case_with_images(
    context: AppContext, result: CaseResults, predicted: Report | None, reference: Report
) -> EvaluationCase:
    load_images = partial(_read_job_series, context, result.job_id)
    study = load_images()
    header = next(
        (frame.header for series in study for frame in series.frames if frame.source in reference.images), None
    )
    attributes = cases.get_case_attributes(header, None, result.active) if header else {}
    return replace(
        result.to_evaluation_case(predicted, reference),
        attributes=attributes | {"reference": str(result.origin)},
        landmark_errors=cases.compute_landmark_errors(reference, predicted, study),
        load_images=load_images,
    )


def _read_job_series(context: AppContext, job_id: int) -> list[Series]:
    with suppress(KneemetryError):
        return result_encoding.read_headers(context.file_store, reviews.list_image_files(context.database, job_id))
    return []
