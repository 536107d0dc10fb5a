"""Patient identity: the one rule that decides whether two DICOM headers belong to the same patient."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from itertools import combinations
from typing import Self

from pydicom import Dataset

from kneemetry.imaging import tags
from kneemetry.imaging.patient import read_birth_date
from kneemetry.names import split_name

IDENTITY_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")
"""The attributes that `PatientIdentity` reads, besides the Study Instance UID and the issuer's qualifiers."""


@dataclass(frozen=True)
class PatientIdentity:
    """The attributes that identify a patient. An attribute that is absent from the header is empty."""

    study_uid: str
    patient_id: str
    issuer: str = ""
    universal_issuer: str = ""
    name_words: tuple[str, ...] = ()
    birth_date: date | None = None

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        patient_id, issuer, name, _ = (tags.get_text(header, keyword) for keyword in IDENTITY_KEYWORDS)
        qualifiers = tags.get_items(header, "IssuerOfPatientIDQualifiersSequence")
        return cls(
            study_uid=tags.get_text(header, "StudyInstanceUID"),
            patient_id=patient_id,
            issuer=issuer,
            universal_issuer=tags.get_text(qualifiers[0], "UniversalEntityID") if qualifiers else "",
            name_words=tuple(split_name(name)),
            birth_date=read_birth_date(header),
        )

    def has_issuer(self, issuer: str) -> bool:
        """Return whether `issuer` is the issuer's namespace or universal entity ID.

        An empty `issuer` matches only if the header has neither.
        """
        issuers = {self.issuer, self.universal_issuer} - {""}
        return issuer in issuers if issuers else not issuer

    def matches(self, other: Self) -> bool:
        """Return whether `other` is certainly the same patient, according to the rule in docs/service.md."""
        pairs = (self.issuer, other.issuer), (self.universal_issuer, other.universal_issuer)
        if self.patient_id != other.patient_id or any(
            first and second and first != second for first, second in (*pairs, (self.birth_date, other.birth_date))
        ):
            return False
        if not self.patient_id:
            return self.study_uid == other.study_uid and self._has_similar_name(other)
        if any(first and first == second for first, second in pairs) or not any(map(any, pairs)):
            return bool(self.birth_date and other.birth_date) or self._has_similar_name(other)
        has_names = self.name_words and other.name_words
        return bool(has_names or self.study_uid == other.study_uid) and self._has_similar_name(other)

    def _has_similar_name(self, other: Self) -> bool:
        """Return whether each word of one name is a prefix of a word of the other name.

        Modalities truncate names and omit middle names.
        """
        return any(
            all(any(word.startswith(prefix) for word in longer) for prefix in shorter)
            for shorter, longer in ((self.name_words, other.name_words), (other.name_words, self.name_words))
        )


def is_same_patient(identities: Collection[PatientIdentity]) -> bool:
    """Return whether all `identities` match pairwise."""
    return all(first.matches(second) for first, second in combinations(set(identities), 2))
