"""Data sets of images with reference landmarks, split by patient. `docs/data-sets.md` describes the format."""

from kneemetry.datasets.pseudonyms import Pseudonymizer
from kneemetry.datasets.reader import DataSet
from kneemetry.datasets.schema import DataSetCase, DataSetError, Origin, Split
from kneemetry.datasets.writer import LabelledCase, Writer

__all__ = ["DataSet", "DataSetCase", "DataSetError", "LabelledCase", "Origin", "Pseudonymizer", "Split", "Writer"]
