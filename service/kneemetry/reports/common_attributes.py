"""The patient and study attributes that all result objects copy from the images. Identifiers are never modified."""

import re

from pydicom import Dataset
from pydicom.charset import convert_encodings, python_encoding
from pydicom.tag import Tag

from kneemetry.imaging import identifiers, tags
from kneemetry.imaging.patient import read_date
from kneemetry.measurements import Report, Side
from kneemetry.reports.formatting import transliterate_text

type CharacterSet = tuple[str, ...]
"""The values of Specific Character Set."""

_DATE_KEYWORDS = ("PatientBirthDate", "StudyDate")
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d(([0-5]\d|60)(\.\d{1,6})?)?)?")
_GENERATED_TEXT_TAGS = {
    Tag(keyword) for keyword in ("TextValue", "DerivationDescription", "SeriesDescription", "ContentDescription")
}
_LATIN_1, _UTF8 = ("ISO_IR 100",), ("ISO_IR 192",)
_KATAKANA = ("ISO_IR 13",)  # Python's codec also encodes kanji, which this character set lacks.
_LATIN_9 = ("ISO_IR 203", "ISO 2022 IR 203")  # These are defined terms, but pydicom decodes them as Latin-1.


def get_laterality_code(report: Report) -> str:
    """Return "L" or "R", or "" if the side is unknown or assumed. Laterality has no value for an assumed side."""
    return "" if report.side_assumed else {Side.LEFT: "L", Side.RIGHT: "R", None: ""}[report.side]


def copy_patient_and_study(
    result: Dataset, source: Dataset, *, utf8: bool = False, required_text: str = ""
) -> CharacterSet:
    """Copy the patient and study attributes from `source` to `result`, and return the character set of `result`.

    It is the character set of `source`, or UTF-8 if that is unknown or cannot encode `required_text`. With `utf8`,
    every character set except Latin-1 is replaced by UTF-8.
    """
    source_character_set = _read_character_set(source)
    character_set = (
        _UTF8
        if source_character_set is None
        or (utf8 and source_character_set != _LATIN_1)
        or not _can_encode(source_character_set, required_text)
        else source_character_set
    )
    result.SpecificCharacterSet = list(character_set)
    transliterate_dataset(result, character_set)
    for keyword in identifiers.REQUIRED_KEYWORDS:
        setattr(result, keyword, None)
    identifiers.copy_identifiers(source, result, same_character_set=character_set == source_character_set)
    if result.Modality == "PR" and not result.PatientName:
        result.PatientName = "^"  # The only form of an empty name that DCMTK accepts in a presentation state.
    for keyword in _DATE_KEYWORDS:
        parsed_date = read_date(source, keyword)
        setattr(result, keyword, parsed_date.isoformat().replace("-", "") if parsed_date else "")
    time, sex = tags.get_text(source, "StudyTime").replace(":", ""), tags.get_term(source, "PatientSex")
    result.StudyTime = time if _TIME_PATTERN.fullmatch(time) else ""
    result.PatientSex = sex if sex in ("M", "F", "O") else ""
    return character_set


def _read_character_set(source: Dataset) -> CharacterSet | None:
    """Return the defined terms of the character set that `source` was decoded with, or None if there are none.

    The default repertoire is returned as Latin-1, which is a superset of it.
    """
    values = tags.get_texts(source, "SpecificCharacterSet")
    terms = [re.sub(r"^ISO.2022.IR.", "ISO 2022 IR ", re.sub(r"^ISO.IR.", "ISO_IR ", term.upper())) for term in values]
    if terms in ([], ["ISO_IR 6"]):
        return _LATIN_1
    if all(term in python_encoding or term in _LATIN_9 for term in terms):
        return tuple(terms)
    return _LATIN_1 if convert_encodings(values) == convert_encodings(None) else None


def _can_encode(character_set: CharacterSet, text: str) -> bool:
    """Return whether `character_set` can encode `text`.

    A character set with code extensions is accepted only for ASCII, because few readers support escape sequences.
    """
    if text.isascii():
        return True
    if (
        len(character_set) > 1
        or character_set[0] not in python_encoding
        or "2022" in character_set[0]
        or character_set == _KATAKANA
    ):
        return False
    codec = python_encoding[character_set[0]]
    return text.encode(codec, "replace").decode(codec) == text


def transliterate_dataset(item: Dataset, character_set: CharacterSet) -> None:
    """Transliterate the text that kneemetry generated in `item`, in place, so that `character_set` can encode it."""
    for element in item.iterall():
        if element.tag in _GENERATED_TEXT_TAGS:
            element.value = _transliterate_text(element.value, character_set)


def encode_text(text: str, character_set: CharacterSet) -> bytes:
    """Transliterate `text` and encode it for `character_set`."""
    return _transliterate_text(text, character_set).encode("utf-8" if character_set == _UTF8 else "latin-1")


def encode_verbatim_text(text: str, character_set: CharacterSet) -> bytes:
    """Encode `text` unchanged. It must be part of the `required_text` for which `character_set` was selected."""
    return text.encode("ascii" if text.isascii() else python_encoding[character_set[0]])


def _transliterate_text(text: str, character_set: CharacterSet) -> str:
    """Transliterate `text` to ASCII. "°" and "±" are retained only if `character_set` is Latin-1 or UTF-8."""
    text = text if text.isascii() else transliterate_text(text)
    return text if character_set in (_LATIN_1, _UTF8) else text.replace("°", " deg").replace("±", "+/-")
