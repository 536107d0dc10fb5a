"""Decoding of slices while their study arrives."""

import weakref
from unittest.mock import Mock

import pytest

from factories import build_mr_series, build_radiograph
from kneemetry.imaging import pixels
from kneemetry.repositories import series_completion


@pytest.fixture
def decode_pixels(monkeypatch):
    monkeypatch.setattr(pixels, "decode_pixels", mock := Mock(wraps=pixels.decode_pixels))
    return mock


def prefetch_slices(harness, *, is_idle=True):
    harness.measurement_worker.slice_cache.prefetch_slices(harness.context, lambda: is_idle)


def finish_study(harness):
    series_completion.close_association(harness.context.database, harness.settings, "open", released=True)
    harness.measure_due_jobs()


def test_job_does_not_decode_prefetched_slices_again(harness, decode_pixels):
    images = build_mr_series()
    for part in (images[:5], images[5:], [build_radiograph()]):
        harness.ingest_images(part, "other" if len(part) == 1 else "open")
        prefetch_slices(harness)
    assert decode_pixels.call_count == len(images)
    finish_study(harness)
    assert harness.get_job(state="sending", study_uid=images[0].StudyInstanceUID)["reports"]
    assert decode_pixels.call_count == len(images)


def test_job_releases_the_slices_of_other_studies(make_harness):
    (harness := make_harness()).ingest_images(build_mr_series()[:1])
    reference = weakref.ref(*harness.measurement_worker.slice_cache.read_items(*harness.list_files()))
    assert reference()
    harness.process_images([build_radiograph()])
    assert reference() is None


def test_busy_worker_does_not_prefetch(make_harness, decode_pixels):
    (harness := make_harness()).ingest_images(build_mr_series())
    prefetch_slices(harness, is_idle=False)
    assert not decode_pixels.called


def test_file_that_is_damaged_after_the_prefetch_is_not_measured(make_harness):
    (harness := make_harness()).ingest_images(build_mr_series())
    prefetch_slices(harness)
    harness.list_files()[0].write_bytes(b"damaged")
    finish_study(harness)
    assert "missing or damaged" in harness.get_job()["reason"]


def test_slice_that_is_repaired_by_a_resend_is_decoded_again(make_harness, decode_pixels):
    (harness := make_harness()).ingest_images(images := build_mr_series()[:1])
    (path,), cache = harness.list_files(), harness.measurement_worker.slice_cache
    path.write_bytes(path.read_bytes()[:-2] + b"\xff\xff")
    prefetch_slices(harness)
    harness.ingest_images(images)
    (instance,) = cache.read_items(path)
    assert instance.frames[0].stored_pixels[-1, -1] == images[0].pixel_array[-1, -1]
