"""The viewer page and its data routes: the scene of a job, image tiles, the key image and edit previews."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, BackgroundTasks, Query, Request, Response
from fastapi.responses import RedirectResponse
from PIL import Image
from pydicom import dcmread

from kneemetry.config.endpoints import OutputType
from kneemetry.config.roles import UserRole
from kneemetry.db.study_tables import ReviewDecision, Revision, RevisionState
from kneemetry.errors import ConflictError, KneemetryError, NotFoundError, UnreadableError
from kneemetry.imaging import Series
from kneemetry.measurements import MEASUREMENT_SETS, Report
from kneemetry.measurements.impression import MAX_TEXT_LENGTH
from kneemetry.reports.formatting import format_title
from kneemetry.repositories import reviews
from kneemetry.repositories.job_actions import IMAGES_EXPIRED
from kneemetry.services.report_edit import ReportEdit
from kneemetry.services.review import ReviewService
from kneemetry.web.api import jobs
from kneemetry.web.api.paging import RowId, SearchTerm
from kneemetry.web.api.reports import build_job_text
from kneemetry.web.api.schemas import JobDetail, RevisionView
from kneemetry.web.dashboard import conclusions, measurement_table, overlay, stacks, tiles
from kneemetry.web.dashboard.jobs import WorklistName, get_revision_lineage, list_latest_revisions
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import (
    AuditLoggerDependency,
    ContextDependency,
    DatabaseDependency,
    ReviewerCaller,
    ReviewServiceDependency,
    ViewerCaller,
)

router = APIRouter()

_IndexParameter = Annotated[int, Query(ge=0, le=4096)]


@router.get("/jobs/{job_id}/viewer", name="viewer_page")
def render_viewer_page(
    job_id: RowId,
    caller: ViewerCaller,
    request: Request,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
    review_service: ReviewServiceDependency,
    background_tasks: BackgroundTasks,
    revision: int | None = None,
    worklist: WorklistName | None = None,
) -> Response:
    """Render the viewer. Redirect unless `revision` is the latest of its report, so that a reload keeps the report."""
    job = jobs.get_job(job_id, caller, context.database, audit_logger)
    latest_revisions = list_latest_revisions(job)
    selected_revision = select_revision(job, revision)

    def build_url(tab_revision: RevisionView) -> str:
        params = {"revision": tab_revision.id} | ({"worklist": worklist} if worklist else {})
        return f"/jobs/{job_id}/viewer?{urlencode(params)}"

    if selected_revision and revision != selected_revision.id:
        return RedirectResponse(build_url(selected_revision))
    next_job_url = worklist and f"/worklist/next?review={worklist}&after={job_id}"
    viewer_config: dict[str, Any] = {
        "sceneUrl": f"/jobs/{job_id}/scene",
        "landmarkDescriptions": {},
        "editable": False,
    }
    if selected_revision:
        background_tasks.add_task(_prefetch_frames, review_service, job_id, selected_revision.report)
        is_rejectable = selected_revision.state is RevisionState.CURRENT or selected_revision.outdated
        pending_urls = [
            build_url(tab_revision)
            for tab_revision in latest_revisions
            if tab_revision is not selected_revision and needs_review(tab_revision)
        ]
        viewer_config |= build_editor_config(job, selected_revision, caller.actor.name) | {
            "sceneUrl": f"/jobs/{job_id}/scene?revision={selected_revision.id}",
            "keyImageUrl": f"/revisions/{selected_revision.id}/key-image",
            "previewUrl": f"/revisions/{selected_revision.id}/reading",
            "approveUrl": f"/api/v1/revisions/{selected_revision.id}/approve",
            "rejectUrl": f"/api/v1/revisions/{selected_revision.id}/reject" if is_rejectable else None,
            "version": selected_revision.version,
            "nextUrl": next(iter(pending_urls), next_job_url or f"/jobs/{job_id}"),
            "start": "current",
            "editable": caller.role.includes(UserRole.REVIEWER),
            "requiresEdit": selected_revision.verdict is ReviewDecision.APPROVED
            and not needs_review(selected_revision),
        }
    return render_page(
        request,
        "viewer.html",
        job=job,
        revision=selected_revision,
        rows=measurement_table.build_rows(selected_revision.report) if selected_revision else [],
        tabs=[(tab_revision, build_url(tab_revision)) for tab_revision in latest_revisions],
        next_job_url=next_job_url,
        report_text=build_job_text(context, job_id),
        max_text_length=MAX_TEXT_LENGTH,
        viewer_config=viewer_config,
    )


def _prefetch_frames(review_service: ReviewService, job_id: int, report: Report) -> None:
    """Decode the frames that have landmarks while the browser loads its scripts.

    Errors are ignored here, because the tile request reports them.
    """
    landmark_frames = {(landmark.image, landmark.frame) for landmark in report.landmarks.values()}
    with suppress(KneemetryError):
        for frame in (frame for series in review_service.get_job_series(job_id) for frame in series.frames):
            if (frame.source, frame.number) in landmark_frames:
                tiles.build_pyramid(frame)


def needs_review(revision: RevisionView) -> bool:
    """Return whether `revision` is an automatic current revision, or has an outdated or invalidated review."""
    is_automatic = revision.verdict is None and revision.state is RevisionState.CURRENT
    return is_automatic or revision.outdated or revision.verdict is ReviewDecision.INVALIDATED


def select_revision(job: JobDetail, revision_id: int | None) -> RevisionView | None:
    """Return the latest revision of the report to which `revision_id` belongs, or raise `NotFoundError`.

    If `revision_id` is None, return the first revision that needs a review, else the first revision, else None.
    """
    latest_revisions = list_latest_revisions(job)
    if revision_id is None:
        return next(filter(needs_review, latest_revisions), latest_revisions[0] if latest_revisions else None)
    for revision in latest_revisions:
        if revision_id in get_revision_lineage(job, revision):
            return revision
    raise NotFoundError(f"Job {job.id} no longer has a report with revision {revision_id}.")


def build_editor_config(job: JobDetail, revision: RevisionView, user_name: str) -> dict[str, Any]:
    """Return the viewer settings that review and labelling share. `user_name` is part of the browser's draft key."""
    measurement_set = MEASUREMENT_SETS[job.analysis]
    landmark_descriptions = {name: measurement_set.landmarks[name] for name in measurement_set.editable_landmarks}
    return {
        "landmarkDescriptions": landmark_descriptions,
        "jobId": job.id,
        "reportId": get_revision_lineage(job, revision)[-1],
        "reportTitle": format_title(revision.report),
        "revisionId": revision.id,
        "userName": user_name,
    }


def build_scene(job_id: int, study: Sequence[Series], report: Report | None) -> dict[str, Any]:
    """Return the image stacks and the tile URL of a job. The initial stack is the first one that `report` references.

    Raise `ConflictError` if `study` is empty because its images have been deleted.
    """
    if not study:
        raise ConflictError(IMAGES_EXPIRED)
    frame_stacks, images = stacks.build_stacks(study, report), report.images if report else ()
    stack_indices = (
        index for index, stack in enumerate(frame_stacks) if any(frame["image"] in images for frame in stack["frames"])
    )
    return {
        "stacks": frame_stacks,
        "initial_stack_index": next(stack_indices, 0),
        "tile_url": f"/jobs/{job_id}/tile",
        "tile_size": tiles.TILE_SIZE,
    }


@router.get("/jobs/{job_id}/scene")
def get_scene(
    job_id: RowId,
    caller: ViewerCaller,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
    audit_logger: AuditLoggerDependency,
    revision: int | None = None,
) -> dict[str, Any]:
    """Return the scene of a job, with the overlay and the base landmarks of `revision` if it is given."""
    job, study = jobs.get_job(job_id, caller, database, audit_logger), review_service.get_job_series(job_id)
    if revision is None:
        return build_scene(job_id, study, None) | {"overlay": None, "base_landmarks": {}}
    selected_revision = next((job_revision for job_revision in job.revisions if job_revision.id == revision), None)
    if selected_revision is None:
        raise NotFoundError(f"Job {job_id} has no revision {revision}.")
    report, proposal = selected_revision.report, selected_revision.proposal
    proposal_landmarks = overlay.build_base_landmarks("proposal", proposal) if proposal else {}
    return build_scene(job_id, study, report) | {
        "overlay": conclusions.build_review_overlay(report, study),
        "base_landmarks": overlay.build_base_landmarks("current", report) | proposal_landmarks,
        "base_fields": conclusions.get_editable_fields(report),
    }


@router.post("/revisions/{revision_id}/reading", name="read_edit")
def preview_edit(
    revision_id: RowId,
    edit: ReportEdit,
    caller: ReviewerCaller,
    database: DatabaseDependency,
    review_service: ReviewServiceDependency,
    audit_logger: AuditLoggerDependency,
) -> dict[str, Any]:
    """Return the overlay that `edit` would produce. Nothing is stored."""
    target = reviews.get_review_target(database, revision_id, edit.version)
    audit_logger.record_event(caller.actor, "read-job", job_ids=[target.job_id])
    report, study = review_service.apply_edit(target, edit), review_service.get_job_series(target.job_id)
    preview = conclusions.build_review_overlay(report, study, target.base.report)
    return preview | {"changes": overlay.describe_side_change(report, target) + preview["changes"]}


@router.get("/revisions/{revision_id}/key-image")
def get_key_image(
    revision_id: RowId, caller: ViewerCaller, context: ContextDependency, audit_logger: AuditLoggerDependency
) -> Response:
    """Return the key image as JPEG. It is the placeholder for images that are still decoding or have been deleted."""
    with context.database.begin_read() as session:
        revision = session.get(Revision, revision_id)
        results = revision.results if revision else []
        files = [result.file for result in results if result.output is OutputType.KEY_IMAGE]
    if not (revision and files and (path := context.file_store.get_path(files[0])).is_file()):
        raise NotFoundError(f"Revision {revision_id} has no key image.")
    audit_logger.record_event(caller.actor, "read-result", job_ids=[revision.job_id])
    Image.fromarray(dcmread(path).pixel_array).save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return Response(buffer.getvalue(), media_type="image/jpeg")


@router.get("/jobs/{job_id}/tile")
def get_tile(
    job_id: RowId,
    image: SearchTerm,
    frame: _IndexParameter,
    level: _IndexParameter,
    column: _IndexParameter,
    row: _IndexParameter,
    caller: ViewerCaller,
    review_service: ReviewServiceDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    """Return one tile of a frame of this job, in the format of `tiles.encode_tile`."""
    frames = (candidate for series in review_service.get_job_series(job_id) for candidate in series.frames)
    requested_frame = next(
        (candidate for candidate in frames if (candidate.source, candidate.number) == (image, frame)), None
    )
    if requested_frame is None:
        raise NotFoundError(f"Job {job_id} does not have the requested image and frame.")
    audit_logger.record_event(caller.actor, "view-images", job_ids=[job_id])
    try:
        return Response(tiles.encode_tile(requested_frame, level, column, row), media_type="application/octet-stream")
    except UnreadableError as error:
        raise ConflictError(str(error)) from error
