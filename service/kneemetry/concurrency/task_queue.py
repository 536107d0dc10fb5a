"""The Celery task queue.

A message contains only a job ID, and the database holds the job's state. A lost or duplicate message is harmless.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal

from celery import Celery, signals

from kneemetry.config.log_config import bind_job_id
from kneemetry.config.settings import Settings, SettingsError
from kneemetry.db.file_store import make_data_subdirectory
from kneemetry.disk import is_disk_full

log = logging.getLogger(__name__)

TaskName = Literal["measure", "send"]
_POLL_SECONDS = 0.015
_TIMEOUT_SECONDS = 3


def _build_broker_config(settings: Settings) -> dict[str, Any]:
    if settings.broker_url is None:
        directory = str(make_data_subdirectory(settings.data_dir, "broker"))
        directories = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), directory)
        return {
            "broker_url": "filesystem://localhost",
            "broker_transport": "kneemetry.adapters.kombu_internals:AtomicFileTransport",
            "broker_transport_options": {**directories, "polling_interval": _POLL_SECONDS},
        }
    url = settings.broker_url.get_secret_value()
    if not url.startswith(("redis://", "rediss://")):
        raise SettingsError("KNEEMETRY_BROKER_URL must start with redis:// or rediss://.")
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
    return {"broker_url": url, "broker_transport_options": {**timeouts, "max_retries": 0}}


def _get_queue_name(task: TaskName) -> str:
    return f"kneemetry-{task}"


class TaskQueue:
    """Enqueues and consumes tasks, through Redis or through message files in the data directory."""

    def __init__(self, settings: Settings) -> None:
        self._app = Celery("kneemetry", set_as_current=False)
        self._app.conf.update(
            _build_broker_config(settings),
            broker_connection_max_retries=None,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_cancel_long_running_tasks_on_connection_loss=True,  # Only disables a Celery warning.
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=1,
        )

    def check_connection(self) -> str:
        """Return the broker URL without its password. Raises `SettingsError` if the broker is unreachable."""
        with self._app.connection_for_write() as connection:
            try:
                connection.ensure_connection(max_retries=0)
            except Exception as error:
                raise SettingsError(f"Cannot reach the broker; check KNEEMETRY_BROKER_URL: {error}") from error
            return str(connection.as_uri())

    def enqueue_task(self, task: TaskName, job_id: int) -> bool:
        """Publish `task` for `job_id`, and return whether the broker accepted it.

        This never raises an error: the job is stored in the database, and the sweeper enqueues it again.
        """
        try:
            self._app.send_task(f"kneemetry.{task}", args=(job_id,), queue=_get_queue_name(task), ignore_result=True)
        except Exception as error:
            message = "Job %d is not enqueued yet: the broker cannot be reached (%s)."
            log.warning(message, job_id, type(error).__name__, exc_info=is_disk_full(error))
            return False
        return True

    def run_worker(self, task: TaskName, handler: Callable[[int], None]) -> None:
        """Call `handler` with the job ID of each `task` message until SIGTERM.

        The Celery worker uses the solo pool, because CUDA cannot be used after a fork.
        """

        @self._app.task(name=f"kneemetry.{task}", shared=False)
        def run_task(job_id: int) -> None:
            with bind_job_id(job_id):
                try:
                    handler(job_id)
                except Exception:  # Celery would log the error message, which can contain header values.
                    log.exception("Job %r: could not %s. The sweeper will enqueue it again.", job_id, task)

        signals.setup_logging.connect(lambda **_: None, weak=False)
        flags = ("quiet", "without_gossip", "without_mingle", "without_heartbeat")
        options: dict[str, Any] = dict.fromkeys(flags, True)
        self._app.Worker(
            queues=[_get_queue_name(task)], pool="solo", concurrency=1, redirect_stdouts=False, **options
        ).start()
