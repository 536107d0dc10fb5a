"""Header parsing that reuses the elements of the previous header.

Consecutive images of a series have mostly identical elements, and comparing bytes is faster than parsing them.
"""

import io
import threading
from collections.abc import Callable
from typing import cast

from pydicom import DataElement, Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator, read_partial
from pydicom.tag import BaseTag, Tag

from kneemetry.adapters import pydicom_internals

_SOP_CLASS_TAG = Tag("SOPClassUID")
"""After this element, pydicom has determined the encoding and the character set."""


class _PreviousHeader(threading.local):
    """The last header that this thread read. `elements` maps a tag to the bytes and parsed form of the next element."""

    encoding = (False, False)
    elements: dict[int, tuple[bytes, RawDataElement]] = {}  # noqa: RUF012  The dict is never mutated.


_previous_header = _PreviousHeader()


def read_partial_cached(stream: io.BytesIO, stop_when: Callable[[BaseTag, str | None, int], bool]) -> Dataset:
    """Read `stream` like pydicom's `read_partial`, but raise if tags are out of order or SOP Class UID is absent.

    `stop_when` is not called for cached elements. Only immutable raw elements are shared between headers.
    """
    header, data = read_partial(stream, lambda tag, *_: tag > _SOP_CLASS_TAG, force=True), stream.getvalue()
    sop_class_element = cast("RawDataElement | None", header.get_item(_SOP_CLASS_TAG, keep_deferred=True))
    if sop_class_element is None:
        raise ValueError("The header has no SOP Class UID.")
    encoding = sop_class_element.is_implicit_VR, sop_class_element.is_little_endian
    parser = data_element_generator(stream, *encoding, stop_when, encoding=header.original_character_set)
    old_cache = _previous_header.elements if _previous_header.encoding == encoding else {}
    new_cache: dict[int, tuple[bytes, RawDataElement]] = {}
    elements: dict[BaseTag, DataElement | RawDataElement] = {}
    offset, previous_tag = stream.tell(), int(_SOP_CLASS_TAG)
    while True:
        if (cached := old_cache.get(previous_tag)) and data.startswith(cached[0], offset):
            encoded, element = new_cache[previous_tag] = cached
        else:
            stream.seek(offset)
            if (parsed := next(parser, None)) is None:
                break
            if parsed.tag <= previous_tag:
                raise ValueError(f"The elements are out of order: {parsed.tag} follows {Tag(previous_tag)}.")
            encoded, element = data[offset : stream.tell()], cast("RawDataElement", parsed)
            if isinstance(parsed, RawDataElement):
                new_cache[previous_tag] = encoded, parsed
        elements[element.tag], offset, previous_tag = element, offset + len(encoded), int(element.tag)
    if offset < len(data):  # At the end of the data, the last element may be truncated.
        _previous_header.encoding, _previous_header.elements = encoding, new_cache
    return pydicom_internals.add_elements(header, elements)
