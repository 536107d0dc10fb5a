"""Contact sheets for visual inspection of the refiner's points on real knees, which have no reference labels."""

from collections.abc import Iterable
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from kneemetry.analyses.long_leg import preprocessing
from kneemetry.analyses.long_leg.preprocessing import apply_affine, build_affine
from kneemetry.analyses.long_leg.radiograph import Radiograph
from kneemetry.analyses.long_leg.refinement import LandmarkRefiner
from kneemetry.inference import Bundle
from kneemetry_training.long_leg.pseudo_labels import centre_knee

_ROW_COUNT, _COLUMN_COUNT = 5, 3
_TILE_SHAPE, _PIXELS_PER_MM = (240, 560), 6
_FEMORAL_COLOUR, _TIBIAL_COLOUR, _OTHER_COLOUR = (0, 220, 0), (0, 0, 255), (255, 200, 0)
_COLOURS = {"v3": _FEMORAL_COLOUR, "v5": _FEMORAL_COLOUR, "v6": _TIBIAL_COLOUR, "v8": _TIBIAL_COLOUR}


def write_contact_sheets(radiographs: Iterable[Radiograph], bundle: Bundle, directory: Path) -> None:
    """Write `knees-1.png`, `knees-2.png` and so on to `directory`, with one tile for each of `radiographs`."""
    directory.mkdir(parents=True, exist_ok=True)
    tiles = (_render_tile(radiograph, bundle) for radiograph in radiographs)
    for number in count(1):
        if not (sheet_tiles := list(islice(tiles, _ROW_COUNT * _COLUMN_COUNT))):
            return
        sheet_tiles += [np.zeros_like(sheet_tiles[0])] * (-len(sheet_tiles) % _COLUMN_COUNT)
        rows = [
            np.hstack(sheet_tiles[start : start + _COLUMN_COUNT]) for start in range(0, len(sheet_tiles), _COLUMN_COUNT)
        ]
        cv2.imwrite(str(directory / f"knees-{number}.png"), np.vstack(rows))


def _render_tile(radiograph: Radiograph, bundle: Bundle) -> NDArray[np.uint8]:
    prediction, centre, scale, _ = centre_knee(LandmarkRefiner(radiograph, 1, bundle))
    to_tile = build_affine(np.divide(_TILE_SHAPE[::-1], 2), scale=_PIXELS_PER_MM / scale) @ build_affine(-centre)
    pixels = radiograph.resample_view(to_tile, _TILE_SHAPE)
    grey = np.clip(255 * pixels / radiograph.pixels.max(), 0, 255).astype(np.uint8)
    tile = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)
    for name in preprocessing.KNEE.landmarks:
        position = (16 * apply_affine(to_tile, prediction.landmarks[name].point) - 8).round().astype(int).tolist()
        cv2.circle(tile, position, 36, _COLOURS.get(name, _OTHER_COLOUR), -1, cv2.LINE_AA, 4)
    return np.asarray(tile, np.uint8)
