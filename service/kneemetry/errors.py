"""The exception hierarchy. The messages are shown to users."""


class KneemetryError(Exception):
    """The base class of all expected errors."""


class UnreadableError(KneemetryError):
    """A file or its pixel data cannot be read."""


class UnsuitableError(KneemetryError):
    """A series is readable, but does not meet the requirements of an analysis."""


class ModelError(KneemetryError):
    """A model bundle is missing, corrupt or cannot run on the requested device."""


class DeviceError(ModelError):
    """The GPU failed while it ran a network. CUDA may stay unusable until the process ends."""


class NotFoundError(KneemetryError):
    """The requested resource does not exist."""


class ConflictError(KneemetryError):
    """A request conflicts with the current state of a resource."""


class StaleRevisionError(ConflictError):
    """The revision that a review started from has been replaced."""

    def __init__(self, message: str, current_revision_id: int) -> None:
        super().__init__(message)
        self.current_revision_id = current_revision_id


class PeerError(KneemetryError):
    """A request to a remote system failed."""
