"""Classification and storage of one received file."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from pydicom import Dataset
from pydicom.uid import UID, SecondaryCaptureImageStorage

from kneemetry.analyses.base import Analysis
from kneemetry.analyses.run import route_series
from kneemetry.context import AppContext
from kneemetry.db.database import Database
from kneemetry.db.file_store import PendingFile
from kneemetry.db.study_tables import Retraction
from kneemetry.imaging import Series, is_own_result, parsing, read_studies, tags
from kneemetry.imaging.rejections import read_rejected_instances
from kneemetry.imaging.study_reader import read_series_from_prefix
from kneemetry.repositories import instances, retractions

log = logging.getLogger(__name__)

_STUDY_INSTANCE_UID = 0x0020000D


class IngestResult(NamedTuple):
    discard_reason: str | None = None
    """Why the file was not added to a series."""
    is_readable: bool = True


def ingest_file(
    context: AppContext,
    analyses: Mapping[str, Analysis],
    source: instances.InstanceSource,
    file: Path | PendingFile,
    uid: str,
    first_bytes: bytes = b"",
) -> IngestResult:
    """Store `file`, which is in the incoming directory of the file store, or record why it is discarded.

    `first_bytes` is the start of the file, if it is in memory, and avoids reading the header from disk.
    """
    path = file.path if isinstance(file, PendingFile) else file
    image = read_series_from_prefix(path, first_bytes)
    if image is None:
        studies, skipped = read_studies([path])
        if not studies:
            reason = skipped[0].reason if skipped else "Not an image."
            with path.open("rb") as stream:
                header = read_partial_header(stream)
            instances.record_discard(context.database, context.file_store, source, uid, reason, header, file)
            return IngestResult(reason, is_readable=False)
        image = studies[0].series[0]
    return ingest_parsed_file(context, analyses, source, file, uid, image)


def ingest_parsed_file(
    context: AppContext,
    analyses: Mapping[str, Analysis],
    source: instances.InstanceSource,
    file: Path | PendingFile,
    uid: str,
    image: Series,
) -> IngestResult:
    """Like `ingest_file`, for a readable `file` whose content is `image`."""
    database, file_store = context.database, context.file_store
    if _is_returned_result(database, image.header):
        reason = "One of kneemetry's own results, routed back."
    elif rejected := read_rejected_instances(image.header):
        for study_uid, instance_uids in rejected.items():
            retractions.retract_instances(
                database, context.settings, source.association_id, study_uid, instance_uids, Retraction.REJECTED
            )
        reason = "A rejection note. The images that it lists are not used."
    elif not image.frames and "Image" not in (sop_class_name := UID(tags.get_text(image.header, "SOPClassUID")).name):
        reason = f"Not an image: {sop_class_name}."
    else:
        received_image = instances.ReceivedImage(file, image, *_route_image(image, analyses))
        instances.store_image(database, context.settings, file_store, source, received_image)
        return IngestResult()
    instances.record_discard(database, file_store, source, uid, reason, image.header)
    return IngestResult(reason)


def _is_returned_result(database: Database, header: Dataset) -> bool:
    """Return whether `header` belongs to a result that kneemetry sent.

    Secondary captures are also looked up by UID, because an archive may rewrite the equipment attributes of a key
    image, which would then be routed as a radiograph.
    """
    is_capture = tags.get_text(header, "SOPClassUID") == SecondaryCaptureImageStorage
    return is_own_result(header) or (
        is_capture and instances.is_own_result(database, tags.get_text(header, "SOPInstanceUID"))
    )


def _route_image(image: Series, analyses: Mapping[str, Analysis]) -> tuple[tuple[str, ...], str | None]:
    try:
        routing = route_series(image, analyses)
    except Exception:
        log.exception("Could not route an image.")
        return (), "The header cannot be interpreted."
    return routing.analyses, routing.reason


def read_partial_header(stream: IO[bytes]) -> Dataset:
    """Return the header in `stream` up to its Study Instance UID, or an empty dataset if that part is unreadable."""
    with suppress(Exception):
        return parsing.read_header(stream, last_tag=_STUDY_INSTANCE_UID)
    return Dataset()
