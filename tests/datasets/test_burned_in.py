"""Detection of burned-in identifiers."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from pydicom import uid

from factories import build_radiograph
from kneemetry.datasets.burned_in import contains_text, detect_identifier_risk
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.imaging import Series, read_studies


@pytest.fixture(scope="module")
def sample_frames():
    studies, _ = read_studies([SAMPLES_DIRECTORY])
    return [frame for study in studies for series in study.series for frame in series.frames]


@pytest.fixture(scope="module")
def sample_images(sample_frames):
    """The pixels of one sample radiograph and one sample MRI slice, keyed by whether the image is an MRI slice."""
    frames = sample_frames[: len(sample_frames) * 3 // 4] + sample_frames[-1:]
    return {frame.header.Modality == "MR": frame.get_pixels() for frame in frames}


def draw_text(grayscale, text, size, position, intensity):
    """Return `grayscale` with `text` drawn on it. `position` and `intensity` are fractions of its size and range."""
    mask = Image.new("L", grayscale.shape[::-1])
    ImageDraw.Draw(mask).text(np.multiply(position, mask.size).tolist(), text, 255, ImageFont.load_default(size))
    alpha = np.asarray(mask, np.float32) / 255
    return grayscale * (1 - alpha) + alpha * (grayscale.min() + intensity * np.ptp(grayscale))


def test_detector_ignores_anatomy_and_side_marker(sample_frames, sample_images):
    assert [frame.source for frame in sample_frames if detect_identifier_risk(frame)] == []
    assert not contains_text(draw_text(sample_images[False], "R", 40, (0.1, 0.1), 1))


@pytest.mark.parametrize("text", ["DOE^JANE", "Smith, John", "4471902"])
@pytest.mark.parametrize(("size", "position"), [(11, (0.01, 0.01)), (16, (0.02, 0.12)), (30, (0.05, 0.8))])
@pytest.mark.parametrize("is_mri", [False, True])
def test_detector_finds_text_in_any_polarity_and_orientation(sample_images, is_mri, text, size, position):
    grayscale = draw_text(sample_images[is_mri], text, size, position, 1.0)
    variants = grayscale, -grayscale, np.rot90(grayscale)
    assert [contains_text(np.ascontiguousarray(variant)) for variant in variants] == [True] * 3


def test_detector_finds_text_over_anatomy(sample_images):
    images = [draw_text(grayscale, "Smith, John", 16, (0.3, 0.5), 1) for grayscale in sample_images.values()]
    assert [contains_text(image) for image in images] == [True] * 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"BurnedInAnnotation": "YES"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "BurnedInAnnotation": "NO"},
        {"Modality": "XC"},
        {"ConversionType": "DF"},
    ],
)
def test_detector_flags_annotation_and_capture_headers(attributes):
    assert detect_identifier_risk(Series.from_datasets(build_radiograph(**attributes)).frames[0])
