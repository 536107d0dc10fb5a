"""All results pass the dicom3tools and DCMTK validators, for a range of images and headers."""

import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

import factories as make
from knee_factories import build_frame, build_knee_report, build_knee_series
from kneemetry.imaging import Series, is_own_result, read_studies
from kneemetry.measurements.impression import edit_comment, edit_impression
from kneemetry.reports import encode, write_results
from plan_factories import build_leg_series, build_planned_report

pytestmark = [pytest.mark.needs("dciodvfy", "dsrdump", "dcmpschk"), pytest.mark.filterwarnings("ignore::UserWarning")]

IDENTITY = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
)
RGB = np.repeat((make.build_texture(450, 150) // 16).astype(np.uint8)[..., None], 3, axis=2)


def build_lut():
    lut = make.build_dataset(ModalityLUTType="US")
    lut.add_new("LUTDescriptor", "US", [4096, 0, 16])
    lut.add_new("LUTData", "OW", (np.arange(4096) * 16).astype("<u2").tobytes())
    return lut


RADIOGRAPH_CASES = {
    "default": {},
    "absent identity": dict.fromkeys(IDENTITY),
    "empty identity": dict.fromkeys(IDENTITY, ""),
    "malformed": {
        "PatientSex": "U",
        "PatientBirthDate": "00000000",
        "StudyDate": "1970-01-01",
        "StudyTime": "10:10:10",
    },
    "Latin-1": {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Strauß^Émile"},
    "UTF-8": {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Müller^Zoë"},
    "no geometry": {"ImagerPixelSpacing": None, "PatientOrientation": ""},
    "MONOCHROME1": {"PhotometricInterpretation": "MONOCHROME1", "PixelSpacing": [2.0000000001234, 1.3]},
    "several windows": {"WindowCenter": [1000, 2000], "WindowWidth": [2000, 500], "VOILUTFunction": "SIGMOID"},
    "zero width": {"WindowCenter": 0, "WindowWidth": 0, "VOILUTSequence": [build_lut()]},
    "incomplete window": {"WindowCenter": 100, "RescaleSlope": 2},
    "modality LUT": {"ModalityLUTSequence": [build_lut()]},
    "fluoroscopy": {"SOPClassUID": uid.XRayRadiofluoroscopicImageStorage, "Modality": "RF"},
    "colour": {"pixels": RGB, "SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"},
    "unreadable pixels": {"PixelData": b"\0\0"},
}


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return process.returncode, process.stdout + process.stderr


def validate_files(paths):
    for path in paths:
        exit_code, output = run_command("dciodvfy", path)
        assert exit_code == 0, output
        assert "Error" not in output, output
        dataset = dcmread(path)
        if dataset.Modality == "SR":
            exit_code, output = run_command("dsrdump", path)
            assert exit_code == 0, output
            assert "Imaging Measurement Report" in output
            assert "\nE: " not in output, output
        if dataset.SOPClassUID == uid.GrayscaleSoftcopyPresentationStateStorage:
            assert "Test passed" in (output := run_command("dcmpschk", path)[1]), output


def encode_and_validate(tmp_path, report, series, **options):
    results = encode(report, [series], **options)
    validate_files(make.save_datasets(results, tmp_path))
    assert all(map(is_own_result, results))
    return results


@pytest.mark.parametrize("case", RADIOGRAPH_CASES)
def test_radiographs(tmp_path, case):
    series = Series.from_datasets(make.round_trip_dataset(make.build_radiograph(**RADIOGRAPH_CASES[case])))
    results = encode_and_validate(tmp_path, make.build_leg_report(series), series)
    assert [result.Modality for result in results] == ["SR", "PR", "OT"]


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize(
    ("orientation", "build_report"),
    [(make.AXIAL, make.build_trochlea_report), (make.SAGITTAL, make.build_patella_report)],
)
def test_mri(tmp_path, orientation, build_report, enhanced):
    slices = make.build_mr_series(orientation=orientation, SpacingBetweenSlices="")
    series = Series.from_datasets(make.build_enhanced_mr(slices)) if enhanced else Series.from_datasets(*slices)
    assert len(encode_and_validate(tmp_path, build_report(series), series)) == 3


@pytest.mark.parametrize("analysis", ["trochlea", "patellar-height"])
@pytest.mark.parametrize("orientation", [make.AXIAL, make.SAGITTAL], ids=["axial", "sagittal"])
def test_mri_with_an_anatomical_frame(tmp_path, analysis, orientation):
    series = build_knee_series(orientation)
    report = build_knee_report(analysis, series, build_frame((5, 10, 0)))
    assert len(encode_and_validate(tmp_path, report, series)) == 3


def test_frames_with_their_own_rescale_get_a_state_each(tmp_path):
    series = Series.from_datasets(
        make.build_enhanced_mr(
            [
                make.set_attributes(dataset, RescaleSlope=slope)
                for slope, dataset in enumerate(make.build_mr_series(), 1)
            ]
        )
    )
    _, *states, _ = encode_and_validate(tmp_path, make.build_trochlea_report(series), series)
    frames = [state.ReferencedSeriesSequence[0].ReferencedImageSequence[0].ReferencedFrameNumber for state in states]
    assert [state.RescaleSlope for state in states] == frames == [7, 9, 2]


@pytest.mark.parametrize("sr_class", ["enhanced", "comprehensive", "comprehensive-3d"])
def test_plan_follow_up_and_reviewer_text(tmp_path, sr_class):
    series = build_leg_series()
    report = edit_comment(edit_impression(build_planned_report(series), "Genu varum \\ 内反膝"), "Voilà. " * 140)
    encode_and_validate(tmp_path, report, series, sr_class=sr_class)


def test_everything_withheld_and_side_unknown(tmp_path):
    series = Series.from_datasets(make.build_radiograph())
    reason = "Séries 左\\右 " + "are in conflict. " * 80
    encode_and_validate(
        tmp_path, make.build_leg_report(series, landmark_errors=dict.fromkeys(make.PLAN, reason), side=None), series
    )


@pytest.mark.parametrize("options", [{"sr_class": "comprehensive"}, {"sr_class": "comprehensive-3d"}, {"utf8": False}])
def test_options(tmp_path, options):
    series = Series.from_datasets(make.build_radiograph(SpecificCharacterSet="ISO_IR 144"))
    encode_and_validate(tmp_path, make.build_leg_report(series), series, **options)


@pytest.mark.parametrize("withdrawn", [False, True])
def test_revisions(tmp_path, withdrawn):
    series = Series.from_datasets(make.build_radiograph())
    report = make.build_leg_report(series, side_assumed=True)
    encode_and_validate(
        tmp_path, report, series, predecessor=make.round_trip_dataset(encode(report, [series])[0]), withdrawn=withdrawn
    )


def test_raster_results_reference_written_source_image(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "leg.jpg")
    shutil.copy(tmp_path / "leg.jpg", tmp_path / "other.jpg")
    study, other = read_studies([tmp_path])[0]
    paths = write_results([make.build_leg_report(study.series[0])], study.series, tmp_path)
    validate_files(path for path in paths if path.suffix == ".dcm")
    document, source = (dcmread(next(tmp_path.glob(f"*-{suffix}.dcm"))) for suffix in ("sr", "source"))
    reference = (
        document.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    )
    assert reference.ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert document.PatientID == source.PatientID != other.series[0].header.PatientID
    assert not is_own_result(source)
