"""The three result objects, built as highdicom's documentation describes: the baseline for content and speed."""

import textwrap
from itertools import chain

import highdicom as hd
import numpy as np
from highdicom import pr, sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from kneemetry import __version__
from kneemetry.imaging.provenance import MANUFACTURER, RESULT_MODEL_NAME
from kneemetry.measurements import DEFINITIONS, Quantity
from kneemetry.reports import formatting, narrative, sr_items
from kneemetry.reports import sr as kneemetry_sr
from kneemetry.reports.context import ReportContext
from kneemetry.reports.drawing import Drawing
from kneemetry.reports.key_image import render_key_image


def encode_reference(report, series) -> list[Dataset]:
    """Encode `report` for single-frame images with valid headers. kneemetry renders the key image's pixels."""
    context = ReportContext(report, Drawing(report, series))
    images = [frame.header for frame in context.drawing.frames]
    capture = hd.sc.SCImage.from_ref_dataset(
        images[0],
        np.asarray(render_key_image(context)),
        "RGB",
        "PATIENT",
        patient_orientation=("L", "F"),
        **_build_series_arguments(3, context.title),
    )
    return [_build_document(context, images), _build_state(context, images), capture]


def _build_series_arguments(number: int, description: str) -> dict:
    return {
        "series_instance_uid": uid.generate_uid(),
        "series_number": number,
        "series_description": description[:64],
        "sop_instance_uid": uid.generate_uid(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": RESULT_MODEL_NAME,
        "software_versions": __version__,
        "device_serial_number": "0",
    }


def _build_document(context: ReportContext, images) -> Dataset:
    device = sr.ObserverContext(codes.DCM.Device, sr.DeviceObserverIdentifyingAttributes(uid.generate_uid()))
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=device),
        codes.LN.MRIUnspecifiedBodyRegion,
        imaging_measurements=[_build_group(context, key) for key in chain(*narrative.partition_keys(context.report))],
    )
    series_arguments = _build_series_arguments(1, context.title)
    return sr.EnhancedSR(images, content[0], is_complete=True, specific_character_set="ISO_IR 100", **series_arguments)


def _build_group(context: ReportContext, key: str):
    report, definition = context.report, DEFINITIONS[key]
    measurement = report.measurements[key]
    site = sr.CodedConcept(definition.finding_site.code, "SCT", definition.finding_site.meaning)
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(uid.generate_uid(), f"{key} {report.side}"),
        finding_sites=[sr.FindingSite(site, kneemetry_sr._SIDES[report.side])],
        algorithm_id=sr.AlgorithmIdentification("kneemetry", __version__, [f"Model: {report.model}"]),
    )
    name = sr.CodedConcept(key[:16], sr_items.SCHEME, formatting.format_name(key))
    if isinstance(definition, Quantity):
        item = _build_number(name, measurement.value, definition, "CONTAINS")
        item.ContentSequence = [
            *_build_properties(definition, measurement),
            *_build_coordinates(context.drawing, definition),
        ]
        items = [item]
    else:
        value = sr.CodedConcept(f"{key}-{measurement.value}", sr_items.SCHEME, f"{key} type {measurement.value}")
        items = [
            *_build_coordinates(context.drawing, definition, "CONTAINS"),
            sr.CodeContentItem(name, value, "CONTAINS"),
        ]
    for comment_key in [key, "CPAK"] if key == "aHKA" else [key]:
        line = formatting.transliterate_text(
            formatting.format_measurement(comment_key, report.measurements[comment_key])
        )
        items.append(sr.TextContentItem(codes.DCM.Comment, line, "CONTAINS"))
    group[0].ContentSequence.extend(items)
    return group


def _build_number(name, value, quantity, relationship="HAS PROPERTIES"):
    return sr.NumContentItem(name, float(value), sr_items.UNITS[quantity.unit], relationship_type=relationship)


def _build_properties(quantity, measurement) -> list:
    interval = [_build_number(name, measurement.uncertainty, quantity) for name in sr_items.UNCERTAINTIES]
    if not ((normal := measurement.normal) and measurement.finding):
        return interval
    bounds = {kneemetry_sr._LOWER_LIMIT: normal.low, kneemetry_sr._UPPER_LIMIT: normal.high}
    limits = [_build_number(name, limit, quantity) for name, limit in bounds.items() if limit is not None]
    descriptions = (
        formatting.transliterate_text(text)
        for text in (formatting.format_normal_range(quantity.key, measurement), normal.source)
    )
    abnormality = kneemetry_sr._LOW if normal.low is not None and measurement.value < normal.low else kneemetry_sr._HIGH
    normality = kneemetry_sr._NORMALITY.get(measurement.finding, abnormality)
    properties = sr.MeasurementProperties(
        normality, normal_range_properties=sr.NormalRangeProperties(limits, *descriptions)
    )
    return [*properties, *interval]


def _build_coordinates(drawing: Drawing, quantity, relationship="INFERRED FROM") -> list:
    shapes = [("POLYLINE", polyline.points, polyline.frame) for polyline in drawing.list_polylines(quantity.key)]
    shapes += [
        ("POINT", drawing.get_landmark_point(name)[None], drawing.get_landmark_frame(name))
        for name in quantity.landmarks
    ]
    source = codes.DCM.SourceOfMeasurement
    items = [
        sr.ScoordContentItem(source, graphic_type, points, relationship_type=relationship)
        for graphic_type, points, _ in shapes
    ]
    for item, (*_, frame) in zip(items, shapes, strict=True):
        reference = frame.header.SOPClassUID, frame.source
        item.ContentSequence = [sr.ImageContentItem(source, *reference, relationship_type="SELECTED FROM")]
    return items


def _build_state(context: ReportContext, images) -> Dataset:
    layers = [pr.GraphicLayer(name, order) for order, name in enumerate(("GUIDES", "LINES", "VALUES"), 1)]
    sentences = narrative.list_body_lines(context.report, formatting.format_measurement)
    values = [line for sentence in sentences for line in textwrap.wrap(formatting.transliterate_text(sentence), 60)]
    annotations = []
    for frame_annotations in context.drawing.list_annotations():
        guides, lines = (
            [
                pr.GraphicObject("POLYLINE", polyline.points, "PIXEL")
                for polyline in frame_annotations.polylines
                if polyline.is_guide == is_guide
            ]
            for is_guide in (True, False)
        )
        lines += [pr.GraphicObject("POINT", point[None], "PIXEL") for point in frame_annotations.landmarks.values()]
        text = [
            pr.TextObject(
                line, "DISPLAY", (0.01, 0.01 + 0.03 * row, 0.99, 0.04 + 0.03 * row), text_justification="LEFT"
            )
            for row, line in enumerate([context.title, *values])
        ]
        for layer, graphics, texts in zip(layers, (guides, lines, None), (None, None, text), strict=True):
            if graphics or texts:
                annotations.append(
                    pr.GraphicAnnotation([frame_annotations.frame.header], layer, None, None, graphics, texts)
                )
    return pr.GrayscaleSoftcopyPresentationState(
        images,
        content_label="PLAIN",
        graphic_annotations=annotations,
        graphic_layers=layers,
        specific_character_set="ISO_IR 100",
        **_build_series_arguments(2, context.title),
    )
