"""Query of the active model's, the candidate's and the reviewer's result for each knee or leg in the database."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import joinedload, selectinload

from kneemetry.datasets import Origin
from kneemetry.db.database import Database
from kneemetry.db.model_tables import ShadowRun, ShadowRunState
from kneemetry.db.study_tables import Job, ReviewDecision, Revision, RevisionState
from kneemetry.evaluation.cases import find_matching_report, get_placed_landmarks
from kneemetry.evaluation.comparison import CaseResults
from kneemetry.measurements import MEASUREMENT_SETS, Report
from kneemetry.repositories.revision_diff import has_common_image

MAX_JOBS = 3_000


@dataclass(frozen=True)
class ComparisonData:
    """The input of a model comparison."""

    case_results: list[CaseResults]
    runs: list[ShadowRun]
    """The shadow runs of the candidate on the current images of the jobs."""
    is_truncated: bool
    """Whether the query reached `MAX_JOBS`, so that older jobs may be missing."""


def build_reference_filter() -> ColumnElement[bool]:
    """Return the SQL condition for a current, approved revision that is not outdated."""
    is_approved = Revision.verdict == ReviewDecision.APPROVED
    return (Revision.state == RevisionState.CURRENT) & is_approved & ~Revision.outdated


def get_landmark_origin(revision: Revision) -> Origin:
    """Return whether the approved `revision` was blind, corrected or approved without changes."""
    if revision.blind:
        return Origin.BLIND
    return Origin.CORRECTED if revision.report.get("placed_by_hand") else Origin.APPROVED


def query_comparison_data(
    database: Database, analyses: Sequence[str], version: str | None, since: datetime
) -> ComparisonData:
    """Return the results of the newest jobs of `analyses` that have a review or a shadow run of `version`.

    Only jobs created at or after `since` are included, up to `MAX_JOBS`.
    """
    reviewed_ids = select(Revision.job_id).where(Revision.verdict.is_not(None))
    shadow_run_ids = select(ShadowRun.job_id).filter_by(version=version)
    conditions = (
        Job.analysis.in_(analyses),
        Job.created_at >= since,
        ~Job.reassigned,
        Job.id.in_(reviewed_ids.union(shadow_run_ids)),
    )
    query = select(Job).where(*conditions).order_by(Job.id.desc()).limit(MAX_JOBS)
    with database.begin_read() as session:
        jobs = session.scalars(query.options(selectinload(Job.revisions), joinedload(Job.study))).all()
        inputs = {job.id: job.inputs for job in jobs}
        candidate_runs = session.scalars(
            select(ShadowRun).where(ShadowRun.version == version, ShadowRun.job_id.in_(inputs))
        )
        runs = {run.job_id: run for run in candidate_runs if run.inputs == inputs[run.job_id]}
        case_results = [result for job in reversed(jobs) for result in _build_case_results(job, runs.get(job.id))]
    return ComparisonData(case_results, list(runs.values()), len(jobs) == MAX_JOBS)


def _build_case_results(job: Job, run: ShadowRun | None) -> Iterator[CaseResults]:
    finished_run = run if run and run.state is not ShadowRunState.RUNNING else None
    candidate_reports = [Report.model_validate(report) for report in finished_run.reports] if finished_run else []
    unmatched = list(candidate_reports)
    common_fields = {
        "job_id": job.id,
        "patient": job.study.patient_id or job.study.uid,
        "analysis": job.analysis,
        "day": job.created_at.date(),
        "has_shadow_run": finished_run is not None,
        "skip_reason": (finished_run and finished_run.reason) or "The candidate made no report of this side.",
        "is_training_patient": bool(finished_run and finished_run.is_training_patient),
    }
    for revision in job.revisions:
        is_rejected = revision.state is RevisionState.WITHDRAWAL and revision.verdict is ReviewDecision.REJECTED
        if (revision.state is RevisionState.CURRENT or is_rejected) and not revision.outdated:
            report = Report.model_validate(revision.report)
            same_image_reports = [
                candidate_report
                for candidate_report in candidate_reports
                if MEASUREMENT_SETS[job.analysis].is_slice_stack or has_common_image(candidate_report, report)
            ]
            candidate = find_matching_report(same_image_reports, report.side, get_placed_landmarks(report))
            unmatched = [candidate_report for candidate_report in unmatched if candidate_report is not candidate]
            is_approved = revision.verdict is ReviewDecision.APPROVED
            yield CaseResults(
                **common_fields,
                active=Report.model_validate(revision.automatic) if revision.automatic else report,
                candidate=candidate,
                reviewed=report if is_approved else None,
                origin=get_landmark_origin(revision) if is_approved else None,
                is_rejected=is_rejected,
            )
    if not any(revision.outdated for revision in job.revisions if revision.is_latest):
        yield from (CaseResults(**common_fields, active=None, candidate=report) for report in unmatched)
