"""Export of approved reviews as a de-identified data set."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import func, select

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.choices import AnalysisName
from kneemetry.context import AppContext
from kneemetry.datasets import LabelledCase, Pseudonymizer, Writer
from kneemetry.datasets.reader import find_landmark_series
from kneemetry.datasets.schema import INDEX_FILE, DataSetError
from kneemetry.datasets.validation import CaseCandidate, CaseValidator
from kneemetry.db.study_tables import Job, Revision, StoredStudy
from kneemetry.evaluation.cases import get_placed_landmarks
from kneemetry.measurements import Report, Side
from kneemetry.repositories import reviews
from kneemetry.services import result_encoding
from kneemetry.services.comparison_query import build_reference_filter, get_landmark_origin
from kneemetry.services.zip_stream import ZipEntry, stream_zip

DESCRIPTION = "landmarks that reviewers approved"
_IMAGES_REMOVED_REASON = "Retention has removed the images of the job."


class ExportSelection(BaseModel):
    """The filters of a data set export."""

    model_config = ConfigDict(extra="forbid")

    analysis: AnalysisName | None = None
    since: Annotated[date | None, Field(description="Export only reviews from this UTC date or later.")] = None
    blind: Annotated[bool, Field(description="Export only reviews with the model's landmarks hidden.")] = False
    cleared: Annotated[list[int], Field(description="Jobs whose images you have checked for identifiers.")] = []


@dataclass(frozen=True)
class DataSetExporter:
    """Exports the reviews of `selection` and records the export in the audit trail."""

    context: AppContext
    actor: Actor
    selection: ExportSelection

    def write_directory(self, directory: Path) -> tuple[CaseValidator, int]:
        """Add the reviews to the data set in `directory`.

        Return the validator with the results, and the number of previously exported cases that were removed because
        their review is no longer valid.
        """
        with self._open_writer(directory) as writer:
            removed_count = writer.remove_cases(self._find_withdrawn_sources(writer.pseudonymizer))
            validator = CaseValidator(writer)
            for candidate in self._generate_candidates(writer.pseudonymizer):
                validator.process_candidate(candidate)
        return validator, removed_count

    def stream_archive(self) -> Iterator[bytes]:
        """Yield the data set as a ZIP archive in chunks. The images of at most one case are on disk at a time."""
        return stream_zip(self._generate_zip_entries(), compress=True)

    def _generate_zip_entries(self) -> Iterator[ZipEntry]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            with self._open_writer(directory := Path(temporary_directory)) as writer:
                validator = CaseValidator(writer)
                for candidate in self._generate_candidates(writer.pseudonymizer):
                    validator.process_candidate(candidate)
                    for path in sorted(directory.glob("images/*/*")):
                        yield str(path.relative_to(directory)), path
                    shutil.rmtree(directory / "images", ignore_errors=True)
            if validator.cases:
                yield INDEX_FILE, directory / INDEX_FILE
            lines = [f"{case.source}: {case.reason}\n" for case in validator.flagged + validator.rejected]
            if lines or not validator.cases:
                yield "left-out.txt", "".join(lines) or "No approved review was found.\n"

    def _open_writer(self, directory: Path) -> Writer:
        return Writer(directory, Pseudonymizer.from_data_directory(self.context.settings.data_dir), DESCRIPTION)

    def _generate_candidates(self, pseudonymizer: Pseudonymizer) -> Iterator[CaseCandidate]:
        selection, database = self.selection, self.context.database
        query = (
            select(Revision.job_id, Revision.id)
            .join(Job)
            .join(StoredStudy)
            .where(build_reference_filter(), StoredStudy.images_since.is_not(None))
            .order_by(Revision.job_id, Revision.id)
        )
        if selection.analysis:
            query = query.where(Job.analysis == selection.analysis)
        if selection.since:
            query = query.where(Revision.reviewed_at >= datetime.combine(selection.since, time(), UTC))
        with database.begin_read() as session:
            rows = session.execute(query.where(Revision.blind) if selection.blind else query).all()
        with database.begin_write() as session:
            detail, job_ids = selection.model_dump_json(exclude_defaults=True), {job_id for job_id, _ in rows}
            audit.record_event(session, database.now(), self.actor, "export-data-set", detail, job_ids)
        for job_id, revision_id in rows:
            read_case = partial(self._read_case, revision_id, pseudonymizer)
            yield CaseCandidate(f"job {job_id}", read_case, is_cleared=job_id in selection.cleared)

    def _read_case(self, revision_id: int, pseudonymizer: Pseudonymizer) -> LabelledCase:
        with self.context.database.begin_read() as session:
            revision = session.scalar(select(Revision).where(Revision.id == revision_id, build_reference_filter()))
        if revision is None:
            raise DataSetError("The review changed during the export.")
        report = Report.model_validate(revision.report)
        if not (landmarks := get_placed_landmarks(report)):
            raise DataSetError("The approved report has no landmarks.")
        files = reviews.list_image_files(self.context.database, revision.job_id)
        study = result_encoding.read_verified_series(self.context.file_store, files)
        if (series := find_landmark_series(study, landmarks)) is None:
            raise DataSetError(_IMAGES_REMOVED_REASON)
        source = _derive_source_name(pseudonymizer, revision.job_id, report.side)
        return LabelledCase(
            report.analysis, series, report.side, landmarks, get_landmark_origin(revision), source=source
        )

    def _find_withdrawn_sources(self, pseudonymizer: Pseudonymizer) -> set[str]:
        """Return the source pseudonyms of all job IDs and sides that have no valid approval.

        Job IDs are never reused.
        """
        with self.context.database.begin_read() as session:
            approved_rows = session.execute(
                select(Revision.job_id, Revision.report["side"].as_string()).where(build_reference_filter())
            )
            approved_sources = {_derive_source_name(pseudonymizer, job_id, side) for job_id, side in approved_rows}
            job_ids = range(1, (session.scalar(select(func.max(Job.id))) or 0) + 1)
        sources = {_derive_source_name(pseudonymizer, job_id, side) for job_id in job_ids for side in (*Side, None)}
        return sources - approved_sources


def _derive_source_name(pseudonymizer: Pseudonymizer, job_id: int, side: str | None) -> str:
    return pseudonymizer.derive_name("job", str(job_id), side or "")
