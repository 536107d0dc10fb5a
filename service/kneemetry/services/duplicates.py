"""Detection of images that were received again with the same content, even if an archive has re-encoded them."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import DataElement, Dataset
from pydicom.tag import Tag

from kneemetry.db.file_store import FileStore
from kneemetry.errors import UnreadableError
from kneemetry.imaging import Frame, Series, read_studies
from kneemetry.measurements.report import SkippedInput
from kneemetry.repositories.leases import JobClaim

_CORRUPT_COPY_REASON = "A second copy arrived damaged. The first is used."
# Patient, acquisition, geometry, pixel description, display, and the functional groups of enhanced images.
_COMPARED_GROUPS = (0x0010, 0x0018, 0x0020, 0x0028, 0x2050, 0x5200)
_COMPARED_TAGS = {
    Tag(keyword) for keyword in ("ImageType", "Modality", "StudyDate", "StudyDescription", "SeriesDescription")
}
# Archives add or change these attributes.
_IGNORED_KEYWORD_PREFIXES = (
    "LossyImageCompression",
    "NumberOfStudyRelated",
    "NumberOfSeriesRelated",
    "PlanarConfiguration",
)


class _Image(NamedTuple):
    series: Series
    pixel_digests: list[bytes]


def resolve_duplicates(file_store: FileStore, claim: JobClaim) -> tuple[JobClaim, list[SkippedInput]]:
    """Return `claim` with the previous file for each image whose new copy is equivalent or corrupt.

    The second return value lists the corrupt copies.
    """
    inputs, corrupt_copies = dict(claim.inputs), []
    for uid, file in claim.inputs.items():
        previous_file = claim.previous_inputs.get(uid, claim.original_inputs[uid])
        if previous_file == file or not (previous_image := _read_image(file_store.get_path(previous_file))):
            continue
        new_image = _read_image(file_store.get_path(file))
        if new_image is None:
            label = previous_image.series.format_frame_label(previous_image.series.frames[0])
            corrupt_copies.append(SkippedInput(source=label, reason=_CORRUPT_COPY_REASON))
        if new_image is None or _is_same_image(previous_image, new_image):
            inputs[uid] = previous_file
    return replace(claim, inputs=inputs), corrupt_copies


def _read_image(path: Path) -> _Image | None:
    studies, _ = read_studies([path])
    with suppress(UnreadableError):
        if studies and (series := studies[0].series[0]).frames:
            return _Image(series, list(map(_compute_pixel_digest, series.frames)))
    return None


def _compute_pixel_digest(frame: Frame) -> bytes:
    """Return a digest of the stored values, so that only one of two large images is in memory at a time."""
    digest = hashlib.sha256()
    for band in frame.iter_row_bands(0, frame.rows):
        digest.update(band.astype(np.int32).tobytes())
    return digest.digest()


def _is_same_image(first: _Image, second: _Image) -> bool:
    with suppress(Exception):  # A malformed attribute raises when it is first read. The image then counts as new.
        first_attributes, second_attributes = (
            _get_compared_attributes(image.series.header) for image in (first, second)
        )
        return first_attributes == second_attributes and first.pixel_digests == second.pixel_digests
    return False


def _get_compared_attributes(header: Dataset) -> dict[str, Any]:
    """Return the attributes of `header` that can affect a result."""
    return _convert_elements(
        header[tag] for tag in sorted(header.keys()) if tag.group in _COMPARED_GROUPS or tag in _COMPARED_TAGS
    )


def _convert_elements(elements: Iterable[DataElement]) -> dict[str, Any]:
    return {
        element.keyword: [_convert_elements(item) for item in element.value] if element.VR == "SQ" else element.value
        for element in elements
        if element.keyword and not element.is_empty and not element.keyword.startswith(_IGNORED_KEYWORD_PREFIXES)
    }
