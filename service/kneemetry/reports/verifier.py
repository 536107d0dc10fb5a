"""The person who verifies a result."""

from dataclasses import dataclass
from datetime import datetime

from kneemetry.reports.formatting import to_single_line

_MAX_LENGTH = 64  # The maximum length of PN and LO values (PS3.5 6.2).
_DELIMITERS = str.maketrans("\\=^", "/- ")


@dataclass(frozen=True)
class Verifier:
    """The person who verified a result, their organisation, and the time of verification."""

    name: str
    """The display name, such as "Zoë Müller"."""
    organisation: str
    at: datetime

    @property
    def statement(self) -> str:
        """The verification statement, which replaces the statement that a result is preliminary."""
        signer = ", ".join(filter(None, map(to_single_line, (self.name, self.organisation))))
        return f"Verified by {signer}, on {self.at.astimezone():%Y-%m-%d %H:%M %Z}. Not a cleared medical device."

    @property
    def person_name(self) -> str:
        """The name as a DICOM PN value. It is entirely in the first component, because the family name is unknown."""
        return _truncate_utf8(to_single_line(self.name).translate(_DELIMITERS), _MAX_LENGTH - 1) + "^"

    @property
    def organisation_name(self) -> str:
        """The organisation as a DICOM LO value, or "Unspecified", because DICOM requires a value."""
        return _truncate_utf8(to_single_line(self.organisation).replace("\\", "/"), _MAX_LENGTH) or "Unspecified"


def _truncate_utf8(text: str, max_bytes: int) -> str:
    """Truncate `text` to `max_bytes` in UTF-8. The standard limits characters, but validators count bytes."""
    return text.encode()[:max_bytes].decode(errors="ignore").strip()
