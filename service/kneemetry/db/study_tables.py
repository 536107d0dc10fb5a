"""Tables for studies, jobs, revisions and deliveries. Every change to them needs a migration."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, Column, Double, ForeignKey, Index, Table, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from kneemetry.config.endpoints import OutputType
from kneemetry.db import search_keys
from kneemetry.db.base import OrmBase

NO_ANALYSIS = "none"
"""The analysis name of a placeholder job. It makes a study searchable while no analysis accepts any of its series."""

_STORAGE_UID_ROOT = "1.2.840.10008.5.1.4.1.1"
_REJECTION_NOTE_UID = f"{_STORAGE_UID_ROOT}.88.59"
_OUTPUT_BY_UID_PREFIX = {
    f"{_STORAGE_UID_ROOT}.88": OutputType.SR,
    f"{_STORAGE_UID_ROOT}.11": OutputType.GSPS,
    f"{_STORAGE_UID_ROOT}.104": OutputType.PDF,
}


def get_output_type(sop_class_uid: str) -> OutputType | None:
    """Return the output type of a result, or None for a rejection note, which is created for one destination."""
    if sop_class_uid == _REJECTION_NOTE_UID:
        return None
    return _OUTPUT_BY_UID_PREFIX.get(sop_class_uid.rpartition(".")[0], OutputType.KEY_IMAGE)


class JobState(StrEnum):
    RECEIVING = "receiving"
    QUEUED = "queued"
    RUNNING = "running"
    AWAITING_REVIEW = "awaiting-review"
    SENDING = "sending"
    DONE = "done"
    SKIPPED = "skipped"
    FAILED = "failed"


class RevisionState(StrEnum):
    CURRENT = "current"
    WITHDRAWAL = "withdrawal"
    """A notice that withdraws its predecessor and contains no measurements."""
    SUPERSEDED = "superseded"
    REASSIGNED = "reassigned"
    """The revision's images have been received under another patient identity, or have been retracted."""


class Retraction(StrEnum):
    """Why an image no longer belongs to its study."""

    MOVED = "moved"
    REJECTED = "rejected"

    @property
    def reason(self) -> str:
        if self is Retraction.MOVED:
            return "The images have been moved to another study."
        return "The images have been rejected by a rejection note from the PACS."


class ReviewDecision(StrEnum):
    APPROVED = "approved"
    REJECTED = "rejected"
    INVALIDATED = "lapsed"
    """The report was approved under another patient identity, and the approval could not be carried over."""


class ReviewStatus(StrEnum):
    """The combined review status of a job's reports."""

    DUE = "due"
    UNREVIEWED = "unreviewed"
    APPROVED = "approved"
    REJECTED = "rejected"


class DeliveryState(StrEnum):
    HELD = "held"
    """Waiting for a review. The review creates a new revision, which is sent instead."""
    PENDING = "pending"
    SENT = "sent"
    COMMITTING = "awaiting-commitment"
    COMMITTED = "committed"
    PARKED = "parked"
    CANCELLED = "cancelled"

    @property
    def is_active(self) -> bool:
        """Whether a sender still has work to do for a delivery in this state."""
        return self in (DeliveryState.PENDING, DeliveryState.COMMITTING)


job_series_table = Table(
    "routes",
    OrmBase.metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("series_id", ForeignKey("series.id"), primary_key=True, index=True),
)


class StoredStudy(OrmBase):
    """One Study Instance UID under one patient identity. Images with different identities get separate rows."""

    __tablename__ = "studies"
    __table_args__ = (UniqueConstraint("uid", "identity"),)

    uid: Mapped[str]
    identity: Mapped[str]
    patient_id: Mapped[str] = mapped_column(index=True)
    patient_name: Mapped[str]
    accession: Mapped[str] = mapped_column(index=True)
    date: Mapped[str]
    name_key: Mapped[str] = mapped_column(
        default=search_keys.create_derived_default("patient_name", search_keys.build_name_key), server_default=""
    )
    date_key: Mapped[str] = mapped_column(
        default=search_keys.create_derived_default("date", search_keys.build_date_key), server_default=""
    )
    received_at: Mapped[datetime] = mapped_column(index=True)
    images_since: Mapped[datetime | None] = mapped_column(index=True)
    """When the last image was received, to the minute. None after retention has removed the images."""
    details_since: Mapped[datetime | None] = mapped_column(index=True)
    """The same time as `images_since`. None after retention has erased the patient data."""

    series: Mapped[list[StoredSeries]] = relationship(back_populates="study", order_by=lambda: StoredSeries.id)
    jobs: Mapped[list[Job]] = relationship(back_populates="study", order_by="Job.id")

    @property
    def is_erased(self) -> bool:
        return self.details_since is None


class StoredSeries(OrmBase):
    """A received series, with the jobs that it is routed to."""

    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("study_id", "uid"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    uid: Mapped[str]
    modality: Mapped[str]
    label: Mapped[str]
    calling_ae: Mapped[str]
    scanner: Mapped[str] = mapped_column(server_default="")
    """The device that acquired the series or, if that is unknown, its sender."""
    rejection_reason: Mapped[str | None] = mapped_column("objection")
    """Why no analysis accepts the series."""
    complete_at: Mapped[datetime | None] = mapped_column(index=True)
    """When the series will be considered complete if no transfer is open. None if it is complete."""

    study: Mapped[StoredStudy] = relationship(back_populates="series")
    instances: Mapped[list[Instance]] = relationship(back_populates="series", order_by="Instance.id")
    jobs: Mapped[list[Job]] = relationship(secondary=job_series_table, back_populates="series")

    @property
    def present_instances(self) -> list[Instance]:
        """The instances that have not been retracted."""
        return [instance for instance in self.instances if instance.retraction is None]


class Instance(OrmBase):
    """The latest version of a received image."""

    __tablename__ = "instances"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    uid: Mapped[str] = mapped_column(index=True)
    file: Mapped[str]
    first_file: Mapped[str]
    """The first copy that was received in this series. It is used if a later copy is damaged."""
    association: Mapped[str]
    positions_mm: Mapped[list[float]] = mapped_column(JSON)
    """The position of each frame along the slice normal. Empty for a radiograph."""
    stated_count: Mapped[int | None]
    removed: Mapped[bool] = mapped_column(default=False)
    """Whether retention has removed the instance's files."""
    retraction: Mapped[Retraction | None]
    received_at: Mapped[datetime]

    series: Mapped[StoredSeries] = relationship(back_populates="instances")


class OpenTransfer(OrmBase):
    """An open association that has delivered part of a series. The row expires unless its listener renews it."""

    __tablename__ = "transfers"
    __table_args__ = (UniqueConstraint("association", "series_id"),)

    association: Mapped[str]
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"))
    open_until: Mapped[datetime]

    series: Mapped[StoredSeries] = relationship()


class DiscardedObject(OrmBase):
    """A received object that was not added to a series, such as one of this service's results or an unreadable file."""

    __tablename__ = "discards"

    study_uid: Mapped[str | None] = mapped_column(index=True)
    uid: Mapped[str]
    accession: Mapped[str] = mapped_column(server_default="")
    patient_id: Mapped[str] = mapped_column(server_default="")
    patient_name: Mapped[str] = mapped_column(default="", server_default="")
    name_key: Mapped[str] = mapped_column(
        default=search_keys.create_derived_default("patient_name", search_keys.build_name_key), server_default=""
    )
    calling_ae: Mapped[str]
    reason: Mapped[str]
    is_refused: Mapped[bool] = mapped_column(server_default=false())
    """Whether the sender was told that the object was not stored."""
    file: Mapped[str | None]
    received_at: Mapped[datetime] = mapped_column(index=True)


class Job(OrmBase):
    """One analysis of one study."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("study_id", "analysis"),
        Index(None, "state", "id"),
        Index(None, "review", "id"),
        Index("ix_jobs_search", "id", "study_id", "analysis", "state", "review"),  # A covering index for searches.
    )

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    analysis: Mapped[str]
    state: Mapped[JobState]
    reason: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    reassigned: Mapped[bool] = mapped_column(default=False)
    """Whether some images were received again under another patient identity. The others are then not measured."""
    lease: Mapped[str | None]
    """The lease token. It starts with the host name and process ID of the holder."""
    due_at: Mapped[datetime | None]
    """For a queued job, when to enqueue its task. For a running job, when its lease expires."""
    device: Mapped[str | None]
    inputs: Mapped[dict[str, str]] = mapped_column(JSON, default=dict)
    """The file of each image that was last measured, by SOP Instance UID."""
    skipped: Mapped[list[dict[str, str]]] = mapped_column(JSON, default=list)
    created_at: Mapped[datetime]
    updated_at: Mapped[datetime]
    review: Mapped[ReviewStatus | None]
    rerun: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether a user has requested that the same images be measured again."""
    is_prior: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the study was fetched only for a comparison, so that its results are sent only on request."""
    is_follow_up_stale: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the next run must update the follow-ups of the current revisions, even if no image has changed."""
    turnaround_seconds: Mapped[float | None] = mapped_column(Double)
    """The time from the last image until a PACS stored the automatic SR."""
    erased_recipients: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON(none_as_null=True))
    """The destinations that had received results when the study and its deliveries were erased."""

    study: Mapped[StoredStudy] = relationship(back_populates="jobs")
    series: Mapped[list[StoredSeries]] = relationship(
        secondary=job_series_table, back_populates="jobs", order_by=lambda: StoredSeries.id
    )
    revisions: Mapped[list[Revision]] = relationship(back_populates="job", order_by="Revision.id")
    deliveries: Mapped[list[Delivery]] = relationship(back_populates="job", order_by="Delivery.id")
    events: Mapped[list[JobEvent]] = relationship(order_by="JobEvent.id")
    findings: Mapped[list[Finding]] = relationship(order_by="Finding.id", cascade="all, delete-orphan")

    @property
    def is_in_progress(self) -> bool:
        """Whether the job is receiving, queued or running, so that its reports may change."""
        return self.state in (JobState.RECEIVING, JobState.QUEUED, JobState.RUNNING)

    @property
    def senders(self) -> set[str]:
        """The calling AE titles of the job's series."""
        return {series.calling_ae for series in self.series}

    def set_state(
        self, state: JobState, now: datetime, reason: str | None = None, due_at: datetime | None = None
    ) -> None:
        """Set the state, clear the lease, and add a `JobEvent` if `state` or `reason` has changed."""
        if (state, reason) != (self.state, self.reason):
            self.events.append(JobEvent(at=now, state=state, reason=reason))
        self.state, self.reason, self.updated_at, self.due_at, self.lease = state, reason, now, due_at, None


class JobEvent(OrmBase):
    """A change of a job's state or reason."""

    __tablename__ = "events"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    at: Mapped[datetime]
    state: Mapped[JobState]
    reason: Mapped[str | None]


class Revision(OrmBase):
    """One version of one report. Only `state`, `proposal` and `outdated` change, unless it is redacted."""

    __tablename__ = "revisions"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    predecessor_id: Mapped[int | None] = mapped_column(ForeignKey("revisions.id"), unique=True)
    number: Mapped[int]
    state: Mapped[RevisionState]
    report: Mapped[dict[str, Any]] = mapped_column(JSON)
    created_at: Mapped[datetime]
    withdraws: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the revision was created as a withdrawal, regardless of its current state."""
    reason: Mapped[str | None]
    """Why the revision replaces its predecessor."""
    verdict: Mapped[ReviewDecision | None]
    """The reviewer's decision. None for an automatic revision."""
    reviewer: Mapped[str | None]
    """The reviewer's user name."""
    reviewer_name: Mapped[str | None]
    reviewed_at: Mapped[datetime | None]
    blind: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the model's landmarks were hidden from the reviewer."""
    automatic: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """The model's unmodified report, if a review has affected this revision."""
    proposal: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """The model's latest report, if it differs from the one that was reviewed."""
    outdated: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether both the images and the model's report have changed since the review."""
    request_digest: Mapped[str | None]
    """The digest of the review request that created the revision, by which a repeated request is recognised."""
    prior_study_uid: Mapped[str | None] = mapped_column(index=True)
    """The study whose values the follow-up of `report` contains."""
    is_redacted: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the follow-up has been removed afterwards. The documents are then empty, and must not be sent."""

    job: Mapped[Job] = relationship(back_populates="revisions")
    results: Mapped[list[ResultObject]] = relationship(back_populates="revision", order_by="ResultObject.id")
    """The encoded objects, with the SR first."""

    @property
    def is_latest(self) -> bool:
        """Whether the revision is neither superseded nor reassigned."""
        return self.state in (RevisionState.CURRENT, RevisionState.WITHDRAWAL)

    @property
    def deliveries(self) -> list[Delivery]:
        """The deliveries of the revision's results. An identity withdrawal is not one, and outlives the revision."""
        return [
            delivery
            for delivery in self.job.deliveries
            if delivery.result.revision is self and not delivery.is_identity_withdrawal
        ]


class Finding(OrmBase):
    """A finding of a current revision, copied from its report so that it can be searched."""

    __tablename__ = "findings"
    __table_args__ = (Index(None, "job_id", "finding", "measurement"),)

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"))
    side: Mapped[str | None]
    measurement: Mapped[str]
    finding: Mapped[str]
    """The finding in lower case. It is "borderline" for a type with alternatives, which has no finding."""
    borderline: Mapped[bool]


class ResultObject(OrmBase):
    """An encoded DICOM object of a revision."""

    __tablename__ = "results"

    revision_id: Mapped[int] = mapped_column(ForeignKey("revisions.id"), index=True)
    uid: Mapped[str] = mapped_column(unique=True)
    sop_class_uid: Mapped[str]
    file: Mapped[str]

    revision: Mapped[Revision] = relationship(back_populates="results")

    @property
    def output(self) -> OutputType | None:
        return get_output_type(self.sop_class_uid)


class Delivery(OrmBase):
    """An outbox entry: one result object for one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "state", "due_at"), Index(None, "destination_name", "sent_at"))

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    destination_name: Mapped[str]
    destination: Mapped[str]
    """The address of the destination at the last attempt."""
    state: Mapped[DeliveryState]
    reason: Mapped[str | None]
    """The result of the last attempt. It is None during an attempt, whose result is unknown."""
    previous_reason: Mapped[str | None]
    """The last error before the attempt that is in progress, or that of the delivery that this one has replaced."""
    attempts: Mapped[int] = mapped_column(default=0)
    refusal_count: Mapped[int] = mapped_column("refusals", default=0)
    """The number of attempts that got a failure response."""
    unanswered_count: Mapped[int] = mapped_column(default=0, server_default="0")
    """The number of attempts without a valid response, after which the destination may have stored the result."""
    due_at: Mapped[datetime | None]
    sent_at: Mapped[datetime | None]
    transaction_uid: Mapped[str | None] = mapped_column(index=True)
    commitment_request_count: Mapped[int] = mapped_column("inquiries", default=0)
    """The number of storage commitment requests that have been sent."""
    messages: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    """The HL7 or webhook messages that are sent instead of the SR. They are created at the first attempt."""
    is_identity_withdrawal: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether `messages` contains only the withdrawal of the result under the previous patient identity."""
    retry_requested_at: Mapped[datetime | None]
    """When a user requested the next attempt. A backoff of the destination from before that time does not apply."""
    request_id: Mapped[str | None]
    """The idempotency key of the resend that created the delivery."""

    job: Mapped[Job] = relationship(back_populates="deliveries")
    result: Mapped[ResultObject] = relationship()

    @property
    def is_in_flight(self) -> bool:
        """Whether a sender has claimed the delivery and has not recorded the result."""
        return self.state is DeliveryState.PENDING and self.attempts > 0 and self.reason is None

    def set_final_state(self, state: DeliveryState, reason: str | None = None) -> None:
        """Set `state` and `reason`, and clear `due_at` so that no further attempt is made."""
        self.state, self.reason, self.previous_reason, self.due_at = state, reason, None, None
