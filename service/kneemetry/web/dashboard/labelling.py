"""Blind labelling. No response contains the model's landmarks or values, only the names of lost values."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response, status
from fastapi.responses import RedirectResponse
from sqlalchemy import Text, cast, select

from kneemetry.db.study_tables import Job, ReviewDecision, ReviewStatus, StoredStudy
from kneemetry.errors import NotFoundError
from kneemetry.imaging import Series
from kneemetry.measurements import MEASUREMENT_SETS, Quantity, Report
from kneemetry.reports.snapshot import clear_results
from kneemetry.repositories import job_search, reviews
from kneemetry.repositories.blinding import find_unblinded_jobs
from kneemetry.repositories.reviews import ReviewTarget
from kneemetry.services.report_edit import ReportEdit
from kneemetry.web.api.jobs import load_job_detail
from kneemetry.web.api.paging import PageQuery, RowId, SearchTerm, fetch_page
from kneemetry.web.api.reviews import get_reviewer_identity
from kneemetry.web.api.schemas import JobSummary
from kneemetry.web.dashboard import overlay, viewer
from kneemetry.web.dashboard.jobs import list_latest_revisions
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    DatabaseDependency,
    ReviewerCaller,
    ReviewServiceDependency,
    enqueue_task,
)

router = APIRouter(prefix="/labelling")


class LabellingQuery(PageQuery):
    analysis: SearchTerm | None = None


@router.get("", name="labelling_page")
def render_labelling_list(
    query: Annotated[LabellingQuery, Query()],
    caller: ReviewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    """Render the list of unreviewed jobs whose images are still stored."""
    # Few studies still have images. The cast makes SQLite start from those instead of using the index on Job.review.
    has_images = Job.study_id.in_(
        select(StoredStudy.id).where(StoredStudy.images_since > datetime.fromtimestamp(0, UTC))
    )
    statement = select(Job).where(has_images, cast(Job.review, Text).in_([ReviewStatus.DUE, ReviewStatus.UNREVIEWED]))
    if query.analysis:
        statement = statement.filter_by(analysis=query.analysis)
    with database.begin_read() as session:
        job_rows, next_url = fetch_page(session, Job, statement, query, request, *job_search.LIST_LOAD_OPTIONS)
        jobs = [JobSummary.model_validate(job) for job in job_rows]
    job_ids = [job.id for job in jobs]
    audit_logger.record_event(caller.actor, "list-unlabelled", query.active_filter_names, job_ids)
    return render_page(
        request,
        "labelling_list.html",
        jobs=jobs,
        next_url=next_url,
        unblinded_job_ids=find_unblinded_jobs(database, caller.actor.name, job_ids),
        query=query,
    )


@router.get("/{job_id}", name="label_page")
def render_labelling_page(
    job_id: RowId,
    caller: ReviewerCaller,
    request: Request,
    database: DatabaseDependency,
    audit_logger: AuditLoggerDependency,
    revision: int | None = None,
) -> Response:
    """Render the viewer without the model's landmarks."""
    job = load_job_detail(database, job_id)
    selected_revision, list_url = viewer.select_revision(job, revision), f"/labelling?analysis={job.analysis}"
    if selected_revision is None:
        raise NotFoundError("This job has no report to label.")
    tabs = [
        (tab_revision, f"/labelling/{job_id}?revision={tab_revision.id}") for tab_revision in list_latest_revisions(job)
    ]
    if revision != selected_revision.id:
        return RedirectResponse(f"/labelling/{job_id}?revision={selected_revision.id}")
    audit_logger.record_event(caller.actor, "label-job", job_ids=[job_id])
    pending_urls = (
        url
        for tab_revision, url in tabs
        if tab_revision.id != selected_revision.id and viewer.needs_review(tab_revision)
    )
    viewer_config = viewer.build_editor_config(job, selected_revision, caller.actor.name) | {
        "sceneUrl": f"/labelling/revisions/{selected_revision.id}/scene",
        "previewUrl": f"/labelling/revisions/{selected_revision.id}/reading",
        "approveUrl": f"/labelling/revisions/{selected_revision.id}",
        "nextUrl": next(pending_urls, list_url),
        "start": "blank",
        "editable": True,
        "requiresEdit": True,
    }
    is_unblinded = bool(find_unblinded_jobs(database, caller.actor.name, [job_id]))
    return render_page(
        request,
        "labelling_viewer.html",
        job=job,
        revision=selected_revision,
        tabs=tabs,
        viewer_config=viewer_config,
        is_unblinded=is_unblinded,
        list_url=list_url,
    )


@router.get("/revisions/{revision_id}/scene")
def get_scene(
    revision_id: RowId, _: ReviewerCaller, database: DatabaseDependency, review_service: ReviewServiceDependency
) -> dict[str, Any]:
    """Return the image stacks of a revision with an empty overlay."""
    target = reviews.get_review_target(database, revision_id)
    study = review_service.get_job_series(target.job_id)
    scene = viewer.build_scene(target.job_id, study, target.base.report)
    blank_report = review_service.apply_edit(target, ReportEdit(start="blank"))
    return scene | {"overlay": _build_blind_overlay(blank_report, study), "base_landmarks": {}}


@router.post("/revisions/{revision_id}/reading", name="read_labels")
def preview_labels(
    revision_id: RowId,
    edit: ReportEdit,
    _: ReviewerCaller,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
) -> dict[str, Any]:
    """Return the overlay computed from only the landmarks in `edit`. Nothing is stored."""
    target = reviews.get_review_target(database, revision_id)
    report = review_service.apply_edit(target, edit.model_copy(update={"start": "blank"}))
    preview = _build_blind_overlay(report, review_service.get_job_series(target.job_id))
    return preview | {
        "changes": overlay.describe_side_change(report, target) + preview["changes"],
        "losses": _describe_losses(report, target),
    }


@router.post("/revisions/{revision_id}", status_code=status.HTTP_204_NO_CONTENT)
def save_labels(
    revision_id: RowId,
    edit: ReportEdit,
    caller: ReviewerCaller,
    request: Request,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
) -> None:
    """Approve the revision with the landmarks in `edit`.

    Return no body, because the job details would reveal other reports.
    """
    blind = not find_unblinded_jobs(database, caller.actor.name, [reviews.get_job_id(database, revision_id)])
    job_id = review_service.approve_report(
        get_reviewer_identity(caller), revision_id, edit.model_copy(update={"start": "blank", "blind": blind})
    )
    enqueue_task(request, "send", job_id)


def _describe_losses(report: Report, target: ReviewTarget) -> list[str]:
    """Describe what is lost if the labels in `report` replace the revision of `target`, without any value."""
    signature, losses = target.base.signature, overlay.describe_lost_values(report, target.base.report)
    if signature and signature.decision is ReviewDecision.APPROVED:
        return [f"The landmarks and values that {signature.full_name} verified would all be replaced.", *losses]
    return losses


def _build_blind_overlay(report: Report, study: Sequence[Series]) -> dict[str, Any]:
    """Return the overlay of `report` without the model's notes and error messages, or measurements that use the other
    side.
    """
    measurement_set, measurements, withheld = MEASUREMENT_SETS[report.analysis], {}, {}
    missing_landmarks = [name for name in measurement_set.editable_landmarks if name not in report.landmarks]
    for definition in measurement_set.definitions:
        if isinstance(definition, Quantity) and definition.contralateral_landmarks:
            continue
        source_landmarks = measurement_set.get_source_landmarks(definition)
        if definition.key in report.measurements:
            measurements[definition.key] = report.measurements[definition.key]
        elif required_landmarks := [name for name in missing_landmarks if name in source_landmarks]:
            withheld[definition.key] = f"It needs {', '.join(required_landmarks)}."
        elif definition.key in report.withheld:
            withheld[definition.key] = report.withheld[definition.key]
    blind_report = clear_results(report).model_copy(
        update={"landmarks": report.landmarks, "measurements": measurements, "withheld": withheld}
    )
    changes = [f"Not placed: {', '.join(missing_landmarks)}"] if missing_landmarks else []
    return overlay.build_overlay(blind_report, study) | {"changes": changes}
