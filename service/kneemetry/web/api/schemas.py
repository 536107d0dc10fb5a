"""Response models of the REST API, built from database rows."""

from collections.abc import Sequence, Set
from datetime import datetime
from types import SimpleNamespace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasPath, BaseModel, ConfigDict, Field, computed_field, model_validator

from kneemetry.config.url_secrets import mask_urls
from kneemetry.db.study_tables import (
    DeliveryState,
    DiscardedObject,
    Job,
    JobState,
    ReviewDecision,
    ReviewStatus,
    RevisionState,
    StoredSeries,
)
from kneemetry.measurements.report import Report, SkippedInput
from kneemetry.reports.snapshot import EXAMPLE_REPORT
from kneemetry.repositories import job_actions, job_state, recipients
from kneemetry.repositories.job_state import JobOutcome
from kneemetry.repositories.recipients import Recipient
from kneemetry.repositories.revisions import ModelProposal
from kneemetry.services.site_status import ProcessStatus


class BaseView(BaseModel):
    """Base class for response models that read their fields from the attributes of a row."""

    model_config = ConfigDict(from_attributes=True, validate_by_name=True)


class ValidationErrorDetail(BaseView):
    """A validation error in one field of a request."""

    type: str
    loc: list[str | int] = Field(examples=[["query", "state"]])
    msg: str


class ErrorResponse(BaseView):
    """The body of every error response."""

    detail: str | list[ValidationErrorDetail] = Field(
        description="A human-readable message, or a list of field errors if the code is `invalid`.",
        examples=["Job 7 does not exist."],
    )
    code: str = Field(description="A machine-readable error code.", examples=["not-found"])
    current_revision_id: int | None = Field(None, description="Present only if the code is `stale-revision`.")


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return a FastAPI `responses` mapping that documents `ErrorResponse` for each of the HTTP `statuses`."""
    return {status: {"model": ErrorResponse} for status in statuses}


class FindingView(BaseView):
    """The classification of one measurement in a current report."""

    side: str | None = Field(examples=["right"])
    measurement: str = Field(examples=["HKA"])
    finding: str = Field(examples=["varus"])
    borderline: bool = Field(description="Whether the interval crosses a limit.", examples=[False])


class JobSummary(BaseView):
    """A job with the identifiers of its patient and study."""

    id: int
    analysis: str = Field(description="`none` if no series of the study suits any analysis.", examples=["long-leg"])
    state: JobState
    outcome: JobOutcome = Field(description="`state`, or a more specific value. The dashboard shows it.")
    reason: str | None = Field(description="Why the job is skipped, has failed or is waiting to try again.")
    accession: str = Field(validation_alias=AliasPath("study", "accession"), examples=["A1234"])
    patient_id: str = Field(validation_alias=AliasPath("study", "patient_id"), examples=["P5678"])
    patient_name: str = Field(validation_alias=AliasPath("study", "patient_name"), examples=["Family^Given"])
    study_uid: str = Field(validation_alias=AliasPath("study", "uid"), examples=["2.25.1234"])
    study_date: str = Field(validation_alias=AliasPath("study", "date"), examples=["20260301"])
    created_at: datetime
    updated_at: datetime
    review: ReviewStatus | None = Field(description="`due` while it is on the worklist; null without a report.")
    findings: list[FindingView]

    @model_validator(mode="before")
    @classmethod
    def _derive_outcome(cls, value: Any) -> Any:
        """Add the attribute `outcome` to a copy of a `Job` row."""
        if not isinstance(value, Job):
            return value
        names = ("study", *(name for name in JobSummary.model_fields if hasattr(Job, name)))
        return SimpleNamespace(outcome=job_state.get_outcome(value), **{name: getattr(value, name) for name in names})


class JobPage(BaseView):
    jobs: list[JobSummary]
    next: str | None = Field(description="The path and query of the next page.")


class SeriesView(BaseView):
    """A series of the job's study, and whether the job used it."""

    uid: str
    label: str
    modality: str
    calling_ae: str
    images: int
    complete: bool
    analyses: list[str] = Field(description="The analyses to which the series is assigned.")
    used: bool = Field(description="True if a current report of this job references the series.")
    reason: str | None = Field(description="Why the series was not used.")

    @classmethod
    def from_series(cls, series: StoredSeries, job: Job, referenced_uids: Set[str]) -> Self:
        """Describe `series` for `job`.

        `referenced_uids` are the SOP Instance UIDs that its current reports reference.
        """
        used = any(instance.uid in referenced_uids for instance in series.instances)
        return cls(
            uid=series.uid,
            label=series.label,
            modality=series.modality,
            calling_ae=series.calling_ae,
            images=len(series.present_instances),
            complete=series.complete_at is None,
            analyses=[job.analysis for job in series.jobs],
            used=used,
            reason=None if used else _get_unused_reason(series, job),
        )


def _get_unused_reason(series: StoredSeries, job: Job) -> str | None:
    if job not in series.jobs:
        return series.rejection_reason or f"It is for {' and '.join(other.analysis for other in series.jobs)}."
    matching_entries = (entry for entry in job.skipped if f"{entry['source']},".startswith(f"{series.label},"))
    if reasons := dict.fromkeys(entry["reason"] for entry in matching_entries):
        return " ".join(reasons)
    return "It has not been measured yet." if job.is_in_progress else job.reason or "Another series was used."


class ResultView(BaseView):
    """A DICOM object that encodes a revision."""

    uid: str
    sop_class_uid: str


class RevisionView(BaseView):
    """One revision of a report, with its review."""

    id: int
    number: int
    state: RevisionState
    predecessor_id: int | None
    created_at: datetime
    results: list[ResultView]
    report: Report = Field(description="For a withdrawal, this is the withdrawn report.", examples=[EXAMPLE_REPORT])
    reason: str | None = Field(description="Why this revision replaces its predecessor.")
    verdict: ReviewDecision | None = Field(description="The review decision, or null for an automatic revision.")
    reviewer: str | None
    reviewer_name: str | None
    reviewed_at: datetime | None
    blind: bool = Field(description="True if the model's landmarks were hidden from the reviewer.")
    outdated: bool = Field(description="True if the images and the model's result have changed since the review.")
    proposal: Report | None = Field(description="The model's new result, if it has changed since the review.")
    reviewable: bool = Field(validation_alias="is_latest", description="True for the latest revision of a report.")

    @computed_field(description="Changes with `outdated` and `proposal`. A review can be conditional on it.")  # type: ignore[prop-decorator]
    @property
    def version(self) -> str:
        return ModelProposal(self.proposal, self.outdated).compute_digest()


class DeliveryView(BaseView):
    """The delivery of one result to one destination."""

    result_uid: str = Field(validation_alias=AliasPath("result", "uid"))
    destination_name: str
    destination: Annotated[str, AfterValidator(mask_urls)]
    state: DeliveryState
    reason: str | None
    previous_reason: str | None = Field(description="The last error, while `reason` is null during an attempt.")
    is_identity_withdrawal: bool = Field(description="True if it withdraws the result of another patient identity.")
    attempts: int
    due_at: datetime | None
    sent_at: datetime | None


class EventView(BaseView):
    """A change of the job state."""

    at: datetime
    state: JobState
    reason: str | None


class JobDetail(JobSummary):
    """A job with its reports, series and history."""

    reports: list[Report] = Field(description="The current revision of each report.", examples=[[EXAMPLE_REPORT]])
    skipped: list[SkippedInput] = Field(description="The skipped series, images and files of the study.")
    series: list[SeriesView]
    device: str | None = Field(description="The device on which the models last ran.")
    attempts: int
    revisions: list[RevisionView]
    deliveries: list[DeliveryView]
    recipients: list[Recipient] | None = Field(
        description="Where results have been sent, also after erasure. Null if an earlier release erased the study."
    )
    events: list[EventView]
    can_retry: bool
    can_dismiss: bool
    can_rerun: bool

    @classmethod
    def from_job(cls, job: Job, discards: Sequence[DiscardedObject]) -> Self:
        """Build the view of `job`. `discards` are the discarded objects of its study, which are listed as skipped."""
        job_fields = {name: getattr(job, name) for name in ("device", "attempts", "revisions", "deliveries", "events")}
        reports = [revision.report for revision in job.revisions if revision.state is RevisionState.CURRENT]
        referenced_uids = {image for report in reports for image in report["images"]}
        return cls.model_validate(
            {
                **dict(JobSummary.model_validate(job)),
                **job_fields,
                "recipients": recipients.list_recipients(job),
                "can_retry": job_actions.can_retry(job),
                "can_dismiss": job_actions.can_dismiss(job),
                "can_rerun": job_actions.get_rerun_error(job) is None,
                "reports": reports,
                "skipped": [*_list_rejected_series(job), *job.skipped, *_list_discarded_objects(discards)],
                "series": [SeriesView.from_series(series, job, referenced_uids) for series in job.study.series],
            }
        )


def _list_rejected_series(job: Job) -> list[SkippedInput]:
    return [
        SkippedInput(source=series.label, reason=series.rejection_reason)
        for series in job.study.series
        if series.rejection_reason
    ]


def _list_discarded_objects(discards: Sequence[DiscardedObject]) -> list[SkippedInput]:
    return list(dict.fromkeys(SkippedInput(source=discard.uid, reason=discard.reason) for discard in discards))


class ServiceStatus(BaseView):
    """The version and the running processes of the service."""

    version: str
    ae_title: str
    destination: str | None = Field(description="The address of the destination named `default`.")
    processes: list[ProcessStatus]
