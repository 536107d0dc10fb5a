"""Sequence items that highdicom builds once and that are then reused as bytes, with different values.

A report has thousands of attributes. Building and writing them as pydicom objects takes longer than measuring the
study.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag

from kneemetry.imaging import element_encoding
from kneemetry.reports import common_attributes
from kneemetry.reports.common_attributes import CharacterSet


class ItemTemplate:
    """A sequence item with pre-encoded elements. The text in the template item must be ASCII."""

    def __init__(self, item: Dataset) -> None:
        self._elements = {int(element.tag): encode_item(Dataset({element.tag: element})) for element in item}

    def render_item(self, **values: bytes | list[bytes]) -> bytes:
        """Return the encoded item with `values` set by DICOM keyword.

        A list contains the encoded items of a sequence.
        """
        elements = self._elements | {
            _get_tag(keyword): element_encoding.encode_sequence(keyword, value)
            if isinstance(value, list)
            else element_encoding.encode_element(keyword, value)
            for keyword, value in values.items()
        }
        return b"".join(elements[tag] for tag in sorted(elements))


@cache
def _get_tag(keyword: str) -> int:
    return int(Tag(keyword))


def encode_item(item: Dataset, character_set: CharacterSet = ()) -> bytes:
    """Encode `item` in Explicit VR Little Endian, after transliterating its text in place for `character_set`."""
    common_attributes.transliterate_dataset(item, character_set)
    file = DicomBytesIO()
    file.is_implicit_VR, file.is_little_endian = False, True
    write_dataset(file, item, list(character_set) or "ISO_IR 6")
    return file.getvalue()


def encode_floats(values: ArrayLike) -> bytes:
    """Encode `values` with the VR FL (32-bit, little endian)."""
    return np.asarray(values, "<f4").tobytes()


def set_encoded_sequence(dataset: Dataset, keyword: str, items: Iterable[bytes]) -> None:
    """Set the sequence `keyword` of `dataset` to the encoded `items`. Set Specific Character Set first.

    The bytes are written unchanged, and are parsed only on access.
    """
    dataset[keyword] = element_encoding.build_raw_sequence(keyword, items)
    dataset.set_original_encoding(False, True, convert_encodings(dataset.SpecificCharacterSet))
