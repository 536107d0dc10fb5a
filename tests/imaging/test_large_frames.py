"""Reading of large frames in bands and at lower resolutions, and the limit on cached pixels."""

import gc
import tracemalloc
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from factories import build_enhanced_mr, build_mr_series, build_radiograph, build_texture, save_datasets
from kneemetry.errors import UnreadableError
from kneemetry.imaging import Series, binning, limits, previews, read_studies
from kneemetry.imaging import frame as frame_module
from kneemetry.imaging.pixel_cache import PixelCache
from kneemetry.reports.drawing import FrameAnnotations
from kneemetry.reports.tiles import Viewport, render_tile

SPOT_CENTRE = np.array([40.5, 3000.5])


def read_frames(dataset, directory):
    return read_studies(save_datasets([dataset], directory))[0][0].series[0].frames


def build_jpeg_2000(pixels, resolutions=6, **attributes):
    stream = imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", reversible=True, resolutions=resolutions)
    dataset = build_radiograph(pixels, PixelData=encapsulate([bytes(stream)]), **attributes)
    dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", uid.JPEG2000Lossless
    return dataset


def build_spot(rows):
    y, x = np.mgrid[:rows, :101] + 0.5
    return (4000 * np.exp(-((x - SPOT_CENTRE[0]) ** 2 + (y - SPOT_CENTRE[1]) ** 2) / 128)).round().astype(np.uint16)


def compute_centroid(pixels):
    return (np.indices(pixels.shape)[::-1] * pixels).sum(axis=(1, 2)) / pixels.sum() + 0.5


@pytest.fixture
def _small_bands(monkeypatch):
    monkeypatch.setattr(frame_module, "_MAX_CACHED_FRAME_BYTES", 0)
    monkeypatch.setattr(frame_module, "_BAND_PIXELS", 5000)


@pytest.mark.usefixtures("_small_bands")
@pytest.mark.parametrize("attributes", [{}, {"PhotometricInterpretation": "MONOCHROME1", "RescaleSlope": 2}])
def test_bands_give_the_pixels_of_the_whole_frame(tmp_path, attributes):
    dataset = build_radiograph(build_texture(403, 101), **attributes)
    (banded,), (whole,) = read_frames(dataset, tmp_path), Series.from_datasets(dataset).frames
    for region in (np.s_[:, :], np.s_[7:390:3, 5:90:2], np.s_[400:999, 3:4]):
        np.testing.assert_array_equal(banded.get_pixels(region), whole.get_pixels(region))
    np.testing.assert_array_equal(binning.bin_frame(banded, 3).pixels, binning.bin_frame(whole, 3).pixels)


@pytest.mark.usefixtures("_small_bands")
def test_binning_does_not_load_the_whole_frame(tmp_path):
    pixels = build_texture(2000, 1000)
    (frame,) = read_frames(build_radiograph(pixels), tmp_path)
    tracemalloc.start()
    binned = binning.bin_frame(frame, 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(binned.pixels, pixels.reshape(200, 10, 100, 10).mean(axis=(1, 3)), atol=0.51)
    assert peak_bytes < pixels.nbytes / 4


@pytest.mark.usefixtures("_small_bands")
def test_truncated_band_is_unreadable(tmp_path):
    (frame,) = read_frames(build_radiograph(), tmp_path)
    frame.path.write_bytes(frame.path.read_bytes()[:-10])
    with pytest.raises(UnreadableError, match="cut short"):
        binning.bin_frame(frame, 2)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless], ids=lambda syntax: syntax.keyword)
def test_each_frame_of_an_instance_is_read_from_its_offset(tmp_path, syntax):
    volume = np.stack([build_texture(16, 12, seed) for seed in range(3)])
    dataset = build_enhanced_mr(build_mr_series(volume))
    if syntax.is_compressed:
        dataset.compress(syntax, encoding_plugin="pydicom")
    np.testing.assert_array_equal([frame.stored_pixels for frame in read_frames(dataset, tmp_path)], volume)


@pytest.mark.parametrize(
    ("resolutions", "requested_binning", "expected_binning"), [(6, 3, 4), (6, 5, 4), (2, 5, 4), (1, 5, 5)]
)
@pytest.mark.parametrize("region", [np.s_[:, :], np.s_[2801:3203, 3:99]], ids=["whole", "region"])
def test_reduced_jpeg_2000_keeps_positions(tmp_path, resolutions, requested_binning, expected_binning, region):
    (frame,) = read_frames(build_jpeg_2000(build_spot(3301), resolutions), tmp_path)
    binned = binning.bin_frame(frame, requested_binning, region)
    assert binned.binning == expected_binning
    assert binned.origin + binned.binning * compute_centroid(binned.pixels) == pytest.approx(SPOT_CENTRE, abs=0.1)


def test_jpeg_2000_is_displayed_without_decoding_the_full_resolution(tmp_path, monkeypatch):
    (frame,) = read_frames(build_jpeg_2000(build_spot(5703)), tmp_path)
    monkeypatch.setattr(limits, "MAX_COMPRESSED_FRAME_PIXELS", 200_000)
    with pytest.raises(UnreadableError, match="at most 200,000 pixels"):
        frame.get_pixels()
    preview = previews.compute_preview(frame)
    assert preview.shape == (1426, 26)
    assert 4 * compute_centroid(preview) == pytest.approx(SPOT_CENTRE, abs=0.1)
    viewport = Viewport(2 * np.eye(2), SPOT_CENTRE + 3, (140, 140))
    tile = np.asarray(render_tile(FrameAnnotations(frame, [], {}, {}), viewport, "", ()))[..., 0]
    assert compute_centroid(tile) == pytest.approx(viewport.to_tile(SPOT_CENTRE), abs=0.25)


def test_jpeg_2000_with_a_high_padding_value_is_not_reduced(tmp_path):
    dataset = build_jpeg_2000(build_texture(64, 64))
    dataset.add_new("PixelPaddingValue", "US", 5000)
    (frame,) = read_frames(dataset, tmp_path)
    assert frame.reduce_resolution(4) == (frame, 1)


def test_slice_above_the_pixel_limit_is_unreadable(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SLICE_PIXELS", 128 * 128 - 1)
    assert read_frames(build_radiograph(), tmp_path)[0].stored_pixels.size > limits.MAX_SLICE_PIXELS
    with pytest.raises(UnreadableError, match="a slice has more than 16,383"):
        read_frames(build_mr_series()[0], tmp_path)[0].get_pixels()


def test_cache_evicts_the_oldest_frames_and_forgets_deleted_ones(monkeypatch):
    monkeypatch.setattr(frame_module, "PIXEL_CACHE", PixelCache(3 * 128 * 128 * 2))
    loaded_indices = []

    def build_frame(index, frame):
        return replace(frame, load_pixels=lambda: loaded_indices.append(index) or frame.load_pixels())

    frames = [build_frame(*item) for item in enumerate(Series.from_datasets(*build_mr_series()).frames)]
    for index in (0, 1, 2, 0, 3, 1, 0):
        frames[index].get_pixels()
    assert loaded_indices == [0, 1, 2, 3, 0]
    frames[3] = None
    gc.collect()
    for index in (4, 2, 0):
        frames[index].get_pixels()
    assert loaded_indices[5:] == [4]
