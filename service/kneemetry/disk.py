"""Recognizes a full disk in the errors of the file system and of both databases."""

import errno

DISK_FULL = "The disk is full."
_SQLITE_FULL, _SQLITE_IOERR_SHMSIZE = 13, 4874  # The second: the write-ahead log's index cannot grow.
_POSTGRESQL_DISK_FULL = "53100"


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether a lack of disk space or quota caused `error` or an error in its `__cause__` chain."""
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(error, "sqlite_errorcode", None) in (_SQLITE_FULL, _SQLITE_IOERR_SHMSIZE)
        or getattr(error, "sqlstate", None) == _POSTGRESQL_DISK_FULL
        or is_disk_full(error.__cause__)
    )
