"""Byte-exact copying of patient and study identifiers.

An archive may match on the encoded bytes, and some values cannot be decoded in their character set.
"""

from contextlib import suppress

from pydicom import DataElement, Dataset
from pydicom.tag import Tag
from pydicom.valuerep import PersonName

from kneemetry.imaging import tags

REQUIRED_KEYWORDS = ("PatientName", "PatientID", "AccessionNumber", "StudyID", "ReferringPhysicianName")
OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "OtherPatientIDsSequence",
    "IssuerOfAccessionNumberSequence",
    "StudyDescription",
)
_TAGS = [Tag(keyword) for keyword in REQUIRED_KEYWORDS + OPTIONAL_KEYWORDS]
_ESCAPE = b"\x1b"
_RAW_VALUE_KEY = "raw_value"


def preserve_raw_values(header: Dataset) -> None:
    """Attach the encoded bytes to each non-ASCII identifier of `header`. pydicom discards them on first access."""
    for tag in _TAGS:
        raw_value = getattr(header.get_item(tag, keep_deferred=True), "value", None)
        if isinstance(raw_value, bytes) and (not raw_value.isascii() or _ESCAPE in raw_value):
            with suppress(Exception):  # The element is malformed.
                if header[tag].VR != "SQ":
                    vars(header[tag])[_RAW_VALUE_KEY] = raw_value


def copy_identifiers(source: Dataset, target: Dataset, *, same_character_set: bool) -> None:
    """Copy the non-empty identifiers from `source` to `target`, byte for byte if `same_character_set` is true."""
    copy_element = _copy_raw_element if same_character_set else _copy_decoded_element
    for keyword in REQUIRED_KEYWORDS + OPTIONAL_KEYWORDS:
        if tags.get_values(source, keyword):
            with suppress(Exception):  # An item of a sequence is malformed.
                target.add(copy_element(source[keyword]))


def _copy_raw_element(element: DataElement) -> DataElement:
    raw_value = vars(element).get(_RAW_VALUE_KEY)
    if raw_value is None:
        return _copy_decoded_element(element)
    is_name = element.VR == "PN" and element.VM == 1
    value = PersonName(str(element.value), None, raw_value) if is_name else raw_value
    return DataElement(element.tag, element.VR, value)


def _copy_decoded_element(element: DataElement) -> DataElement:
    """Return a copy of `element` that retains no bytes in the source's character set."""
    value = element.value
    if element.VR == "SQ":
        value = [Dataset({child.tag: _copy_decoded_element(child) for child in item}) for item in value]
    elif element.VR == "PN":
        value = [str(name) for name in value] if element.VM > 1 else str(value or "")
    return DataElement(element.tag, element.VR, value)
