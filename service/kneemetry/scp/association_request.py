"""Repairs the text fields of an A-ASSOCIATE-RQ PDU (PS3.8 9.3.2), for which pynetdicom would abort the association."""

import re
import struct
from collections.abc import Iterator

_AE_TITLES = (slice(10, 26), slice(26, 42))
_ITEMS_OFFSET = 74
_ITEM_HEADER = struct.Struct(">BxH")
_USER_INFORMATION, _VERSION_NAME = 0x50, 0x55
_MAX_TEXT_LENGTH = 16


def normalize_text_fields(pdu: bytes) -> bytes:
    """Return `pdu` with valid text in both AE titles and the implementation version name. All lengths are kept."""
    normalized = bytearray(pdu)
    version_names = [
        field
        for user_information in _find_items(pdu, slice(_ITEMS_OFFSET, len(pdu)), _USER_INFORMATION)
        for field in _find_items(pdu, user_information, _VERSION_NAME)
    ]
    for field in (*_AE_TITLES, *version_names):
        if value := pdu[field]:
            normalized[field] = _normalize_text(value)
    return bytes(normalized)


def _normalize_text(value: bytes) -> bytes:
    """Return the text of `value` before the first NUL, padded with spaces.

    `?` replaces a forbidden character or a blank value.
    """
    text = re.sub(rb"[^ -~]|\\", b"?", value.partition(b"\0")[0].strip(b" "))
    return (text or b"?")[:_MAX_TEXT_LENGTH].ljust(len(value))


def _find_items(pdu: bytes, extent: slice, item_type: int) -> Iterator[slice]:
    """Yield the slice of the value field of each item of `item_type` within `extent`."""
    offset = extent.start
    while offset + _ITEM_HEADER.size <= min(extent.stop, len(pdu)):
        actual_type, length = _ITEM_HEADER.unpack_from(pdu, offset)
        start = offset + _ITEM_HEADER.size
        offset = start + length
        if actual_type == item_type:
            yield slice(start, offset)
