"""Ingestion of files that are uploaded by HTTP. They take the same path as objects received by C-STORE."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO
from uuid import uuid4

from pydicom import Dataset

from kneemetry.analyses.base import Analysis
from kneemetry.concurrency.periodic import get_renewal_seconds, run_periodically
from kneemetry.config.endpoints import ANONYMOUS_PHOTO_AE_TITLE, PHOTO_AE_TITLE, UPLOAD_AE_TITLE
from kneemetry.context import AppContext
from kneemetry.db.file_store import FileStore
from kneemetry.errors import KneemetryError, UnreadableError
from kneemetry.imaging import limits, read_studies, tags
from kneemetry.imaging.file_types import RASTER_SIGNATURES
from kneemetry.imaging.frame import build_unreadable_error
from kneemetry.measurements import SkippedInput
from kneemetry.repositories import instances, series_completion
from kneemetry.repositories.instances import InstanceSource
from kneemetry.services import ingest
from kneemetry.services.photos import PhotoDetails, build_patient_header, convert_photo

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")


class DiskFullError(KneemetryError):
    """The free disk space is below the configured reserve."""

    def __init__(self) -> None:
        super().__init__("The disk is nearly full. Send it again later.")


@dataclass(frozen=True)
class UploadedInstance:
    study_uid: str
    uid: str
    sop_class_uid: str


@dataclass
class UploadResult:
    """The outcome of all files of one upload."""

    stored: list[UploadedInstance] = field(default_factory=list)
    """The instances for which a C-STORE would succeed."""
    discarded: list[SkippedInput] = field(default_factory=list)
    """Those of `stored` that were not added to a series, such as structured reports."""
    skipped: list[SkippedInput] = field(default_factory=list)
    rejected: list[UploadedInstance] = field(default_factory=list)
    """The skipped files whose UIDs are known."""
    queued_job_ids: list[int] = field(default_factory=list)
    """The jobs for which the caller must enqueue a task."""


class UploadSession:
    """Ingests the files of one HTTP request, which counts as one association."""

    def __init__(
        self,
        context: AppContext,
        analyses: Mapping[str, Analysis],
        details: PhotoDetails | None,
        study_uid: str | None = None,
    ) -> None:
        """Without `details`, accept only DICOM files. With `study_uid`, accept only instances of that study."""
        self._context, self._analyses, self._details, self._study_uid = context, analyses, details, study_uid
        self._association, self.result = uuid4().hex, UploadResult()
        self._recorded_discards: set[tuple[str, str]] = set()

    def ingest_files(self, files: Iterable[tuple[str, Path]]) -> None:
        """Ingest `files` and update `result`.

        Each item is the uploaded file name and a path in the incoming directory.
        """
        is_complete = False
        try:
            with run_periodically(
                get_renewal_seconds(self._context.database),
                partial(series_completion.renew_transfers, self._context.database, [self._association]),
            ):
                for name, path in files:
                    self._ingest_file(name, path, allow_archive=True)
            is_complete = True
        finally:
            self.result.queued_job_ids = series_completion.close_association(
                self._context.database, self._context.settings, self._association, released=is_complete
            )

    def _ingest_file(self, name: str, path: Path, *, allow_archive: bool) -> None:
        with path.open("rb") as file:
            is_archive, is_raster_image = _has_signature(file, _ZIP_SIGNATURES), _has_signature(file, RASTER_SIGNATURES)
        with self._skip_unreadable(name, partial(self._read_identifiers, path, is_photo=is_raster_image)):
            if not (is_archive or is_raster_image):
                self._ingest_dicom(name, path, UPLOAD_AE_TITLE)
            elif self._details is None:
                raise UnreadableError("Not a DICOM file.")
            elif is_raster_image:
                self._ingest_photo(name, path, self._details)
            elif allow_archive:
                self._ingest_archive(name, path)
            else:
                raise UnreadableError("An archive inside an archive: unpack it first.")

    @contextmanager
    def _skip_unreadable(self, name: str, read_header: Callable[[], Dataset] = Dataset) -> Iterator[None]:
        """Report an `UnreadableError` as the skipped file `name`, and record it with the result of `read_header`."""
        try:
            yield
        except UnreadableError as error:
            self.result.skipped.append(SkippedInput(source=name, reason=str(error)))
            self._record_discard(str(error), read_header())

    def _record_discard(self, reason: str, header: Dataset) -> None:
        """Record a skipped file. Files without a UID are recorded once for each `reason`.

        The file name is omitted, because it can identify a patient and would not be erased with the study.
        """
        key = tags.get_text(header, "SOPInstanceUID"), reason
        if key not in self._recorded_discards:
            self._recorded_discards.add(key)
            source = InstanceSource(self._association, UPLOAD_AE_TITLE)
            instances.record_discard(
                self._context.database, self._context.file_store, source, *key, header, is_refused=True
            )

    def _read_identifiers(self, path: Path, *, is_photo: bool) -> Dataset:
        if is_photo and self._details:
            return build_patient_header(self._details, self._context.database.now())
        with path.open("rb") as file:
            return ingest.read_partial_header(file)

    def _ingest_archive(self, name: str, path: Path) -> None:
        with _translate_zip_errors():
            archive = zipfile.ZipFile(path)
        with archive:
            members = [info for info in archive.infolist() if not (info.is_dir() or "__MACOSX/" in info.filename)]
            if not members:
                raise UnreadableError("The archive is empty.")
            limits.check_archive(members, path.stat().st_size)
            initial_count = len(self.result.stored)
            raster_members = {info: None for info in members if _is_raster_image(archive, info)}
            for member in (info for info in members if info not in raster_members):
                self._ingest_member(f"{name}/{member.filename}", archive, member)
            # The JPEG and PNG files on a patient CD are previews and viewer icons.
            if raster_members and len(self.result.stored) > initial_count:
                raise UnreadableError("JPEG and PNG files in an archive of DICOM files are ignored.")
            for member in raster_members:
                self._ingest_member(f"{name}/{member.filename}", archive, member)

    def _ingest_member(self, name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        with self._skip_unreadable(name), open_incoming_file(self._context.file_store) as target:
            self._check_size(member.file_size)
            with _translate_zip_errors(), archive.open(member) as source:
                shutil.copyfileobj(source, target)
            target.close()
            self._ingest_file(name, Path(target.name), allow_archive=False)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._context.settings.largest_object_mb) * limits.MB:
            raise UnreadableError(f"The file is larger than the limit of {limit} MB.")

    def _ingest_photo(self, name: str, path: Path, details: PhotoDetails) -> None:
        """Convert the JPEG or PNG file `path` to DICOM and ingest it.

        The UIDs are derived from the content, so uploading it again for another patient corrects the identity.
        """
        self._check_size(path.stat().st_size)
        sender = PHOTO_AE_TITLE if details.patient_id else ANONYMOUS_PHOTO_AE_TITLE
        image = convert_photo(path, details, self._context.database.now())
        if not details.patient_id and instances.is_identified_photo(self._context.database, image.SOPInstanceUID):
            raise UnreadableError("The image is already stored under a patient ID. To replace it, enter a patient ID.")
        with open_incoming_file(self._context.file_store) as target:
            image.save_as(target, enforce_file_format=True)
            target.close()
            self._ingest_dicom(name, Path(target.name), sender)

    def _ingest_dicom(self, name: str, path: Path, sender: str) -> None:
        self._check_size(path.stat().st_size)
        studies, skipped = read_studies([path])
        if skipped:
            raise UnreadableError(skipped[0].reason)
        for image in (study.series[0] for study in studies):  # A DICOMDIR yields no study.
            header = image.header
            instance = UploadedInstance(
                *(tags.get_text(header, keyword) for keyword in ("StudyInstanceUID", "SOPInstanceUID", "SOPClassUID"))
            )
            if self._study_uid not in (None, instance.study_uid):
                self.result.rejected.append(instance)
                raise UnreadableError("The instance belongs to another study.")
            discard_reason, _ = ingest.ingest_parsed_file(
                self._context, self._analyses, InstanceSource(self._association, sender), path, instance.uid, image
            )
            self.result.stored.append(instance)
            if discard_reason:
                self.result.discarded.append(SkippedInput(source=name, reason=discard_reason))


@contextmanager
def open_incoming_file(file_store: FileStore) -> Iterator[IO[bytes]]:
    """Open a new file in the incoming directory. It is deleted on exit unless the file store has moved it.

    Raise `DiskFullError` if the disk has no free space above the reserve.
    """
    if not file_store.has_free_space():
        raise DiskFullError
    with tempfile.NamedTemporaryFile(dir=file_store.incoming_directory, delete=False) as file:
        try:
            yield file
        finally:
            Path(file.name).unlink(missing_ok=True)


def _has_signature(file: IO[bytes], signatures: tuple[bytes, ...]) -> bool:
    """Return whether `file` starts with one of `signatures` and is not DICOM, whose preamble may contain any bytes."""
    file.seek(0)
    prefix = file.read(132)
    return prefix.startswith(signatures) and prefix[128:] != b"DICM"


def _is_raster_image(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    with suppress(UnreadableError), _translate_zip_errors(), archive.open(member) as file:
        return _has_signature(file, RASTER_SIGNATURES)
    return False


@contextmanager
def _translate_zip_errors() -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for a member that needs a password.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise build_unreadable_error("The archive cannot be read", error) from error
