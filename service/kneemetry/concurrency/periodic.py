"""Periodic actions in background threads."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kneemetry.db.database import Database

log = logging.getLogger(__name__)


def get_renewal_seconds(database: Database) -> float:
    """Return the interval between renewals of a lease or a heartbeat: one sixth of the lease duration."""
    return database.lease_duration.total_seconds() / 6


@contextmanager
def run_periodically(interval_seconds: float, action: Callable[[], None], *, wait: bool = True) -> Iterator[None]:
    """Call `action` in a thread every `interval_seconds` until the block ends.

    An error is logged and does not stop the thread, because its cause, such as a database outage, can be transient.
    With `wait`, the end of the block waits for a call that is in progress.
    """
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                action()
            except Exception:
                log.exception("A periodic task failed, and will run again in %g s.", interval_seconds)

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        if wait:
            thread.join()
