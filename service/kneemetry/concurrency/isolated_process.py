"""A child process for unverified models, so that a crash or excessive resource use affects no other work."""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, cast

from kneemetry.errors import KneemetryError, ModelError

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")
_CPU_LIMIT_SECONDS = 600
_LOWEST_PRIORITY = 19


class IsolatedProcess:
    """A child process that runs functions on request.

    With `idle_priority`, it gets only CPU time that no other process needs. It can then be suspended indefinitely, so
    it must never lock the database.
    """

    def __init__(self, *, idle_priority: bool) -> None:
        self._pipe, child_pipe = _SPAWN_CONTEXT.Pipe()
        self._process = _SPAWN_CONTEXT.Process(target=_serve_calls, args=(child_pipe,), name="isolated", daemon=True)
        self._process.start()
        child_pipe.close()
        _lower_priority(self._process.pid or 0, idle_priority=idle_priority)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._process.join()
        self._pipe.close()

    def kill(self) -> None:
        """Send SIGKILL to the process. A call in progress then raises `ModelError`."""
        self._process.kill()

    def call_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`, computed in the child process within `_CPU_LIMIT_SECONDS` of CPU time.

        Raises `ModelError` if `function` raises an error or the process exits.
        """
        try:
            self._pipe.send((function, arguments))
            error_message, result = self._pipe.recv()
        except EOFError, OSError:
            raise ModelError("The model crashed, or ran out of memory or time.") from None
        if error_message:
            raise ModelError(error_message)
        return cast("T", result)


def _lower_priority(pid: int, *, idle_priority: bool) -> None:
    with suppress(OSError):  # The Linux OOM killer selects this process first.
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
    if idle_priority:
        os.setpriority(os.PRIO_PROCESS, pid, _LOWEST_PRIORITY)
        if sys.platform == "linux":
            with suppress(OSError):
                os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def _serve_calls(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # pydicom's warnings can contain header values.
    with suppress(EOFError, OSError):
        while True:
            function, arguments = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, _CPU_LIMIT_SECONDS)
            pipe.send(_try_call(function, arguments))


def _try_call(function: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[str | None, Any]:
    try:
        return None, function(*arguments)
    except KneemetryError as error:
        return str(error), None
    except Exception as error:  # noqa: BLE001  The error message can contain header values.
        return f"Unexpected error: {type(error).__name__}.", None
