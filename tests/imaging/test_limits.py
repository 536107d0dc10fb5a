"""Inputs that are small on disk but large when decoded are read under a memory limit."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from factories import build_radiograph, build_texture, save_datasets
from kneemetry.imaging import limits

READER_SCRIPT = """
import json, resource, sys
import imagecodecs, psutil
from kneemetry.errors import UnreadableError
from kneemetry.imaging import read_studies

resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 300_000_000] * 2)

def describe_result(path):
    studies, skipped = read_studies([path])
    try:
        return skipped[0].reason if skipped else str(studies[0].series[0].frames[0].get_pixels().shape)
    except UnreadableError as error:
        return str(error)

print(json.dumps({path: describe_result(path) for path in sys.argv[1:]}))
"""
LARGE_ELEMENT_BYTES = 600_000_000
PIXEL_DATA, ITEM = b"\xe0\x7f\x10\x00", b"\xfe\xff\x00\xe0"


def write_radiograph(path, **attributes):
    save_datasets([build_radiograph(build_texture(8, 8), **attributes)], path.with_suffix(".parts"))[0].rename(path)


def write_with_element(path, element: bytes, sparse_bytes: int = 0):
    """Write a radiograph with `element` and a sparse region of `sparse_bytes` before its pixel data."""
    write_radiograph(path)
    header, marker, pixels = path.read_bytes().partition(PIXEL_DATA)
    with path.open("wb") as file:
        file.write(header + element)
        file.seek(sparse_bytes, 1)
        file.write(marker + pixels)


def write_deflated(path):
    dataset = build_radiograph(build_texture(8, 8))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = save_datasets([dataset], path.with_suffix(".parts"))[0].read_bytes()
    start = 144 + struct.unpack_from("<I", content, 140)[0]
    compressor = zlib.compressobj(wbits=-15)
    padding = b"\xfc\xff\xfc\xffOB\0\0" + struct.pack("<I", 4_000_000_000)
    body = compressor.compress(zlib.decompress(content[start:], -15) + padding) + compressor.flush(zlib.Z_FULL_FLUSH)
    zeros = compressor.compress(bytes(1_000_000)) + compressor.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(content[:start] + body + zeros * 4000 + compressor.flush())


def write_many_components(path):
    stream = bytearray(imagecodecs.jpeg2k_encode(build_texture(8, 8), level=0, codecformat="J2K"))
    stream[40:42] = struct.pack(">H", 16_000)
    dataset = build_radiograph(build_texture(8, 8), PixelData=encapsulate([bytes(stream)]))
    dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", uid.JPEG2000Lossless
    save_datasets([dataset], path.with_suffix(".parts"))[0].rename(path)


def write_oversized_series(path):
    save_datasets(
        [
            build_radiograph(
                build_texture(8, 8), StudyInstanceUID="1.2", SeriesInstanceUID="1.3", Rows=17_000, Columns=17_000
            )
            for _ in range(4)
        ],
        path,
    )


def write_archive(path, member_count: int = 1, declared_size: int = 1, method: int = zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("0", b"x")
        archive.filelist[0].file_size = declared_size
        archive.filelist *= member_count


def write_oversized_png(path):
    Image.fromarray(np.zeros((1, 1), np.uint8)).save(path, "PNG")
    content, chunk = path.read_bytes(), b"IHDR" + struct.pack(">2I5B", 60_000, 60_000, 8, 0, 0, 0, 0)
    path.write_bytes(content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:])


def encode_private_element_header(size: int) -> bytes:
    return b"\x29\x00\x10\x10OB\0\0" + struct.pack("<I", size)


CASES = {
    "pixels": (lambda path: write_radiograph(path, Rows=65_535, Columns=65_535), "pixels; the limit is 300,000,000"),
    "frames": (lambda path: write_radiograph(path, NumberOfFrames=5000), "5000 frames; the limit is 4096"),
    "series": (write_oversized_series, "the series has more than 1,000,000,000"),
    "colours": (write_many_components, "not of the size"),
    "file": (
        lambda path: write_with_element(path, encode_private_element_header(2_100_000_000), 2_100_000_000),
        "the limit is 2000 MB",
    ),
    "private": (
        lambda path: write_with_element(path, encode_private_element_header(LARGE_ELEMENT_BYTES), LARGE_ELEMENT_BYTES),
        "(8, 8)",
    ),
    "items": (
        lambda path: write_with_element(path, b"\0\x52\x30\x92SQ\0\0\xff\xff\xff\xff" + (ITEM + bytes(4)) * 2_000_000),
        "header is too large",
    ),
    "hidden items": (
        lambda path: write_with_element(
            path, b"\0\x52\x30\x92SQ\0\0" + struct.pack("<I", 8_000_000) + (ITEM + bytes(4)) * 1_000_000
        ),
        "header is too large",
    ),
    "deflated": (write_deflated, "(8, 8)"),
    "zip ratio": (lambda path: write_archive(path, declared_size=4_000_000_000), "expands to 4000 MB"),
    "zip members": (lambda path: write_archive(path, member_count=limits.MAX_ZIP_MEMBERS + 1), "the limit is 100,000"),
    "zip method": (lambda path: write_archive(path, method=zipfile.ZIP_BZIP2), "unpack it first"),
    "png": (write_oversized_png, "exceeds limit"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, (write_input, _) in CASES.items():
        write_input(directory / name)
    return json.loads(subprocess.check_output([sys.executable, "-c", READER_SCRIPT, *CASES], cwd=directory))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_input_is_read_or_rejected_within_memory_limit(outcomes, case):
    assert CASES[case][1] in outcomes[case]
