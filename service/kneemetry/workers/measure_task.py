"""The `measure` task, which analyses a queued job and stores its results."""

import faulthandler
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy.exc import OperationalError

from kneemetry.analyses.base import Analysis, Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.concurrency.periodic import get_renewal_seconds, run_periodically
from kneemetry.context import AppContext
from kneemetry.db.study_tables import Job, JobState, ReviewDecision, RevisionState
from kneemetry.disk import DISK_FULL, is_disk_full
from kneemetry.errors import DeviceError, KneemetryError
from kneemetry.imaging import Series
from kneemetry.inference import Models
from kneemetry.measurements import Side, SkippedInput
from kneemetry.repositories import endpoints, leases, revision_diff, revisions
from kneemetry.repositories.leases import JobClaim, LeaseLostError
from kneemetry.repositories.revision_diff import RevisionPlan
from kneemetry.repositories.revisions import PreviousRevision, RevisionChange
from kneemetry.services import contralateral
from kneemetry.services.companions import read_companions
from kneemetry.services.duplicates import resolve_duplicates
from kneemetry.services.follow_up_revisions import plan_follow_ups
from kneemetry.services.previews import store_previews
from kneemetry.services.result_encoding import RevisionEncoder, read_verified_series
from kneemetry.workers.slice_cache import PREFETCH_SECONDS, SliceCache

log = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 600
_STDERR_FD = 2
_FOLLOW_UP_NOT_REPLACED = (
    "The comparison with an earlier study no longer holds, and retention has deleted the images. "
    "Send the whole study again to replace the results."
)


class _ImagesRemovedError(KneemetryError):
    """Retention has deleted some images of the job.

    Measuring only the remaining images could replace or withdraw a valid result.
    """


@contextmanager
def enforce_time_limit(seconds: float) -> Iterator[None]:
    """Terminate the process if the block runs longer than `seconds`.

    An exception or a signal handler cannot interrupt native code that hangs while it holds the GIL.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR_FD)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True)
class MeasurementWorker:
    """Runs `analyses` on claimed jobs and records their revisions."""

    context: AppContext
    analyses: Mapping[str, Analysis]
    models: Models
    hints: Hints = field(default_factory=Hints)
    slice_cache: SliceCache = field(default_factory=SliceCache)
    _job_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def run_prefetch(self) -> AbstractContextManager[None]:
        """Decode arriving slices between jobs, until the block ends.

        A worker with one thread does not, because it is one of many and another would probably get the job.
        """

        def is_idle() -> bool:
            return self.context.settings.threads != 1 and not self._job_lock.locked()

        return run_periodically(PREFETCH_SECONDS, partial(self.slice_cache.prefetch_slices, self.context, is_idle))

    def measure_job(self, job_id: int) -> JobState | None:
        """Measure the job `job_id` and return its new state, or None if it cannot be claimed or its lease is lost.

        Raises `DeviceError` after recording the failed attempt, because the process cannot measure any other job.
        """
        claim = leases.claim_job(self.context.database, self.context.metrics, job_id, self.models.device)
        started_at = time.monotonic()
        if claim is None:
            return None
        try:
            with (
                self._job_lock,
                enforce_time_limit(TIME_LIMIT_SECONDS),
                run_periodically(get_renewal_seconds(self.context.database), lambda: self._renew_lease(claim)),
            ):
                state = self._run_attempt(claim)
        except LeaseLostError:
            log.info("Job %d changed while it was measured, and will be measured again.", job_id)
            return None
        log.info("Job %d: %s took %.1f s; %s.", job_id, claim.analysis, time.monotonic() - started_at, state)
        return state

    def _renew_lease(self, claim: JobClaim) -> None:
        with suppress(LeaseLostError):
            leases.renew_lease(self.context.database, claim)

    def _run_attempt(self, claim: JobClaim) -> JobState:
        try:
            return self._run_analysis(claim)
        except LeaseLostError:
            raise
        except Exception as error:
            log.exception("Job %d: the attempt failed.", claim.job_id)
            with leases.lock_claimed_job(self.context.database, claim) as (_, job):
                self._record_failure(job, error)
            if isinstance(error, DeviceError):
                raise
            return job.state

    def _record_failure(self, job: Job, error: Exception) -> None:
        now = self.context.database.now()
        if isinstance(error, _ImagesRemovedError):
            job.set_state(JobState.FAILED, now, str(error))
        elif is_disk_full(error):
            leases.requeue_job(job, now, DISK_FULL, self.context.database.lease_duration)
        elif isinstance(error, OperationalError):
            leases.requeue_job(job, now, "The database was unavailable.", self.context.database.lease_duration)
        else:
            reason = str(error) if isinstance(error, KneemetryError) else f"Unexpected error: {error!r}"
            leases.fail_attempt(job, now, reason)

    def _run_analysis(self, claim: JobClaim) -> JobState:
        stages, analysis = self.context.metrics.stage_seconds, self.analyses[claim.analysis]
        self.slice_cache.retain_directories(
            {self.context.file_store.get_path(file).parent for file in claim.inputs.values()}
        )
        if claim.retracted:
            self._withdraw_retracted(claim)
        claim, damaged = resolve_duplicates(self.context.file_store, claim)
        unused = [*claim.retracted.values(), *damaged]
        if claim.inputs and claim.inputs == claim.previous_inputs and not claim.rerun:
            if claim.is_follow_up_stale:
                return self._refresh_follow_ups(claim, claim.skipped + unused)
            return revisions.commit_run(self.context.database, claim, [], claim.skipped + unused, {})
        with stages.labels("read").time():
            series = self._read_series(claim)
            companions = read_companions(
                self.context.file_store, analysis, claim.companion_candidates, self.slice_cache.read_items
            )
        with stages.labels("analyse").time():
            outcome = analyse_study(
                series, self.models, replace(self.hints, companions=companions), {claim.analysis: analysis}
            )
        previous_revisions = revisions.list_latest_revisions(self.context.database, claim)
        plan = revision_diff.plan_revisions(
            claim, previous_revisions, outcome.reports, revisions.list_moved_reviews(self.context.database, claim)
        )
        changes = [self._apply_contralateral_review(change, previous_revisions, series) for change in plan.changes]
        full_plan = plan_follow_ups(self.context, claim, replace(plan, changes=changes), previous_revisions)
        state = self._commit_plan(claim, full_plan, series, outcome.skipped + unused)
        for report in (change.report for change in plan.changes if change.state is RevisionState.CURRENT):
            self.context.metrics.measurements.labels(claim.analysis, "reported").inc(len(report.measurements))
            self.context.metrics.measurements.labels(claim.analysis, "withheld").inc(len(report.withheld))
        return state

    def _refresh_follow_ups(self, claim: JobClaim, skipped: Sequence[SkippedInput]) -> JobState:
        """Replace the revisions whose follow-up is stale. No model runs, so their own values do not change."""
        previous_revisions = revisions.list_latest_revisions(self.context.database, claim)
        plan = plan_follow_ups(self.context, claim, RevisionPlan(), previous_revisions)
        if plan.changes and claim.removed_uids:
            raise _ImagesRemovedError(_FOLLOW_UP_NOT_REPLACED)
        return self._commit_plan(claim, plan, self._read_series(claim) if plan.changes else [], skipped)

    def _commit_plan(
        self, claim: JobClaim, plan: RevisionPlan, series: Sequence[Series], skipped: Sequence[SkippedInput]
    ) -> JobState:
        database = self.context.database
        destinations = endpoints.get_destinations(database, self.context.settings)
        encoder = RevisionEncoder(self.context, claim.study_uid, destinations)
        with self.context.metrics.stage_seconds.labels("encode").time(), ThreadPoolExecutor(len(Side) + 1) as pool:
            pool.submit(store_previews, self.context.file_store, series)
            encoded_revisions = list(pool.map(partial(encoder.encode_revision, series=series), plan.changes))
        return revisions.commit_run(database, claim, encoded_revisions, skipped, destinations, plan.proposals)

    def _withdraw_retracted(self, claim: JobClaim) -> None:
        """Withdraw the reports that reference retracted images. The withdrawal notices contain no image.

        This uses a separate transaction, so that a failure of the analysis cannot roll it back.
        """
        destinations = endpoints.get_destinations(self.context.database, self.context.settings)
        encoder = RevisionEncoder(self.context, claim.study_uid, destinations)
        encoded_revisions = [
            encoder.encode_revision(
                RevisionChange(previous.report, previous, RevisionState.WITHDRAWAL, reason), series=[]
            )
            for previous, reason in revisions.list_retracted(self.context.database, claim)
        ]
        with leases.lock_claimed_job(self.context.database, claim) as (session, job):
            revisions.record_revisions(session, job, encoded_revisions, destinations, self.context.database.now())

    def _read_series(self, claim: JobClaim) -> list[Series]:
        if claim.removed_uids:
            raise _ImagesRemovedError("Retention has deleted the previous images. Send the whole study again.")
        return read_verified_series(self.context.file_store, claim.inputs.values(), self.slice_cache.read_items)

    def _apply_contralateral_review(
        self, change: RevisionChange, previous_revisions: Sequence[PreviousRevision], series: Sequence[Series]
    ) -> RevisionChange:
        """Return `change` with its contralateral values based on the review of the other side, if there is one.

        Otherwise the report would use the model's landmarks for a side that a reviewer has corrected or rejected.
        """
        report = change.report
        for other in previous_revisions if change.state is RevisionState.CURRENT and not change.signature else ():
            if other.signature and revision_diff.has_common_image(other.report, report):
                approved = other.report if other.signature.decision is ReviewDecision.APPROVED else None
                updated_report = contralateral.update_contralateral_values(
                    self.analyses[report.analysis], series, self.hints, report, approved
                )
                return replace(change, report=updated_report, automatic=change.automatic or report)
        return change
