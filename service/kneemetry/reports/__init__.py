"""Encoding of reports as DICOM objects (SR, presentation state and key image), PDF, HL7 v2 and FHIR.

The encoders are imported on first use, so that the text formats do not need highdicom, which is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kneemetry.reports.numbering import SeriesNumberAllocator
from kneemetry.reports.verifier import Verifier

__all__ = [
    "SeriesNumberAllocator",
    "Verifier",
    "build_rejection_note",
    "convert_raster_to_dicom",
    "encode",
    "write_results",
]

_MODULES_BY_NAME = {
    "build_rejection_note": "rejection",
    "convert_raster_to_dicom": "secondary_capture",
    "encode": "encoding",
    "write_results": "files",
}

if TYPE_CHECKING:
    from kneemetry.reports.encoding import encode
    from kneemetry.reports.files import write_results
    from kneemetry.reports.rejection import build_rejection_note
    from kneemetry.reports.secondary_capture import convert_raster_to_dicom
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
