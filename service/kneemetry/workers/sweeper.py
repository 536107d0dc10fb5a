"""The sweeper, which handles ended quiet periods, expired leases, due retries, lost messages and follow-ups."""

import threading
from datetime import datetime

from kneemetry.concurrency.task_queue import TaskName, TaskQueue
from kneemetry.context import AppContext
from kneemetry.repositories import endpoints, heartbeats, leases, outbox, series_completion
from kneemetry.services.follow_up_checks import run_follow_up_checks
from kneemetry.services.prior_retrieval import fetch_due_priors

SWEEP_SECONDS, RECONCILE_SECONDS, RETENTION_SECONDS = 1.0, 30.0, 60.0
_BATCH_SIZE = 50
_PARTIAL_FILE_GRACE_SECONDS = 300


class Sweeper:
    """Enqueues due jobs that may have no broker message.

    To limit the number of messages, it enqueues only the first `_BATCH_SIZE` jobs of each task, at most once per lease
    duration, and only if a process with the matching role is running.
    """

    def __init__(self, context: AppContext, task_queue: TaskQueue) -> None:
        self._context, self._task_queue = context, task_queue
        self._enqueued_at: dict[tuple[TaskName, int, datetime | None], datetime] = {}
        self._fetch_thread = threading.Thread()

    def run_sweep(self) -> None:
        """Update the jobs whose timers have expired, enqueue the due jobs, and delete abandoned partial files."""
        database = self._context.database
        series_completion.queue_quiet_studies(database)
        leases.release_expired_leases(database)
        now, roles = database.now(), {process.role for process in heartbeats.list_live_processes(database)}
        self._enqueued_at = {
            key: enqueued_at
            for key, enqueued_at in self._enqueued_at.items()
            if now - enqueued_at < database.lease_duration
        }
        if "worker" in roles:
            self._enqueue_jobs("measure", leases.list_due_jobs(database, _BATCH_SIZE), now)
        if "sender" in roles:
            self._enqueue_jobs("send", outbox.list_due_jobs(database, _BATCH_SIZE), now)
        idle_seconds = self._context.settings.association_timeout_seconds + _PARTIAL_FILE_GRACE_SECONDS
        self._context.file_store.remove_partial_files(idle_seconds)
        run_follow_up_checks(self._context)
        if self._context.settings.fetch_priors and not self._fetch_thread.is_alive():
            # A C-MOVE can take minutes, and must delay neither the next sweep nor a shutdown.
            self._fetch_thread = threading.Thread(target=fetch_due_priors, args=(self._context,), daemon=True)
            self._fetch_thread.start()

    def reconcile_deliveries(self) -> None:
        """Apply the current destinations to all unsent results, including any change of the settings."""
        endpoints.reconcile_deliveries(self._context.database, self._context.settings)

    def _enqueue_jobs(self, task: TaskName, due_jobs: list[tuple[int, datetime | None]], now: datetime) -> None:
        for job_id, due_at in due_jobs:
            if (task, job_id, due_at) not in self._enqueued_at:
                if not self._task_queue.enqueue_task(task, job_id):
                    return
                self._enqueued_at[task, job_id, due_at] = now
