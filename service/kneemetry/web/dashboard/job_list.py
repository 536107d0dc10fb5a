"""The job list, with its search, the histogram of a cohort, and the discards and refusals that match the search."""

from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from kneemetry.db.study_tables import JobState, ReviewStatus
from kneemetry.measurements import BORDERLINE, DEFINITIONS, NORMAL, QUANTITIES
from kneemetry.reports.formatting import get_label
from kneemetry.repositories import cohorts, discard_search, endpoints, job_search, report_values
from kneemetry.repositories.job_search import JobFilter, StudyFilter
from kneemetry.web.api import discards, jobs
from kneemetry.web.api.schemas import JobPage
from kneemetry.web.dashboard import charts
from kneemetry.web.dashboard.rendering import render_page
from kneemetry.web.dependencies import AuditLoggerDependency, ContextDependency, ViewerCaller

router = APIRouter()

_MAX_DISCARD_COUNT = 5


def _group_keys_by_finding() -> dict[str, list[str]]:
    """Return the keys of the measurements that can have each abnormal finding, with the findings sorted."""
    keys_by_finding = defaultdict(list)
    for key, quantity in QUANTITIES.items():
        if normal := quantity.normal:
            for limit, finding in (normal.low, normal.finding_below), (normal.high, normal.finding_above):
                if limit is not None:
                    keys_by_finding[finding].append(key)
    return dict(sorted(keys_by_finding.items()))


_KEYS_BY_FINDING = _group_keys_by_finding()


@router.get("/jobs", name="jobs_page")
def render_jobs_page(
    query: Annotated[jobs.JobQuery, Query()],
    caller: ViewerCaller,
    request: Request,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> Response:
    database, filters = (
        context.database,
        query.model_dump(mode="json", include=set(JobFilter.model_fields), exclude_none=True),
    )
    page = jobs.list_jobs(query, caller, request, database, audit_logger)
    study_filters = {name: value for name, value in filters.items() if name in StudyFilter.model_fields}
    discard_query = discards.DiscardQuery(**study_filters, limit=_MAX_DISCARD_COUNT)
    discard_page = (
        discards.list_discards(discard_query, caller, request, database, audit_logger) if study_filters else None
    )
    refusal_page = discards.find_refusals(database, discard_query, request) if study_filters else None
    is_only_page = not (page.next or query.before or query.after)
    with database.begin_read() as session:
        job_count = len(page.jobs) if is_only_page else job_search.count_jobs(session, query)
        unresolved_refusals = [] if job_count else discard_search.list_unresolved_refusals(session, database.now())
        cohort_context = _build_cohort_context(session, query, page)
    return render_page(
        request,
        "jobs.html",
        page=page,
        job_count=job_count,
        filters=filters,
        study_filters=study_filters,
        discard_page=discard_page,
        refusal_page=refusal_page,
        unresolved_refusals=unresolved_refusals,
        states=list(JobState),
        reviews=list(ReviewStatus),
        findings=[*_KEYS_BY_FINDING, BORDERLINE, NORMAL],
        finding_keys=_KEYS_BY_FINDING.get((query.finding or "").lower(), []),
        definitions=DEFINITIONS,
        quantities=QUANTITIES,
        can_fetch=endpoints.get_retrieval_source(database, context.settings) is not None,
        **cohort_context,
    )


def _build_cohort_context(session: Session, job_filter: JobFilter, page: JobPage) -> dict[str, Any]:
    """Return the cohort, its histogram, and labels such as "R HKA 6.1° varus" for the matching values of `page`."""
    if (key := job_filter.measurement or "") not in DEFINITIONS:
        return {"cohort": None, "labels_by_job_id": {}}
    labels_by_job_id = defaultdict(list)
    for row in report_values.list_matching_values(session, [job.id for job in page.jobs], job_filter):
        text = row.type_name if row.value is None else QUANTITIES[key].format_signed_value(row.value)
        labels_by_job_id[row.job_id].append(f"{(row.side or '')[:1].upper()} {get_label(key)} {text}")
    cohort = cohorts.describe_cohort(session, key, job_filter)
    histogram = charts.build_histogram(cohort) if cohort.count else None
    return {"cohort": cohort, "histogram": histogram, "labels_by_job_id": labels_by_job_id}
