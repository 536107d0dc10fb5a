"""These tests fail if pydicom renames `Dataset._dict` or changes how it stores elements."""

import io

import pytest
from pydicom import DataElement, Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.tag import Tag

from factories import build_dataset, build_radiograph
from kneemetry.adapters.pydicom_internals import add_elements, get_stored_element

PATIENT_ID, PRIVATE_TAG = Tag("PatientID"), Tag(0x0019, 0x1001)


@pytest.fixture(params=[uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian], ids=["implicit", "explicit"])
def encoded_file(request) -> bytes:
    image = build_radiograph(
        SpecificCharacterSet="ISO_IR 192",
        PatientName="Müller^Zoë",
        ReferencedImageSequence=[build_dataset(ImageComments="é")],
    )
    image.private_block(PRIVATE_TAG.group, "TEST", create=True).add_new(0x01, "LO", "text")
    image.file_meta.TransferSyntaxUID = request.param
    image.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def test_get_stored_element_matches_public_api(encoded_file):
    dataset = dcmread(io.BytesIO(encoded_file))
    for tag, _ in dataset.items():
        assert get_stored_element(dataset, tag) is dataset.get_item(tag, keep_deferred=True)
    assert get_stored_element(dataset, Tag("EchoTime")) is None
    assert get_stored_element(Dataset(), PATIENT_ID) is None


def test_get_stored_element_does_not_parse_or_load_values(encoded_file):
    dataset = dcmread(io.BytesIO(encoded_file), defer_size=1000)
    element = get_stored_element(dataset, PATIENT_ID)
    assert isinstance(element, RawDataElement)
    assert element.value == b"P1"
    assert get_stored_element(dataset, Tag("PixelData")).value is None


def test_get_stored_element_reflects_modifications(encoded_file):
    dataset = dcmread(io.BytesIO(encoded_file))
    dataset.PatientID = "P2"
    assert get_stored_element(dataset, PATIENT_ID) == DataElement(PATIENT_ID, "LO", "P2")
    del dataset.PatientID
    assert get_stored_element(dataset, PATIENT_ID) is None


def test_add_elements_gives_the_dataset_that_pydicom_reads(encoded_file):
    last_tag = Tag("SOPClassUID")
    partial = read_partial(io.BytesIO(encoded_file), lambda tag, *_: tag > last_tag)
    remaining = {tag: element for tag, element in dcmread(io.BytesIO(encoded_file)).items() if tag > last_tag}
    dataset = add_elements(partial, remaining)
    assert dataset is partial
    assert isinstance(dataset.get_item(PRIVATE_TAG), RawDataElement)
    assert (dataset.PatientName, dataset[PRIVATE_TAG].private_creator) == ("Müller^Zoë", "TEST")
    assert list(dataset.iterall()) == list(dcmread(io.BytesIO(encoded_file)).iterall())
