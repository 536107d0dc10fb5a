"""Keyed pseudonyms that are stable across exports. Without the key, a guessed identifier cannot be verified."""

import hmac
import os
import re
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset

from kneemetry.datasets.schema import DataSetError, Split
from kneemetry.imaging import tags

KEY_FILE = "pseudonym.key"
DEIDENTIFICATION_METHOD = "kneemetry allow-list"
_KEY_BYTES = 32
_SPLIT_BUCKETS = [Split.TRAIN] * 7 + [Split.VALIDATION] + [Split.TEST] * 2


@dataclass(frozen=True)
class Pseudonymizer:
    """Derives names and UIDs with HMAC-SHA-256."""

    key: bytes = field(repr=False)

    @classmethod
    def from_data_directory(cls, data_dir: Path) -> Pseudonymizer:
        """Return a pseudonymizer with the key in `data_dir`. The key file is created on first use."""
        path = data_dir / KEY_FILE
        if not path.exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=data_dir, buffering=0) as temporary_file, suppress(FileExistsError):
                temporary_file.write(secrets.token_hex(_KEY_BYTES).encode())
                os.fsync(temporary_file.fileno())
                os.link(temporary_file.name, path)
        if len(key := path.read_bytes().strip()) < _KEY_BYTES:
            raise DataSetError(f"{path} is damaged. Restore it from a backup, because a new key changes the splits.")
        return cls(key)

    def derive_name(self, *parts: str) -> str:
        """Return a pseudonym of `parts` with 16 hexadecimal digits."""
        return self._compute_digest(parts)[:8].hex()

    def derive_uid(self, header: Dataset, keyword: str, patient: str, frame_number: int = 0) -> str:
        """Return a replacement for the UID `keyword` of `header`, or the same UID if it is already de-identified."""
        original_uid = tags.get_text(header, keyword)
        if _get_existing_pseudonym(header) == patient:
            return original_uid
        return f"2.25.{int.from_bytes(self._compute_digest((patient, keyword, original_uid, str(frame_number)))[:16])}"

    def derive_patient_id(self, header: Dataset, patient_id: str | None = None) -> str:
        """Return the patient pseudonym for `header`. `patient_id` overrides its Patient ID.

        The issuer of the ID is ignored, because senders do not always set it and merging two patients only puts them in
        the same split.
        """
        if (existing_pseudonym := _get_existing_pseudonym(header)) and patient_id in (None, existing_pseudonym):
            return existing_pseudonym
        name = tags.get_text(header, "PatientName").strip("^")
        identifier = (
            patient_id or tags.get_text(header, "PatientID") or name or tags.get_text(header, "StudyInstanceUID")
        )
        return self.derive_name("patient", identifier.strip().casefold())

    def _compute_digest(self, parts: tuple[str, ...]) -> bytes:
        return hmac.digest(self.key, "\0".join(parts).encode(errors="replace"), "sha256")


def _get_existing_pseudonym(header: Dataset) -> str | None:
    """Return the pseudonym of an image from a data set, or None. Reusing it keeps a relabelled case in its split."""
    patient = tags.get_text(header, "PatientID")
    is_pseudonym = tags.get_text(header, "DeidentificationMethod") == DEIDENTIFICATION_METHOD and re.fullmatch(
        "[0-9a-f]{16}", patient
    )
    return patient if is_pseudonym else None


def assign_split(pseudonym: str) -> Split:
    """Return the split of a patient. It depends only on `pseudonym`, so adding cases never changes it."""
    return _SPLIT_BUCKETS[int(pseudonym, 16) % len(_SPLIT_BUCKETS)]
