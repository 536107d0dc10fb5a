"""The supervisor, which starts, restarts and stops the process of each role."""

import logging
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from sqlalchemy.exc import SQLAlchemyError

from kneemetry.concurrency.periodic import run_periodically
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.migration import upgrade_schema
from kneemetry.errors import KneemetryError
from kneemetry.repositories import heartbeats, leases
from kneemetry.runtime import entry_points, sockets

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_MAX_RESTART_DELAY_SECONDS = 30
_SPAWN_CONTEXT = multiprocessing.get_context("spawn")


class StartError(KneemetryError):
    """A role could not start."""


class _ChildProcess:
    def __init__(
        self,
        role: Role,
        context: AppContext,
        log_level: int,
        server_socket: socket.socket | None,
        failure_count: int = 0,
    ) -> None:
        self.role, self._context, self._log_level, self._server_socket = role, context, log_level, server_socket
        self._failure_count = failure_count
        """The number of consecutive failures to start. It determines the restart delay."""
        self._ready = False
        self._exited_at: float | None = None
        self._pipe, child_pipe = _SPAWN_CONTEXT.Pipe(duplex=False)
        self.process = _SPAWN_CONTEXT.Process(
            target=entry_points.run_role, args=(role, context.settings, log_level, child_pipe, server_socket), name=role
        )
        self.process.start()
        child_pipe.close()

    def is_ready(self, timeout_seconds: float = 0) -> bool:
        """Return whether the process is ready, waiting up to `timeout_seconds`.

        Raises `StartError` if the process failed to start.
        """
        if not self._ready and self._pipe.poll(timeout_seconds):
            error_message = f"The {self.role} exited during startup; see the log above."
            with suppress(EOFError):
                error_message = self._pipe.recv()
            if error_message:
                raise StartError(error_message)
            self._ready = True
        return self._ready

    def restart_if_exited(self) -> _ChildProcess:
        """Return a new child if this process has exited and its restart delay has passed, and otherwise `self`."""
        if self.process.is_alive():
            return self
        if self._exited_at is None:
            self._record_exit()
        elif time.monotonic() - self._exited_at >= min(2**self._failure_count - 1, _MAX_RESTART_DELAY_SECONDS):
            return _ChildProcess(self.role, self._context, self._log_level, self._server_socket, self._failure_count)
        return self

    def _record_exit(self) -> None:
        self._exited_at = time.monotonic()
        try:
            self._failure_count = 0 if self.is_ready() else self._failure_count + 1
        except StartError as error:
            self._failure_count += 1
            log.error("%s", error)
        log.error("The %s exited with status %s, and will be restarted.", self.role, self.process.exitcode)
        self.deregister_process(crashed=True)

    def deregister_process(self, *, crashed: bool) -> None:
        """Release the leases and remove the heartbeat of the exited process."""
        with suppress(SQLAlchemyError):  # The heartbeat and the leases then expire.
            leases.release_process_leases(self._context.database, self.process.pid or 0, crashed=crashed)
            heartbeats.remove_heartbeat(self._context.database, self.process.pid or 0)


@contextmanager
def run_roles(
    settings: Settings, roles: Collection[Role], stop_event: threading.Event, log_level: int
) -> Iterator[None]:
    """Run one process for each of `roles` until the block ends.

    The block starts when all processes are ready or `stop_event` is set. Raises `StartError` if a role cannot start.
    """
    os.umask(0o077)
    children: list[_ChildProcess] = []
    with ExitStack() as stack:
        stack.callback(_stop_children, children)
        # Bind first: if a previous version still holds the ports, the schema must not be upgraded.
        listening_sockets = {
            role: stack.enter_context(sockets.open_listening_socket(settings, role))
            for role in sockets.LISTENING_ROLES
            if role in roles
        }
        context = AppContext(settings)
        upgrade_schema(context.database)
        # The web role starts last, so that on one machine /healthz responds only when all other roles are ready.
        for stage in ([role for role in roles if role is not Role.WEB], [role for role in roles if role is Role.WEB]):
            if not stop_event.is_set():
                children += [_ChildProcess(role, context, log_level, listening_sockets.get(role)) for role in stage]
                _wait_until_ready(children, stop_event)
        with run_periodically(_POLL_SECONDS, lambda: _restart_children(children, stop_event)):
            yield


def _wait_until_ready(children: list[_ChildProcess], stop_event: threading.Event) -> None:
    for child in children:
        while not stop_event.is_set() and not child.is_ready(_POLL_SECONDS):
            pass


def _restart_children(children: list[_ChildProcess], stop_event: threading.Event) -> None:
    for index, child in enumerate(children):
        if not stop_event.is_set():
            children[index] = child.restart_if_exited()


def _stop_children(children: list[_ChildProcess]) -> None:
    """Send SIGTERM to `children`, and SIGKILL after the grace period. Interrupted jobs are queued again."""
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + 2 * entry_points.SHUTDOWN_GRACE_SECONDS
    for child in children:
        child.process.join(max(deadline - time.monotonic(), 0))
        child.process.kill()
        child.process.join()
        child.deregister_process(crashed=False)
