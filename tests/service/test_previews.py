"""The previews that a worker stores for the viewer."""

import numpy as np
import pytest
from pydicom import uid

from factories import build_radiograph, build_texture
from kneemetry.imaging import pixels, previews
from kneemetry.services import retention


def build_compressed_film(**attributes):
    film_pixels = build_texture(2901, 63)
    film_pixels[5, 5] = 4095
    image = build_radiograph(film_pixels, **attributes)
    image.compress(uid.JPEGLSLossless, generate_instance_uid=False)
    return image


def read_tile(harness, image, level):
    params = {"image": image.SOPInstanceUID, "frame": 1, "level": level, "column": 0, "row": 0}
    return previews.deserialize_pixels(harness.http.get("/jobs/1/tile", params=params).raise_for_status().content)


def list_previews(harness):
    return [path for path in harness.list_files() if path.suffix == ".preview"]


@pytest.fixture
def harness(make_harness):
    return make_harness()


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_viewer_opens_without_decoding_and_agrees_with_full_resolution(harness, monkeypatch, interpretation):
    harness.process_images([image := build_compressed_film(PhotometricInterpretation=interpretation)])
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "decode_pixels", None)
        preview = read_tile(harness, image, 1)
    detail = read_tile(harness, image, 0)
    np.testing.assert_allclose(preview[:256, :31], detail[:, :62].reshape(256, 2, 31, 2).mean(axis=(1, 3)), atol=10)


def test_truncated_preview_is_ignored(harness):
    harness.process_images([image := build_compressed_film()])
    (path,) = list_previews(harness)
    expected = previews.deserialize_pixels(path.read_bytes())[:512]
    path.write_bytes(path.read_bytes()[:1000])
    np.testing.assert_allclose(read_tile(harness, image, 1), expected, atol=0.1)


def test_retention_removes_the_preview_with_the_image(harness):
    harness.process_images([build_compressed_film()])
    assert list_previews(harness)
    harness.advance_clock(31 * 86_400)
    retention.apply_retention(harness.context)
    assert not list_previews(harness)


def test_preview_of_a_removed_image_is_not_kept(harness):
    file_store = harness.context.file_store
    removed_file, other_file = (file_store.write_file(content, "1.2") for content in (b"removed", b"other"))
    file_store.write_preview(file_store.get_path(removed_file), b"before the removal")
    file_store.remove_file(removed_file)
    assert harness.list_files() == [file_store.get_path(other_file)]
    file_store.write_preview(file_store.get_path(removed_file), b"after the removal")
    assert harness.list_files() == [file_store.get_path(other_file)]


def test_uncompressed_film_needs_no_preview(harness):
    harness.process_images([build_radiograph(build_texture(2901, 63))])
    assert not list_previews(harness)
