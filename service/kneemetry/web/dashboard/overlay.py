"""The JSON that the viewer draws for a report: landmarks, lines, regions of interest and the measurement table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kneemetry.analyses.editing import get_side_draft
from kneemetry.imaging import Frame, Lps, Series
from kneemetry.measurements import MEASUREMENT_SETS, Landmark, Report, get_projection_axis
from kneemetry.reports import formatting
from kneemetry.reports.drawing import Drawing
from kneemetry.reports.projection import PixelCoordinates, project_point
from kneemetry.repositories.reviews import ReviewTarget
from kneemetry.services.contralateral import find_swapped_revision
from kneemetry.web.dashboard import measurement_table
from kneemetry.web.dashboard.rendering import render_fragment
from kneemetry.web.dashboard.stacks import get_frame_reference

_SLICE_MARGIN, _SLICE_MIN_SIZE_MM = 1.6, 110
_JOINT_MARGIN, _JOINT_MIN_SIZE_RATIO = 1.8, 0.13


def build_overlay(report: Report, study: Sequence[Series], previous: Report | None = None) -> dict[str, Any]:
    """Return the overlay of `report` in image pixel coordinates.

    `changes` lists the values that differ from `previous`, and `losses` describes those that `report` lacks.
    """
    rows = measurement_table.build_rows(report, previous)
    drawing = Drawing(report, study) if report.measurements or report.groove_profile else None
    return {
        "landmarks": get_editable_landmarks(report),
        "annotations": list(_build_frame_annotations(report, drawing)) if drawing else [],
        "is_cross_plane": drawing is not None and drawing.is_cross_plane,
        "regions": list(_build_regions(report, study)),
        "title": formatting.format_title(report),
        "table": render_fragment("measurement_table.html", rows=rows, report=report, selectable=True),
        "changes": [
            f"{row.label}: {row.previous_value} → {row.value or 'withheld'}" for row in rows if row.previous_value
        ],
        "losses": describe_lost_values(report, previous) if previous else [],
    }


def describe_lost_values(report: Report, previous: Report) -> list[str]:
    """Return a sentence with the names of the values that `previous` has and `report` lacks, if there are any."""
    labels = [formatting.get_label(key) for key in previous.measurements if key not in report.measurements]
    return [f"These values of the current result would be lost: {', '.join(labels)}."] if labels else []


def describe_side_change(report: Report, target: ReviewTarget) -> list[str]:
    """Return a line for each side that changes if `report` replaces the revision of `target`."""
    previous_side = target.base.report.side
    lines = [f"Side: {previous_side or 'unknown'} → {report.side}"] if report.side is not previous_side else []
    if report.side and find_swapped_revision(target, report.side):
        lines.append(f"Side of the other leg on this image: {report.side} → {report.side.opposite}")
    return lines


def get_editable_landmarks(report: Report) -> dict[str, Landmark]:
    """Return the landmarks of `report` that a reviewer can move."""
    return {
        name: report.landmarks[name]
        for name in MEASUREMENT_SETS[report.analysis].editable_landmarks
        if name in report.landmarks
    }


def build_base_landmarks(start: str, report: Report) -> dict[str, dict[str, Landmark]]:
    """Return the landmarks to which an edit from `start` applies, and under "START:SIDE" those of a side draft."""
    side_draft = get_side_draft(report)
    by_side = {f"{start}:{side_draft.side}": get_editable_landmarks(side_draft)} if side_draft else {}
    return {start: get_editable_landmarks(report)} | by_side


def _serialize_point(point: PixelCoordinates) -> dict[str, float]:
    return {"x": float(point[0]), "y": float(point[1])}


def _build_frame_annotations(report: Report, drawing: Drawing) -> Iterator[dict[str, Any]]:
    """Yield the lines and labels of each frame.

    A line that several measurements share is listed once with all their keys.
    """
    strokes = [stroke for key in report.measurements for stroke in drawing.list_polylines(key)]
    strokes += drawing.list_groove_polylines()
    for annotation in drawing.list_annotations():
        lines: dict[object, dict[str, Any]] = {}
        for stroke in (stroke for stroke in strokes if stroke.frame is annotation.frame):
            line = {
                "points": [*map(_serialize_point, stroke.points)],
                "guide": stroke.is_guide,
                "hidden": stroke.is_hidden,
                "keys": [],
            }
            geometry_key = stroke.points.round(2).tobytes(), stroke.is_guide, stroke.is_hidden
            lines.setdefault(geometry_key, line)["keys"].append(stroke.key)
        labels = [
            {
                "key": key,
                "anchor": _serialize_point(anchor),
                "text": f"{formatting.get_label(key)} {formatting.format_value(key, report.measurements[key])}",
            }
            for key, anchor in annotation.label_anchors.items()
        ]
        yield get_frame_reference(annotation.frame) | {"strokes": list(lines.values()), "labels": labels}


def _build_regions(report: Report, study: Sequence[Series]) -> Iterator[dict[str, Any]]:
    frames = {(frame.source, frame.number): frame for series in study for frame in series.frames}
    landmarks = {
        name: (frames[landmark.image, landmark.frame], np.array([landmark.x, landmark.y]))
        for name, landmark in get_editable_landmarks(report).items()
    }
    if landmarks:
        insets = MEASUREMENT_SETS[report.analysis].insets
        axis = get_projection_axis(report)
        yield from _build_joint_regions(landmarks, insets) if insets else _build_slice_regions(landmarks, axis)


_LandmarkPositions = dict[str, tuple[Frame, PixelCoordinates]]


def _build_region(
    caption: str, frame: Frame, points: Sequence[PixelCoordinates], margin: float, min_size: float
) -> dict[str, Any]:
    """Return a region that shows `margin` times the extent of `points`, and at least `min_size` pixels."""
    return get_frame_reference(frame) | {
        "caption": caption,
        "points": [*map(_serialize_point, points)],
        "margin": margin,
        "min_size": min_size,
    }


def _build_slice_regions(landmarks: _LandmarkPositions, axis: Lps | None) -> Iterator[dict[str, Any]]:
    """Yield a region for each slice with landmarks, ordered by descending landmark count.

    All cover the same anatomy.
    """
    for frame, _ in Counter(source_frame for source_frame, _ in landmarks.values()).most_common():
        caption = " ".join(name for name, (source_frame, _) in landmarks.items() if source_frame is frame)
        points = [project_point(point, source_frame, frame, axis) for source_frame, point in landmarks.values()]
        min_size = _SLICE_MIN_SIZE_MM / frame.spacing.x if frame.spacing else 1
        yield _build_region(caption, frame, points, _SLICE_MARGIN, min_size)


def _build_joint_regions(
    landmarks: _LandmarkPositions, insets: Sequence[tuple[str, Sequence[str]]]
) -> Iterator[dict[str, Any]]:
    """Yield a region for the entire radiograph, then one for each (caption, landmark names) pair in `insets`."""
    frame = next(iter(landmarks.values()))[0]
    min_size = _JOINT_MIN_SIZE_RATIO * max(frame.columns, frame.rows * frame.aspect_ratio)
    corners = [np.zeros(2), np.array([frame.columns, frame.rows], float)]
    yield _build_region("Whole", frame, corners, 1.02, 1) | {"is_full_image": True}
    for caption, names in insets:
        if points := [landmarks[name][1] for name in names if name in landmarks]:
            yield _build_region(caption, frame, points, _JOINT_MARGIN, min_size)
