"""Reading of files, directories and ZIP archives into studies. Pixels are decoded on first access."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import IO, NoReturn

from pydicom import Dataset, uid

from kneemetry.errors import UnreadableError
from kneemetry.imaging import limits, parsing, tags
from kneemetry.imaging.file_types import RASTER_SIGNATURES, Opener
from kneemetry.imaging.frame import Frame, build_unreadable_error, list_frames
from kneemetry.imaging.identity import PatientIdentity
from kneemetry.imaging.series import Series, Study
from kneemetry.measurements.report import SkippedInput

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_NO_PREAMBLE_SIGNATURES = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


@dataclass(frozen=True)
class ParsedInstance:
    """A DICOM file. `size` is in bytes."""

    header: Dataset
    frames: list[Frame]
    size: int
    path: str


type ParsedItem = ParsedInstance | Study | SkippedInput
"""A DICOM file, a JPEG or PNG file, or an unreadable file."""
type ItemReader = Callable[[Path], Iterable[ParsedItem]]


def read_studies(paths: Iterable[Path | str]) -> tuple[list[Study], list[SkippedInput]]:
    """Return the studies under `paths`, and the files that could not be read.

    The file type is detected from the content, not from the file name.
    """
    return group_items([item for path in paths for item in read_items(Path(path))])


def group_items(items: Sequence[ParsedItem]) -> tuple[list[Study], list[SkippedInput]]:
    """Return the studies that `items` form, and the files among them that could not be read."""
    studies = _group_instances([item for item in items if isinstance(item, ParsedInstance)])
    raster_studies = [item for item in items if isinstance(item, Study)]
    return studies + raster_studies, [item for item in items if isinstance(item, SkippedInput)]


def read_series_from_prefix(path: Path, prefix: bytes) -> Series | None:
    """Return the DICOM file `path` as a series, parsed from `prefix`, its first bytes, without disk access.

    Return None if `prefix` is insufficient or invalid. The caller must then use `read_studies`.
    """
    with suppress(Exception):
        if header := parsing.parse_header_prefix(prefix):
            return _build_series(list(_build_instance(header, partial(_open_file, path), 0, _format_path(path), path)))
    return None


def read_items(path: Path) -> Iterator[ParsedItem]:
    """Yield the content of each file under `path`."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    if not files:
        yield SkippedInput(source=_format_path(path), reason="The folder is empty.")
    for file in files:
        yield from _read_file(_format_path(file), partial(_open_file, file), file)


def _open_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def _format_path(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _read_file(name: str, opener: Opener, location: Path | zipfile.ZipInfo) -> Iterator[ParsedItem]:
    try:
        with opener() as file:
            prefix = file.read(132)
        size = location.stat().st_size if isinstance(location, Path) else location.file_size
        if prefix[128:] == b"DICM" or prefix.startswith(_NO_PREAMBLE_SIGNATURES):
            limits.check_file_size(size)
            with opener() as file:
                header = parsing.read_header(file)
            yield from _build_instance(header, opener, size, name, location if isinstance(location, Path) else None)
        elif prefix.startswith(RASTER_SIGNATURES):
            from kneemetry.imaging.raster_files import read_raster_file  # The listener must not load Pillow.

            limits.check_file_size(size)
            study = read_raster_file(PurePath(name).name, opener)
            yield replace(study, paths={study.uid: name})
        elif prefix.startswith(_ZIP_SIGNATURES) and isinstance(location, Path):
            yield from _read_archive(location, size)
        elif prefix.startswith(_ZIP_SIGNATURES):
            raise UnreadableError("An archive inside an archive: unpack it first.")
        else:
            raise UnreadableError("Not a DICOM, JPEG, PNG or ZIP file.")
    except UnreadableError as error:
        yield SkippedInput(source=name, reason=str(error))
    except Exception as error:  # noqa: BLE001  Exception types vary by parser; the other files must still be read.
        yield SkippedInput(source=name, reason=str(build_unreadable_error("The file cannot be read", error)))


def _read_archive(path: Path, size: int) -> Iterator[ParsedItem]:
    archive = zipfile.ZipFile(path)  # It stays open while a frame references it.
    members = [member for member in archive.infolist() if not member.is_dir()]
    if not members:
        raise UnreadableError("The archive is empty.")
    limits.check_archive(members, size)
    for member in members:
        if not member.filename.startswith("__MACOSX/"):
            yield from _read_file(f"{_format_path(path)}/{member.filename}", partial(archive.open, member), member)


def _build_instance(
    header: Dataset, opener: Opener, size: int, name: str, path: Path | None
) -> Iterator[ParsedInstance]:
    if header.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        return
    if missing := [keyword for keyword in _UID_KEYWORDS if not tags.get_text(header, keyword)]:
        raise UnreadableError(f"The header is cut short or incomplete: it has no {missing[0]}.")
    frames = list_frames(header, opener, path)
    if not frames and "Image Storage" in uid.UID(tags.get_text(header, "SOPClassUID")).name:
        raise UnreadableError("The header is cut short or incomplete: it states no image size.")
    yield ParsedInstance(header, frames, size, name)


def _group_instances(instances: list[ParsedInstance]) -> list[Study]:
    """Group `instances` by study, patient and series.

    Of two files with the same SOP Instance UID, the larger is kept, because the smaller may be truncated.
    """
    studies: dict[tuple[str, int], dict[str, dict[str, ParsedInstance]]] = defaultdict(lambda: defaultdict(dict))
    patients: dict[str, list[set[PatientIdentity]]] = defaultdict(list)
    for instance in instances:
        study_uid, series_uid, instance_uid, _ = (tags.get_text(instance.header, keyword) for keyword in _UID_KEYWORDS)
        patient_index = _assign_patient(patients[study_uid], PatientIdentity.from_header(instance.header))
        instances_by_uid = studies[study_uid, patient_index][series_uid]
        existing = instances_by_uid.get(instance_uid, instance)
        instances_by_uid[instance_uid] = max(existing, instance, key=lambda duplicate: duplicate.size)
    return [_build_study(study_uid, series.values()) for (study_uid, _), series in studies.items()]


def _build_study(study_uid: str, instances_by_series: Collection[dict[str, ParsedInstance]]) -> Study:
    series = (_build_series(list(instances.values())) for instances in instances_by_series)
    paths = {key: instance.path for instances in instances_by_series for key, instance in instances.items()}
    return Study(study_uid, sorted(series, key=_get_series_sort_key), paths)


def _assign_patient(patients: list[set[PatientIdentity]], identity: PatientIdentity) -> int:
    """Add `identity` to the first of `patients` whose identities all match it, or to a new one. Return its index."""
    index = next(
        (index for index, identities in enumerate(patients) if all(map(identity.matches, identities))), len(patients)
    )
    if index == len(patients):
        patients.append(set())
    patients[index].add(identity)
    return index


def _build_series(instances: list[ParsedInstance]) -> Series:
    frames = [frame for instance in instances for frame in instance.frames]
    series = Series.from_frames(instances[0].header, frames)
    if sum(limits.count_samples(instance.header) for instance in instances) > limits.MAX_SERIES_PIXELS:
        return _refuse_pixels(series, "the series", limits.MAX_SERIES_PIXELS)
    if series.is_slice_stack and any(frame.rows * frame.columns > limits.MAX_SLICE_PIXELS for frame in frames):
        return _refuse_pixels(series, "a slice", limits.MAX_SLICE_PIXELS)
    return series


def _refuse_pixels(series: Series, subject: str, limit: int) -> Series:
    def raise_error() -> NoReturn:
        raise UnreadableError(f"{subject} has more than {limit:,}, which is the limit")

    return replace(series, frames=[replace(frame, load_pixels=raise_error) for frame in series.frames])


def _get_series_sort_key(series: Series) -> tuple[float, str]:
    return tags.get_number(series.header, "SeriesNumber") or 0, series.uid
