"""The attributes that every result object has, and references to other objects.

highdicom's `SOPClass` is not used, because it parses a table of all DICOM modules, which takes 0.2 s and 80 MB.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from pydicom import Dataset, FileMetaDataset, uid

from kneemetry import __version__
from kneemetry.imaging import Frame, tags
from kneemetry.imaging.provenance import MANUFACTURER, RESULT_MODEL_NAME
from kneemetry.reports.attributes import build_item

_MAX_LONG_STRING_LENGTH = 64


def generate_uid() -> uid.UID:
    """Return a new UUID-derived UID with the root 2.25."""
    return uid.generate_uid(prefix=None)


def build_instance(sop_class_uid: str, modality: str, source: Dataset, series_number: int, description: str) -> Dataset:
    """Return the only instance of a new series in the study of `source`. `copy_patient_and_study` completes it."""
    now = datetime.now().astimezone()
    instance = build_item(
        SOPClassUID=sop_class_uid,
        SOPInstanceUID=generate_uid(),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S.%f}",
        InstanceNumber=1,
        StudyInstanceUID=tags.get_text(source, "StudyInstanceUID"),
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=series_number,
        SeriesDescription=description[:_MAX_LONG_STRING_LENGTH],
        Modality=modality,
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=RESULT_MODEL_NAME,
        SoftwareVersions=__version__,
        DeviceSerialNumber="0",
    )
    if modality != "PR":  # A presentation state has Presentation Creation Date and Time instead.
        instance.ContentDate, instance.ContentTime = instance.InstanceCreationDate, instance.InstanceCreationTime
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return instance


def build_instance_reference(header: Dataset) -> Dataset:
    """Return a sequence item that references the object `header` (PS3.3 10.8)."""
    return build_item(
        ReferencedSOPClassUID=tags.get_text(header, "SOPClassUID"),
        ReferencedSOPInstanceUID=tags.get_text(header, "SOPInstanceUID"),
    )


def build_image_reference(frame: Frame) -> Dataset:
    """Return a Referenced Image Sequence item for `frame` (PS3.3 10.3)."""
    item = build_instance_reference(frame.header)
    if frame.is_multiframe:
        item.ReferencedFrameNumber = frame.number
    return item


def build_study_references(headers: Iterable[Dataset]) -> list[Dataset]:
    """Return one item for each study of `headers`, which lists its series and instances (PS3.3 C.17.2.1)."""
    studies: dict[str, dict[str, list[Dataset]]] = defaultdict(lambda: defaultdict(list))
    for header in {tags.get_text(header, "SOPInstanceUID"): header for header in headers}.values():
        study_uid, series_uid = tags.get_text(header, "StudyInstanceUID"), tags.get_text(header, "SeriesInstanceUID")
        studies[study_uid][series_uid].append(build_instance_reference(header))
    return [
        build_item(
            StudyInstanceUID=study_uid,
            ReferencedSeriesSequence=[
                build_item(SeriesInstanceUID=series_uid, ReferencedSOPSequence=references)
                for series_uid, references in series.items()
            ],
        )
        for study_uid, series in studies.items()
    ]
