"""The header cache returns the same elements as pydicom, regardless of the headers that were read before."""

import io
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, dcmwrite, uid

from factories import build_dataset, build_mr_series, set_attributes
from kneemetry.imaging.parsing import parse_header_prefix, read_header

ATTRIBUTE_VALUES = {
    "SpecificCharacterSet": ["ISO_IR 100", "ISO_IR 192", None],
    "PatientName": ["Müller^Jörg", "Muller^Jorg", "", None],
    "PatientID": ["1", "2", "1234"],
    "SeriesDescription": ["Côté", None],
    "ImagePositionPatient": [[0, 0, 1.5], [0, 0, 2.5], [0, 0, -12.25]],
    "ImageComments": ["x" * 300, None],
    "ReferencedImageSequence": [[build_dataset(ImageComments="é")], [], None],
}
SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian]


def encode_file(attributes, syntax=SYNTAXES[0], undefined_length=False):
    image = set_attributes(build_mr_series()[0], **attributes)
    image.file_meta.TransferSyntaxUID = syntax
    if "ReferencedImageSequence" in image:
        image["ReferencedImageSequence"].is_undefined_length = undefined_length
    dcmwrite(file := io.BytesIO(), image, enforce_file_format=True)
    return file.getvalue()


def list_elements(header):
    return [(element.tag, element.VR, str(element.value)) for element in [*header.file_meta, *header.iterall()]]


encoded_files = st.builds(
    encode_file,
    st.fixed_dictionaries({keyword: st.sampled_from(values) for keyword, values in ATTRIBUTE_VALUES.items()}),
    st.sampled_from(SYNTAXES),
    st.booleans(),
)


@settings(max_examples=40, deadline=None)
@given(st.lists(encoded_files, min_size=2, max_size=4))
def test_header_cache_matches_pydicom_in_any_order(files):
    for file, header in [(file, parse_header_prefix(file)) for file in files]:
        assert list_elements(header) == list_elements(dcmread(io.BytesIO(file), stop_before_pixels=True))


def test_truncated_element_is_not_cached():
    file = encode_file({"PatientID": "12345678"})
    assert parse_header_prefix(file[: file.index(b"12345678") + 4]) is None
    assert parse_header_prefix(file).PatientID == "12345678"


@pytest.mark.parametrize("undefined_length", [False, True])
def test_modified_header_does_not_affect_next_header(undefined_length):
    file = encode_file(
        {"ReferencedImageSequence": [build_dataset(ImageComments="a")]}, undefined_length=undefined_length
    )
    first = parse_header_prefix(file)
    first.PatientID, first.ReferencedImageSequence[0].ImageComments = "other", "b"
    assert list_elements(parse_header_prefix(file)) == list_elements(dcmread(io.BytesIO(file), stop_before_pixels=True))


def test_out_of_order_character_set_is_applied():
    file = encode_file({"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Müller"})
    character_set, name = b"\x08\x00\x05\x00CS\x0a\x00ISO_IR 192", b"\x10\x00\x10\x00PN"
    assert character_set in file
    with warnings.catch_warnings(action="error"):
        assert (
            read_header(io.BytesIO(file.replace(character_set, b"").replace(name, character_set + name))).PatientName
            == "Müller"
        )
