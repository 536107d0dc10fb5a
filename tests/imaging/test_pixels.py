import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from factories import build_dataset, build_radiograph, build_texture, save_datasets
from kneemetry.errors import UnreadableError
from kneemetry.imaging import Series, read_studies

PIXELS = build_texture(40, 30)
STREAMS = {
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(PIXELS, lossless=True, bitspersample=16),
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_encode(PIXELS, level=100, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode(PIXELS),
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(PIXELS, level=0, codecformat="J2K"),
    uid.HTJ2KLossless: imagecodecs.htj2k_encode(PIXELS, reversible=True),
}
parametrize_codecs = pytest.mark.parametrize("syntax", STREAMS, ids=lambda syntax: syntax.keyword)


def build_frame(pixels, **attributes):
    return Series.from_datasets(build_radiograph(pixels, **attributes)).frames[0]


def build_compressed(syntax, stream):
    dataset = build_radiograph(PIXELS, PixelData=encapsulate([bytes(stream)]))
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_first_frame(path):
    return read_studies([path])[0][0].series[0].frames[0]


@pytest.mark.needs("dcmconv", "dcmcjpeg", "dcmcjpls", "dcmcrle")
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "dcmconv +ti",
        "dcmconv +tb",
        "dcmconv +td",
        "dcmconv -F +ti",
        "dcmconv -F +te",
        "dcmcrle",
        "dcmcjpeg +e1",
        "dcmcjpeg +el",
        "dcmcjpls",
    ],
)
def test_lossless_dcmtk_output_decodes_exactly(tmp_path, command, signed):
    pixels = PIXELS.astype(np.int16) - 1000 if signed else PIXELS
    subprocess.run(
        [
            *command.split(),
            *save_datasets([build_radiograph(pixels, BitsStored=13, HighBit=12)], tmp_path),
            tmp_path / "out",
        ],
        check=True,
    )
    np.testing.assert_array_equal(read_first_frame(tmp_path / "out").get_pixels(), pixels)


@pytest.mark.needs("dcmcjpeg")
@pytest.mark.parametrize("option", ["+eb", "+ee"])
def test_lossy_dcmtk_output_decodes_approximately(tmp_path, option):
    subprocess.run(
        [
            "dcmcjpeg",
            option,
            *save_datasets([build_radiograph(PIXELS, BitsStored=12, HighBit=11)], tmp_path),
            tmp_path / "out",
        ],
        check=True,
    )
    assert np.corrcoef(read_first_frame(tmp_path / "out").get_pixels().ravel(), PIXELS.ravel())[0, 1] > 0.995


@parametrize_codecs
def test_each_codec_decodes(syntax):
    np.testing.assert_allclose(
        Series.from_datasets(build_compressed(syntax, STREAMS[syntax])).frames[0].get_pixels(), PIXELS, atol=2
    )


@parametrize_codecs
def test_truncated_stream_is_rejected(syntax):
    with pytest.raises(UnreadableError, match="cut short"):
        Series.from_datasets(build_compressed(syntax, STREAMS[syntax][:600])).frames[0].get_pixels()


@parametrize_codecs
def test_stream_with_mismatched_size_is_rejected(syntax):
    dataset = build_compressed(syntax, STREAMS[syntax])
    dataset.Rows, dataset.Columns = dataset.Columns, dataset.Rows
    with pytest.raises(UnreadableError, match="not of the size"):
        Series.from_datasets(dataset).frames[0].get_pixels()


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGExtended12Bit, uid.JPEGLSLossless])
def test_reserved_marker_in_scan_is_rejected(syntax):
    stream = STREAMS[syntax]
    with pytest.raises(UnreadableError):
        Series.from_datasets(build_compressed(syntax, stream[:-300] + b"\xff\x90" + stream[-298:])).frames[
            0
        ].get_pixels()


def test_corrupt_streams_do_not_crash_the_process(tmp_path):
    rng = np.random.default_rng(0)
    for syntax, stream in STREAMS.items():
        for _ in range(25):
            corrupt = np.frombuffer(stream, np.uint8).copy()
            corrupt[rng.integers(2, 160, 2)] = rng.integers(0, 256, 2)
            save_datasets([build_compressed(syntax, corrupt.tobytes())], tmp_path)
    script = """
import sys
from kneemetry.errors import UnreadableError
from kneemetry.imaging import read_studies
for study in read_studies(sys.argv[1:])[0]:
    try:
        print(study.series[0].frames[0].get_pixels().shape)
    except UnreadableError:
        print("rejected")
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert len(process.stdout.splitlines()) == 25 * len(STREAMS)
    assert set(process.stdout.splitlines()) == {"rejected", "(40, 30)"}


def test_error_names_unsupported_transfer_syntax():
    with pytest.raises(UnreadableError, match="not supported: MPEG2"):
        Series.from_datasets(build_compressed(uid.MPEG2MPML, b"video!")).frames[0].get_pixels()


def test_monochrome1_matches_equivalent_monochrome2():
    inverted = build_frame(4095 - PIXELS, PhotometricInterpretation="MONOCHROME1").get_pixels()
    assert inverted.dtype == np.float32
    np.testing.assert_array_equal(inverted - inverted.min(), PIXELS - PIXELS.min())


@pytest.mark.parametrize(
    ("slope", "intercept", "expected"), [(2, -5, PIXELS * 2.0 - 5), (0, "", PIXELS), ("", 3, PIXELS + 3)]
)
def test_rescale_tolerates_missing_slope_or_intercept(slope, intercept, expected):
    np.testing.assert_array_equal(
        build_frame(PIXELS, RescaleSlope=slope, RescaleIntercept=intercept).get_pixels(), expected
    )


def test_modality_lut_is_applied():
    lut = build_dataset(LUTDescriptor=[3, 1, 16])
    lut.add_new("LUTData", "US", [10, 40, 90])
    assert build_frame(np.array([[0, 1, 2, 3, 9]], np.uint16), ModalityLUTSequence=[lut]).get_pixels().tolist() == [
        [10, 10, 40, 90, 90]
    ]


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        ([4095, 100, 300], {"PixelPaddingValue": 4095}, [100, 100, 300]),
        ([0, 100, 300], {"PixelPaddingValue": 0, "PhotometricInterpretation": "MONOCHROME1"}, [100, 300, 100]),
        ([4095, 4001, 100, 300], {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": 4000}, [100, 100, 100, 300]),
        ([100, 200, 300], {"PixelPaddingValue": 200}, [100, 200, 300]),
        ([7, 7], {"PixelPaddingValue": 7}, [7, 7]),
    ],
)
def test_padding_gets_minimum_intensity(stored, attributes, expected):
    assert build_frame(np.array([stored], np.uint16), **attributes).get_pixels().tolist() == [expected]


def test_rgb_is_converted_to_luminance():
    rgb = np.array([[[0, 0, 0], [200, 200, 200], [0, 100, 0]]] * 2, np.uint8)
    np.testing.assert_allclose(build_frame(rgb).get_pixels(), [[0, 200, 58.7]] * 2, atol=0.01)
