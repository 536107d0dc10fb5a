"""The overlay planes and display shutter of an image, as attributes of a presentation state.

A viewer applies only the overlays that the state activates, and only the state's own shutter (PS3.4 N.2.3).
"""

from collections.abc import Sequence

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.utils import pack_bits

from kneemetry.imaging import Frame, tags
from kneemetry.reports.attributes import build_item, get_word_dtype

_GROUPS = frozenset(range(0x6000, 0x6020, 2))
_ROWS, _COLUMNS, _FRAME_COUNT, _TYPE, _ORIGIN, _FRAME_ORIGIN = 0x0010, 0x0011, 0x0015, 0x0040, 0x0050, 0x0051
_BITS_ALLOCATED, _BIT_POSITION, _ACTIVATION_LAYER, _DATA = 0x0100, 0x0102, 0x1001, 0x3000
_EDGES = tuple(f"Shutter{edge}Edge" for edge in ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal"))
_MIN_VERTEX_COUNT = 3
_MAX_P_VALUE = 0xFFFF


def activate_overlays(state: Dataset, frames: Sequence[Frame], layer: str) -> bool:
    """Activate the overlays of `frames` in `layer`, and return whether there are any. Set the shutter of `state` first.

    The overlays are not copied, so each image and frame shows its own, embedded or separate (PS3.3 C.11.7).
    """
    groups = {group for frame in frames for group in _list_groups(frame.header)}
    shutter_groups = {_get_bitmap_shutter_group(frame.header) for frame in frames}
    for group in groups - {state.get("ShutterOverlayGroup")}:
        state.add_new((group, _ACTIVATION_LAYER), "CS", "" if group in shutter_groups else layer)
    return bool(groups - shutter_groups)


def build_shutter(frame: Frame, *, is_grayscale: bool) -> Dataset:
    """Return the Display Shutter or Bitmap Display Shutter module of `frame`. A malformed shape is omitted."""
    header = frame.header
    shutter = _build_bitmap_shutter(frame) or _build_geometric_shutter(header)
    if not shutter:
        return shutter
    p_value = int(tags.get_number(header, "ShutterPresentationValue") or 0) & _MAX_P_VALUE
    shutter.ShutterPresentationValue = p_value
    if not is_grayscale:
        colour = _read_integers(header, "ShutterPresentationColorCIELabValue")
        grey = hd.color.CIELabColor(100 * p_value / _MAX_P_VALUE, 0, 0).value
        shutter.ShutterPresentationColorCIELabValue = colour if len(colour) == 3 else list(grey)
    return shutter


def _list_groups(header: Dataset) -> set[int]:
    return {tag.group for tag in header.keys()} & _GROUPS  # noqa: SIM118  Iterating a dataset parses its elements.


def _read_integers(header: Dataset, keyword: str) -> list[int]:
    return [round(number) for number in tags.get_numbers(header, keyword)]


def _build_geometric_shutter(header: Dataset) -> Dataset:
    shutter, shapes = Dataset(), []
    for shape in dict.fromkeys(tags.get_terms(header, "ShutterShape")):
        if geometry := _read_geometry(header, shape):
            shutter.update(geometry)
            shapes.append(shape)
    if shapes:
        shutter.ShutterShape = shapes
    return shutter


def _read_geometry(header: Dataset, shape: str) -> Dataset | None:
    """Return the attributes of the shutter `shape`, or None if they are incomplete or degenerate (PS3.3 C.7.6.11)."""
    match shape:
        case "RECTANGULAR":
            match [_read_integers(header, keyword) for keyword in _EDGES]:
                case [[left], [right], [upper], [lower]] if left < right and upper < lower:
                    return build_item(**dict(zip(_EDGES, (left, right, upper, lower), strict=True)))
        case "CIRCULAR":
            match _read_integers(header, "CenterOfCircularShutter"), _read_integers(header, "RadiusOfCircularShutter"):
                case [row, column], [radius] if radius > 0:
                    return build_item(CenterOfCircularShutter=[row, column], RadiusOfCircularShutter=radius)
        case "POLYGONAL":
            coordinates = _read_integers(header, "VerticesOfThePolygonalShutter")
            if len(coordinates) >= 2 * _MIN_VERTEX_COUNT and len(coordinates) % 2 == 0:
                return build_item(VerticesOfThePolygonalShutter=coordinates)
    return None


def _get_bitmap_shutter_group(header: Dataset) -> int | None:
    group = int(tags.get_number(header, "ShutterOverlayGroup") or 0)
    return group if group in _GROUPS and "BITMAP" in tags.get_terms(header, "ShutterShape") else None


def _build_bitmap_shutter(frame: Frame) -> Dataset | None:
    """Return the bitmap shutter of `frame` with a copy of its overlay plane, or None.

    The overlay plane must be in the state and must have the size of the image (PS3.3 C.7.6.15).
    """
    source_group = _get_bitmap_shutter_group(frame.header)
    if source_group is None or (mask := _read_overlay_plane(frame, source_group)) is None:
        return None
    # Use the lowest group that no other overlay uses: DCMTK rejects a state whose shutter is in a group above 600E.
    group = min({source_group} | (_GROUPS - _list_groups(frame.header)))
    shutter = build_item(ShutterShape="BITMAP", ShutterOverlayGroup=group)
    for element, vr, value in (
        (_ROWS, "US", frame.rows),
        (_COLUMNS, "US", frame.columns),
        (_TYPE, "CS", "G"),
        (_ORIGIN, "SS", [1, 1]),
        (_BITS_ALLOCATED, "US", 1),
        (_BIT_POSITION, "US", 0),
        (_DATA, "OW", pack_bits(mask)),
    ):
        shutter.add_new((group, element), vr, value)
    return shutter


def _read_overlay_plane(frame: Frame, group: int) -> NDArray[np.uint8] | None:
    """Return the overlay plane in `group` that applies to `frame`, or None if it is absent or differs in size."""
    header, shape = frame.header, (frame.rows, frame.columns)
    try:
        if (header[group, _ROWS].value, header[group, _COLUMNS].value) != shape:
            return None
        data, index = header[group, _DATA], 0
        if (group, _FRAME_COUNT) in header:
            index = frame.number - (header[group, _FRAME_ORIGIN].value if (group, _FRAME_ORIGIN) in header else 1)
        words = np.frombuffer(data.value, "<u2" if data.VR == "OB" else get_word_dtype(header)).astype("<u2")
        bits, size = np.unpackbits(words.view(np.uint8), bitorder="little"), frame.rows * frame.columns
        return bits[index * size : (index + 1) * size].reshape(shape) if index >= 0 else None
    except KeyError, TypeError, ValueError:
        return None
