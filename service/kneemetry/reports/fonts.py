"""Text rendering. Rendered masks are cached, because most text is the same in all results."""

from functools import cache, lru_cache

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
_OUTLINE_WIDTH, _BLACK = 2, (0, 0, 0)


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's default font at `size` pixels."""
    return ImageFont.load_default(size)


def draw_text(
    image: Image.Image,
    position: tuple[float, float],
    text: str,
    colour: Colour,
    size: int,
    anchor: str,
    outlined: bool = False,
) -> None:
    """Draw `text` on `image` at `position`, in pixels. `anchor` is a Pillow text anchor such as "ls"."""
    for fill, outline_width in [(_BLACK, _OUTLINE_WIDTH)] * outlined + [(colour, 0)]:
        mask, left, top = _render_text_mask(text, size, anchor, outline_width)
        image.paste(fill, (round(position[0]) + left, round(position[1]) + top), mask)


@lru_cache(maxsize=512)
def _render_text_mask(text: str, size: int, anchor: str, outline_width: int) -> tuple[Image.Image, int, int]:
    left, top, right, bottom = map(int, load_font(size).getbbox(text, anchor=anchor, stroke_width=outline_width))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, load_font(size), anchor, stroke_width=outline_width)
    return mask, left, top
