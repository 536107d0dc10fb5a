"""Access to pydicom's private `Dataset._dict`, for header parsing.

`benchmarks/dicom_adapters.py` compares each function with its equivalent in the public API.
"""

from collections.abc import Mapping

from pydicom import DataElement, Dataset, FileDataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag


def get_stored_element(dataset: Dataset, tag: BaseTag) -> DataElement | RawDataElement | None:
    """Return the element `tag` without parsing it, or None if it is absent.

    This equals `dataset.get_item(tag, keep_deferred=True)`, without the conversion and validation of `tag`.
    """
    return dataset._dict.get(tag)


def add_elements(dataset: FileDataset, elements: Mapping[BaseTag, DataElement | RawDataElement]) -> FileDataset:
    """Add `elements` to `dataset` without parsing them, as pydicom's file reader does, and return `dataset`.

    `Dataset.update` parses every private element, and constructing a new dataset is also slower.
    """
    dataset._dict.update(elements)
    return dataset
