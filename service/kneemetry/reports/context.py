"""The input that the SR, presentation state and key image encoders share."""

from dataclasses import dataclass

from pydicom import Dataset

from kneemetry.imaging import tags
from kneemetry.measurements import Report
from kneemetry.reports import common_attributes, formatting, sop_instance
from kneemetry.reports.drawing import Drawing
from kneemetry.reports.numbering import SeriesOffset
from kneemetry.reports.verifier import Verifier


@dataclass(frozen=True)
class ReportContext:
    """A report with its annotations, revision state and encoding options."""

    report: Report
    drawing: Drawing
    predecessor: Dataset | None = None
    """The SR of the revision that this one supersedes."""
    withdrawn: bool = False
    verifier: Verifier | None = None
    utf8: bool = False
    unchanged: bool = False
    """Whether the values and annotations equal those of the predecessor."""
    series_base: int = 0
    """The Series Number of each object is this value plus its `SeriesOffset`."""

    def build_instance(self, sop_class_uid: str, modality: str, offset: SeriesOffset) -> Dataset:
        """Return a result object without content, in a new series of the study of the source images."""
        source = self.drawing.frames[0].header
        return sop_instance.build_instance(sop_class_uid, modality, source, self.series_base + offset, self.title)

    def copy_patient_and_study(self, dataset: Dataset, required_text: str = "") -> common_attributes.CharacterSet:
        """Copy the patient and study attributes of the source images to `dataset`, and return its character set."""
        return common_attributes.copy_patient_and_study(
            dataset, self.drawing.frames[0].header, utf8=self.utf8, required_text=required_text
        )

    @property
    def title(self) -> str:
        """The title. It is also the Series Description, so that a viewer's series list shows the revision state."""
        title = formatting.format_title(self.report)
        if self.withdrawn:
            return f"WITHDRAWN: {title}"
        if self.verifier and self.unchanged:
            return f"VERIFIED: {title}"
        return f"REVISED: {title}" if self.predecessor else title

    @property
    def revision_notice(self) -> str | None:
        """A sentence stating that the previous result is replaced or withdrawn, or None for a first result."""
        if self.withdrawn:
            return f"The earlier result{self._predecessor_suffix} is withdrawn. Do not use its values."
        return f"This replaces the earlier result{self._predecessor_suffix}." if self.predecessor else None

    @property
    def verification_statement(self) -> str:
        """A sentence that names the verifier or states that the result is preliminary."""
        return self.verifier.statement if self.verifier else formatting.PRELIMINARY_STATEMENT

    @property
    def remarks(self) -> list[str]:
        """The reasons for withheld values, followed by the notes of the report."""
        return formatting.list_remarks(self.report)

    @property
    def _predecessor_suffix(self) -> str:
        if not self.predecessor:
            return ""
        date, time = (tags.get_text(self.predecessor, keyword) for keyword in ("ContentDate", "ContentTime"))
        return f" of {date[:4]}-{date[4:6]}-{date[6:8]} {time[:2]}:{time[2:4]}" if date and time else ""
