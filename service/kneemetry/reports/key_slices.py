"""Selection of the slices that the key image of a slice stack shows."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from kneemetry.errors import UnreadableError, UnsuitableError
from kneemetry.imaging import Frame, Lps, Plane, Stack
from kneemetry.imaging.reformat import reformat_stack
from kneemetry.reports.drawing import Drawing

MAX_SLICE_COUNT = 12
_REFORMAT_STEP_MM = 1.0


def select_key_slices(drawing: Drawing) -> Drawing:
    """Return the measurements of `drawing` on the slices that the key image shows.

    These are the source slices, with two exceptions. Cross-plane slices are replaced by one reformatted slice through
    each group of landmarks. If there are more than `MAX_SLICE_COUNT` slices, each group is shown on one of its own.
    """
    frames = {name: landmark.frame for name, landmark in drawing.landmarks.items()}
    if drawing.is_cross_plane:
        with suppress(UnreadableError, UnsuitableError):  # The source slices still show the points.
            frames = _select_reformatted_frames(drawing)
    elif len(set(frames.values())) > MAX_SLICE_COUNT:
        frames = {name: frames[group[0]] for group in _iter_groups(drawing) for name in group}
    return drawing.project_onto_frames(frames)


def _iter_groups(drawing: Drawing) -> Iterator[list[str]]:
    """Yield the landmarks of each slice group of `drawing`, then each other landmark as a group of one."""
    groups = drawing.measurement_set.slice_groups
    for group in groups:
        if names := [name for name in group if name in drawing.landmarks]:
            yield names
    yield from ([name] for name in drawing.landmarks if not any(name in group for group in groups))


def _select_reformatted_frames(drawing: Drawing) -> dict[str, Frame]:
    """Return, for each landmark, the reformatted slice that is nearest to the centroid of its group."""
    assert drawing.axis is not None
    plane = list(Plane)[int(np.abs(drawing.axis).argmax())]
    groups = list(_iter_groups(drawing))
    centroids = [np.mean([_get_position(drawing, name) for name in group], axis=0) for group in groups]
    stack = reformat_stack(_build_source_stack(drawing), plane, _REFORMAT_STEP_MM, centroids)
    return {
        name: stack.frames[stack.locate_point(centroid)[0]]
        for group, centroid in zip(groups, centroids, strict=True)
        for name in group
    }


def _build_source_stack(drawing: Drawing) -> Stack:
    """Return the stack that contains the landmarks. A series of both knees has one stack for each."""
    series = next(series for series in drawing.series if drawing.frames[0] in series.frames)
    return max(Stack.split_series(series), key=lambda stack: len(set(stack.frames).intersection(drawing.frames)))


def _get_position(drawing: Drawing, name: str) -> Lps:
    frame, point = drawing.landmarks[name]
    if frame.image_plane is None:
        raise UnsuitableError(f"The image of landmark {name} does not state its position.")
    return frame.image_plane.to_patient(*point)
