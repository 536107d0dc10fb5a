"""Release of free heap memory."""

import ctypes

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)  # Only glibc has it.


def release_free_memory() -> None:
    """Return free heap memory to the operating system, so that it does not add to the next peak."""
    _trim_heap(0)
