"""Runs the steps of back-fills and scheduled catch-ups in the sweeper's process."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from kneemetry.analyses.base import Analysis
from kneemetry.clients.retrieval_types import PeerUnavailableError
from kneemetry.concurrency.periodic import get_renewal_seconds, run_periodically
from kneemetry.context import AppContext
from kneemetry.errors import ConflictError, PeerError
from kneemetry.repositories import backfill_queue, backfills, study_markers
from kneemetry.repositories.backfill_queue import Step, StepLostError
from kneemetry.services import backfill_listing, retrieval
from kneemetry.services.backfill_retrieval import StudyFetch
from kneemetry.services.upload import DiskFullError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_UNEXPECTED_ERROR = "An unexpected error occurred. See the service log."


@dataclass(frozen=True)
class BackfillWorker:
    """Lists and retrieves studies. `enqueue_job` is called with the ID of each job that is ready to be measured."""

    context: AppContext
    analyses: Mapping[str, Analysis]
    enqueue_job: Callable[[int], object]

    def run_due_steps(self) -> None:
        """Start a catch-up if one is due, and run steps until a limit or a delay prevents the next one."""
        while self.run_next_step():
            pass

    def run_next_step(self) -> bool:
        """Run one step, and return False if none is due."""
        database, settings = self.context.database, self.context.settings
        backfills.schedule_catch_up(database, settings)
        if (step := backfill_queue.claim_step(database, settings, self._get_disk_reason())) is None:
            return False
        with suppress(StepLostError):
            try:
                with run_periodically(
                    get_renewal_seconds(database), partial(backfill_queue.renew_step, database, step)
                ):
                    self._run_step(step)
            except (PeerError, ConflictError, DiskFullError) as error:
                log.warning("Back-fill %d: %s", step.backfill.id, error)
                self._record_failure(step, error, str(error))
            except Exception as error:
                log.exception("Back-fill %d: a step failed.", step.backfill.id)
                self._record_failure(step, error, _UNEXPECTED_ERROR)
            else:
                backfill_queue.release_step(database, step)
        return True

    def _get_disk_reason(self) -> str | None:
        """Return why there is too little free space. The limit is above that at which live studies are refused."""
        limit_gb = self.context.settings.reserve_gb + self.context.settings.backfill_reserve_gb
        if self.context.file_store.get_free_bytes() > limit_gb * 1e9:
            return None
        return f"The disk has less than {limit_gb:g} GB free. Fetching continues when there is more."

    def _run_step(self, step: Step) -> None:
        source = retrieval.require_source(self.context)
        with suppress(StepLostError):
            if step.item is None:
                backfill_listing.list_next_date(self.context, source, step)
            else:
                for job_id in StudyFetch(self.context, self.analyses, source, step, step.item).fetch_study():
                    self.enqueue_job(job_id)

    def _record_failure(self, step: Step, error: Exception, reason: str) -> None:
        """Record the failed `step`. An outage or a full disk does not count as an attempt of its study."""
        database = self.context.database
        is_outage = isinstance(error, PeerUnavailableError | ConflictError | DiskFullError)
        if step.item and step.item.study_uid:
            with suppress(StepLostError), backfill_queue.lock_item(database, step) as (_, item):
                if is_outage:
                    backfill_queue.postpone_item(item, database.now())
                else:
                    backfill_queue.fail_attempt(item, database.now(), reason)
            # After an interrupted C-MOVE, objects can still arrive, so the study stays marked until the last attempt.
            if is_outage or step.item.attempt_count >= backfill_queue.MAX_ATTEMPTS:
                study_markers.release_absent_study(database, step.item.study_uid)
        retry_after = error.retry_after if isinstance(error, PeerUnavailableError) else timedelta()
        backfill_queue.release_step(database, step, reason, retry_after)
