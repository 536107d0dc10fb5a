"""Conversion of bone meshes to X-ray attenuation, and landmarks on the projected outline."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats
from kneemetry_training.long_leg.synthesis.projection import (
    ClosedMesh,
    ProjectionGrid,
    compute_lower_edge,
    compute_thickness,
)
from kneemetry_training.long_leg.synthesis.sprite import sample_smooth_noise

CORTEX_PER_MM = 0.032
_MIN_THICKNESS_MM = 1.0


class AttenuationMap:
    """Accumulates the attenuation of bones on `grid`, with one random trabecular density and texture."""

    def __init__(self, grid: ProjectionGrid, rng: np.random.Generator) -> None:
        self.grid = grid
        self.attenuation = np.zeros(grid.shape, np.float32)
        self.x = grid.origin[0] + grid.pitch * np.arange(grid.shape[1])
        self.y = grid.origin[1] + grid.pitch * np.arange(grid.shape[0])
        self._rng = rng
        self._trabecular_per_mm = rng.uniform(0.0035, 0.009)
        noise_bands = ((4, 1.3, 0.07), (2, 2, 0.04), (9, 6, 0.11), (30, 20, 0.18))
        self._texture = 1 + sum(
            rng.uniform(0, max_amplitude) * sample_smooth_noise(rng, grid.shape, *noise_size)
            for *noise_size, max_amplitude in noise_bands
        )

    def add_bone(
        self,
        mesh: ClosedMesh,
        cortex_mm: Floats | float,
        trabecular_fraction: ArrayLike = 1.0,
        sclerosis_mm: Floats | None = None,
    ) -> FloatImage:
        """Add the attenuation of `mesh` and return its projected thickness in millimetres.

        `trabecular_fraction` scales the trabecular density. It is a scalar, or has one value for each grid row.
        """
        inward = -mesh.compute_vertex_normals()

        def compute_inset_thickness(depth_mm: Floats | float) -> FloatImage:
            return compute_thickness(
                mesh.with_vertices(mesh.vertices + inward * np.reshape(depth_mm, (-1, 1))), self.grid
            )

        outer = compute_thickness(mesh, self.grid).clip(0)
        inner = compute_inset_thickness(cortex_mm).clip(0, outer)
        self.attenuation += (outer - inner) * CORTEX_PER_MM
        trabecular_per_mm = self._trabecular_per_mm * np.reshape(trabecular_fraction, (-1, 1))
        self.attenuation += inner * self._texture * trabecular_per_mm.astype(np.float32)
        if sclerosis_mm is not None:
            band = inner - compute_inset_thickness(cortex_mm + sclerosis_mm).clip(0, inner)
            self.attenuation += cv2.GaussianBlur(band, (0, 0), 1.6) * self._texture * self._rng.uniform(0.003, 0.015)
        return outer

    def add_growth_plate(self, bone: FloatImage, level: float, *, open_plate: bool) -> None:
        """Add a growth plate across `bone` at y = `level`: radiolucent if `open_plate`, otherwise slightly dense."""
        rng = self._rng
        centre_line = level + rng.uniform(0.5, 3) * np.sin(self.x / rng.uniform(6, 14) + rng.uniform(0, 7))
        rows = np.abs(self.y - level) < 10
        line = np.exp(-0.5 * ((self.y[rows, None] - centre_line) / rng.uniform(0.5, 1.2)) ** 2)
        strength = -rng.uniform(0.3, 0.7) if open_plate else rng.uniform(0, 0.22)
        self.attenuation[rows] += line * bone[rows] * self._trabecular_per_mm * strength

    def find_bone_edges(self, bone: FloatImage, y: float) -> tuple[Floats, Floats]:
        """Return the medial and lateral edge points of the thickness image `bone` at level `y`."""
        bone_xs = self.x[bone[np.abs(self.y - y).argmin()] > _MIN_THICKNESS_MM]
        return np.array([bone_xs[0], y]), np.array([bone_xs[-1], y])

    def find_shaft_landmarks(self, name: str, bone: FloatImage, y: float) -> dict[str, Floats]:
        """Return the shaft centre at level `y` as `name`, and the centres 20 mm above and below it."""
        levels = {f"{name}_above": y - 20, name: y, f"{name}_below": y + 20}
        return {key: np.mean(self.find_bone_edges(bone, level), axis=0) for key, level in levels.items()}


def find_condyle_landmarks(bone: ClosedMesh, centre_x: float) -> dict[str, Floats]:
    """Return the two points at which one tangent touches both condyles (v5, v3), and the roof of the notch (v4)."""
    xs = centre_x + np.arange(-36, 36.1, 0.5)
    edge = compute_lower_edge(bone, xs[0], 0.5, len(xs))
    slope = 0.0
    for _ in range(3):
        level = edge - slope * xs
        medial, lateral = (
            _find_soft_maximum(xs, edge, level, np.abs(xs - centre_x - side) < 12, 0.6) for side in (-23, 23)
        )
        slope = (lateral[1] - medial[1]) / (lateral[0] - medial[0])
    return {
        "v5": medial,
        "v3": lateral,
        "v4": _find_soft_maximum(xs, edge, slope * xs - edge, np.abs(xs - centre_x) < 17, 2.0),
    }


def _find_soft_maximum(
    xs: Floats, edge: Floats, height: Floats, mask: np.typing.NDArray[np.bool_], depth: float
) -> Floats:
    """Return the point of `edge` at the softmax-weighted mean of `xs`, with temperature `depth`.

    This is more stable than the exact maximum of `height` when the curve is flat.
    """
    weights = np.exp((height[mask] - height[mask].max()) / depth)
    x = float(np.average(xs[mask], weights=weights))
    return np.array([x, np.interp(x + np.linspace(-1.5, 1.5, 7), xs, edge).mean()])
