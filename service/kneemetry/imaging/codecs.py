"""A pydicom decoder plug-in for JPEG, JPEG-LS and JPEG 2000, based on imagecodecs.

pydicom's own plug-ins are unsuitable: pylibjpeg-libjpeg is licensed under the GPL, and GDCM does not decode 12-bit JPEG
and aborts the process on some corrupt streams.
"""

import math
import os
import re
import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

from kneemetry.imaging import limits

_PLUGIN = "imagecodecs"
_START_OF_IMAGE, _END_OF_IMAGE, _CODESTREAM_START = b"\xff\xd8", b"\xff\xd9", b"\xff\x4f\xff\x51"
_FRAME_HEADER_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_MAX_PADDING_BYTES = 16
_MULTITHREAD_MIN_BYTES = 1_000_000  # One thread needs several seconds for a long-leg radiograph in JPEG 2000.
_THREAD_COUNT = min(os.cpu_count() or 1, 8)
_START_OF_SCAN = 0xDA
_RESERVED_MARKER = re.compile(rb"\xff[\x02-\xbf]")

DECODER_DEPENDENCIES = dict.fromkeys(
    (
        uid.JPEGBaseline8Bit,
        uid.JPEGExtended12Bit,
        uid.JPEGLossless,
        uid.JPEGLosslessSV1,
        *uid.JPEGLSTransferSyntaxes,
        uid.JPEG2000Lossless,
        uid.JPEG2000,
        uid.HTJ2KLossless,
        uid.HTJ2KLosslessRPCL,
        uid.HTJ2K,
    ),
    (_PLUGIN,),
)

TRANSFER_SYNTAXES: tuple[uid.UID, ...] = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *DECODER_DEPENDENCIES)
"""All transfer syntaxes whose pixel data can be decoded."""


def is_available(syntax: str) -> bool:
    """Return whether this plug-in decodes `syntax`. pydicom's plug-in interface requires this function."""
    return syntax in DECODER_DEPENDENCIES


def get_decoding_plugin(syntax: str) -> str:
    """Return pydicom's `decoding_plugin` for `syntax`, so that other installed decoders are never selected."""
    return _PLUGIN if is_available(syntax) else "pydicom" if syntax == uid.RLELossless else ""


def decode_frame(stream: bytes, runner: DecodeRunner) -> memoryview:
    """Decode one compressed frame. Raise ValueError if `stream` is truncated, corrupt or of an unexpected size.

    The option `skipped_levels` of `runner` is the number of JPEG 2000 resolution levels to omit.
    """
    # The decoders accept a truncated stream and fill the missing pixels without an error.
    if _END_OF_IMAGE not in stream.rstrip(b"\0")[-_MAX_PADDING_BYTES:]:
        raise ValueError("the compressed image is cut short")
    rows, columns, sample_count = _read_encoded_shape(stream, runner)
    level = runner.get_option("skipped_levels", 0)
    shape = -(-rows >> level), -(-columns >> level), sample_count
    if shape != (runner.rows, runner.columns, runner.samples_per_pixel):  # A corrupt size could exhaust memory.
        raise ValueError("the compressed image is not of the size that the header states")
    if math.prod(shape) > limits.MAX_COMPRESSED_FRAME_PIXELS:
        raise ValueError(f"a compressed image may have at most {limits.MAX_COMPRESSED_FRAME_PIXELS:,} pixels")
    if runner.transfer_syntax in uid.JPEGTransferSyntaxes and _has_reserved_marker(stream):
        raise ValueError("the compressed image is damaged")
    array = _decompress_stream(stream, runner, level)
    runner.set_option("bits_allocated", 8 * array.itemsize)
    runner.set_option("planar_configuration", 0)
    return array.ravel().data.cast("B")


def _read_encoded_shape(stream: bytes, runner: DecodeRunner) -> tuple[int, ...]:
    """Return (rows, columns, components) of the encoded image.

    They are read from the SIZ segment (ISO 15444-1 A.5.1) or the frame header (ISO 10918-1 B.2.2).
    """
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        size_offset = stream.index(_CODESTREAM_START) + 8
        right, bottom, left, top, component_count = struct.unpack_from(">4I16xH", stream, size_offset)
        if (left or top) and runner.get_option("skipped_levels"):
            raise ValueError("an image offset would shift the lower resolutions")
        return bottom - top, right - left, component_count
    return struct.unpack_from(">2HB", stream, _find_segment(stream, _FRAME_HEADER_MARKERS) + 5)


def _has_reserved_marker(stream: bytes) -> bool:
    """Return whether the scan contains a reserved marker, which a valid scan never does (ISO 10918-1 B.1.1.5).

    libjpeg stops decoding at such a marker and fills the remaining pixels without an error.
    """
    return bool(_RESERVED_MARKER.search(stream, _find_segment(stream, (_START_OF_SCAN,)), stream.rindex(_END_OF_IMAGE)))


def _find_segment(stream: bytes, markers: tuple[int, ...]) -> int:
    """Return the byte offset of the first JPEG segment in `stream` that starts with one of `markers`."""
    offset = stream.index(_START_OF_IMAGE) + 2
    while (marker := stream[offset + 1]) not in markers:
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    return offset


def _decompress_stream(stream: bytes, runner: DecodeRunner, level: int) -> NDArray[Any]:
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(stream)
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
        thread_count = _THREAD_COUNT if len(stream) > _MULTITHREAD_MIN_BYTES else 1
        return np.asarray(imagecodecs.jpeg2k_decode(stream, skipres=level, numthreads=thread_count))
    if runner.samples_per_pixel == 1:
        return np.asarray(imagecodecs.jpeg8_decode(stream))
    # Use the same input and output colour space, because pydicom performs the conversion.
    colour_space = "RGB" if runner.photometric_interpretation == "RGB" else "YCbCr"
    return np.asarray(imagecodecs.jpeg8_decode(stream, colorspace=colour_space, outcolorspace=colour_space))


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(_PLUGIN, (__name__, decode_frame.__name__))
