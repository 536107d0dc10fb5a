"""Benchmark studies of any size, resampled from the demo images.

They are uncompressed, and have added noise and private attributes so that they resemble scanner output.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate

from factories import build_enhanced_mr
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import Stack, read_studies

_PRIVATE_ELEMENTS, _PRIVATE_BYTES = 80, 10_000
_RADIOGRAPH_HEIGHT_MM = 1170
_ENCODERS: dict[uid.UID, Callable[[NDArray[np.uint16]], bytes | bytearray]] = {
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="J2K", reversible=True, bitspersample=12),
}


def build_knee_series(slice_count: int = 30, size: int = 512, plane: str = "axial") -> list[Dataset]:
    """Return a new study with one series of `slice_count` x `size` x `size` voxels that cover the demo knee."""
    files = sorted(SAMPLES_DIRECTORY.glob(f"knee/{plane}-*.dcm"))
    stack = Stack.from_series(read_studies(files)[0][0].series[0])
    volume = stack.get_pixels()
    first_position = stack.image_planes[0].position
    last_position = stack.image_planes[-1].position
    template, images = _read_header_template(files[0]), []
    template.EchoTime = 30
    template.PixelSpacing = [round(mm * volume.shape[1] / size, 6) for mm in stack.spacing[::-1]]
    template.SliceThickness = round(stack.step * (len(stack) - 1) / (slice_count - 1), 3)
    for index, fraction in enumerate(np.linspace(0, 1, slice_count)):
        lower_index, weight = divmod(fraction * (len(stack) - 1), 1)
        lower_slice, upper_slice = volume[int(lower_index)], volume[min(int(lower_index) + 1, len(stack) - 1)]
        interpolated = (1 - weight) * lower_slice + weight * upper_slice
        image = _build_image(template, cv2.resize(_scale_to_12_bits(interpolated), (size, size)), index)
        image.ImagePositionPatient = (first_position + fraction * (last_position - first_position)).round(4).tolist()
        images.append(image)
    return regenerate_uids(images)


def build_knee_study(syntax: uid.UID) -> list[Dataset]:
    """Return a new study with two sagittal series and one axial series of 30 x 512 x 512, compressed with `syntax`."""
    series = [build_knee_series(plane=plane) for plane in ("sagittal", "axial", "sagittal")]
    for number, images in enumerate(series, 1):
        for image in images:
            image.SeriesNumber = number
    return regenerate_uids(compress_images([image for images in series for image in images], syntax))


def build_radiograph(rows: int = 9000, columns: int = 3000) -> list[Dataset]:
    """Return a new study with one radiograph of both legs."""
    file = SAMPLES_DIRECTORY / "long-leg.dcm"
    pixels, template = read_studies([file])[0][0].series[0].frames[0].get_pixels(), _read_header_template(file)
    scale = template.ImagerPixelSpacing[0] * rows / _RADIOGRAPH_HEIGHT_MM
    shift = (np.array([columns, rows]) - scale * np.array(pixels.shape[::-1])) / 2
    resampled = cv2.warpAffine(
        _scale_to_12_bits(pixels), np.c_[np.eye(2) * scale, shift], (columns, rows), borderMode=cv2.BORDER_REPLICATE
    )
    template.ImagerPixelSpacing = [round(_RADIOGRAPH_HEIGHT_MM / rows, 6)] * 2
    return regenerate_uids([_build_image(template, resampled, 0)])


def compress_images(images: Sequence[Dataset], syntax: uid.UID = uid.JPEGLSLossless) -> list[Dataset]:
    """Compress `images` in place with the lossless transfer syntax `syntax`, and return them."""
    for image in images:
        image.PixelData = encapsulate([bytes(_ENCODERS[syntax](image.pixel_array))])
        image["PixelData"].VR, image.file_meta.TransferSyntaxUID = "OB", syntax
    return list(images)


def load_study(directory: Path) -> list[Dataset]:
    """Return all images in `directory`, uncompressed and with new UIDs."""
    frames = [frame for study in read_studies([directory])[0] for series in study.series for frame in series.frames]
    images = [deepcopy(frame.header) for frame in frames]
    for image, frame in zip(images, frames, strict=True):
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        stored = frame.stored_pixels.astype(frame.stored_pixels.dtype.newbyteorder("<"))
        image.set_pixel_data(stored, image.PhotometricInterpretation, image.BitsStored)
    return regenerate_uids(images)


def regenerate_uids(images: Sequence[Dataset]) -> list[Dataset]:
    """Assign new UIDs to `images` in place and return them, so that a receiver does not treat them as duplicates."""
    study_uid, series_uids = uid.generate_uid(), {image.SeriesInstanceUID: uid.generate_uid() for image in images}
    for image in images:
        image.StudyInstanceUID, image.SeriesInstanceUID = study_uid, series_uids[image.SeriesInstanceUID]
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    return list(images)


def _read_header_template(file: Path) -> Dataset:
    header = dcmread(file, stop_before_pixels=True)
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.WindowCenter, header.WindowWidth = 2048, 4096
    block = header.private_block(0x0019, "BENCHMARK", create=True)
    for offset in range(_PRIVATE_ELEMENTS):
        block.add_new(offset, "DS", offset)
    block.add_new(_PRIVATE_ELEMENTS, "OB", bytes(_PRIVATE_BYTES))
    return header


def _scale_to_12_bits(grey: NDArray[np.float32]) -> NDArray[np.uint16]:
    return np.clip(grey * 14, 0, 4000).astype(np.uint16)


def _build_image(template: Dataset, pixels: NDArray[np.uint16], index: int) -> Dataset:
    pixels += np.random.default_rng(index).integers(0, 64, pixels.shape, np.uint8)
    image = deepcopy(template)
    image.InstanceNumber = index + 1
    image.set_pixel_data(pixels, "MONOCHROME2", 12)
    return image


LARGE_STUDIES: dict[str, Callable[[], list[Dataset]]] = {
    "300 x 512 x 512": partial(build_knee_series, slice_count=300),
    "30 x 1620 x 1620": partial(build_knee_series, size=1620),
    "300 x 900 x 900 in one object": lambda: [build_enhanced_mr(build_knee_series(300, 900))],
    "a radiograph of 270 megapixels": partial(build_radiograph, 28_460, 9487),
    "80 megapixels in JPEG-LS": lambda: compress_images(build_radiograph(15_480, 5160)),
    "4000 x 4000 in JPEG 2000": lambda: compress_images(build_radiograph(4000, 4000), uid.JPEG2000Lossless),
}
"""The inputs that need the most memory. The last is the largest square radiograph that is not binned."""
