"""Creation of IHE IOCM rejection notes, which instruct an archive to hide superseded results."""

from collections.abc import Sequence

from highdicom import ko
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from kneemetry.reports import common_attributes
from kneemetry.reports.numbering import SeriesOffset, get_series_base
from kneemetry.reports.sop_instance import build_instance, build_study_references

_QUALITY = Code("113001", "DCM", "Rejected for Quality Reasons")
_PATIENT_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")


def build_rejection_note(rejected: Sequence[Dataset], successor: Dataset, *, wrong_patient: bool) -> Dataset:
    """Return a Key Object Selection document that lists `rejected`, in the patient and study of `successor`.

    The title is "Rejected for Patient Safety Reasons" if `wrong_patient`, or else "Rejected for Quality Reasons".
    """
    title = _PATIENT_SAFETY if wrong_patient else _QUALITY
    series_number = get_series_base(int(successor.SeriesNumber)) + SeriesOffset.REJECTION_NOTE
    note = build_instance(uid.KeyObjectSelectionDocumentStorage, "KO", rejected[0], series_number, title.meaning)
    note.update(ko.KeyObjectSelection(title, rejected)[0])
    note.CurrentRequestedProcedureEvidenceSequence = build_study_references(rejected)
    note.ReferencedPerformedProcedureStepSequence = []
    common_attributes.copy_patient_and_study(note, successor)
    return note
