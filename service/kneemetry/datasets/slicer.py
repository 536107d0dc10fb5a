"""Import of 3D Slicer markups. Points are mapped to the images in the directory of the markups file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from kneemetry.analyses.run import route_series
from kneemetry.datasets.csv_reader import parse_side
from kneemetry.datasets.image_lookup import ImageLookup, copy_without_pixels
from kneemetry.datasets.landmark_names import parse_landmark_label
from kneemetry.datasets.markups import SUFFIXES, read_markups
from kneemetry.datasets.schema import DataSetError
from kneemetry.datasets.validation import CaseCandidate
from kneemetry.datasets.writer import LabelledCase
from kneemetry.errors import UnsuitableError
from kneemetry.imaging import Frame, ImagePlane, Lps, Series, Spacing, Stack
from kneemetry.imaging.geometry import Orientation, read_spacing
from kneemetry.imaging.laterality import normalize_text
from kneemetry.measurements import MEASUREMENT_SETS, Landmark, Side, SkippedInput

_IDENTITY_ORIENTATION = Orientation(np.array([1.0, 0, 0]), np.array([0, 1.0, 0]))
_SLICE_TOLERANCE_MM, _PLANE_TOLERANCE_MM = 0.05, 1.0
_DENSITY_UNITS_MM = {1: 25.4, 2: 10.0}
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")


def is_markups_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".")


def read_slicer_cases(
    path: Path, image_lookup: ImageLookup, spacing_mm: float | None
) -> Iterator[CaseCandidate | SkippedInput]:
    """Yield a candidate for each analysis and side in the markups file `path`, or a `SkippedInput` if it is invalid.

    `spacing_mm` is the pixel spacing that Slicer used for a radiograph whose header is ambiguous.
    """
    try:
        cases = _group_points_by_case(path)
    except DataSetError as error:
        yield SkippedInput(source=str(path), reason=str(error))
        return
    for (analysis, side), points in cases.items():
        yield CaseCandidate(str(path), partial(_build_case, path, image_lookup, analysis, side, points, spacing_mm))


def _get_stem(path: Path) -> str:
    return path.name[: -next(len(suffix) for suffix in SUFFIXES if path.name.lower().endswith(suffix))]


def _group_points_by_case(path: Path) -> dict[tuple[str, Side | None], dict[str, Lps]]:
    cases: dict[tuple[str, Side | None], dict[str, Lps]] = {}
    file_name_side = parse_side(_get_stem(path)) or parse_side(normalize_text(_get_stem(path)).rpartition(" ")[2])
    for label, point in read_markups(path):
        if (parsed_label := parse_landmark_label(label)) is None:
            raise DataSetError(f"Unknown landmark {label!r}. Rename or delete that point.")
        analysis, name, side = parsed_label
        if name in (case := cases.setdefault((analysis, side or file_name_side), {})):
            raise DataSetError(f"Two points are named {name}. For two sides, write R_{name} and L_{name}.")
        case[name] = point
    return cases


def _build_case(
    path: Path,
    image_lookup: ImageLookup,
    analysis: str,
    side: Side | None,
    points: Mapping[str, Lps],
    spacing_mm: float | None,
) -> LabelledCase:
    matching_paths = [
        image_path
        for image_path in sorted(path.parent.iterdir())
        if not is_markups_file(image_path)
        and f"{normalize_text(_get_stem(path))} ".startswith(f"{normalize_text(image_path.stem)} ")
    ]
    matching_series = [
        (image_path, series)
        for image_path in matching_paths
        for study in image_lookup.read_studies_in(image_path)
        for series in study.series
    ]
    candidates = matching_series or [
        (path.parent, series) for study in image_lookup.read_studies_in(path.parent) for series in study.series
    ]
    compatible = [
        (image_path, series) for image_path, series in candidates if analysis in route_series(series).analyses
    ]
    if len({series.study for _, series in compatible}) != 1:
        raise DataSetError(
            f"The directory of the markups file must contain exactly one study that is suitable for {analysis}. "
            "Move the file, or give it the name of its image."
        )
    if MEASUREMENT_SETS[analysis].is_slice_stack:
        series, landmarks = _locate_on_stack([series for _, series in compatible], points)
        return LabelledCase(analysis, series, side, landmarks)
    radiographs = [(image_path, series, frame) for image_path, series in compatible for frame in series.frames]
    if len(radiographs) != 1:
        raise DataSetError(f"The markups file matches {len(radiographs)} radiographs. Give it the name of its image.")
    image_path, series, frame = radiographs[0]
    plane = _get_radiograph_plane(frame, image_path, spacing_mm)
    if any(abs((point - plane.position) @ plane.orientation.normal) > _PLANE_TOLERANCE_MM for point in points.values()):
        raise DataSetError(f"A point is more than {_PLANE_TOLERANCE_MM:g} mm from the plane of the radiograph.")
    landmarks = {name: frame.create_landmark(*plane.to_image(point)) for name, point in points.items()}
    return LabelledCase(analysis, copy_without_pixels(series), side, landmarks)


def _locate_on_stack(study: Sequence[Series], points: Mapping[str, Lps]) -> tuple[Series, dict[str, Landmark]]:
    """Return the series that contains `points`, and the points as landmarks on its slices.

    If several series contain the points, the series whose slice planes pass through them is selected.
    """
    stacks = [
        stack
        for series in study
        for stack in _build_stacks(series)
        if all(_contains_point(stack, point) for point in points.values())
    ]
    if len(stacks) > 1:
        stacks = [
            stack
            for stack in stacks
            if max(_compute_slice_distance(stack, point) for point in points.values()) < _SLICE_TOLERANCE_MM
        ] or stacks
    if not stacks:
        raise DataSetError("The points lie outside the images. Check the coordinate system of the markups file.")
    if len(stacks) > 1:
        raise DataSetError(f"The points match {len(stacks)} series. Keep only the annotated series in the directory.")
    return stacks[0].series, {name: stacks[0].create_landmark(point) for name, point in points.items()}


def _build_stacks(series: Series) -> list[Stack]:
    try:
        return Stack.split_series(copy_without_pixels(series))
    except UnsuitableError:
        return []


def _compute_slice_distance(stack: Stack, point: Lps) -> float:
    return float(np.abs(stack.offsets - point @ stack.normal).min())


def _contains_point(stack: Stack, point: Lps) -> bool:
    (_, x, y), frame = stack.locate_point(point), stack.frames[0]
    return (
        0 <= x <= frame.columns
        and 0 <= y <= frame.rows
        and _compute_slice_distance(stack, point) <= stack.step / 2 + _SLICE_TOLERANCE_MM
    )


def _get_radiograph_plane(frame: Frame, image_path: Path, spacing_mm: float | None) -> ImagePlane:
    """Return the image plane that ITK, Slicer's reader, assigns to `frame`. The default position is the origin."""
    raster_spacing = (
        _read_raster_spacing(image_path if image_path.is_file() else next(image_path.rglob(frame.source)))
        if frame.is_raster_file
        else None
    )
    spacing = (
        Spacing(spacing_mm, spacing_mm * frame.aspect_ratio)
        if spacing_mm
        else raster_spacing or _read_radiograph_spacing(frame)
    )
    return ImagePlane(
        np.zeros(3) if frame.position is None else frame.position, frame.orientation or _IDENTITY_ORIENTATION, spacing
    )


def _read_raster_spacing(path: Path) -> Spacing:
    with Image.open(path) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            raise DataSetError("The image has an EXIF rotation, which Slicer ignores. Save the image upright first.")
        unit, density = _DENSITY_UNITS_MM.get(image.info.get("jfif_unit", 0)), image.info.get("jfif_density", (0, 0))
    return Spacing(unit / density[0], unit / density[1]) if unit and all(density) else Spacing(1, 1)


def _read_radiograph_spacing(frame: Frame) -> Spacing:
    """Return the spacing that Slicer reads from `frame`. Raise `DataSetError` if the spacing attributes differ.

    Slicer's readers and versions do not all use the same attribute.
    """
    is_capture = "Secondary Capture" in frame.header.SOPClassUID.name
    default_keyword = "PixelSpacing" if is_capture else "ImagerPixelSpacing"
    default_spacing = read_spacing(frame.header, default_keyword) or Spacing(1, 1)
    header_spacings = filter(None, (read_spacing(frame.header, keyword) for keyword in _SPACING_KEYWORDS))
    if conflicting := next(
        (spacing for spacing in header_spacings if not np.allclose(spacing, default_spacing, rtol=1e-4)), None
    ):
        raise DataSetError(
            f"Slicer may have used a pixel spacing of {default_spacing.x:g} or {conflicting.x:g} mm. "
            "Set --slicer-spacing to the Image Spacing in its Volumes module."
        )
    return default_spacing
