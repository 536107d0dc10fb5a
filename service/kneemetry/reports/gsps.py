"""The presentation state, with which a viewer displays the annotations on the source images."""

import struct
import textwrap
from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import cache

import highdicom as hd
import numpy as np
from highdicom import pr
from PIL import ImageCms
from pydicom import Dataset, uid

from kneemetry.imaging import Frame, tags
from kneemetry.reports import (
    common_attributes,
    formatting,
    grayscale,
    item_templates,
    narrative,
    overlays,
    sop_instance,
)
from kneemetry.reports.attributes import build_item, format_decimal
from kneemetry.reports.common_attributes import CharacterSet
from kneemetry.reports.context import ReportContext
from kneemetry.reports.drawing import FrameAnnotations
from kneemetry.reports.item_templates import ItemTemplate
from kneemetry.reports.numbering import SeriesOffset
from kneemetry.reports.projection import PixelCoordinates

_WHITE = (100, 0, 0)  # CIELab
_LAYERS = {"GUIDES": (91, -48, -14), "LINES": (90, -8, 88), "VALUES": _WHITE}
_OVERLAY_LAYER = "OVERLAYS"
_PLAN_LAYER = {"PLAN": (68, 70, -36)}
_MARGIN, _LINE_HEIGHT, _LINE_LENGTH = 0.01, 0.03, 60


def build_presentation_states(context: ReportContext) -> list[Dataset]:
    """Return the presentation states, in one series.

    One state covers all frames, unless they differ in an attribute that a state can contain only once.
    """
    groups: dict[Hashable, tuple[Dataset, list[FrameAnnotations]]] = {}
    for annotations in context.drawing.list_annotations():
        display_attributes = _build_display_attributes(annotations.frame)
        key = _get_grouping_key(annotations.frame, display_attributes)
        _, frame_annotations = groups.setdefault(key, (display_attributes, []))
        frame_annotations.append(annotations)
    states = [_build_state(context, *group) for group in groups.values()]
    for number, state in enumerate(states, 1):
        state.SeriesInstanceUID, state.InstanceNumber = states[0].SeriesInstanceUID, number
    return states


def _get_grouping_key(frame: Frame, display_attributes: Dataset) -> Hashable:
    sop_class = tags.get_text(frame.header, "SOPClassUID")
    return frame.rows, frame.columns, frame.aspect_ratio, sop_class, item_templates.encode_item(display_attributes)


def _is_grayscale(frame: Frame) -> bool:
    return tags.get_term(frame.header, "PhotometricInterpretation").startswith("MONOCHROME")


def _build_display_attributes(frame: Frame) -> Dataset:
    """Return the display attributes of `frame` that must be equal for all images of a state."""
    attributes = overlays.build_shutter(frame, is_grayscale=_is_grayscale(frame))
    if _is_grayscale(frame):
        attributes.update(grayscale.build_shared_attributes(frame.header))
    else:
        attributes.ICCProfile = next(iter(tags.get_values(frame.header, "ICCProfile")), None) or _build_srgb_profile()
    return attributes


@cache
def _build_srgb_profile() -> bytes:
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def _build_state(
    context: ReportContext, display_attributes: Dataset, frame_annotations: Sequence[FrameAnnotations]
) -> Dataset:
    """Return one presentation state.

    highdicom's presentation state classes handle polarity, pixel aspect ratio and look-up tables incorrectly.
    """
    frames = [annotations.frame for annotations in frame_annotations]
    is_grayscale = _is_grayscale(frames[0])
    sop_class_uid = (
        uid.GrayscaleSoftcopyPresentationStateStorage if is_grayscale else uid.ColorSoftcopyPresentationStateStorage
    )
    state = context.build_instance(sop_class_uid, "PR", SeriesOffset.PRESENTATION_STATE)
    state.Laterality = common_attributes.get_laterality_code(context.report)
    state.ContentLabel = context.report.analysis.upper().replace("-", "_")[:16]
    state.ContentDescription, state.ContentCreatorName = state.SeriesDescription, None
    state.PresentationCreationDate = state.InstanceCreationDate
    state.PresentationCreationTime = state.InstanceCreationTime
    state.ReferencedSeriesSequence = _build_referenced_series(frames)
    state.DisplayedAreaSelectionSequence = [_build_displayed_area(frames[0])]
    state.update(display_attributes)
    if is_grayscale and (voi_items := [item for frame in frames if (item := grayscale.build_voi_item(frame))]):
        state.SoftcopyVOILUTSequence = voi_items
    has_overlays = overlays.activate_overlays(state, frames, _OVERLAY_LAYER)
    character_set = context.copy_patient_and_study(state)
    text_objects = _encode_text_objects(context, character_set)
    has_plan = any(annotations.plan_polylines for annotations in frame_annotations)
    item_templates.set_encoded_sequence(
        state, "GraphicLayerSequence", _encode_layers(has_overlays=has_overlays, has_plan=has_plan)
    )
    item_templates.set_encoded_sequence(
        state,
        "GraphicAnnotationSequence",
        [
            item
            for annotations in frame_annotations
            # A slice that has only a section of the groove profile does not repeat the text.
            for item in _encode_annotations(
                annotations,
                text_objects if annotations.landmarks or annotations.frame is context.drawing.frames[0] else [],
            )
        ],
    )
    return state


def _build_referenced_series(frames: Sequence[Frame]) -> list[Dataset]:
    """Return the Referenced Series Sequence items, which list each instance once with its frame numbers."""
    series: dict[str, dict[str, Dataset]] = {}
    for frame in frames:
        references = series.setdefault(tags.get_text(frame.header, "SeriesInstanceUID"), {})
        references[frame.source] = sop_instance.build_image_reference(frame)
        if frame.is_multiframe:
            references[frame.source].ReferencedFrameNumber = sorted(
                other.number for other in frames if other.source == frame.source
            )
    return [
        build_item(SeriesInstanceUID=series_uid, ReferencedImageSequence=list(references.values()))
        for series_uid, references in series.items()
    ]


def _build_displayed_area(frame: Frame) -> Dataset:
    area = build_item(
        DisplayedAreaTopLeftHandCorner=[1, 1],
        DisplayedAreaBottomRightHandCorner=[frame.columns, frame.rows],
        PresentationSizeMode="SCALE TO FIT",
    )
    if frame.spacing:
        area.PresentationPixelSpacing = [format_decimal(frame.spacing.y), format_decimal(frame.spacing.x)]
    else:
        aspect_ratio = Fraction(frame.aspect_ratio).limit_denominator(1000)
        area.PresentationPixelAspectRatio = list(aspect_ratio.as_integer_ratio())
    return area


@cache
def _encode_layers(*, has_overlays: bool, has_plan: bool) -> list[bytes]:
    colours = ({_OVERLAY_LAYER: _WHITE} if has_overlays else {}) | _LAYERS | (_PLAN_LAYER if has_plan else {})
    layers = [
        pr.GraphicLayer(name, order, display_color=hd.color.CIELabColor(*colour))
        for order, (name, colour) in enumerate(colours.items(), 1)
    ]
    return [
        ItemTemplate(layer).render_item(GraphicLayerRecommendedDisplayGrayscaleValue=b"\xff\xff") for layer in layers
    ]


def _encode_annotations(annotations: FrameAnnotations, text_objects: list[bytes]) -> list[bytes]:
    def encode_polylines(is_guide: bool) -> list[bytes]:
        return [
            _encode_graphic("POLYLINE", polyline.points)
            for polyline in annotations.polylines
            if polyline.is_guide == is_guide
        ]

    points = [_encode_graphic("POINT", point[None]) for point in annotations.landmarks.values()]
    names = [_encode_landmark_name(name, annotations.landmarks[name]) for name in annotations.named_landmarks]
    contents = [
        (b"GUIDES", "GraphicObjectSequence", encode_polylines(is_guide=True)),
        (b"LINES", "GraphicObjectSequence", [*encode_polylines(is_guide=False), *points]),
        (b"VALUES", "TextObjectSequence", [*text_objects, *names]),
        (
            b"PLAN",
            "GraphicObjectSequence",
            [_encode_graphic("POLYLINE", line.points) for line in annotations.plan_polylines],
        ),
    ]
    template = ItemTemplate(build_item(ReferencedImageSequence=[sop_instance.build_image_reference(annotations.frame)]))
    return [
        template.render_item(GraphicLayer=layer, **{keyword: objects})
        for layer, keyword, objects in contents
        if objects
    ]


def _encode_graphic(graphic_type: str, points: PixelCoordinates) -> bytes:
    point_count = struct.pack("<H", len(points))
    return _get_graphic_template(graphic_type).render_item(
        NumberOfGraphicPoints=point_count, GraphicData=item_templates.encode_floats(points)
    )


@cache
def _get_graphic_template(graphic_type: str) -> ItemTemplate:
    return ItemTemplate(pr.GraphicObject(graphic_type, np.eye(2)[: 1 if graphic_type == "POINT" else 2], "PIXEL"))


@cache
def _get_text_template() -> ItemTemplate:
    return ItemTemplate(pr.TextObject("-", "DISPLAY", (0, 0, 1, 1), text_justification="LEFT"))


@cache
def _get_anchored_text_template() -> ItemTemplate:
    return ItemTemplate(pr.TextObject("-", "PIXEL", anchor_point=(0, 0), anchor_point_visible=False))


def _encode_landmark_name(name: str, point: PixelCoordinates) -> bytes:
    return _get_anchored_text_template().render_item(
        UnformattedTextValue=name.encode(), AnchorPoint=item_templates.encode_floats(point)
    )


def _list_sentences(context: ReportContext) -> list[str]:
    report = context.report
    sentences = [
        context.title,
        context.revision_notice,
        *narrative.list_body_lines(report, formatting.format_measurement),
        formatting.format_limit_sources(report),
        context.verification_statement,
    ]
    return [sentence for sentence in sentences if sentence]


def _encode_text_objects(context: ReportContext, character_set: CharacterSet) -> list[bytes]:
    """Encode the report text as one text object per line, because viewers handle line breaks differently.

    The objects use DISPLAY units, so they stay in the corner when the user zooms.
    """
    lines = [
        line
        for sentence in _list_sentences(context)
        for line in textwrap.wrap(formatting.transliterate_text(sentence).replace("\\", "/"), _LINE_LENGTH)
    ]
    height = min(_LINE_HEIGHT, (1 - 2 * _MARGIN) / len(lines))
    tops = (_MARGIN + height * row for row in range(len(lines)))
    return [
        _get_text_template().render_item(
            UnformattedTextValue=common_attributes.encode_text(line, character_set),
            BoundingBoxTopLeftHandCorner=item_templates.encode_floats([_MARGIN, top]),
            BoundingBoxBottomRightHandCorner=item_templates.encode_floats([1 - _MARGIN, top + height]),
        )
        for line, top in zip(lines, tops, strict=True)
    ]
