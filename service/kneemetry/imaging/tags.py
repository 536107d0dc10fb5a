"""Fault-tolerant attribute access: an absent, empty or malformed attribute gives an empty result."""

import math
from functools import cache, lru_cache
from typing import Any

from pydicom import Dataset, Sequence
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import AMBIGUOUS_VR

from kneemetry.adapters import pydicom_internals

_MAX_CACHED_VALUE_BYTES = 256


def get_values(header: Dataset, keyword: str) -> list[Any]:
    """Return the values of the attribute `keyword` as a list, regardless of its multiplicity."""
    tag, is_context_free = _look_up_keyword(keyword)
    element = pydicom_internals.get_stored_element(header, tag)
    if element is None:
        return []
    try:
        if is_context_free and isinstance(element, RawDataElement) and (encodings := header.original_character_set):
            _, vr, length, value, _, is_implicit_vr, is_little_endian, *_ = element
            if value and length <= _MAX_CACHED_VALUE_BYTES and vr != "SQ":
                hashable_encodings = encodings if isinstance(encodings, str) else tuple(encodings)
                return list(_parse_raw_value(keyword, vr, value, is_implicit_vr, is_little_endian, hashable_encodings))
        return _to_list(header[tag].value)
    except Exception:  # noqa: BLE001  pydicom parses on first access, and raises many exception types.
        return []


@cache
def _look_up_keyword(keyword: str) -> tuple[BaseTag, bool]:
    """Return the tag of `keyword`, and whether its value can be parsed independently of other elements."""
    vr = dictionary_VR(keyword)
    return Tag(keyword), vr != "SQ" and vr not in AMBIGUOUS_VR


@lru_cache(maxsize=1024)
def _parse_raw_value(
    keyword: str,
    vr: str | None,
    value: bytes,
    is_implicit_vr: bool,
    is_little_endian: bool,
    encodings: str | tuple[str, ...],
) -> tuple[Any, ...]:
    """Parse `value`. The result is cached: most values repeat within a series, and parsing dominates the CPU time."""
    raw = RawDataElement(_look_up_keyword(keyword)[0], vr, len(value), value, 0, is_implicit_vr, is_little_endian)
    element = convert_raw_data_element(raw, encoding=encodings if isinstance(encodings, str) else list(encodings))
    return tuple(_to_list(element.value))


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value] if value else []
    if isinstance(value, MultiValue | Sequence | list):
        return list(value)
    return [] if value is None or value == "" else [value]


def get_texts(header: Dataset, keyword: str) -> list[str]:
    """Return the values of `keyword` as strings, without padding."""
    return [str(value).strip(" \0") for value in get_values(header, keyword)]


def get_text(header: Dataset, keyword: str) -> str:
    """Return the values of `keyword` as one string, joined by backslashes."""
    return "\\".join(get_texts(header, keyword))


def get_terms(header: Dataset, keyword: str) -> list[str]:
    """Return the values of the code string `keyword` in upper case."""
    return [value.upper() for value in get_texts(header, keyword)]


def get_term(header: Dataset, keyword: str) -> str:
    """Return the code string `keyword` in upper case, with multiple values joined by backslashes."""
    return get_text(header, keyword).upper()


def get_numbers(header: Dataset, keyword: str) -> list[float]:
    """Return the values of `keyword` as floats, or an empty list if any value is not a finite number."""
    try:
        numbers = [float(value) for value in get_values(header, keyword)]
    except TypeError, ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def get_number(header: Dataset, keyword: str) -> float | None:
    """Return the first value of `get_numbers`, or None."""
    return next(iter(get_numbers(header, keyword)), None)


def get_first_number(header: Dataset, *keywords: str) -> float:
    """Return the first non-zero number among the attributes `keywords`, or 0."""
    return next(filter(None, (get_number(header, keyword) for keyword in keywords)), 0.0)


def get_items(header: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of the sequence `keyword`."""
    return [item for item in get_values(header, keyword) if isinstance(item, Dataset)]
