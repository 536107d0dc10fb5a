"""The types that the DIMSE and DICOMweb clients for searching and retrieving share."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from pydicom import Dataset

from kneemetry.errors import PeerError

MAX_MATCHES = 5_000
RETRIEVE_TIMEOUT_SECONDS = 600


class QueryFailedError(PeerError):
    """The PACS refused a query."""


class PeerUnavailableError(PeerError):
    """The PACS cannot serve any request, so the requested study is not the cause."""

    def __init__(self, message: str, retry_after: timedelta = timedelta()) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ObjectTooLargeError(PeerError):
    """The PACS sent an object above the size limit. This ends the retrieval, because the object may be endless."""

    def __init__(self, limit_mb: int) -> None:
        super().__init__(f"The PACS sent an object that is larger than the limit of {limit_mb} MB.")


@dataclass(frozen=True)
class Matches:
    """The responses to a query."""

    responses: list[Dataset]
    truncation_reason: str | None = None
    """Why there may be more matches, if the PACS has indicated that."""


@dataclass(frozen=True)
class RetrievedStudy:
    """The numbers of objects of one study that the PACS sent and failed to send."""

    study_uid: str
    sent: int
    failed: int


@dataclass(frozen=True)
class RetrieveTarget:
    """A study, or one of its series."""

    study_uid: str
    series_uid: str | None = None
    instance_count: int = 0
    """The number of instances that the PACS has stated, or 0."""


class ObjectSink(Protocol):
    """Receives DICOM files, one after another."""

    def write_chunk(self, chunk: bytes) -> None:
        """Append `chunk` to the current file."""

    def finish_object(self) -> bool:
        """End the current file, and return whether it is stored."""
