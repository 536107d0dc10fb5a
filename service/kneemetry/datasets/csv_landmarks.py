"""Import of landmarks from CSV, in long format (one row per landmark) or wide format (one row per knee or leg)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kneemetry.datasets.csv_reader import CsvRow, read_table
from kneemetry.datasets.image_lookup import ImageLookup, copy_without_pixels
from kneemetry.datasets.landmark_names import parse_landmark_label
from kneemetry.datasets.schema import DataSetError, Split
from kneemetry.datasets.validation import CaseCandidate
from kneemetry.datasets.writer import LabelledCase
from kneemetry.imaging import Series
from kneemetry.measurements import Landmark, Side
from kneemetry.measurements.report import SkippedInput

PROSTHESIS = "total knee prosthesis"
_SPLITS = {str(split): split for split in Split} | {"training": Split.TRAIN, "val": Split.VALIDATION}
_EXPECTED_COLUMNS = "image, landmark, x and y, or with image and pairs such as v1_x and v1_y"


class _CsvLandmark(NamedTuple):
    row: CsvRow
    analysis: str
    name: str
    side: Side | None
    x: float
    y: float


def read_landmark_csv(
    path: Path, image_lookup: ImageLookup, first_pixel: float
) -> Iterator[CaseCandidate | SkippedInput]:
    """Yield a candidate for each case in the CSV file `path`, and a `SkippedInput` for each unresolved image.

    `first_pixel` is the coordinate that the file uses for the centre of the first pixel.
    """
    cases = defaultdict[tuple[str, str, Side | None], list[tuple[_CsvLandmark, Series, Landmark]]](list)
    for point in [point for row in read_table(path, _is_header, _EXPECTED_COLUMNS) for point in _parse_landmarks(row)]:
        frame_number = point.row.get_number("frame")
        try:
            series, frame = image_lookup.find_frame(
                point.row.get_text("image"), None if frame_number is None else int(frame_number)
            )
        except DataSetError as error:
            yield SkippedInput(source=f"{path.name}, image {point.row.get_text('image')}", reason=str(error))
            continue
        image_key = series.uid if series.is_slice_stack else f"{frame.header.SOPInstanceUID} {frame.number}"
        landmark = frame.create_landmark(point.x + 0.5 - first_pixel, point.y + 0.5 - first_pixel)
        cases[image_key, point.analysis, point.side].append((point, series, landmark))
    for entries in cases.values():
        yield CaseCandidate(entries[0][0].row.location, partial(_build_case, entries))


def _is_header(column_names: set[str]) -> bool:
    return "image" in column_names and (
        {"landmark", "x", "y"} <= column_names or any(_find_coordinate_columns(column_names))
    )


def _find_coordinate_columns(column_names: set[str]) -> Iterator[tuple[str, str, str]]:
    """Yield (landmark label, x column, y column) for each landmark in a wide-format header."""
    for name in sorted(column_names):
        if name.endswith("x") and parse_landmark_label(name[:-1]):
            yield name[:-1], name, f"{name[:-1]}y"
        elif name.startswith("x") and parse_landmark_label(name[1:]):
            yield name[1:], name, f"y{name[1:]}"


def _parse_landmarks(row: CsvRow) -> Iterator[_CsvLandmark]:
    is_long_format = "x" in row.cells
    fields = [(row.get_text("landmark"), "x", "y")] if is_long_format else _find_coordinate_columns(set(row.cells))
    for label, *columns in fields:
        x, y = map(row.get_number, columns)
        if x is None and y is None:
            continue
        if x is None or y is None or not row.get_text("image"):
            raise row.create_error(f"{label} requires values for image, x and y.")
        if (parsed_label := parse_landmark_label(label)) is None:
            raise row.create_error(f"unknown landmark {label!r}.")
        analysis, name, side = parsed_label
        if side and row.get_side() not in (None, side):
            raise row.create_error(f"the side of {label} conflicts with the side column.")
        yield _CsvLandmark(row, analysis, name, side or row.get_side(), x, y)


def _build_case(entries: Sequence[tuple[_CsvLandmark, Series, Landmark]]) -> LabelledCase:
    (first, series, _), rows = entries[0], [point.row for point, _, _ in entries]
    landmarks: dict[str, Landmark] = {}
    for point, _, landmark in entries:
        if landmarks.setdefault(point.name, landmark) != landmark:
            raise DataSetError(
                f"Line {point.row.line_number} has a second position for {point.name}. For two legs, add a side column."
            )
    split = _get_common_value("split", [row.get_text("split").casefold() or None for row in rows])
    if split and split not in _SPLITS:
        raise DataSetError(f"The split is {split!r}. Write train, validation or test.")
    prosthesis = _get_common_value("prosthesis", [row.get_boolean("prosthesis") for row in rows])
    return LabelledCase(
        first.analysis,
        copy_without_pixels(series),
        first.side,
        landmarks,
        implants=None if prosthesis is None else [PROSTHESIS] * prosthesis,
        spacing_mm=_get_common_value("spacing", [row.get_number("spacing") for row in rows]),
        patient=_get_common_value("patient", [row.get_text("patient") or None for row in rows]),
        split=_SPLITS[split] if split else None,
    )


def _get_common_value[T](column: str, values: Sequence[T | None]) -> T | None:
    if len(distinct_values := set(values) - {None}) > 1:
        raise DataSetError(f"The rows of this case have different values in the {column} column.")
    return next(iter(distinct_values), None)
