"""Logging without patient data.

Log lines identify jobs by ID. Failure reasons can contain header values, so they are stored only in the database.
"""

import copy
import json
import logging
import math
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from cachetools import LRUCache

from kneemetry.disk import DISK_FULL, is_disk_full

log = logging.getLogger(__name__)

_current_job_id: ContextVar[int | None] = ContextVar("job", default=None)
REPEAT_INTERVAL_SECONDS = 60
_MAX_TRACKED_MESSAGES = 1024


class RepeatFilter(logging.Filter):
    """Passes each distinct warning or error once in `REPEAT_INTERVAL_SECONDS`, with a count of the repeats it dropped.

    Every error that a full disk causes counts as one message, without a traceback.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._history: LRUCache[object, tuple[float, int]] = LRUCache(_MAX_TRACKED_MESSAGES)
        """For each message: the time when it was last logged, and the number of repeats dropped since then."""

    def filter(self, record: logging.LogRecord) -> bool | logging.LogRecord:
        if record.levelno < logging.WARNING:
            return True
        record, error = copy.copy(record), record.exc_info[1] if record.exc_info else None
        if is_disk_full(error):
            record.msg, record.args, record.exc_info = f"{DISK_FULL} Work resumes when there is free space.", (), None
            error = None
        message = record.getMessage()
        key = message, type(error), _current_job_id.get() if error else None
        with self._lock:
            logged_at, repeat_count = self._history.get(key, (-math.inf, 0))
            is_due = not 0 <= record.created - logged_at < REPEAT_INTERVAL_SECONDS
            self._history[key] = (record.created, 0) if is_due else (logged_at, repeat_count + 1)
        if is_due and repeat_count:
            record.msg, record.args = f"{message} (Repeats not logged: {repeat_count}.)", ()
        return is_due and record


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # Another handler may have cached the full text.
        return super().format(record)

    def formatException(self, ei: Any) -> str:
        """Return the traceback and the error type.

        The error message is omitted, because it can contain patient data.
        """
        error_type, _, trace = ei
        return f"{''.join(traceback.format_tb(trace))}{getattr(error_type, '__name__', '')}"


class _JsonFormatter(_RedactingFormatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "job": _current_job_id.get(),
            "message": record.getMessage(),
            "error": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


@contextmanager
def bind_job_id(job_id: int) -> Iterator[None]:
    """Associate the log records within the block with `job_id`."""
    token = _current_job_id.set(job_id)
    try:
        yield
    finally:
        _current_job_id.reset(token)


def configure_logging(role: str, level: int, *, as_json: bool = False) -> None:
    """Send the logs of the process `role` to standard error, as text or, with `as_json`, as JSON lines.

    `level` applies to kneemetry's loggers. Python warnings and the logs of the DICOM libraries are disabled.
    """
    handler, text_formatter = (
        logging.StreamHandler(),
        _RedactingFormatter(f"%(asctime)s %(levelname)-7s {role}: %(message)s"),
    )
    handler.setFormatter(_JsonFormatter(role) if as_json else text_formatter)
    handler.addFilter(RepeatFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kneemetry").setLevel(level)
    # These libraries include attribute values in their logs and warnings.
    for library in ("pydicom", "pynetdicom", "highdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    warnings.simplefilter("ignore")
    sys.excepthook = lambda *error: log.error("Stopped by an error.", exc_info=error)
    threading.excepthook = lambda hook_arguments: log.error(
        "A thread was stopped by an error.", exc_info=hook_arguments.exc_value
    )
