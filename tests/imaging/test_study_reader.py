import copy
import os
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from factories import build_enhanced_mr, build_mr_series, build_radiograph, build_texture, save_datasets, set_attributes
from kneemetry.errors import UnreadableError
from kneemetry.imaging import read_studies


def test_files_directories_and_archives_are_grouped_by_header(tmp_path):
    first = build_mr_series(SeriesNumber=7, SeriesDescription="AX PD")
    second = build_mr_series(SeriesNumber=2, StudyInstanceUID=first[0].StudyInstanceUID)
    save_datasets(first[6:] + second, tmp_path / "directory" / "deep")
    save_datasets(first[:8], tmp_path / "archived")
    archive = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "archived")
    studies, skipped = read_studies(
        [tmp_path / "directory", archive, *save_datasets([build_radiograph()], tmp_path / "radiograph")]
    )
    assert not skipped
    assert [[series.label for series in study.series] for study in studies] == [
        ["Series 2", "Series 7 (AX PD)"],
        ["Series 1"],
    ]
    frames = studies[0].series[1].frames
    assert [frame.source for frame in frames] == [dataset.SOPInstanceUID for dataset in first]
    np.testing.assert_array_equal(frames[0].get_pixels(), first[0].pixel_array)


def test_two_patients_with_same_study_uid_give_separate_studies(tmp_path):
    save_datasets([build_radiograph(StudyInstanceUID="1.2.3", PatientID=patient) for patient in "AB"], tmp_path)
    assert [study.series[0].header.PatientID for study in read_studies([tmp_path])[0]] == ["A", "B"]


def test_unreadable_files_are_skipped_with_reason(tmp_path):
    save_datasets([build_radiograph()], tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "broken.zip").write_bytes(b"PK\x03\x04 and no more")
    (tmp_path / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as archive:
        archive.write(tmp_path / "broken.zip", "inner.zip")
    studies, skipped = read_studies([tmp_path, tmp_path / "absent"])
    reasons = {item.source.removeprefix(f"{tmp_path}/"): item.reason for item in skipped}
    assert len(studies) == 1
    assert reasons.keys() == {"empty", "broken.zip", "broken.png", "outer.zip/inner.zip", "absent"}
    assert reasons["absent"] == "The file cannot be read: No such file or directory."
    assert reasons["broken.png"] == "The picture is damaged."
    assert "unpack it first" in reasons["outer.zip/inner.zip"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_file_truncated_at_any_offset_is_reported(tmp_path):
    content = save_datasets([build_radiograph(build_texture(8, 8))], tmp_path)[0].read_bytes()
    for length in range(0, len(content) - 1, 11):
        (tmp_path / "truncated").write_bytes(content[:length])
        studies, skipped = read_studies([tmp_path / "truncated"])
        if not skipped:
            with pytest.raises(UnreadableError):
                studies[0].series[0].frames[0].get_pixels()


def test_complete_duplicate_is_preferred_to_truncated(tmp_path):
    truncated, _ = save_datasets([radiograph := build_radiograph(), copy.deepcopy(radiograph)], tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:-100])
    (frame,) = read_studies([tmp_path])[0][0].series[0].frames
    np.testing.assert_array_equal(frame.get_pixels(), radiograph.pixel_array)


def test_excessive_frame_count_is_rejected(tmp_path):
    assert (
        "2000000000 frames"
        in read_studies(save_datasets([build_radiograph(NumberOfFrames=2_000_000_000)], tmp_path))[1][0].reason
    )


def test_enhanced_mr_frames_match_single_frame_instances(tmp_path):
    slices = build_mr_series(spacing=(0.5, 0.8))
    set_attributes(slices[3], RescaleSlope=2)
    frames = read_studies(save_datasets([build_enhanced_mr(slices)], tmp_path))[0][0].series[0].frames
    assert [frame.number for frame in frames] == list(range(1, 13))
    assert (frames[3].spacing, frames[3].plane) == ((0.5, 0.8), "axial")
    np.testing.assert_array_equal(frames[3].position, slices[3].ImagePositionPatient)
    np.testing.assert_array_equal(frames[3].get_pixels(), slices[3].pixel_array * 2)
    np.testing.assert_array_equal(frames[4].get_pixels(), slices[4].pixel_array)


def test_raster_file_is_a_study_with_exif_orientation_applied(tmp_path):
    upright = (build_texture(60, 20) // 16).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).convert("RGB").save(tmp_path / "phone.jpg", exif=exif, quality=100)
    Image.fromarray(build_texture(60, 20)).save(tmp_path / "scan.png")
    studies = read_studies([tmp_path])[0]
    phone, scan = (study.series[0].frames[0] for study in studies)
    assert [study.uid for study in studies] == [phone.source, scan.source] == ["phone.jpg", "scan.png"]
    assert (phone.rows, phone.columns, phone.spacing) == (60, 20, None)
    np.testing.assert_allclose(phone.get_pixels(), upright, atol=2)
    np.testing.assert_array_equal(scan.get_pixels(), build_texture(60, 20))


def test_a_file_name_that_is_not_utf8_can_be_reported(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9")).write_text("notes")
    assert r"caf\\xe9" in read_studies([tmp_path])[1][0].model_dump_json()
