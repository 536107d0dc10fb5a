"""Tests with simulated photos of the demo radiograph. The camera model here is independent of the product code."""

import json
from importlib.resources import files

import cv2
import numpy as np
import pydicom
import pytest
from PIL import ExifTags, Image

from kneemetry.analyses.base import Hints
from kneemetry.analyses.run import analyse_study
from kneemetry.imaging import read_studies
from kneemetry.inference import Models
from kneemetry.reports import write_results

SAMPLES = files("kneemetry") / "demo" / "samples"
TRUTH = json.loads((SAMPLES / "long-leg.truth.json").read_text())
RADIOGRAPH = pydicom.dcmread(SAMPLES / "long-leg.dcm").pixel_array
MODELS = Models("cpu", threads=1)
WIDTH, HEIGHT, FOCAL_MM = 1500, 2000, 26
LENGTH_KEYS = {"MAD", "femur_length", "tibia_length", "leg_length", "LLD"}


def simulate_photo(rotation, distance=2000, background=150):
    """Return a photo and its homography between pixel centres. `rotation` is a rotation vector in degrees."""
    focal = FOCAL_MM / 43.3 * np.hypot(WIDTH, HEIGHT)
    rows, columns = RADIOGRAPH.shape
    outline = np.array([[0, 0], [columns, 0], [columns, rows], [0, rows]], np.float32) - 0.5
    intrinsics = np.array([[focal, 0, WIDTH / 2], [0, focal, HEIGHT / 2], [0, 0, 1]])
    world = np.c_[outline - (columns / 2, rows / 2), np.zeros(4)]
    projected = cv2.projectPoints(world, np.radians(rotation), np.array([0.0, 0, distance]), intrinsics, None)[0]
    homography = cv2.getPerspectiveTransform(outline, projected.astype(np.float32))
    photo = cv2.warpPerspective(RADIOGRAPH, homography, (WIDTH, HEIGHT), borderValue=background)
    ys, xs = np.indices(photo.shape)
    glare = 50 * np.exp(-((xs - 900) ** 2 + (ys - 700) ** 2) / 200**2)
    return (0.75 * photo + glare + np.random.default_rng(0).uniform(0, 6, photo.shape)).astype(np.uint8), homography


def measure_file(path, **hints):
    (study,), _ = read_studies([path])
    return analyse_study(study.series, MODELS, Hints(**hints)).reports


def save_photo(pixels, path, *, tags=True):
    image, exif = Image.fromarray(pixels), Image.Exif()
    if tags:
        image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = FOCAL_MM
    image.save(path, quality=92, exif=exif)
    return path


def assert_intervals_contain_truth(reports, keys):
    assert [report.side for report in reports] == ["right", "left"]
    for report in reports:
        assert report.measurements.keys() >= keys
        for key in report.measurements.keys() - {"CPAK"}:
            value, uncertainty = report.measurements[key].value_and_uncertainty
            assert abs(value - TRUTH[report.side][key]) <= uncertainty + 0.3, key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rotation", "distance", "tags"),
    [((18, 22, 5), 2100, True), ((-20, 15, -7), 2100, False), ((10, -25, 3), 3600, True), ((12, 14, 92), 2900, True)],
    ids=["with EXIF", "without EXIF", "distant", "rotated 90 degrees"],
)
def test_tilted_photo_gives_correct_angles_and_no_lengths(tmp_path, rotation, distance, tags):
    reports = measure_file(
        save_photo(simulate_photo(rotation, distance)[0], tmp_path / "photo.jpg", tags=tags), spacing_mm=0.7
    )
    # Without a focal length, any four lines fit some pose, so a false edge cannot be excluded.
    expected_keys = {"HKA", "AMA", "mLDFA", "mMPTA"} if tags else {"HKA", "AMA"}
    assert_intervals_contain_truth(reports, expected_keys if distance < 3000 else {"HKA"})
    for report in reports:
        assert {report.withheld[key] for key in LENGTH_KEYS} == {"A photo has no scale."}
        assert "perspective was corrected" in report.notes[-1]
        assert report.side_assumed


@pytest.mark.slow
def test_landmarks_are_in_photo_coordinates_and_results_can_be_written(tmp_path):
    photo, homography = simulate_photo((18, 22, 5), 2100)
    Image.fromarray(RADIOGRAPH).save(tmp_path / "film.png")
    film_report, photo_report = (
        measure_file(tmp_path / "film.png")[0],
        measure_file(save_photo(photo, tmp_path / "photo.jpg"))[0],
    )
    for name in ("v1", "v4", "v10"):
        film_point, photo_point = (
            np.array([report.landmarks[name].x, report.landmarks[name].y]) - 0.5
            for report in (film_report, photo_report)
        )
        assert photo_point == pytest.approx(cv2.perspectiveTransform(film_point[None, None], homography)[0, 0], abs=2)
    assert write_results([photo_report], read_studies([tmp_path / "photo.jpg"])[0][0].series, tmp_path)


def test_photo_without_edges_includes_unknown_tilt_in_intervals(tmp_path):
    photo, _ = simulate_photo((0, 12, 0), 1500)
    reports = measure_file(save_photo(photo[150:-150, 500:-480], tmp_path / "photo.jpg"))
    assert_intervals_contain_truth(reports, {"HKA"})
    assert "unknown tilt" in reports[0].notes[-1]
    assert reports[0].withheld.keys() >= {"mLDFA", "mMPTA", "mLPFA", "mLDTA", "joint_line_obliquity", "CPAK"}
    assert "all four edges" in reports[0].withheld["mMPTA"]


@pytest.mark.slow
def test_greyscale_photo_of_film_askew_on_light_box_gives_correct_angles(tmp_path):
    photo, homography = simulate_photo((15, -18, 3), 2400, background=250)
    light_box = cv2.boxPoints((np.divide(RADIOGRAPH.shape[::-1], 2).tolist(), (1000, 1600), 5))
    outline = cv2.perspectiveTransform(light_box[None], homography).round().astype(np.int32)
    photo[cv2.fillPoly(np.zeros_like(photo), outline, 1) == 0] = 40
    reports = measure_file(save_photo(photo, tmp_path / "photo.jpg", tags=False))
    assert_intervals_contain_truth(reports, {"HKA", "mLDFA", "mMPTA", "joint_line_obliquity"})


def test_greyscale_photo_without_exif_is_detected_by_one_tilted_edge(tmp_path):
    photo, _ = simulate_photo((0, 20, 0), 2100, background=0)
    photo[np.arange(HEIGHT)[:, None] < 250 + 0.07 * np.arange(WIDTH)] = 200
    assert measure_file(save_photo(photo, tmp_path / "photo.jpg", tags=False))[0].notes[-1].startswith("Photo")


def test_photo_without_exif_is_detected_by_its_tint(tmp_path):
    tinted = (RADIOGRAPH[..., None] * (0.88, 0.94, 1)).astype(np.uint8)
    report = measure_file(save_photo(tinted, tmp_path / "photo.jpg", tags=False), spacing_mm=0.7)[0]
    assert report.withheld["leg_length"] == "A photo has no scale."


def test_exported_radiograph_with_border_is_not_treated_as_photo(tmp_path):
    bordered = cv2.cvtColor(np.pad(np.pad(RADIOGRAPH, 200, constant_values=90), 9), cv2.COLOR_GRAY2RGB)
    cv2.putText(bordered, "R", (40, 120), cv2.FONT_HERSHEY_SIMPLEX, 3, (255, 255, 0), 6)
    report = measure_file(save_photo(bordered, tmp_path / "export.jpg", tags=False), spacing_mm=0.7)[0]
    assert report.measurements["leg_length"].value == pytest.approx(TRUTH["right"]["leg_length"], abs=2)
    assert not any("Photo" in note for note in report.notes)
