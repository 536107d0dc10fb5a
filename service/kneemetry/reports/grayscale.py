"""The grayscale transformations of an image, as attributes of a presentation state.

A presentation state overrides all of them, including those that it omits, so it must copy them (PS3.4 N.2).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid

from kneemetry.errors import UnreadableError
from kneemetry.imaging import Frame, binning, pixels, tags
from kneemetry.reports import sop_instance
from kneemetry.reports.attributes import build_item, format_decimal, get_word_dtype

_WINDOW_SAMPLES = 500  # The approximate number of samples along the longer side.
_WORD_BITS, _BYTE_BITS = 16, 8
_WORD_RANGE = 2**_WORD_BITS
_NON_DEFAULT_FUNCTIONS = ("LINEAR_EXACT", "SIGMOID")
_X_RAY_CLASSES = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)
"""Their modality LUT restores linear X-ray intensity, and their VOI applies to stored values (PS3.3 C.8.7.1.1.2)."""


class _Lut(NamedTuple):
    first_input: int
    bit_depth: int
    entries: NDArray[np.uint16]


def build_shared_attributes(header: Dataset) -> Dataset:
    """Return the Modality LUT and Softcopy Presentation LUT modules, which apply to all images of a state."""
    shape = tags.get_term(header, "PresentationLUTShape")
    if shape not in ("IDENTITY", "INVERSE"):
        shape = "INVERSE" if pixels.is_inverted(header) else "IDENTITY"
    attributes = _build_modality_module(header)
    attributes.PresentationLUTShape = shape
    return attributes


def build_voi_item(frame: Frame) -> Dataset | None:
    """Return a Softcopy VOI LUT Sequence item for `frame`.

    It contains the first VOI LUT, or else the first window, or else a window estimated from the pixels.
    """
    item = _build_voi_lut(frame.header) or _build_window(frame.header) or _estimate_window(frame)
    if item:
        item.ReferencedImageSequence = [sop_instance.build_image_reference(frame)]
    return item


def _applies_modality_lut(header: Dataset) -> bool:
    return tags.get_text(header, "SOPClassUID") not in _X_RAY_CLASSES


def _build_modality_module(header: Dataset) -> Dataset:
    if not _applies_modality_lut(header):
        return Dataset()
    for source in tags.get_items(header, "ModalityLUTSequence")[:1]:
        if lut := _read_lut(source, header, signed_input=_get_stored_range(header)[0] < 0):
            item = _encode_lut(lut)
            item.ModalityLUTType = tags.get_text(source, "ModalityLUTType") or "US"
            return build_item(ModalityLUTSequence=[item])
    slope, intercept = pixels.get_rescale(header)
    if (slope, intercept) == (1, 0):
        return Dataset()
    return build_item(
        RescaleSlope=format_decimal(slope),
        RescaleIntercept=format_decimal(intercept),
        RescaleType=tags.get_text(header, "RescaleType") or "US",
    )


def _get_stored_range(header: Dataset) -> tuple[int, int]:
    value_count = 1 << int(tags.get_number(header, "BitsStored") or _WORD_BITS)
    minimum = -value_count // 2 if tags.get_number(header, "PixelRepresentation") else 0
    return minimum, minimum + value_count - 1


def _build_voi_lut(header: Dataset) -> Dataset | None:
    slope, intercept = pixels.get_rescale(header) if _applies_modality_lut(header) else (1, 0)
    signed_input = min(slope * value + intercept for value in _get_stored_range(header)) < 0
    if _applies_modality_lut(header) and tags.get_items(header, "ModalityLUTSequence"):
        signed_input = False
    for source in tags.get_items(header, "VOILUTSequence"):
        if lut := _read_lut(source, header, signed_input=signed_input):
            # Rescale the output range: an image's VOI LUT may have 8 to 16 bits, but a state's only 8 or 16.
            entries = np.rint(lut.entries * ((_WORD_RANGE - 1) / (2**lut.bit_depth - 1))).astype(np.uint16)
            return build_item(VOILUTSequence=[_encode_lut(_Lut(lut.first_input, _WORD_BITS, entries))])
    return None


def _read_lut(item: Dataset, header: Dataset, *, signed_input: bool) -> _Lut | None:
    """Parse the LUT in `item` (PS3.3 C.11.2.1.1), or return None if it is malformed.

    pydicom's functions are not used because they reject 9-bit and packed 8-bit entries.
    """
    descriptor, data = tags.get_numbers(item, "LUTDescriptor"), tags.get_values(item, "LUTData")
    if len(descriptor) != 3 or not data:
        return None
    entry_count, first_input, bit_depth = map(int, descriptor)
    entry_count = entry_count % _WORD_RANGE or _WORD_RANGE
    if isinstance(data[0], bytes):
        words = np.frombuffer(data[0], get_word_dtype(header), len(data[0]) // 2).astype("<u2")
    else:
        words = np.array(data).astype("<u2")
    is_packed = bit_depth == _BYTE_BITS and len(words) < entry_count
    entries = (words.view(np.uint8) if is_packed else words)[:entry_count].astype(np.uint16)
    if len(entries) < entry_count or not _BYTE_BITS <= bit_depth <= _WORD_BITS:
        return None
    if signed_input and first_input >= _WORD_RANGE // 2:  # With implicit VR, pydicom may have read SS as US.
        first_input -= _WORD_RANGE
    return _Lut(first_input, max(bit_depth, int(entries.max()).bit_length()), entries)


def _encode_lut(lut: _Lut) -> Dataset:
    entries = lut.entries.astype("u1" if lut.bit_depth == _BYTE_BITS else "<u2")
    item, descriptor = Dataset(), [len(entries) % _WORD_RANGE, lut.first_input, _BYTE_BITS * entries.itemsize]
    item.add_new("LUTDescriptor", "SS" if lut.first_input < 0 else "US", descriptor)
    item.add_new("LUTData", "OW", entries.tobytes() + b"\0" * (entries.nbytes % 2))
    return item


def _build_window(header: Dataset) -> Dataset | None:
    """Return the first window of `header`, or None if it is absent or invalid.

    Only the default VOI LUT Function requires a width of at least 1 (PS3.3 C.11.2.1.2, C.11.2.1.3).
    """
    centre, width = (tags.get_number(header, keyword) for keyword in ("WindowCenter", "WindowWidth"))
    function = tags.get_term(header, "VOILUTFunction")
    if centre is None or width is None or width <= 0 or (width < 1 and function not in _NON_DEFAULT_FUNCTIONS):
        return None
    window = build_item(WindowCenter=format_decimal(centre), WindowWidth=format_decimal(width))
    if function in _NON_DEFAULT_FUNCTIONS:
        window.VOILUTFunction = function
    return window


def _estimate_window(frame: Frame) -> Dataset | None:
    source, _ = binning.reduce_for_analysis(frame)
    step = max(source.rows, source.columns, 4 * _WINDOW_SAMPLES) // _WINDOW_SAMPLES
    try:
        samples = source.get_stored_region(np.s_[::step, ::step])
    except UnreadableError:
        return None
    if _applies_modality_lut(frame.header):
        samples = pixels.compute_modality_values(samples, frame.header)
    low, high = np.percentile(samples, [0.5, 99.5])
    return build_item(WindowCenter=format_decimal((low + high) / 2), WindowWidth=format_decimal(max(high - low, 1)))
