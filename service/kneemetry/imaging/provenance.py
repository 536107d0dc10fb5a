"""Detection of kneemetry's own results, which a PACS may send back."""

from pydicom import Dataset

from kneemetry.imaging import tags

MANUFACTURER = "kneemetry"
RESULT_MODEL_NAME = "kneemetry results"


def is_own_result(header: Dataset) -> bool:
    """Return whether kneemetry created the object, according to Manufacturer's Model Name.

    UIDs are unreliable because an archive may replace them, and Image Type because stitched radiographs are also
    DERIVED.
    """
    return tags.get_text(header, "ManufacturerModelName").lower() == RESULT_MODEL_NAME
