"""Secondary Capture objects: the key image, and the DICOM form of a JPEG or PNG file that results reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid

from kneemetry.imaging import Frame, tags
from kneemetry.reports import common_attributes, sop_instance
from kneemetry.reports.context import ReportContext
from kneemetry.reports.key_image import render_key_image
from kneemetry.reports.numbering import SeriesOffset


def build_key_image(context: ReportContext) -> Dataset:
    """Return the key image of the report as a Secondary Capture object."""
    frames = context.drawing.frames
    image = context.build_instance(uid.SecondaryCaptureImageStorage, "OT", SeriesOffset.KEY_IMAGE)
    _add_image_modules(image, np.asarray(render_key_image(context)))
    image.Laterality = common_attributes.get_laterality_code(context.report)
    image.DerivationDescription = context.verification_statement
    image.SourceImageSequence = [sop_instance.build_image_reference(frame) for frame in frames]
    if any(tags.get_term(frame.header, "BurnedInAnnotation") == "YES" for frame in frames):
        image.BurnedInAnnotation = "YES"
    context.copy_patient_and_study(image)
    return image


def convert_raster_to_dicom(frame: Frame) -> Dataset:
    """Return the `frame` of a JPEG or PNG file as the Secondary Capture object that its results reference."""
    image = sop_instance.build_instance(uid.SecondaryCaptureImageStorage, "OT", frame.header, 1, "Picture")
    image.SeriesInstanceUID, image.SOPInstanceUID = frame.header.SeriesInstanceUID, frame.header.SOPInstanceUID
    del image.ManufacturerModelName  # It would identify the image as a result.
    _add_image_modules(image, frame.stored_pixels)
    image.Laterality = ""
    if "PixelAspectRatio" in frame.header:
        image.PixelAspectRatio = frame.header.PixelAspectRatio
    common_attributes.copy_patient_and_study(image, frame.header)
    return image


def _add_image_modules(image: Dataset, array: NDArray[Any]) -> None:
    image.ImageType, image.ConversionType = ["DERIVED", "SECONDARY", "OTHER"], "WSD"
    image.DateOfSecondaryCapture, image.TimeOfSecondaryCapture = image.ContentDate, image.ContentTime
    image.PatientOrientation = []  # A composite of several views has none.
    interpretation = "RGB" if array.ndim == 3 else "MONOCHROME2"
    image.set_pixel_data(array, interpretation, 8 * array.itemsize, generate_instance_uid=False)
