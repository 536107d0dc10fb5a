"""The PDF of a report as a DICOM Encapsulated PDF object (PS3.3 A.45.1)."""

from PIL import Image
from pydicom import Dataset, uid

from kneemetry.reports.attributes import build_item
from kneemetry.reports.context import ReportContext
from kneemetry.reports.numbering import SeriesOffset
from kneemetry.reports.sop_instance import build_instance_reference


def build_encapsulated_pdf(context: ReportContext, key_image: Image.Image | None = None) -> Dataset:
    """Return the PDF of the report as an Encapsulated PDF object. `key_image` is passed to `render_pdf`."""
    from kneemetry.reports.pdf import render_pdf

    content, frames = render_pdf(context, key_image=key_image), context.drawing.frames
    document = context.build_instance(uid.EncapsulatedPDFStorage, "DOC", SeriesOffset.PDF)
    document.ConversionType, document.BurnedInAnnotation = "WSD", "YES"
    document.AcquisitionDateTime = ""
    document.DocumentTitle = context.title
    document.ConceptNameCodeSequence = [
        build_item(CodeValue="18748-4", CodingSchemeDesignator="LN", CodeMeaning="Diagnostic Imaging Report")
    ]
    document.VerificationFlag = "VERIFIED" if context.verifier else "UNVERIFIED"
    document.SourceInstanceSequence = [
        build_instance_reference(frame.header) for frame in {frame.source: frame for frame in frames}.values()
    ]
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.EncapsulatedDocument = content + b"\0" * (len(content) % 2)
    document.EncapsulatedDocumentLength = len(content)
    context.copy_patient_and_study(document)
    return document


def extract_pdf(document: Dataset) -> bytes:
    """Return the PDF in `document`, without the padding to an even length."""
    return bytes(document.EncapsulatedDocument[: document.EncapsulatedDocumentLength])
