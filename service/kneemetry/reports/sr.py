"""The structured report: TID 1500, with one TID 1501 group for each measurement."""

from functools import cache, lru_cache
from itertools import chain
from typing import Literal

import highdicom as hd
import numpy as np
from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from kneemetry import __version__
from kneemetry.imaging import Frame, tags
from kneemetry.imaging.provenance import MANUFACTURER
from kneemetry.measurements import (
    BORDERLINE,
    DEFINITIONS,
    NORMAL,
    QUANTITIES,
    GrooveSection,
    Measurement,
    MeasurementDefinition,
    NormalLimits,
    Quantity,
    Side,
    Unit,
)
from kneemetry.measurements.definition import Classification, SnomedConcept
from kneemetry.measurements.finding_sites import DISTAL_FEMUR
from kneemetry.reports import common_attributes, formatting, item_templates, narrative, sop_instance
from kneemetry.reports.common_attributes import CharacterSet
from kneemetry.reports.context import ReportContext
from kneemetry.reports.drawing import GROOVE_PROFILE_KEY, clip_to_frame
from kneemetry.reports.item_templates import ItemTemplate, encode_item
from kneemetry.reports.numbering import SeriesOffset
from kneemetry.reports.projection import PixelCoordinates
from kneemetry.reports.sr_items import (
    COMMENT,
    SCHEME,
    UNITS,
    build_private_code,
    encode_code,
    encode_container,
    encode_interval,
    encode_number,
    encode_text,
)
from kneemetry.reports.sr_sections import SectionEncoder
from kneemetry.reports.verifier import Verifier

type SrClass = Literal["enhanced", "comprehensive", "comprehensive-3d"]

_CACHE_SIZE = 512
_SOP_CLASSES = {
    "enhanced": uid.EnhancedSRStorage,
    "comprehensive": uid.ComprehensiveSRStorage,
    "comprehensive-3d": uid.Comprehensive3DSRStorage,
}
_DEVICE_UID = uid.generate_uid(entropy_srcs=[MANUFACTURER])

_REPORT = Code("126000", "DCM", "Imaging Measurement Report")
_ENGLISH = Code("en", "RFC5646", "English")
_DEVICE = Code("121007", "DCM", "Device")
_PERSON = Code("121006", "DCM", "Person")
_PROCEDURE = Code("121058", "DCM", "Procedure reported")
_PROCEDURES_BY_MODALITY = {
    "MR": Code("25056-3", "LN", "MRI unspecified body region"),
    "CT": Code("25045-6", "LN", "CT unspecified body region"),
}
_RADIOGRAPHY = Code("43468-8", "LN", "XR unspecified body region")
_LIBRARY = Code("111028", "DCM", "Image Library")
_LIBRARY_GROUP = Code("126200", "DCM", "Image Library Group")
_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_SOURCE = Code("121112", "DCM", "Source of Measurement")
_LOWER_LIMIT = Code("385524004", "SCT", "Normal Range Lower Limit")
_UPPER_LIMIT = Code("371933006", "SCT", "Normal Range Upper Limit")
_SECTION_ANGLE = Code("section_angle", SCHEME, "Groove section: sulcus angle on cartilage")
_SECTION_BONE_ANGLE = Code("section_bone", SCHEME, "Groove section: sulcus angle on bone")
_SECTION_DEPTH = Code("section_depth", SCHEME, "Groove section: depth on cartilage")
_SECTION_HEIGHT = Code("section_height", SCHEME, "Groove section: height above the condyles' distal ends")
_SIDES = {Side.LEFT: Code("7771000", "SCT", "Left"), Side.RIGHT: Code("24028007", "SCT", "Right")}
_NORMALITY = {NORMAL: Code("17621005", "SCT", "Normal"), BORDERLINE: Code("371934000", "SCT", "Normality Undetermined")}
_HIGH, _LOW = Code("371879000", "SCT", "Abnormally High"), Code("371880002", "SCT", "Abnormally Low")


def build_structured_report(context: ReportContext, sr_class: SrClass) -> Dataset:
    """Return the report as an SR document of the SOP class `sr_class`."""
    document, verifier = _build_empty_document(context, sr_class), context.verifier
    document.PreliminaryFlag = "FINAL" if verifier else "PRELIMINARY"
    document.VerificationFlag = "VERIFIED" if verifier else "UNVERIFIED"
    if verifier:
        document.VerifyingObserverSequence = [_build_verifying_observer(verifier)]
    if context.predecessor:
        document.PredecessorDocumentsSequence = _build_predecessor_references(context.predecessor)
    required_text = verifier.person_name + verifier.organisation_name if verifier else ""
    required_text += "".join(
        section.text for section in narrative.list_opening_sections(context.report) if section.is_reviewer_text
    )
    character_set = context.copy_patient_and_study(document, required_text=required_text)
    content_items = _ContentEncoder(context, character_set).encode_items()
    item_templates.set_encoded_sequence(document, "ContentSequence", content_items)
    return document


def _build_empty_document(context: ReportContext, sr_class: SrClass) -> Dataset:
    """Return an SR document (PS3.3 C.17.1, C.17.2) whose root container has no content."""
    document = context.build_instance(_SOP_CLASSES[sr_class], "SR", SeriesOffset.STRUCTURED_REPORT)
    document.update(sr.ContainerContentItem(_REPORT, is_content_continuous=False, template_id="1500"))
    document.CompletionFlag = "COMPLETE"
    document.PerformedProcedureCodeSequence, document.ReferencedPerformedProcedureStepSequence = [], []
    document.CurrentRequestedProcedureEvidenceSequence = sop_instance.build_study_references(
        frame.header for frame in context.drawing.frames
    )
    document.CodingSchemeIdentificationSequence = [
        hd.coding_schemes.CodingSchemeIdentificationItem(
            SCHEME, name="kneemetry measurements", responsible_organization=MANUFACTURER
        )
    ]
    return document


def _build_predecessor_references(predecessor: Dataset) -> list[Dataset]:
    """Reference all previous revisions, because an archive may have received one of them but not the latest."""
    references = sop_instance.build_study_references([predecessor])
    for study in tags.get_items(predecessor, "PredecessorDocumentsSequence"):
        references[0].ReferencedSeriesSequence.extend(study.ReferencedSeriesSequence)
    return references


def _build_verifying_observer(verifier: Verifier) -> Dataset:
    """Return the Verifying Observer Sequence item with the review time."""
    item = Dataset()
    item.VerifyingObserverName, item.VerifyingOrganization = verifier.person_name, verifier.organisation_name
    item.VerificationDateTime = f"{verifier.at.astimezone():%Y%m%d%H%M%S%z}"
    item.VerifyingObserverIdentificationCodeSequence = []
    return item


class _ContentEncoder:
    """Encodes the content tree item by item.

    highdicom's root template requires at least one measurement, and its image library fails on common headers.
    """

    def __init__(self, context: ReportContext, character_set: CharacterSet) -> None:
        self._context, self._character_set = context, character_set
        self._image_templates = {
            frame: ItemTemplate(_build_image_item(frame, "SELECTED FROM")) for frame in context.drawing.frames
        }

    def encode_items(self) -> list[bytes]:
        context = self._context
        modality = tags.get_term(context.drawing.frames[0].header, "Modality")
        procedure = _PROCEDURES_BY_MODALITY.get(modality, _RADIOGRAPHY)
        library = [template.render_item(RelationshipType=b"CONTAINS") for template in self._image_templates.values()]
        keys = chain(*narrative.partition_keys(context.report))
        groups = [self._encode_group(key, context.report.measurements[key]) for key in keys]
        groups += self._encode_groove_profile()
        comments = filter(
            None, [context.title, context.revision_notice, *context.remarks, context.verification_statement]
        )
        sections = SectionEncoder(context, self._character_set, self._encode_scoord)
        return [
            *_encode_language_and_device(),
            *(encode_item(item, self._character_set) for item in _build_person_observer(context.verifier)),
            encode_code(_PROCEDURE, procedure, "HAS CONCEPT MOD"),
            *sections.encode_impression(),
            encode_container(_LIBRARY, [encode_container(_LIBRARY_GROUP, library)]),
            *([encode_container(_MEASUREMENTS, groups)] if groups else []),
            *sections.encode_details(),
            encode_container(_EVALUATIONS, [*map(self._encode_comment, comments)]),
        ]

    def _encode_group(self, key: str, measurement: Measurement) -> bytes:
        definition = DEFINITIONS[key]
        name = build_private_code(key, formatting.format_name(key))
        if isinstance(definition, Quantity):
            children = [
                *self._encode_properties(definition, measurement),
                *self._encode_coordinates(definition, b"INFERRED FROM"),
            ]
            number = measurement.value_and_uncertainty[0]
            items = [encode_number(name, number, definition.unit, "CONTAINS", ContentSequence=children)]
        else:
            # A CODE item cannot have coordinates, but its group can (TID 1501 row 10c), and OHIF requires them.
            value = Code(
                f"{key}-{measurement.value}", SCHEME, f"{definition.label} {formatting.format_value(key, measurement)}"
            )
            items = [*self._encode_coordinates(definition, b"CONTAINS"), encode_code(name, value, "CONTAINS")]
        return self._encode_measurement_group(key, definition.finding_site, [*items, *self._encode_comments(key)])

    def _encode_measurement_group(self, name: str, site: SnomedConcept, items: list[bytes]) -> bytes:
        report = self._context.report
        group, identifier, tracking, context_items = _get_group_templates(
            site, report.side, report.model, self._character_set
        )
        label = f"{name} {report.side or ''}".strip()
        tracking_items = [
            identifier.render_item(TextValue=common_attributes.encode_text(label, self._character_set)),
            tracking.render_item(UID=sop_instance.generate_uid().encode()),
        ]
        return group.render_item(ContentSequence=[*tracking_items, *context_items, *items])

    def _encode_groove_profile(self) -> list[bytes]:
        """Encode one group for each section. Its coordinates are its line, if there is one, and its points."""
        drawing = self._context.drawing
        polylines, groups = drawing.list_groove_polylines(), []
        for index, section in enumerate(self._context.report.groove_profile):
            shapes = [(b"POLYLINE", polyline.points, polyline.frame) for polyline in polylines[index : index + 1]]
            shapes += [
                (b"POINT", clip_to_frame(point, frame), frame) for frame, point in drawing.groove_sections[index]
            ]
            items = self._encode_section(section, [self._encode_scoord(*shape, b"INFERRED FROM") for shape in shapes])
            groups.append(self._encode_measurement_group(f"{GROOVE_PROFILE_KEY} {index + 1}", DISTAL_FEMUR, items))
        return groups

    def _encode_section(self, section: GrooveSection, coordinates: list[bytes]) -> list[bytes]:
        """Encode the values of `section`. The first one, the angle on cartilage, has the `coordinates`."""

        def encode_value(name: Code, key: str, measurement: Measurement, *children: bytes) -> bytes:
            quantity, value = QUANTITIES[key], measurement.value_and_uncertainty[0]
            properties = self._encode_properties(quantity, measurement)
            return encode_number(name, value, quantity.unit, "CONTAINS", ContentSequence=[*properties, *children])

        return [
            encode_value(_SECTION_ANGLE, "SA", section.angle, *coordinates),
            *([encode_value(_SECTION_BONE_ANGLE, "SA_bone", section.bone_angle)] if section.bone_angle else []),
            encode_value(_SECTION_DEPTH, "TGD", section.depth),
            encode_number(_SECTION_HEIGHT, section.height_mm, Unit.MILLIMETRE, "CONTAINS"),
        ]

    def _encode_comments(self, key: str) -> list[bytes]:
        """Encode the measurement `key`, and each classification derived from it, as comments.

        OHIF displays comments only for groups with a NUM item, which the group of a classification lacks.
        """
        measurements = self._context.report.measurements
        derived_keys = [
            other.key
            for other in map(DEFINITIONS.get, measurements)
            if isinstance(other, Classification) and any(item.quantity.key == key for item in other.criteria)
        ]
        return [
            self._encode_comment(formatting.format_measurement(comment_key, measurements[comment_key]))
            for comment_key in (key, *derived_keys)
        ]

    def _encode_properties(self, quantity: Quantity, measurement: Measurement) -> list[bytes]:
        (value, uncertainty), normal = measurement.value_and_uncertainty, measurement.normal
        interval = encode_interval(uncertainty, quantity.unit)
        if not (normal and measurement.finding):
            return interval
        normality = _NORMALITY.get(
            measurement.finding, _LOW if normal.low is not None and value < normal.low else _HIGH
        )
        description = formatting.format_normal_range(quantity.key, measurement)
        return [*_encode_normal_range(normality, normal, quantity.unit, description, self._character_set), *interval]

    def _encode_coordinates(self, definition: MeasurementDefinition, relationship: bytes) -> list[bytes]:
        """Encode the lines, then the landmarks.

        The most important line is first, because some viewers draw only one.
        """
        drawing = self._context.drawing
        lines = [(b"POLYLINE", polyline.points, polyline.frame) for polyline in drawing.list_polylines(definition.key)]
        points = [
            (b"POINT", drawing.get_landmark_point(name), drawing.get_landmark_frame(name))
            for name in definition.landmarks
        ]
        return [self._encode_scoord(*shape, relationship) for shape in lines + points]

    def _encode_scoord(self, graphic_type: bytes, points: PixelCoordinates, frame: Frame, relationship: bytes) -> bytes:
        return _get_scoord_template().render_item(
            RelationshipType=relationship,
            GraphicType=graphic_type,
            GraphicData=item_templates.encode_floats(points),
            ContentSequence=[self._image_templates[frame].render_item()],
        )

    def _encode_comment(self, text: str) -> bytes:
        return encode_text(COMMENT, common_attributes.encode_text(text, self._character_set))


def _build_person_observer(verifier: Verifier | None) -> list[Dataset]:
    if verifier is None:
        return []
    person = sr.PersonObserverIdentifyingAttributes(verifier.person_name)
    return [*sr.ObserverContext(sr.CodedConcept.from_code(_PERSON), person)]


def _build_image_item(frame: Frame, relationship: str) -> sr.ContentItem:
    reference = sop_instance.build_image_reference(frame)
    return sr.ImageContentItem(
        _SOURCE,
        reference.ReferencedSOPClassUID,
        reference.ReferencedSOPInstanceUID,
        reference.get("ReferencedFrameNumber"),
        relationship_type=relationship,
    )


@cache
def _encode_language_and_device() -> list[bytes]:
    device = sr.DeviceObserverIdentifyingAttributes(uid=_DEVICE_UID, name=MANUFACTURER, manufacturer_name=MANUFACTURER)
    language = sr.LanguageOfContentItemAndDescendants(sr.CodedConcept.from_code(_ENGLISH))
    return [*map(encode_item, [*language, *sr.ObserverContext(sr.CodedConcept.from_code(_DEVICE), device)])]


@lru_cache(maxsize=_CACHE_SIZE)
def _get_group_templates(
    site: SnomedConcept, side: Side | None, model: str, character_set: CharacterSet
) -> tuple[ItemTemplate, ItemTemplate, ItemTemplate, list[bytes]]:
    """Return the templates of a group, its Tracking Identifier and its Tracking UID, and its other encoded items."""
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(sop_instance.generate_uid(), "-"),
        finding_sites=[sr.FindingSite(Code(site.code, "SCT", site.meaning), _SIDES[side] if side else None)],
        algorithm_id=sr.AlgorithmIdentification(MANUFACTURER, __version__, parameters=[f"Model: {model}"]),
    )[0]
    identifier, tracking, *context_items = group.ContentSequence
    del group.ContentSequence
    return (
        ItemTemplate(group),
        ItemTemplate(identifier),
        ItemTemplate(tracking),
        [encode_item(item, character_set) for item in context_items],
    )


@lru_cache(maxsize=_CACHE_SIZE)
def _encode_normal_range(
    normality: Code, normal: NormalLimits, unit: Unit, description: str | None, character_set: CharacterSet
) -> list[bytes]:
    limits = [
        sr.NumContentItem(name, float(limit), UNITS[unit], relationship_type="HAS PROPERTIES")
        for name, limit in ((_LOWER_LIMIT, normal.low), (_UPPER_LIMIT, normal.high))
        if limit is not None
    ]
    properties = sr.NormalRangeProperties(limits, description, normal.source)
    return [
        encode_item(item, character_set)
        for item in sr.MeasurementProperties(normality, normal_range_properties=properties)
    ]


@cache
def _get_scoord_template() -> ItemTemplate:
    return ItemTemplate(sr.ScoordContentItem(_SOURCE, "POINT", np.zeros((1, 2)), relationship_type="INFERRED FROM"))
