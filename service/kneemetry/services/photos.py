"""The details that a user enters for an uploaded JPEG or PNG file, and its conversion to DICOM."""

import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator
from pydicom import Dataset

from kneemetry.config.endpoints import PHOTO_AE_TITLE
from kneemetry.imaging.calibration import USER_SPACING_DESCRIPTION
from kneemetry.imaging.frame import build_unreadable_error
from kneemetry.imaging.raster_files import read_raster_file
from kneemetry.measurements import Side
from kneemetry.reports import convert_raster_to_dicom
from kneemetry.repositories.job_search import SearchDate

_MAX_UTC_OFFSET = timedelta(hours=14)
_LongString = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=64, pattern=r"^[^\x00-\x1f\x7f-\x9f\\]*$")
]


class PhotoDetails(BaseModel):
    """Patient and image details for uploaded JPEG and PNG files. DICOM files are never modified."""

    model_config = ConfigDict(extra="forbid")

    patient_id: _LongString | None = Field(None, description="Without a patient ID, the results are never sent.")
    patient_name: _LongString | None = Field(None, description="In the format `Family^Given` or `Family, Given`.")
    birth_date: SearchDate | None = None
    study_date: SearchDate | None = Field(None, description="The date of the radiograph. The default is today.")
    accession: Annotated[_LongString, Field(max_length=16)] | None = None
    side: Side | None = None
    spacing_mm: float | None = Field(None, ge=0.01, le=10, description="The pixel size of an exported image in mm.")

    @field_validator("*", mode="before")
    @classmethod
    def _convert_blank_to_none(cls, value: Any) -> Any:
        return (value.strip() or None) if isinstance(value, str) else value

    @field_validator("birth_date", "study_date")
    @classmethod
    def _reject_future_date(cls, value: date | None) -> date | None:
        if value and value > (datetime.now(UTC) + _MAX_UTC_OFFSET).date():
            raise ValueError(f"{value} is in the future")
        return value

    @model_validator(mode="after")
    def _check_date_order(self) -> Self:
        if self.birth_date and self.study_date and self.birth_date > self.study_date:
            raise ValueError(f"the birth date {self.birth_date} is after the study date {self.study_date}")
        return self

    @model_validator(mode="after")
    def _require_patient_id(self) -> Self:
        if self.accession and not self.patient_id:
            raise ValueError("an accession number needs a patient ID")
        return self


def convert_photo(path: Path, details: PhotoDetails, now: datetime) -> Dataset:
    """Return the JPEG or PNG file `path` as a DICOM image with `details`. Its UIDs depend only on its content."""
    try:
        frame = read_raster_file(PHOTO_AE_TITLE, lambda: path.open("rb")).series[0].frames[0]
    except Exception as error:  # Pillow raises several unrelated exception types.
        raise build_unreadable_error("The image cannot be read", error) from error
    frame.header.update(build_patient_header(details, now))
    image = convert_raster_to_dicom(frame)
    image.Modality, image.SeriesDescription = frame.header.Modality, "Uploaded picture"
    image.Laterality = details.side[0].upper() if details.side else ""
    if "FocalLengthIn35mmFilm" in frame.header:
        image.FocalLengthIn35mmFilm = frame.header.FocalLengthIn35mmFilm
    if details.spacing_mm:
        image.PixelSpacing = [f"{details.spacing_mm * ratio:.6g}" for ratio in (frame.aspect_ratio, 1)]
        image.PixelSpacingCalibrationDescription = USER_SPACING_DESCRIPTION
        image.pop("PixelAspectRatio", None)
    return image


def build_patient_header(details: PhotoDetails, now: datetime) -> Dataset:
    """Return the patient and study attributes of `details`. `now` gives the default study date."""
    header = Dataset()
    header.SpecificCharacterSet = "ISO_IR 192"
    header.StudyDate = f"{details.study_date or now.astimezone():%Y%m%d}"
    if details.patient_id:
        header.PatientID, header.AccessionNumber = details.patient_id, details.accession or ""
    if details.patient_id or details.patient_name:
        header.PatientName = re.sub(r"\s*,\s*", "^", details.patient_name or "", count=1)
    if details.birth_date:
        header.PatientBirthDate = f"{details.birth_date:%Y%m%d}"
    return header
