"""Parsing of one DICOM file in bounded memory. pydicom alone inflates and parses input of any size."""

import io
import zlib
from contextlib import suppress
from typing import IO, Any, BinaryIO, NamedTuple, cast

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_dataset, read_partial

from kneemetry.errors import UnreadableError
from kneemetry.imaging import header_cache, identifiers, limits

_SYNTAXES_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_PIXEL_DATA_TAG = 0x7FE00010
_PIXEL_DATA_TAGS = frozenset({0x7FE00008, 0x7FE00009, _PIXEL_DATA_TAG})
_FUNCTIONAL_GROUPS, _LAST_TAG = 0x5200, 0xFFFFFFFF
_ITEM_TAGS = (b"\xfe\xff\x00\xe0", b"\xff\xfe\xe0\x00")
_READ_COST, _ITEM_COST = 16, 128
"""The minimum bytes counted per read and per sequence item, because empty ones also use memory."""
_CHUNK_BYTES = 1 << 16
HEADER_PREFIX_BYTES = 192 * 1024
_PIXEL_LOCATION_KEY = "pixel_element"
_DEFLATED_UID = uid.DeflatedExplicitVRLittleEndian.encode()
_MAX_SAMPLE_BYTES = 4
_HEADER_TOO_LARGE = f"The header is too large: the limit is {limits.MAX_HEADER_BYTES // limits.MB} MB."


class _DeflatedError(Exception):
    """Raised when pydicom requests all bytes after the file meta information, as it does for a deflated dataset."""


class ElementLocation(NamedTuple):
    """The header fields of an element, and the byte offset of its value in the file."""

    tag: int
    vr: str | None
    length: int
    offset: int


class _LimitedReader:
    """A file wrapper that raises UnreadableError after `MAX_HEADER_BYTES`.

    With `bulk`, each read counts as `_READ_COST` bytes regardless of its size.
    """

    def __init__(self, file: IO[bytes], *, bulk: bool) -> None:
        self._file, self._bulk, self._remaining_bytes = file, bulk, limits.MAX_HEADER_BYTES
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            raise _DeflatedError
        data = self._file.read(min(size, limits.MAX_FILE_BYTES if self._bulk else self._remaining_bytes + 1))
        self._remaining_bytes -= (
            _READ_COST if self._bulk else max(len(data), _READ_COST) + _ITEM_COST * _count_item_tags(data)
        )
        if self._remaining_bytes < 0:
            raise UnreadableError(_HEADER_TOO_LARGE)
        return data


class _PixelDataFinder:
    """A `stop_when` callback that stops at the pixel data of `file`, and records its location."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.locations: list[ElementLocation] = []

    def __call__(self, tag: int, vr: str | None, length: int) -> bool:
        if int(tag) in _PIXEL_DATA_TAGS:
            self.locations.append(ElementLocation(int(tag), vr, length, self._file.tell()))
        return bool(self.locations)


def _count_item_tags(data: bytes) -> int:
    return data.count(_ITEM_TAGS[0]) + data.count(_ITEM_TAGS[1])


def read_header(file: IO[bytes], last_tag: int = _LAST_TAG) -> Dataset:
    """Read the elements up to `last_tag` or the pixel data, except bulk values such as an embedded document."""
    if last_tag == _LAST_TAG and (header := parse_header_prefix(file.read(HEADER_PREFIX_BYTES))):
        return header
    file.seek(0)
    return _read_limited_header(file, last_tag)


def parse_header_prefix(prefix: bytes) -> Dataset | None:
    """Parse a header from `prefix`, the first bytes of a file. Return None unless the pixel data starts in it.

    The input is already bounded, so `_LimitedReader`, which would double the parsing time, is not used.
    """
    stream = io.BytesIO(prefix)
    finder = _PixelDataFinder(stream)
    if _DEFLATED_UID not in prefix:
        with suppress(Exception):  # The caller falls back to `_read_limited_header`, which reports errors.
            header = header_cache.read_partial_cached(stream, finder)
            header.buffer, vars(header)[_PIXEL_LOCATION_KEY] = None, finder.locations[-1]
            identifiers.preserve_raw_values(header)
            return _ensure_transfer_syntax(header)
    return None


def _read_limited_header(file: IO[bytes], last_tag: int) -> Dataset:
    finder = _PixelDataFinder(file)
    header = _read_limited_dataset(
        file,
        0,
        stop_when=lambda tag, *fields: tag > last_tag or finder(tag, *fields),
        defer_size=limits.MAX_HEADER_BYTES,
    )
    if finder.locations and header.file_meta.TransferSyntaxUID != uid.DeflatedExplicitVRLittleEndian:
        vars(header)[_PIXEL_LOCATION_KEY] = finder.locations[-1]
    for tag, element in list(header.items()):
        if isinstance(element, RawDataElement) and element.value is None and element.length:
            if tag.group == _FUNCTIONAL_GROUPS:
                raise UnreadableError(_HEADER_TOO_LARGE)
            del header[tag]
    identifiers.preserve_raw_values(header)
    return header


def get_pixel_data_location(header: Dataset) -> ElementLocation | None:
    """Return the location of Pixel Data in the file of `header`, or None if it is absent or deflated."""
    location: ElementLocation | None = vars(header).get(_PIXEL_LOCATION_KEY)
    return location if location and location.tag == _PIXEL_DATA_TAG else None


def read_with_pixels(file: IO[bytes], header: Dataset) -> Dataset:
    """Return a dataset with the elements of `header` and the pixel data of `file`."""
    requested_tags = [*header.keys(), *_PIXEL_DATA_TAGS]
    return _read_limited_dataset(file, _MAX_SAMPLE_BYTES * limits.count_samples(header), specific_tags=requested_tags)


def copy_header(header: Dataset) -> Dataset:
    """Return a shallow copy of `header`. Adding elements to the copy does not modify `header`."""
    copy = Dataset(dict(header.items()))
    copy.file_meta = getattr(header, "file_meta", None)  # type: ignore[assignment]
    is_implicit_vr, is_little_endian = header.original_encoding
    copy.set_original_encoding(is_implicit_vr, is_little_endian, header.original_character_set)
    return copy


def _read_limited_dataset(file: IO[bytes], pixel_bytes: int, **options: Any) -> Dataset:
    def limit_reads(source: IO[bytes]) -> BinaryIO:
        return cast("BinaryIO", _LimitedReader(source, bulk=bool(pixel_bytes)))

    try:
        dataset: Dataset = read_partial(limit_reads(file), force=True, **options)
        dataset.buffer = None
    except _DeflatedError:
        body_offset = file.tell()
        file.seek(0)
        file_meta = read_partial(io.BytesIO(file.read(body_offset)), force=True).file_meta
        inflated = _inflate_prefix(file, limits.MAX_HEADER_BYTES + pixel_bytes)
        dataset = read_dataset(limit_reads(inflated), is_implicit_VR=False, is_little_endian=True, **options)
        dataset.file_meta = file_meta
    return _ensure_transfer_syntax(dataset)


def _ensure_transfer_syntax(dataset: Dataset) -> Dataset:
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit_vr, is_little_endian = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAXES_BY_ENCODING[bool(is_implicit_vr), bool(is_little_endian)]
    return dataset


def _inflate_prefix(file: IO[bytes], max_bytes: int) -> io.BytesIO:
    """Inflate a deflated dataset (PS3.5 A.5) until `max_bytes` bytes are produced or the stream ends."""
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while inflated.tell() < max_bytes and not inflater.eof:
        compressed = inflater.unconsumed_tail or file.read(_CHUNK_BYTES)
        if not inflated.write(inflater.decompress(compressed, _CHUNK_BYTES)) and not compressed:
            break
    inflated.seek(0)
    return inflated
