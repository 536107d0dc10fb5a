"""Every use of kombu's private names: a filesystem transport that writes messages atomically."""

import json
import logging
import time
from pathlib import Path
from queue import Empty
from typing import Any
from uuid import uuid4

from kombu.transport import filesystem

log = logging.getLogger(__name__)


class AtomicFileChannel(filesystem.Channel):
    """A channel that never exposes a partly written message.

    kombu writes a message under its final name, so a consumer can read and delete the file while it is still empty.
    """

    def _put(self, queue: str, payload: Any, **kwargs: Any) -> None:  # type: ignore[override]
        temporary_path = Path(self.data_folder_out, f"{time.time_ns()}_{uuid4()}.tmp")
        temporary_path.write_text(json.dumps(payload), encoding="utf-8")
        temporary_path.rename(temporary_path.with_suffix(f".{queue}.msg"))

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        """Return the oldest message of `queue`.

        A power failure can leave an empty message file, whose decoding error would stop the Celery worker. The error is
        logged instead, and the sweeper enqueues the job again.
        """
        try:
            return super()._get(queue)
        except ValueError as error:
            log.warning("Removed a message that is not valid JSON from the queue %s: %s", queue, error)
            raise Empty from error


class AtomicFileTransport(filesystem.Transport):
    """kombu's filesystem transport with `AtomicFileChannel`."""

    Channel = AtomicFileChannel
