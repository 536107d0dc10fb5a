"""Reading of stored images, and encoding of a revision as DICOM objects in the file store."""

from collections.abc import Collection, Mapping, Sequence

from pydicom import Dataset, dcmread
from sqlalchemy import select

from kneemetry.config.endpoints import Destination, OutputType
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.file_store import FileStore
from kneemetry.db.study_tables import Job, ResultObject, ReviewDecision, Revision, RevisionState, StoredStudy
from kneemetry.errors import KneemetryError
from kneemetry.imaging import Series
from kneemetry.imaging.study_reader import ItemReader, group_items, read_items
from kneemetry.measurements import MEASUREMENT_SETS
from kneemetry.reports import SeriesNumberAllocator, Verifier, build_rejection_note, encode
from kneemetry.reports.attributes import serialize_dataset
from kneemetry.reports.snapshot import has_same_results
from kneemetry.repositories.headers import read_header
from kneemetry.repositories.revisions import EncodedRevision, PreviousRevision, ReviewSignature, RevisionChange


class CorruptFileError(KneemetryError):
    """A stored file is missing or unreadable. Its header was readable on arrival, so the cause is the storage."""


def read_headers(file_store: FileStore, files: Collection[str], read: ItemReader = read_items) -> list[Series]:
    """Return the series of the stored `files`. Raise `CorruptFileError` if a header cannot be read."""
    studies, unreadable = group_items([item for file in files for item in read(file_store.get_path(file))])
    if unreadable:
        raise CorruptFileError(f"A stored image cannot be read. {unreadable[0].reason}")
    return [series for study in studies for series in study.series]


def read_verified_series(file_store: FileStore, files: Collection[str], read: ItemReader = read_items) -> list[Series]:
    """Verify the checksums of `files` and return their series. Raise `CorruptFileError` on a mismatch."""
    if not all(map(file_store.is_intact, files)):
        raise CorruptFileError("A stored image is missing or damaged. Send the study again, and retry the job.")
    return read_headers(file_store, files, read)


def build_verifier(settings: Settings, signature: ReviewSignature | None) -> Verifier | None:
    """Return the verifying observer for `signature`, or None if there is no valid review."""
    if signature is None or signature.decision is ReviewDecision.INVALIDATED:
        return None
    return Verifier(signature.full_name, settings.organisation, signature.reviewed_at)


def build_placeholder_series(file_store: FileStore, revision: PreviousRevision) -> list[Series]:
    """Return the key image of `revision` as a series without pixels, which stands in for removed images."""
    header = read_header(file_store, revision.key_image_file)
    header.Modality = MEASUREMENT_SETS[revision.report.analysis].modalities[0]
    return [Series.from_datasets(header)]


def store_result(file_store: FileStore, dataset: Dataset, study_uid: str) -> ResultObject:
    """Write `dataset` to `file_store`, and return its row, which is not yet in a session."""
    file = file_store.write_file(serialize_dataset(dataset), study_uid)
    return ResultObject(uid=str(dataset.SOPInstanceUID), sop_class_uid=str(dataset.SOPClassUID), file=file)


def _read_series_numbers(context: AppContext, study_uid: str) -> list[int]:
    """Return the Series Numbers of the stored SRs of `study_uid`, under all patient identities."""
    with context.database.begin_read() as session:
        results = session.scalars(
            select(ResultObject).join(Revision).join(Job).join(StoredStudy).where(StoredStudy.uid == study_uid)
        )
        files = [result.file for result in results if result.output is OutputType.SR]
    return [
        int(read_header(context.file_store, file).SeriesNumber) for file in files if context.file_store.is_intact(file)
    ]


def _is_unchanged(change: RevisionChange) -> bool:
    previous = change.replaces
    if previous is None or previous.state is not RevisionState.CURRENT:
        return False
    return has_same_results(previous.report, change.report)


class RevisionEncoder:
    """Encodes and stores the DICOM results of revisions of one study, with unique Series Numbers."""

    def __init__(self, context: AppContext, study_uid: str, destinations: Mapping[str, Destination]) -> None:
        self.context, self.study_uid, self.destinations = context, study_uid, destinations
        self._allocator = SeriesNumberAllocator(_read_series_numbers(context, study_uid))

    def encode_revision(self, change: RevisionChange, series: Sequence[Series]) -> EncodedRevision:
        """Encode and store the results and rejection notes for `change`. For a withdrawal, `series` may be empty."""
        previous, file_store = change.replaces, self.context.file_store
        datasets = encode(
            change.report,
            build_placeholder_series(file_store, previous) if previous and not series else series,
            predecessor=dcmread(file_store.get_path(previous.sr_file)) if previous else None,
            withdrawn=change.state is RevisionState.WITHDRAWAL,
            reason=change.reason,
            verifier=build_verifier(self.context.settings, change.signature),
            unchanged=_is_unchanged(change),
            allocator=self._allocator,
            sr_class=self.context.settings.sr_class,
            pdf=self._is_pdf_required(change),
        )
        results = [
            store_result(file_store, dataset, self.study_uid)
            for dataset in datasets
            if series or dataset.Modality != "PR"
        ]
        rejection_notes: dict[str, ResultObject] = {}
        for name, files in previous.unrejected_files.items() if previous else ():
            if name in self.destinations and self.destinations[name].rejection_notes:
                successor, *rejected = (read_header(file_store, file) for file in (results[0].file, *files))
                note = build_rejection_note(rejected, successor, wrong_patient=change.is_identity_correction)
                rejection_notes[name] = store_result(file_store, note, self.study_uid)
        return EncodedRevision(change, results, rejection_notes)

    def _is_pdf_required(self, change: RevisionChange) -> bool:
        """Return whether a destination with the output `pdf` accepts `change` or received a previous revision."""
        candidates = {
            name: item for name, item in self.destinations.items() if OutputType.PDF in item.delivered_outputs
        }
        if not candidates:
            return False
        if change.replaces and not candidates.keys().isdisjoint(change.replaces.unrejected_files):
            return True
        analysis = change.report.analysis
        with self.context.database.begin_read() as session:
            jobs = select(Job).join(StoredStudy).where(StoredStudy.uid == self.study_uid, Job.analysis == analysis)
            senders = {sender for job in session.scalars(jobs).all() for sender in job.senders}
        return any(destination.accepts_result(analysis, senders) for destination in candidates.values())
