"""Synthesis of metal implants: knee and hip prostheses, plates and nails."""

from collections.abc import Mapping

import cv2
import numpy as np

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats
from kneemetry_training.long_leg.synthesis.attenuation import AttenuationMap
from kneemetry_training.long_leg.synthesis.projection import ClosedMesh, ProjectionGrid, compute_thickness
from kneemetry_training.long_leg.synthesis.sprite import PITCH_MM, BoneSprite
from kneemetry_training.long_leg.synthesis.warps import rotate_points

_SUBPIXEL_BITS = 4
_RIM_DIRECTIONS = {"medial": (-1, 0, 0), "lateral": (1, 0, 0), "anterior": (0, 0, -1), "posterior": (0, 0, 1)}


def add_component(attenuation_map: AttenuationMap, mesh: ClosedMesh, rng: np.random.Generator) -> None:
    """Add the attenuation of the metal component `mesh` to `attenuation_map`."""
    metal = compute_thickness(mesh, attenuation_map.grid).clip(0)
    attenuation_map.attenuation += rng.uniform(1.5, 4) * np.tanh(metal / rng.uniform(2, 12))


def sample_femoral_component(mesh: ClosedMesh, width: float, distal_y: float, rng: np.random.Generator) -> Floats:
    """Return the vertices of `mesh`, scaled to `width` mm and placed with their distal end at y = `distal_y`."""
    points = rotate_points(mesh.vertices * width / np.ptp(mesh.vertices[:, 0]), "x", rng.uniform(-14, 6))
    points[:, 1] *= rng.uniform(0.85, 1.15)
    points[:, 0] *= 1 - rng.uniform(0, 0.12) * np.exp((points[:, 1] - points[:, 1].max()) / 4)
    return np.asarray(points + np.array([0, distal_y - points[:, 1].max(), 0]))


def add_box_and_stem(attenuation_map: AttenuationMap, notch: Floats, rng: np.random.Generator) -> None:
    """Randomly add a stabilising box above `notch`, and sometimes a stem, as other component designs have."""
    shape_mask = _ShapeMask(attenuation_map.grid)
    if rng.random() < 0.5:
        half_width, height = rng.uniform(9, 13), rng.uniform(20, 34)
        shape_mask.draw_box(notch - (half_width, height), notch + np.array([half_width, -1]))
        if rng.random() < 0.25:
            shape_mask.draw_line(notch - (0, 20), notch + rng.normal((10, -110), (3, 20)), rng.uniform(10, 17))
    attenuation_map.attenuation += shape_mask.to_attenuation(rng.uniform(1, 4))


def sample_partial_prosthesis(rng: np.random.Generator) -> BoneSprite:
    """Sample a unicompartmental prosthesis: a femoral component, a radiolucent bearing and a half tray.

    The origin is the most distal point of the femoral component.
    """
    grid = ProjectionGrid(np.array([-30.0, -55]), PITCH_MM, (180, 120))
    metal, bearing = _ShapeMask(grid), _ShapeMask(grid)
    width, half_width, tray_y = rng.uniform(16, 22), rng.uniform(12, 15), rng.uniform(7, 12)
    metal.draw_line(np.array([0, -width / 2]), rng.normal((0, -26), (2, 3)), width)
    metal.draw_box(np.array([-half_width, tray_y]), np.array([half_width, tray_y + rng.uniform(2, 5)]))
    for x in rng.uniform(-8, 8, rng.integers(1, 3)):
        metal.draw_line(np.array([x, tray_y + 3]), np.array([x, tray_y + rng.uniform(7, 13)]), rng.uniform(2, 6))
    bearing.draw_box(np.array([-half_width - 2, 0]), np.array([half_width, tray_y]))
    return BoneSprite.from_attenuation(
        metal.to_attenuation(rng.uniform(1, 4)) - bearing.to_attenuation(rng.uniform(0.1, 0.3)), grid, {}
    )


def sample_metal_fragments(rng: np.random.Generator) -> BoneSprite:
    """Sample screws, staples, clips or a short plate at random positions around the origin."""
    shape_mask = _ShapeMask(grid := ProjectionGrid(np.array([-70.0, -70]), PITCH_MM, (280, 280)))
    for _ in range(rng.integers(1, 6)):
        start = rng.uniform(-45, 45, 2)
        shape_mask.draw_line(
            start, start + rng.normal(0, (rng.choice((4, 22)), rng.choice((4, 14)))), rng.uniform(1, 7)
        )
    return BoneSprite.from_attenuation(shape_mask.to_attenuation(rng.uniform(0.5, 3)), grid, {})


def sample_tibial_tray(mesh: ClosedMesh, width: float, rng: np.random.Generator) -> Floats:
    """Return the vertices of `mesh`, scaled to `width` mm, with the stem shortened to a typical length.

    The origin is the centre of the top surface.
    """
    points = mesh.vertices * width / np.ptp(mesh.vertices[:, 0])
    depth = points[:, 1] - points[:, 1].min()
    plate, keel = rng.uniform(3, 8), rng.uniform(22, 42)
    stem = rng.uniform(20, 70) if rng.random() < 0.15 else rng.uniform(1, 8)
    points[:, 0] *= 1 - rng.uniform(0, 0.5) * (rng.random() < 0.5) * (depth > 13)
    points[:, 1] = np.interp(depth, (0, 11, 46, 112), np.cumsum((0, plate, keel, stem)))
    return np.asarray(points)


def add_hip_prosthesis(
    attenuation_map: AttenuationMap, femur: FloatImage, hip: Floats, radius: float, rng: np.random.Generator
) -> None:
    """Replace the femoral head at `hip` and the neck with a prosthetic head, stem and cup."""
    canal = np.mean(attenuation_map.find_bone_edges(femur, hip[1] + 95), axis=0)
    tip = np.mean(attenuation_map.find_bone_edges(femur, hip[1] + rng.uniform(140, 185)), axis=0)
    shoulder = np.array([canal[0] - 2, hip[1] + rng.uniform(28, 38)])
    distance = np.hypot(attenuation_map.x - hip[0], attenuation_map.y[:, None] - hip[1])
    attenuation_map.attenuation *= ((distance - radius - 5) / 3).clip(0, 1).astype(np.float32)
    ball, cup = _ShapeMask(attenuation_map.grid), _ShapeMask(attenuation_map.grid)
    ball.draw_line(hip, hip, rng.uniform(26, 37))
    ball.draw_line(hip, shoulder, rng.uniform(10, 14))
    for fraction in np.linspace(0, 1, 60):
        stem_point = shoulder + (tip - shoulder) * fraction - (8 * (1 - fraction) ** 3, 0)
        ball.draw_line(stem_point, stem_point, 26 - 17 * fraction**0.6)
    cup.draw_dome(hip, radius + rng.uniform(1, 4), rng.uniform(-55, -30))
    attenuation_map.attenuation += ball.to_attenuation(rng.uniform(2, 4)) + cup.to_attenuation(rng.uniform(0.2, 3))


def add_fixation(
    attenuation_map: AttenuationMap, bone: FloatImage, levels: tuple[float, float], rng: np.random.Generator
) -> None:
    """Add a cortical plate or an intramedullary nail, with screws, between the two y coordinates in `levels`."""
    length = rng.uniform(70, 200)
    start = rng.uniform(levels[0], levels[1] - length)
    spans = [attenuation_map.find_bone_edges(bone, y) for y in np.arange(start, start + length, rng.uniform(14, 30))]
    fraction, width = [(0.0, 5), (1.0, 5), (0.5, 10)][rng.integers(3)]
    centre_line = [medial + (lateral - medial) * fraction for medial, lateral in spans]
    shape_mask = _ShapeMask(attenuation_map.grid)
    for upper, lower, (medial, lateral) in zip(centre_line, centre_line[1:], spans, strict=False):
        shape_mask.draw_line(upper, lower, width)
        if rng.random() < 0.6:
            shape_mask.draw_line(medial, lateral + np.array([0, rng.normal(0, 3)]), 3.5)
    attenuation_map.attenuation += shape_mask.to_attenuation(rng.uniform(0.8, 3))


def find_tray_rim(tray: Floats) -> dict[str, Floats]:
    """Return the four extreme points of the top surface of `tray`, a result of `sample_tibial_tray`."""
    low, high = tray.min(axis=0) * (1, 0, 1), tray.max(axis=0) * (1, 0, 1)
    return {name: (low + high) / 2 + (high - low) / 2 * direction for name, direction in _RIM_DIRECTIONS.items()}


def find_tray_landmarks(landmarks: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the plateau landmarks for the posed rim points in `landmarks`.

    A tilted tray projects to an ellipse. The landmarks lie on the line that bisects it, as a reader places them.
    """
    xs, ys = np.transpose([landmarks[name][:2] for name in _RIM_DIRECTIONS])
    line, width = np.polyfit(xs, ys, 1), np.hypot(xs[1] - xs[0], xs[3] - xs[2])
    fractions = {"EM": -0.5, "v8": -0.29, "v7": 0.0, "v6": 0.29, "EL": 0.5}
    return {
        name: np.array([x := xs.mean() + fraction * width, np.polyval(line, x)]) for name, fraction in fractions.items()
    }


class _ShapeMask:
    """An anti-aliased 2D mask on `grid`. The drawing methods take millimetres."""

    def __init__(self, grid: ProjectionGrid) -> None:
        self._grid = grid
        self._mask = np.zeros(grid.shape, np.uint8)

    def _to_fixed_point(self, point: Floats) -> tuple[int, int]:
        x, y = (point[:2] - self._grid.origin) / self._grid.pitch * 2**_SUBPIXEL_BITS
        return round(x), round(y)

    def draw_line(self, start: Floats, end: Floats, width: float) -> None:
        start_point, end_point = self._to_fixed_point(start), self._to_fixed_point(end)
        cv2.line(self._mask, start_point, end_point, 255, round(width / self._grid.pitch), cv2.LINE_AA, _SUBPIXEL_BITS)

    def draw_box(self, low: Floats, high: Floats) -> None:
        cv2.rectangle(
            self._mask, self._to_fixed_point(low), self._to_fixed_point(high), 255, -1, cv2.LINE_AA, _SUBPIXEL_BITS
        )

    def draw_dome(self, centre: Floats, radius: float, degrees: float) -> None:
        size = round(radius / self._grid.pitch * 2**_SUBPIXEL_BITS)
        centre_point = self._to_fixed_point(centre)
        cv2.ellipse(self._mask, centre_point, (size, size), degrees, 175, 365, 255, -1, cv2.LINE_AA, _SUBPIXEL_BITS)

    def to_attenuation(self, attenuation: float) -> FloatImage:
        return self._mask.astype(np.float32) * np.float32(attenuation / 255)
