"""The entry point of each role's process. Imports are local, so that each role loads only its own libraries."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

from sqlalchemy.exc import SQLAlchemyError

from kneemetry.concurrency.periodic import get_renewal_seconds, run_periodically
from kneemetry.config.addresses import format_endpoint
from kneemetry.config.log_config import configure_logging
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.study_tables import JobState
from kneemetry.errors import DeviceError, KneemetryError
from kneemetry.heap import release_free_memory
from kneemetry.repositories import heartbeats
from kneemetry.runtime.memory import defer_unused_imports

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_SECONDS = 10


@dataclass(frozen=True)
class _RoleContext:
    role: Role
    context: AppContext
    supervisor_pipe: Connection
    server_socket: socket.socket | None

    @property
    def listening_socket(self) -> socket.socket:
        assert self.server_socket
        return self.server_socket

    @contextmanager
    def run_heartbeat(self, device: str | None = None) -> Iterator[None]:
        """Notify the supervisor that the role is ready, then write heartbeats to the database until the block ends."""
        send_heartbeat = partial(
            heartbeats.send_heartbeat, self.context.database, self.context.metrics, self.role, os.getpid(), device
        )
        send_heartbeat()
        self.supervisor_pipe.send(None)
        gc.freeze()  # Excludes the imported modules from garbage collections.
        try:
            with run_periodically(get_renewal_seconds(self.context.database), send_heartbeat):
                yield
        finally:
            with suppress(SQLAlchemyError):
                send_heartbeat()  # Saves the final metric values.


def run_role(
    role: Role, settings: Settings, log_level: int, supervisor_pipe: Connection, server_socket: socket.socket | None
) -> None:
    """Run `role` in the current process until SIGTERM.

    The process sends None on `supervisor_pipe` when it is ready, or an error message if it cannot start.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which stops the roles.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Celery prints there even with `quiet`.
    configure_logging(role, log_level, as_json=settings.log_format == "json")
    try:
        _ENTRY_POINTS[role](_RoleContext(role, AppContext(settings), supervisor_pipe, server_socket))
    except KneemetryError as error:
        supervisor_pipe.send(str(error))
        sys.exit(1)
    except Exception:  # multiprocessing would print the error message, which can contain patient data.
        log.exception("Stopped by an error.")
        sys.exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def create_signal_event(*signals: signal.Signals) -> threading.Event:
    """Return an event that is set when one of `signals` arrives. These signals no longer terminate the process."""
    received = threading.Event()
    for signal_number in signals:
        signal.signal(signal_number, lambda *_: threading.Thread(target=received.set).start())  # `set` needs a lock.
    return received


def _run_listener(role_context: _RoleContext) -> None:
    defer_unused_imports()
    from kneemetry.analyses import ANALYSES
    from kneemetry.concurrency.task_queue import TaskQueue
    from kneemetry.scp.listener import Listener

    settings, terminated = role_context.context.settings, create_signal_event(signal.SIGTERM)
    listener = Listener(role_context.context, ANALYSES, partial(TaskQueue(settings).enqueue_task, "measure"))
    listener.start(role_context.listening_socket)
    protocol = "DICOM over TLS" if settings.dicom_tls_certificate else "DICOM"
    endpoint = format_endpoint(settings.bind, settings.dicom_port)
    log.info("Listening for %s as %s@%s.", protocol, settings.ae_title, endpoint)
    with (
        role_context.run_heartbeat(),
        run_periodically(get_renewal_seconds(role_context.context.database), listener.check_associations),
    ):
        terminated.wait()
        listener.stop(SHUTDOWN_GRACE_SECONDS)


def _run_worker(role_context: _RoleContext) -> None:
    import cv2

    from kneemetry.analyses import ANALYSES
    from kneemetry.analyses.base import Hints
    from kneemetry.concurrency.task_queue import TaskQueue
    from kneemetry.workers.active_models import ActiveModels
    from kneemetry.workers.measure_task import MeasurementWorker
    from kneemetry.workers.shadow_task import run_shadow_worker

    settings = role_context.context.settings
    models, task_queue = ActiveModels(role_context.context, threads=settings.threads), TaskQueue(settings)
    cv2.setNumThreads(settings.threads or -1)
    labels = sorted({models.get_bundle(analysis.bundle_name).label for analysis in ANALYSES.values()})
    log.info("Running %s on %s (the device is set to %s).", ", ".join(labels), models.device, settings.device)
    worker = MeasurementWorker(role_context.context, ANALYSES, models, Hints(conventions=settings))

    def measure_job(job_id: int) -> None:
        models.refresh_bundles()
        try:
            state = worker.measure_job(job_id)
        except DeviceError as error:
            log.error("%s The worker restarts.", error)
            signal.raise_signal(signal.SIGTERM)
            return
        if state is JobState.SENDING:
            task_queue.enqueue_task("send", job_id)
        if state:
            release_free_memory()

    with role_context.run_heartbeat(models.device), run_shadow_worker(role_context.context), worker.run_prefetch():
        task_queue.run_worker("measure", measure_job)


def _run_sender(role_context: _RoleContext) -> None:
    from kneemetry.concurrency.task_queue import TaskQueue
    from kneemetry.repositories import endpoints
    from kneemetry.workers.send_task import DeliveryWorker

    task_queue = TaskQueue(role_context.context.settings)
    if destinations := endpoints.get_destinations(role_context.context.database, role_context.context.settings):
        log.info("Sending results to %s.", ", ".join(str(destination.address) for destination in destinations.values()))
    else:
        log.warning("KNEEMETRY_DESTINATION is not set: results are stored and available through the API, but not sent.")
    with role_context.run_heartbeat():
        task_queue.run_worker("send", DeliveryWorker(role_context.context).send_results)


def _run_sweeper(role_context: _RoleContext) -> None:
    from kneemetry.analyses import ANALYSES
    from kneemetry.concurrency.task_queue import TaskQueue
    from kneemetry.services import retention
    from kneemetry.workers.backfill_task import POLL_SECONDS, BackfillWorker
    from kneemetry.workers.sweeper import RECONCILE_SECONDS, RETENTION_SECONDS, SWEEP_SECONDS, Sweeper

    task_queue = TaskQueue(role_context.context.settings)
    sweeper = Sweeper(role_context.context, task_queue)
    backfill_worker = BackfillWorker(role_context.context, ANALYSES, partial(task_queue.enqueue_task, "measure"))
    terminated = create_signal_event(signal.SIGTERM)
    log.info("%s", retention.describe_retention_policy(role_context.context))
    with (
        role_context.run_heartbeat(),
        run_periodically(SWEEP_SECONDS, sweeper.run_sweep),
        run_periodically(RECONCILE_SECONDS, sweeper.reconcile_deliveries),
        run_periodically(RETENTION_SECONDS, partial(retention.apply_retention, role_context.context)),
        run_periodically(POLL_SECONDS, backfill_worker.run_due_steps, wait=False),  # A retrieval can take minutes.
    ):
        terminated.wait()


def _run_web(role_context: _RoleContext) -> None:
    import uvicorn

    from kneemetry.config.tls import create_https_context
    from kneemetry.web.app import create_app
    from kneemetry.web.dependencies import get_api_token_path

    settings, tls_context = role_context.context.settings, create_https_context(role_context.context.settings)
    config = uvicorn.Config(
        create_app(role_context.context),
        log_config=None,
        access_log=False,  # Query strings can contain patient data.
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )
    address = f"{'https' if tls_context else 'http'}://{format_endpoint(settings.http_address, settings.http_port)}"
    token_location = "KNEEMETRY_API_TOKEN" if settings.api_token else get_api_token_path(settings)
    log.info("API at %s/docs; its token is in %s.", address, token_location)
    with role_context.run_heartbeat():
        uvicorn.Server(config).run([role_context.listening_socket])


_ENTRY_POINTS: dict[Role, Callable[[_RoleContext], None]] = {
    Role.LISTENER: _run_listener,
    Role.WORKER: _run_worker,
    Role.SENDER: _run_sender,
    Role.SWEEPER: _run_sweeper,
    Role.WEB: _run_web,
}
