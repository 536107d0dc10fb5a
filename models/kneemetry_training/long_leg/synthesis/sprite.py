"""Projected bones that can be composited into any radiograph."""

from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats, build_affine
from kneemetry_training.long_leg.synthesis.projection import ProjectionGrid

PITCH_MM = 0.5
_PYRAMID_LEVEL_COUNT = 4


def sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], rows: float, columns: float) -> FloatImage:
    """Return smooth noise with a standard deviation of about 1 and a feature size of `rows` by `columns` pixels."""
    coarse = rng.standard_normal((int(shape[0] / rows) + 2, int(shape[1] / columns) + 2), np.float32)
    return np.asarray(cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC), np.float32)


@dataclass(frozen=True)
class BoneSprite:
    """The attenuation image of a projected bone, with its landmarks in millimetres."""

    pyramid: list[FloatImage]
    """The attenuation in excess of soft tissue. Each level has half the resolution of the previous level."""
    grid: ProjectionGrid
    landmarks: Mapping[str, Floats]

    @classmethod
    def from_attenuation(
        cls, attenuation: FloatImage, grid: ProjectionGrid, landmarks: Mapping[str, Floats]
    ) -> BoneSprite:
        """Build the image pyramid of `attenuation`, and drop the z coordinate of `landmarks`."""
        pyramid = [attenuation]
        for _ in range(_PYRAMID_LEVEL_COUNT - 1):
            pyramid.append(np.asarray(cv2.pyrDown(pyramid[-1]), np.float32))
        return cls(pyramid, grid, {name: point[:2] for name, point in landmarks.items()})

    def render_image(self, to_pixels: Floats, shape: tuple[int, int]) -> FloatImage:
        """Return the sprite as an image of `shape`. `to_pixels` maps sprite millimetres to image pixels."""
        pixel_mm = abs(np.linalg.det(to_pixels)) ** -0.5
        level = int(np.clip(np.log2(pixel_mm / self.grid.pitch) + 0.25, 0, _PYRAMID_LEVEL_COUNT - 1))
        matrix = build_affine(-0.5) @ to_pixels @ build_affine(self.grid.origin, scale=self.grid.pitch * 2**level)
        return np.asarray(cv2.warpAffine(self.pyramid[level], matrix[:2], shape[::-1]), np.float32)
