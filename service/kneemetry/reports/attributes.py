"""Helpers for building DICOM attributes."""

import io

from pydicom import Dataset, uid
from pydicom.valuerep import DSfloat


def build_item(**attributes: object) -> Dataset:
    """Return a dataset with `attributes`, which are given by DICOM keyword."""
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def serialize_dataset(dataset: Dataset) -> bytes:
    """Return `dataset` as the content of a DICOM file."""
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def format_decimal(value: float) -> DSfloat:
    """Return `value` as a Decimal String, rounded to the maximum length of 16 characters."""
    return DSfloat(float(value), auto_format=True)


def get_word_dtype(header: Dataset) -> str:
    """Return the NumPy dtype of the OW values in `header`, which pydicom leaves in the file's byte order."""
    syntax = getattr(getattr(header, "file_meta", None), "TransferSyntaxUID", None)
    return ">u2" if syntax == uid.ExplicitVRBigEndian else "<u2"
