"""Storage of received images and encoded results. Paths consist of digests, never of text from a sender."""

import ctypes
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from kneemetry.config.settings import SettingsError

_BUFFER_BYTES, _FLUSH_BYTES = 64 << 10, 2 << 20
_SYNC_FILE_RANGE_WRITE = 2
_FSYNC_EXECUTOR = ThreadPoolExecutor(8, "flush")
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", lambda *_: None)  # Linux only.


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(directory: Path) -> Path:
    """Create `directory` and its parents with mode 0700, and fsync each parent so that they survive a power loss."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        _fsync_path(directory.parent)
    return directory


def make_data_subdirectory(data_dir: Path, name: str) -> Path:
    """Create and return `data_dir / name`. Raise `SettingsError` if that fails."""
    try:
        return make_directory(data_dir / name)
    except OSError as error:
        raise SettingsError(f"Cannot use {data_dir}: {error.strerror}. Check KNEEMETRY_DATA_DIR.") from None


def _get_study_directory(study_uid: str) -> str:
    digest = hashlib.sha256(study_uid.encode()).hexdigest()
    return f"studies/{digest[:2]}/{digest[2:32]}"


def _compute_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _get_file_name(digest: str) -> str:
    return f"{digest[:32]}.dcm"


def get_preview_path(image_path: Path) -> Path:
    """Return the path of the preview of the stored image `image_path`. Most images have none."""
    return image_path.with_suffix(".preview")


@dataclass(frozen=True)
class StagedFile:
    """A synced file at `path`, and the relative path `file` that it will have in the file store."""

    path: Path
    file: str


class FileStore:
    """Content-addressed files under `data_dir`. A `file` argument is a path relative to that directory."""

    def __init__(self, data_dir: Path, reserve_gb: float) -> None:
        self.root, self._reserve_bytes = data_dir, reserve_gb * 1e9
        self.incoming_directory = make_data_subdirectory(data_dir, "incoming")
        """For files that are being written. It is on the store's file system, so `commit_file` is a rename."""

    def get_path(self, file: str) -> Path:
        return self.root / file

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.incoming_directory).free

    def has_free_space(self) -> bool:
        """Return whether free space exceeds `reserve_gb`, which is reserved for the database and pending results."""
        return self.get_free_bytes() > self._reserve_bytes

    def stage_file(self, file: Path | PendingFile, study_uid: str) -> StagedFile:
        """Sync `file` to disk, and compute its path in the store from its digest and `study_uid`."""
        if isinstance(file, PendingFile):
            path, digest = file.path, file.wait_for_digest()
        else:
            _fsync_path(file)
            path, digest = file, _compute_digest(file)
        return StagedFile(path, f"{_get_study_directory(study_uid)}/{_get_file_name(digest)}")

    def commit_file(self, staged: StagedFile) -> None:
        """Move `staged` to its study's directory, and fsync the directory."""
        target = self.get_path(staged.file)
        directory = make_directory(target.parent)
        staged.path.replace(target)
        _fsync_path(directory)

    def write_file(self, content: bytes, study_uid: str) -> str:
        """Store `content` durably in the directory of `study_uid`, and return its relative path."""
        staged = self.stage_file(self._write_pending_file(content), study_uid)
        self.commit_file(staged)
        return staged.file

    def write_preview(self, image_path: Path, content: bytes) -> None:
        """Store `content` as the preview of the stored image `image_path`. `remove_file` removes it with the image."""
        pending_file = self._write_pending_file(content)
        try:
            pending_file.wait_for_digest()
            pending_file.path.replace(get_preview_path(image_path))
        finally:
            pending_file.discard()
        if not image_path.exists():  # The image was removed in the meantime.
            self.remove_file(str(image_path.relative_to(self.root)))

    def _write_pending_file(self, content: bytes) -> PendingFile:
        pending_file = PendingFile(self)
        pending_file.write(content)
        pending_file.finish_writing()
        return pending_file

    def is_intact(self, file: str) -> bool:
        """Return whether the digest of `file` matches its name. Corrupted pixel data often decodes without an error."""
        with suppress(OSError):
            return _get_file_name(_compute_digest(self.get_path(file))) == self.get_path(file).name
        return False

    def remove_file(self, file: str) -> None:
        """Remove `file` and its preview if they exist, and its directory if that becomes empty."""
        self.get_path(file).unlink(missing_ok=True)
        get_preview_path(self.get_path(file)).unlink(missing_ok=True)
        with suppress(OSError):  # The directory is not empty.
            self.get_path(file).parent.rmdir()

    def remove_study(self, study_uid: str, exclude: Collection[str] = ()) -> None:
        """Remove all files of `study_uid` except `exclude`, including replaced images and unrecorded results."""
        directory = _get_study_directory(study_uid)
        for file in {f"{directory}/{path.name}" for path in self.get_path(directory).glob("*")}.difference(exclude):
            self.remove_file(file)

    def remove_partial_files(self, idle_seconds: float) -> None:
        """Remove incoming files that have not been modified for `idle_seconds`, such as those of a killed process."""
        for path in self.incoming_directory.iterdir():
            with suppress(FileNotFoundError):
                if path.is_file() and time.time() - path.stat().st_mtime > idle_seconds:
                    path.unlink()


class PendingFile:
    """A file with mode 0600 in the incoming directory.

    It is hashed and flushed while it is written, which shortens the final fsync.
    """

    def __init__(self, file_store: FileStore) -> None:
        self.path, self._hash, self._unflushed_bytes = file_store.incoming_directory / uuid4().hex, hashlib.sha256(), 0
        self._file: BinaryIO | None = None
        self._fsync_future: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        """Append `data`, and start asynchronous writeback after every `_FLUSH_BYTES`."""
        if self._file is None:
            self._file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", _BUFFER_BYTES)
        self._file.write(data)
        self._hash.update(data)
        self._unflushed_bytes += len(data)
        if self._unflushed_bytes >= _FLUSH_BYTES:
            self._file.flush()
            _sync_file_range(self._file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)
            self._unflushed_bytes = 0

    def finish_writing(self) -> None:
        """Flush the file so that it can be read, and fsync it in another thread while the caller parses its header."""
        assert self._file
        self._file.flush()
        started = threading.Event()
        self._fsync_future = _FSYNC_EXECUTOR.submit(_sync_and_close, self._file, started)
        started.wait()  # Otherwise the thread would not get the GIL until the caller has parsed the header.

    def wait_for_digest(self) -> str:
        """Wait for the fsync and return the SHA-256 digest.

        Raise any error of the fsync: a network file system may report a failed write only then.
        """
        assert self._fsync_future
        self._fsync_future.result()
        return self._hash.hexdigest()

    def discard(self) -> None:
        """Close and remove the file, unless `FileStore.commit_file` has moved it."""
        if self._fsync_future and not self._fsync_future.done():
            wait([self._fsync_future])
        if self._file:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):  # If this fails, the sweeper removes the file.
                self.path.unlink()


def _sync_and_close(file: BinaryIO, started: threading.Event) -> None:
    started.set()
    with file:
        os.fsync(file.fileno())
