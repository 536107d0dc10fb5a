"""Parsing of IHE IOCM rejection notes: Key Object Selection documents with which a PACS rejects images."""

from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage

from kneemetry.imaging import tags

_REJECTION_TITLES = {"113001", "113037", "113038"}
"""PS3.16 CID 7010: quality, patient safety, incorrect worklist entry. Retention expiry (113039) is not an error."""


def read_rejected_instances(header: Dataset) -> dict[str, set[str]]:
    """Return the SOP Instance UIDs that `header` rejects, by Study Instance UID; empty for other objects."""
    if tags.get_text(header, "SOPClassUID") != KeyObjectSelectionDocumentStorage:
        return {}
    if _REJECTION_TITLES.isdisjoint(
        tags.get_text(code, "CodeValue") for code in tags.get_items(header, "ConceptNameCodeSequence")
    ):
        return {}
    rejected: dict[str, set[str]] = {}
    for study in tags.get_items(header, "CurrentRequestedProcedureEvidenceSequence"):
        rejected.setdefault(tags.get_text(study, "StudyInstanceUID"), set()).update(
            tags.get_text(instance, "ReferencedSOPInstanceUID")
            for series in tags.get_items(study, "ReferencedSeriesSequence")
            for instance in tags.get_items(series, "ReferencedSOPSequence")
        )
    return rejected
