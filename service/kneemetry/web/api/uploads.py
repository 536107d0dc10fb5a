"""Routes for file uploads by HTML form and by STOW-RS (PS3.18 10.5)."""

import pathlib
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Request, status
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import Field, ValidationError
from pydicom import Dataset

from kneemetry.accounts import audit
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.measurements import SkippedInput
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import SearchTerm
from kneemetry.services.photos import PhotoDetails
from kneemetry.services.upload import UploadedInstance, UploadResult, UploadSession
from kneemetry.web.api import multipart
from kneemetry.web.api.schemas import BaseView, JobSummary, describe_errors
from kneemetry.web.dependencies import Caller, ContextDependency, ReviewerCaller, enqueue_task

router = APIRouter(tags=["uploads"], responses=describe_errors(400, 413, 415, 507))

UPLOAD_PATH_PREFIXES = ("/api/v1/uploads", "/api/v1/dicomweb/")
"""The paths whose body size limit is `largest_upload_mb`."""
_STATUS_CANNOT_UNDERSTAND = 0xC000
_FILES_SCHEMA = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FIELD_SCHEMAS = {
    name: {"type": "string", "description": field.description or ""}
    for name, field in PhotoDetails.model_fields.items()
}
_FORM_CONTENT = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILES_SCHEMA} | _FIELD_SCHEMAS}}
}
_STOW_CONTENT = {"multipart/related": {"schema": {"type": "string", "format": "binary"}}}


class UploadResponse(BaseView):
    jobs: list[JobSummary] = Field(description="The jobs of the studies to which the files belong.")
    stored: int
    skipped: list[SkippedInput] = Field(description="The files that were not stored.")


class DicomJsonResponse(JSONResponse):
    media_type = "application/dicom+json"


_STOW_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": DicomJsonResponse,
    "responses": {202: {"description": "Some instances were stored."}, 409: {"description": "No instance was stored."}},
    "openapi_extra": {"requestBody": {"required": True, "content": _STOW_CONTENT}},
}


@router.post("/uploads", name="upload", openapi_extra={"requestBody": {"required": True, "content": _FORM_CONTENT}})
async def upload_files(caller: ReviewerCaller, request: Request, context: ContextDependency) -> UploadResponse:
    """Upload DICOM files, ZIP archives, and JPEG or PNG images of long-leg radiographs.

    The form fields apply to the JPEG and PNG images.
    """
    async with multipart.receive_body(request, context.file_store, "multipart/form-data") as body:
        try:
            details = PhotoDetails.model_validate(body.read_fields())
        except ValidationError as error:
            field_errors = [field_error | {"loc": ("body", *field_error["loc"])} for field_error in error.errors()]
            raise RequestValidationError(field_errors) from None
        file_parts = [
            part
            for part in body.parts
            if (filename := part.get_disposition_parameter(b"filename")) is not None and (part.size or filename)
        ]
        if not file_parts:
            raise HTTPException(status.HTTP_400_BAD_REQUEST, "The request contains no file.")
        upload = UploadSession(context, request.app.state.analyses, details)
        upload_result, jobs = await run_in_threadpool(
            _ingest_files, request, context.database, caller, upload, body.extract_files(file_parts)
        )
    stored_count = len(upload_result.stored) - len(upload_result.discarded)
    return UploadResponse(jobs=jobs, stored=stored_count, skipped=[*upload_result.skipped, *upload_result.discarded])


@router.post("/dicomweb/studies", **_STOW_ROUTE_OPTIONS)
async def store_instances(caller: ReviewerCaller, request: Request, context: ContextDependency) -> DicomJsonResponse:
    """Store instances with STOW-RS. The body must be `multipart/related; type="application/dicom"`."""
    return await _handle_stow_request(caller, request, context, None)


@router.post("/dicomweb/studies/{study_uid}", **_STOW_ROUTE_OPTIONS)
async def store_in_study(
    study_uid: Annotated[SearchTerm, Path()], caller: ReviewerCaller, request: Request, context: ContextDependency
) -> DicomJsonResponse:
    """Store instances with STOW-RS, and reject those whose Study Instance UID is not `study_uid`."""
    return await _handle_stow_request(caller, request, context, study_uid)


async def _handle_stow_request(
    caller: Caller, request: Request, context: AppContext, study_uid: str | None
) -> DicomJsonResponse:
    async with multipart.receive_body(request, context.file_store, "multipart/related") as body:
        upload = UploadSession(context, request.app.state.analyses, None, study_uid)
        upload_result, _ = await run_in_threadpool(
            _ingest_files, request, context.database, caller, upload, body.extract_files(body.parts)
        )
    response = Dataset()
    response.RetrieveURL = None
    if upload_result.stored:
        response.ReferencedSOPSequence = [_build_sop_item(instance, failed=False) for instance in upload_result.stored]
    if upload_result.rejected:
        response.FailedSOPSequence = [_build_sop_item(instance, failed=True) for instance in upload_result.rejected]
    if unidentified_count := len(upload_result.skipped) - len(upload_result.rejected):
        response.OtherFailuresSequence = [_build_sop_item(None, failed=True)] * unidentified_count
    success_status = status.HTTP_202_ACCEPTED if upload_result.skipped else status.HTTP_200_OK
    return DicomJsonResponse(
        response.to_json_dict(), success_status if upload_result.stored else status.HTTP_409_CONFLICT
    )


def _build_sop_item(instance: UploadedInstance | None, *, failed: bool) -> Dataset:
    """Return a sequence item for the STOW-RS response. `instance` is None for a part that has no readable UIDs."""
    item = Dataset()
    if instance:
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = instance.sop_class_uid, instance.uid
    if failed:
        item.FailureReason = _STATUS_CANNOT_UNDERSTAND
    else:
        item.RetrieveURL = None
    return item


def _ingest_files(
    request: Request,
    database: Database,
    caller: Caller,
    upload: UploadSession,
    files: Iterable[tuple[str, pathlib.Path]],
) -> tuple[UploadResult, list[JobSummary]]:
    """Store `files` and return the result and the affected jobs. Files stored before an error are still audited."""
    try:
        upload.ingest_files(files)
    finally:
        jobs = _enqueue_and_audit(request, database, caller, upload.result)
    return upload.result, jobs


def _enqueue_and_audit(
    request: Request, database: Database, caller: Caller, upload_result: UploadResult
) -> list[JobSummary]:
    for job_id in upload_result.queued_job_ids:
        enqueue_task(request, "measure", job_id)
    with database.begin_write() as session:
        study_uids = {instance.study_uid for instance in upload_result.stored}
        jobs = session.scalars(job_search.select_jobs_by_study_uids(study_uids)).all()
        detail = f"{len(upload_result.stored)} files"
        audit.record_event(session, database.now(), caller.actor, "upload", detail, [job.id for job in jobs])
        return [JobSummary.model_validate(job) for job in jobs]
