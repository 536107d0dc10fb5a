"""The route that retrieves a study from the PACS."""

import threading
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, status
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.analyses.base import Analysis
from kneemetry.clients import study_search
from kneemetry.clients.retrieval_types import RetrievedStudy
from kneemetry.context import AppContext
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import SearchTerm
from kneemetry.services import retrieval
from kneemetry.web.api.schemas import JobSummary, describe_errors
from kneemetry.web.dependencies import ContextDependency, ReviewerCaller

router = APIRouter(tags=["uploads"])

_MAX_CONCURRENT_RETRIEVALS = 4  # Each retrieval blocks a thread of the pool that all requests share.
_RETRIEVE_SEMAPHORE = threading.BoundedSemaphore(_MAX_CONCURRENT_RETRIEVALS)
# The pattern excludes control characters, the C-FIND wildcards and the value separator.
_MatchingKey = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64, pattern=r"^[^\x00-\x1f*?\\]+$")
]


class FetchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"accession": "A1234"}]})

    accession: _MatchingKey
    patient_id: _MatchingKey | None = Field(None, description="Required if patients share the accession number.")
    patient_id_issuer: SearchTerm | None = Field(
        None, description="Required if patients share the patient ID. An empty value selects the ID without an issuer."
    )
    study_uid: _MatchingKey | None = Field(None, description="Selects one study. Required if the patients have no ID.")


class FetchResponse(BaseModel):
    studies: list[RetrievedStudy] = Field(
        description="The retrieved studies, with the numbers of instances that the PACS sent and failed to send."
    )
    jobs: list[JobSummary]


def retrieve_studies(
    context: AppContext, analyses: Mapping[str, Analysis], actor: Actor, query: FetchRequest
) -> FetchResponse:
    """Find and retrieve the studies that match `query`. The attempt is audited even if it fails."""
    source, ae_title = retrieval.require_source(context), context.settings.ae_title
    study_uids, jobs = [], []
    try:
        instance_counts = study_search.find_studies(
            ae_title, source, query.accession, query.patient_id, query.patient_id_issuer, query.study_uid
        )
        study_uids = list(instance_counts)
        studies = retrieval.retrieve_studies(context, analyses, source, instance_counts)
    finally:
        with context.database.begin_write() as session:
            statement = job_search.select_jobs_by_study_uids(study_uids)
            jobs = [JobSummary.model_validate(job) for job in session.scalars(statement)]
            detail, job_ids = f"{len(study_uids)} found", [job.id for job in jobs]
            audit.record_event(session, context.database.now(), actor, "fetch-study", detail, job_ids)
    return FetchResponse(studies=studies, jobs=jobs)


@router.post("/fetches", responses=describe_errors(400, 404, 409, 502, 507))
def fetch_study(
    body: FetchRequest, request: Request, caller: ReviewerCaller, context: ContextDependency
) -> FetchResponse:
    """Retrieve the study with this accession number from the PACS. The response is sent after the images arrive."""
    if not _RETRIEVE_SEMAPHORE.acquire(blocking=False):
        message = f"Too many concurrent retrievals: the limit is {_MAX_CONCURRENT_RETRIEVALS}."
        raise HTTPException(status.HTTP_429_TOO_MANY_REQUESTS, message, {"Retry-After": "5"})
    try:
        return retrieve_studies(context, request.app.state.analyses, caller.actor, body)
    finally:
        _RETRIEVE_SEMAPHORE.release()
