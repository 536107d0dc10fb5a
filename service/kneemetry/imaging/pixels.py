"""Decoding of pixel data and its conversion to grayscale values."""

from typing import IO, Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.pixels.utils import as_pixel_options, pixel_dtype

from kneemetry.imaging import tags
from kneemetry.imaging.codecs import TRANSFER_SYNTAXES, get_decoding_plugin

type GrayscaleArray = NDArray[np.float32]

TRUNCATED_MESSAGE = "the file is cut short, or holds none"
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def decode_pixels(
    header: Dataset, source: Dataset | memoryview | IO[bytes], index: int = 0, **options: Any
) -> NDArray[Any]:
    """Return the stored values of the zero-based frame `index`, with colour converted to RGB.

    `source` is a dataset, the value of Pixel Data, or a file positioned at that value. `options` override the decoding
    options that pydicom derives from `header`.
    """
    syntax = header.file_meta.TransferSyntaxUID
    if syntax not in TRANSFER_SYNTAXES:
        raise ValueError(f"the transfer syntax is not supported: {syntax.name}")
    if isinstance(source, Dataset) and "PixelData" not in source:
        raise ValueError(TRUNCATED_MESSAGE)
    options = as_pixel_options(
        header, pixel_keyword="PixelData", decoding_plugin=get_decoding_plugin(syntax), **options
    )
    indices = [index] if options["number_of_frames"] > 1 else None  # With `indices`, pydicom copies the decoded frame.
    stored, _ = next(get_decoder(syntax).iter_array(cast("BinaryIO", source), indices=indices, **options))
    if 8 * stored.itemsize < options["bits_allocated"]:  # The codestream has a lower precision than the header.
        stored = stored.astype(pixel_dtype(header))
    if tags.get_term(header, "PhotometricInterpretation") == "PALETTE COLOR":
        return apply_color_lut(stored, header)[..., :3]
    return stored


def get_rescale(header: Dataset) -> tuple[float, float]:
    """Return Rescale Slope and Rescale Intercept, which default to 1 and 0."""
    return tags.get_number(header, "RescaleSlope") or 1.0, tags.get_number(header, "RescaleIntercept") or 0.0


def is_inverted(header: Dataset) -> bool:
    """Return whether the minimum pixel value is displayed as white (MONOCHROME1)."""
    return tags.get_term(header, "PhotometricInterpretation") == "MONOCHROME1"


def compute_modality_values(stored: NDArray[Any], header: Dataset) -> GrayscaleArray:
    """Apply the modality LUT or rescale to `stored` (PS3.3 C.11.1). Colour is converted to luminance."""
    if stored.ndim == 3:
        return np.asarray(stored.astype(np.float32) @ _LUMA_WEIGHTS)
    if tags.get_items(header, "ModalityLUTSequence"):
        return apply_modality_lut(stored, header).astype(np.float32)
    slope, intercept = get_rescale(header)
    values = stored.astype(np.float32)
    if (slope, intercept) != (1, 0):
        values *= slope
        values += intercept
    return values


def compute_intensities(stored: NDArray[Any], header: Dataset) -> GrayscaleArray:
    """Return modality values in MONOCHROME2 polarity, with padding pixels set to the minimum of the other pixels."""
    intensities = compute_modality_values(stored, header)
    padding = _find_padding_mask(stored, header)
    if padding is None and not is_inverted(header):
        return intensities
    content = intensities if padding is None else intensities[~padding]
    low, high = content.min(), content.max()
    if is_inverted(header):
        np.subtract(low + high, intensities, out=intensities)
    if padding is not None:
        intensities[padding] = low
    return intensities


def _find_padding_mask(stored: NDArray[Any], header: Dataset) -> NDArray[np.bool_] | None:
    """Return the mask of padding pixels (PS3.3 C.7.5.1.1.2), or None if there is no valid padding value.

    A padding value is ignored if the image has both lower and higher values.
    """
    limits = tags.get_numbers(header, "PixelPaddingValue")
    if not limits or stored.ndim == 3:
        return None
    limits += tags.get_numbers(header, "PixelPaddingRangeLimit")
    typed_limits = np.array(limits, np.int64).astype(stored.dtype)  # Senders confuse US and SS.
    below, above = stored < typed_limits.min(), stored > typed_limits.max()
    return ~(below | above) if below.any() != above.any() else None
