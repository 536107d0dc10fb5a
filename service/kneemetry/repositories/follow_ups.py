"""Reads a patient's earlier results from the ledger, and selects the follow-up of a report."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from pydicom import Dataset
from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from kneemetry.analyses.follow_up import PatientStudy, PriorCandidate, attach_follow_up, validate_follow_up
from kneemetry.config.endpoints import ANONYMOUS_PHOTO_AE_TITLE, PHOTO_AE_TITLE
from kneemetry.db.file_store import FileStore
from kneemetry.db.study_tables import Job, ReviewDecision, Revision, RevisionState, StoredStudy
from kneemetry.measurements import Report
from kneemetry.repositories import study_markers
from kneemetry.repositories.headers import read_header
from kneemetry.repositories.patients import find_header_file


@dataclass(frozen=True)
class PatientHistory:
    """The study of a job, and the current reports of earlier studies with the same patient ID and analysis."""

    study: PatientStudy | None = None
    candidates: Sequence[PriorCandidate] = ()
    unsent_uids: Set[str] = frozenset()
    """The UIDs of the earlier studies that a back-fill without `send_results` has fetched."""

    def apply_follow_up(self, report: Report, *, is_verified: bool) -> Report:
        """Return `report` with a valid follow-up or none. A verified report never gets one that was not reviewed."""
        return (validate_follow_up if is_verified else attach_follow_up)(report, self.study, self.candidates)

    def is_stale(self, revision: Revision) -> bool:
        """Return whether `apply_follow_up` changes the report of `revision`, or its documents have been redacted.

        A study in `unsent_uids` must cause no delivery, so it is a new prior only for a job that is not sent either.
        """
        is_unsent = revision.job.is_prior and not revision.job.deliveries
        ignored_uids = frozenset[str]() if is_unsent else self.unsent_uids - {revision.prior_study_uid}
        candidates = [item for item in self.candidates if item.study.identity.study_uid not in ignored_uids]
        report, is_verified = Report.model_validate(revision.report), revision.verdict is not None
        updated_report = replace(self, candidates=candidates).apply_follow_up(report, is_verified=is_verified)
        return revision.is_redacted or updated_report != report

    def is_invalid(self, revision: Revision) -> bool:
        """Return whether the report of `revision` has a follow-up that no earlier result supports."""
        report = Report.model_validate(revision.report)
        return report.follow_up is not None and self.apply_follow_up(report, is_verified=True).follow_up is None


def select_patient_jobs(job: Job) -> Select[Job]:
    """Build a query for the jobs with the analysis and the patient ID of `job`, which may be of several patients."""
    conditions = StoredStudy.patient_id == job.study.patient_id, Job.analysis == job.analysis
    return select(Job).join(StoredStudy).where(*conditions).order_by(Job.id)


def list_current_revisions(job: Job) -> list[Revision]:
    return [revision for revision in job.revisions if revision.state is RevisionState.CURRENT]


def read_job_header(file_store: FileStore, job: Job) -> Dataset:
    """Return a header of the study of `job`. It is empty for a photo, whose patient and date are entered manually."""
    is_photo = not job.senders.isdisjoint({PHOTO_AE_TITLE, ANONYMOUS_PHOTO_AE_TITLE})
    file = None if is_photo else find_header_file(file_store, job.study)
    return read_header(file_store, file) if file else Dataset()


def read_history(session: Session, file_store: FileStore, job: Job) -> PatientHistory:
    """Return the history of `job`. No file is read unless its patient ID has an earlier study."""
    earlier_jobs = select_patient_jobs(job).where(StoredStudy.date_key < job.study.date_key)
    if not job.study.patient_id or session.scalar(earlier_jobs.limit(1)) is None:
        return PatientHistory()
    if (study := PatientStudy.from_header(read_job_header(file_store, job))) is None:
        return PatientHistory()
    candidates = [
        PriorCandidate(prior_study, Report.model_validate(row.report), row.verdict is ReviewDecision.APPROVED)
        for other in session.scalars(earlier_jobs).all()
        if (prior_study := PatientStudy.from_header(read_job_header(file_store, other)))
        for row in list_current_revisions(other)
    ]
    markers = study_markers.find_markers(session, {candidate.study.identity.study_uid for candidate in candidates})
    return PatientHistory(study, candidates, {uid for uid, marker in markers.items() if marker.is_unsent})
