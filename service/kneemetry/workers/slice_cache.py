"""Parsed and decoded slices, which a worker prepares while a study arrives and shares between the study's jobs."""

import threading
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

from cachetools import TTLCache
from sqlalchemy.exc import SQLAlchemyError

from kneemetry.context import AppContext
from kneemetry.errors import UnreadableError
from kneemetry.heap import release_free_memory
from kneemetry.imaging import tags
from kneemetry.imaging.study_reader import ParsedInstance, ParsedItem, group_items, read_items
from kneemetry.measurements import is_stack_modality
from kneemetry.repositories.receiving import list_receiving_slices

PREFETCH_SECONDS = 0.1
_MAX_SLICE_COUNT, _TTL_SECONDS = 400, 120


class SliceCache:
    """Recently read single-frame slices. `imaging.frame.PIXEL_CACHE` limits the memory of their pixels."""

    def __init__(self) -> None:
        self._items: TTLCache[tuple[Path, int, int], list[ParsedItem]] = TTLCache(_MAX_SLICE_COUNT, _TTL_SECONDS)
        self._lock = threading.Lock()
        self._prefetched_files: set[str] = set()

    def read_items(self, path: Path) -> Iterable[ParsedItem]:
        """Return the content of the file `path`. A file that has been written again, as by a resend, is read again."""
        try:
            status = path.stat()
        except OSError:
            return read_items(path)
        key = path, status.st_ino, status.st_mtime_ns
        with self._lock:
            items = self._items.get(key) or list(read_items(path))
            if all(map(_is_slice, items)):
                self._items[key] = items
        return items

    def retain_directories(self, directories: Container[Path]) -> None:
        """Release the slices outside `directories`, so that other studies do not add to the peak memory of a job."""
        with self._lock:
            other_keys = [key for key in self._items if key[0].parent not in directories]
            for key in other_keys:
                self._items.pop(key, None)
        if other_keys:
            release_free_memory()

    def prefetch_slices(self, context: AppContext, is_idle: Callable[[], bool]) -> None:
        """Decode the new slices of the receiving jobs for as long as `is_idle` returns true."""
        with self._lock:
            self._items.expire()
        if not is_idle():
            return
        with suppress(SQLAlchemyError):  # The heartbeat logs a database outage.
            files = list_receiving_slices(context.database, _MAX_SLICE_COUNT)
            self._prefetched_files.intersection_update(files)
            for file in files:
                if file not in self._prefetched_files and is_idle():
                    self._prefetched_files.add(file)
                    self._decode_slice(context.file_store.get_path(file))

    def _decode_slice(self, path: Path) -> None:
        studies, _ = group_items(list(filter(_is_slice, self.read_items(path))))
        for study in studies:
            with suppress(UnreadableError):  # The job reports the error.
                _ = study.series[0].frames[0].stored_pixels


def _is_slice(item: ParsedItem) -> bool:
    return (
        isinstance(item, ParsedInstance)
        and len(item.frames) == 1
        and is_stack_modality(tags.get_term(item.header, "Modality"))
    )
