"""Selection of the importer for a source file or directory."""

from collections.abc import Iterator
from pathlib import Path

from kneemetry.datasets.csv_landmarks import read_landmark_csv
from kneemetry.datasets.image_lookup import ImageLookup
from kneemetry.datasets.schema import DataSetError
from kneemetry.datasets.slicer import is_markups_file, read_slicer_cases
from kneemetry.datasets.validation import CaseCandidate
from kneemetry.measurements import SkippedInput


def read_case_candidates(
    source: Path, image_directory: Path | None = None, first_pixel: float = 0.5, slicer_spacing_mm: float | None = None
) -> Iterator[CaseCandidate | SkippedInput]:
    """Yield the cases of `source`, which is a CSV file, a markups file or a directory of markups files.

    `image_directory` and `first_pixel` apply to CSV files, and `slicer_spacing_mm` to markups files.
    """
    if source.is_file() and not is_markups_file(source):
        yield from read_landmark_csv(source, ImageLookup(image_directory or source.parent), first_pixel)
        return
    if not (files := sorted(filter(is_markups_file, source.rglob("*"))) if source.is_dir() else [source]):
        raise DataSetError(f"{source} contains no .mrk.json or .fcsv file. To import a CSV file, specify the file.")
    image_lookup = ImageLookup(source)
    for file in files:
        yield from read_slicer_cases(file, image_lookup, slicer_spacing_mm)
