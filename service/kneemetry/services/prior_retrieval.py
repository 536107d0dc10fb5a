"""Retrieval of a patient's prior study from the PACS. The workers then treat it like any study."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from pydicom import Dataset

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.follow_up import PatientStudy
from kneemetry.clients import study_search
from kneemetry.clients.retrieval_types import RetrieveTarget
from kneemetry.config.endpoints import Destination
from kneemetry.context import AppContext
from kneemetry.db.study_tables import Job
from kneemetry.errors import PeerError
from kneemetry.imaging import read_laterality, tags
from kneemetry.measurements import MEASUREMENT_SETS, MeasurementSet, Report
from kneemetry.names import split_name
from kneemetry.repositories import endpoints, follow_ups, prior_fetches
from kneemetry.services.retrieval import retrieve_target
from kneemetry.services.upload import DiskFullError

log = logging.getLogger(__name__)

_ACTOR = Actor("follow-up:")
_DESCRIPTION_PATTERNS = {
    "knee": re.compile(r"\b(knee|knie|genou|ginocchi|rodilla|joelho|patell)"),
    "leg": re.compile(
        r"\b((long|full|whole|both) ?(length )?(legs?|limbs?)|(leg|limb|bone) (length|alignment|axis)|hka|llr"
        r"|hip (to )?(knee )?ankle|mechanical axis|scanogram|orthoroentgeno|ganzbein|beinachse|(pan)?gonometr|pangono)"
    ),
}
"""The Study Descriptions of plausible priors, by the body part of the analysis."""


@dataclass(frozen=True)
class _PriorQuery:
    """The study whose prior is searched for, with its unreviewed reports."""

    study: PatientStudy
    description: str
    measurement_set: MeasurementSet
    reports: Sequence[Report]

    def is_plausible(self, response: Dataset) -> bool:
        """Return whether the query `response` may be a later prior than a report has."""
        prior, description = PatientStudy.from_header(response), _read_description(response)
        if not (prior and prior.identity.study_uid and prior.is_prior_of(self.study) and description):
            return False
        pattern, side = _DESCRIPTION_PATTERNS.get(self.measurement_set.body_part), read_laterality(response).side
        return bool(description == self.description or (pattern and pattern.search(description))) and any(
            side in (None, report.side) and prior.study_date > _get_prior_date(report) for report in self.reports
        )


def _get_prior_date(report: Report) -> date:
    return report.follow_up.prior.study_date if report.follow_up else date.min


def _read_description(header: Dataset) -> str:
    return " ".join(split_name(tags.get_text(header, "StudyDescription")))


def fetch_due_priors(context: AppContext) -> None:
    """Run the due fetches one at a time. An error is logged, and its fetch is retried later."""
    try:
        while (job_id := prior_fetches.claim_fetch(context.database)) is not None:
            try:
                _fetch_prior(context, job_id)
            except (PeerError, DiskFullError) as error:
                log.warning("Job %d: the prior study was not fetched. %s", job_id, error)
            else:
                prior_fetches.finish_fetch(context.database, job_id)
    except Exception:  # `threading` would print the error message, which can contain patient data.
        log.exception("Fetching a prior study failed.")


def _fetch_prior(context: AppContext, job_id: int) -> None:
    source, query = endpoints.get_retrieval_source(context.database, context.settings), _build_query(context, job_id)
    if query is None:
        return
    if source is None:
        raise PeerError("fetch_priors is set, but fetch_from names no PACS.")
    patient_id, latest_date = query.study.identity.patient_id, query.study.study_date - timedelta(days=1)
    responses = study_search.find_patient_studies(
        context.settings.ae_title, source, patient_id, query.measurement_set.modalities, latest_date
    )
    priors = filter(None, map(PatientStudy.from_header, filter(query.is_plausible, responses)))
    latest = max(priors, key=lambda prior: (prior.study_date, prior.identity.study_uid), default=None)
    if latest and prior_fetches.reserve_study(context.database, job_id, latest.identity.study_uid):
        _retrieve_prior(context, source, job_id, latest.identity.study_uid)


def _retrieve_prior(context: AppContext, source: Destination, job_id: int, study_uid: str) -> None:
    with context.database.begin_write() as session:
        audit.record_event(session, context.database.now(), _ACTOR, "fetch-prior", job_ids=[job_id])
    try:
        retrieve_target(context, ANALYSES, source, RetrieveTarget(study_uid))
    finally:
        prior_fetches.release_absent_study(context.database, job_id)


def _build_query(context: AppContext, job_id: int) -> _PriorQuery | None:
    """Return the query for job `job_id`, or None if none of its reports could get a comparison."""
    with context.database.begin_read() as session:
        job = session.get_one(Job, job_id)
        header = follow_ups.read_job_header(context.file_store, job)
        unreviewed = (
            Report.model_validate(row.report) for row in follow_ups.list_current_revisions(job) if not row.verdict
        )
        reports = [report for report in unreviewed if report.measurements and report.side and not report.side_assumed]
        study = PatientStudy.from_header(header)
        if not (study and reports) or set(study.identity.patient_id) & set("*?\\"):  # C-FIND cannot escape these.
            return None
        return _PriorQuery(study, _read_description(header), MEASUREMENT_SETS[job.analysis], reports)
