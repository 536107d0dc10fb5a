"""Composition of the sections and pictures on one A4 page."""

import io
import threading
from collections.abc import Sequence

from PIL import Image
from reportlab import rl_config
from reportlab.lib.pagesizes import A4
from reportlab.pdfgen.canvas import Canvas

from kneemetry.measurements.follow_up.presentation import describe_follow_up
from kneemetry.measurements.osteotomy.presentation import describe_plan
from kneemetry.reports import formatting
from kneemetry.reports.context import ReportContext
from kneemetry.reports.key_image import render_pictures
from kneemetry.reports.pdf import fonts, sections
from kneemetry.reports.pdf.blocks import Block, build_column, build_image, build_row
from kneemetry.reports.pdf.sections import GAP
from kneemetry.reports.plan_picture import render_plan_picture

_MARGIN, _SIDEBAR_WIDTH = 32, 165
_MIN_PICTURE_HEIGHT, _MAX_PICTURE_HEIGHT = 200, 400
_SCALE_STEP = 0.93
_FONT_LOCK = threading.Lock()
"""ReportLab's fonts are global, and creating a subset moves their file position."""

rl_config.useA85 = 0  # ASCII85 streams are larger, and are encoded in pure Python.


def render_pdf(context: ReportContext, *, is_replaced: bool = False, key_image: Image.Image | None = None) -> bytes:
    """Return the report as a PDF of one page. The same arguments give the same bytes.

    With `is_replaced`, the page says that it is not the current result. A `key_image` is shown instead of the pictures
    of the source images, for when these are not available.
    """
    pictures = [] if context.withdrawn else [key_image] if key_image else _render_all_pictures(context)
    width, height, scale = A4[0] - 2 * _MARGIN, A4[1] - 2 * _MARGIN, 1.0
    with _FONT_LOCK:
        while (page := _build_page(context, pictures, width / scale, height / scale, is_replaced)) is None:
            scale *= _SCALE_STEP
        font_name = fonts.load_font(False).fontName
        stream = io.BytesIO()
        canvas = Canvas(stream, A4, invariant=True, initialFontName=font_name, lang="en")
        canvas.setTitle(context.title)
        canvas.setAuthor("kneemetry")
        canvas.setCreator("kneemetry")
        canvas.setSubject(context.verification_statement)
        canvas.translate(_MARGIN, A4[1] - _MARGIN)
        canvas.scale(scale, scale)
        page.draw(canvas, 0, 0)
        canvas.save()
    return stream.getvalue()


def _render_all_pictures(context: ReportContext) -> list[Image.Image]:
    pictures, plan = [render_pictures(context.drawing)], context.report.osteotomy
    return [*pictures, render_plan_picture(plan, context.drawing)] if plan and plan.cuts else pictures


def _build_page(
    context: ReportContext, pictures: Sequence[Image.Image], width: float, height: float, is_replaced: bool
) -> Block | None:
    """Return the content of the page, or None if it exceeds `height`. The pictures take the height that remains."""
    report = context.report
    header = sections.build_header(context, width, is_replaced=is_replaced)
    top = build_column(
        [header, sections.build_conclusion(report, width), sections.build_leading_values(report, width)], GAP
    )
    texts = [("Follow-up", describe_follow_up(report))]
    texts[:0] = [("Osteotomy plan (simulation)", describe_plan(report.osteotomy))] if report.osteotomy else []
    sidebar = sections.build_section(*texts[0], _SIDEBAR_WIDTH)
    bottom_blocks = [
        *(sections.build_section(heading, lines, width) for heading, lines in texts[1:]),
        sections.build_value_table(report, width),
        sections.build_section("Withheld", formatting.format_withheld(report), width),
        sections.build_section("Notes", formatting.list_notes(report), width),
        sections.build_footer(context, width),
    ]
    bottom = build_column(bottom_blocks, GAP)
    free_height = height - top.height - bottom.height - 2 * GAP
    if free_height < max(sidebar.height, _MIN_PICTURE_HEIGHT if pictures else 0):
        return None
    return build_column([top, _build_picture_row(pictures, sidebar, width, free_height), bottom], GAP)


def _build_picture_row(pictures: Sequence[Image.Image], sidebar: Block, width: float, max_height: float) -> Block:
    """Return `pictures` at one height, followed by `sidebar`."""
    free_width = width - (_SIDEBAR_WIDTH + GAP if sidebar.height else 0) - GAP * (len(pictures) - 1)
    aspect_ratios = [picture.width / picture.height for picture in pictures]
    height = min(max_height, _MAX_PICTURE_HEIGHT, free_width / (sum(aspect_ratios) or 1))
    cells, offset = [], 0.0
    for picture, aspect_ratio in zip(pictures, aspect_ratios, strict=True):
        cells.append((offset, build_image(picture, height)))
        offset += height * aspect_ratio + GAP
    return build_row([*cells, (offset, sidebar)])
