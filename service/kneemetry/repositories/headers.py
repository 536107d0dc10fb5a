"""Reads DICOM headers of stored files. It is separate so that `file_store`, used by every role, needs no pydicom."""

from pydicom import Dataset

from kneemetry.db.file_store import FileStore
from kneemetry.imaging import parsing


def read_header(file_store: FileStore, file: str) -> Dataset:
    """Return the DICOM header of the stored `file`."""
    with file_store.get_path(file).open("rb") as stream:
        return parsing.read_header(stream)
