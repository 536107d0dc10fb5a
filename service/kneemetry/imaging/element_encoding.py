"""Encoding of data elements in Explicit VR Little Endian (PS3.5 7.1.2), without the cost of pydicom's objects."""

import struct
from collections.abc import Iterable
from functools import cache

from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

_SHORT_LENGTH, _LONG_LENGTH = struct.Struct("<H"), struct.Struct("<2xL")
_ITEM_HEADER = struct.Struct("<HHL")


def encode_element(keyword: str, value: bytes) -> bytes:
    """Encode the element `keyword`, with `value` padded to an even length."""
    prefix, length_format, padding = _get_element_layout(keyword)
    value += padding * (len(value) % 2)
    return prefix + length_format.pack(len(value)) + value


def encode_sequence(keyword: str, items: Iterable[bytes]) -> bytes:
    """Encode the sequence `keyword`. Each of `items` is a concatenation of encoded elements in tag order."""
    return encode_element(keyword, _encode_items(items))


def build_raw_sequence(keyword: str, items: Iterable[bytes]) -> RawDataElement:
    """Return the sequence `keyword` as a raw element, which a dataset parses only on access."""
    value = _encode_items(items)
    return RawDataElement(Tag(keyword), "SQ", len(value), value, 0, is_implicit_VR=False, is_little_endian=True)


def _encode_items(items: Iterable[bytes]) -> bytes:
    return b"".join(_ITEM_HEADER.pack(0xFFFE, 0xE000, len(item)) + item for item in items)


@cache
def _get_element_layout(keyword: str) -> tuple[bytes, struct.Struct, bytes]:
    """Return the encoded tag and VR, the format of the length field and the padding byte of `keyword`."""
    tag, vr = Tag(keyword), dictionary_VR(keyword)
    prefix = struct.pack("<HH", tag.group, tag.element) + vr.encode()
    return prefix, _LONG_LENGTH if vr in EXPLICIT_VR_LENGTH_32 else _SHORT_LENGTH, b"\0" if vr in ("UI", "OB") else b" "
