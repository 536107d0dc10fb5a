"""Writing of result files to an output directory."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import BinaryIO

import imagecodecs

from kneemetry.imaging import Frame, Series, tags
from kneemetry.measurements import Report, Side
from kneemetry.reports.attributes import serialize_dataset
from kneemetry.reports.drawing import Drawing
from kneemetry.reports.encapsulated_pdf import extract_pdf
from kneemetry.reports.encoding import encode
from kneemetry.reports.numbering import SeriesNumberAllocator
from kneemetry.reports.secondary_capture import convert_raster_to_dicom

_MAX_NAME_LENGTH = 40
_PNG_COMPRESSION_LEVEL = 1


def write_results(reports: Sequence[Report], series: Sequence[Series], output_directory: Path) -> list[Path]:
    """Write the DICOM objects, the key image as a PNG, and the PDF of each of `reports` to `output_directory`.

    Return the paths. `reports` are those of one study. Previous results for the same images are overwritten.
    """
    encode_files = partial(_encode_files, series=series, allocator=SeriesNumberAllocator())
    paths = []
    with ThreadPoolExecutor(len(Side)) as pool:
        for contents in pool.map(encode_files, reports):
            for name, content in contents.items():
                with create_private_file(output_directory / name) as stream:
                    stream.write(content)
                paths.append(output_directory / name)
    return paths


def _encode_files(report: Report, series: Sequence[Series], allocator: SeriesNumberAllocator) -> dict[str, bytes]:
    """Return the content of each result file of `report`, by file name."""
    document, *states, key_image, pdf = encode(report, series, allocator=allocator, pdf=True)
    frame = Drawing(report, series).frames[0]
    prefix = _build_file_prefix(frame)
    stem = f"{prefix}-{report.analysis}-{report.side or 'unknown'}"
    files = {f"{stem}-sr.dcm": document, f"{stem}-key.dcm": key_image}
    files |= {f"{stem}-gsps-{state.InstanceNumber}.dcm": state for state in states}
    if frame.is_raster_file:
        files[f"{prefix}-source.dcm"] = convert_raster_to_dicom(frame)
    png = bytes(imagecodecs.png_encode(key_image.pixel_array, level=_PNG_COMPRESSION_LEVEL))
    contents = {name: serialize_dataset(dataset) for name, dataset in files.items()}
    return contents | {f"{stem}.pdf": extract_pdf(pdf), f"{stem}.png": png}


@contextmanager
def create_private_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing with mode 0600, regardless of the umask and the mode of an existing file."""
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as stream:
        if path.is_file():
            with suppress(PermissionError):  # Raised by file systems without modes, such as FAT.
                path.chmod(0o600)
        yield stream


def _build_file_prefix(frame: Frame) -> str:
    """Return the sanitized accession number or file name, with a digest that distinguishes the images of a study."""
    name = PurePath(frame.source).stem if frame.is_raster_file else tags.get_text(frame.header, "AccessionNumber")
    sanitized_name = re.sub(r"\W+", "-", name)[:_MAX_NAME_LENGTH].strip("-") or "study"
    identifiers = (
        tags.get_text(frame.header, keyword) for keyword in ("PatientID", "StudyInstanceUID", "SOPInstanceUID")
    )
    return f"{sanitized_name}-{hashlib.sha256(' '.join(identifiers).encode()).hexdigest()[:8]}"
