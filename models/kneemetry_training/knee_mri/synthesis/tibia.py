"""The tibia and fibula of a synthetic knee."""

import numpy as np

from kneemetry_training.knee_mri.synthesis.anatomy import sample_blended_bone
from kneemetry_training.knee_mri.synthesis.distance_fields import (
    BoneDistances,
    FieldVolume,
    Floats,
    Rng,
    build_rotation,
    find_anterior_surface,
    intersect_smoothly,
    sample_normal,
    sample_roughness,
    to_column,
)
from kneemetry_training.smoothstep import smoothstep

_FLEXION_AXIS = to_column((0, 12, 21))
_SOURCE_TUBEROSITY_X = 14.0
_RIM_XS = np.arange(-8, 28)


class KneeTibia:
    """A random blend of `bones`, with a random flexion, rotation and tuberosity position."""

    def __init__(self, rng: Rng, bones: list[FieldVolume], lateralised: bool, rough: bool) -> None:
        self._volume = sample_blended_bone(rng, bones)
        self.flexion = rng.triangular(-5, 9, 36)
        axial_rotation = build_rotation(2, sample_normal(rng, 1.5, 4) - lateralised * rng.uniform(0, 9))
        coronal_rotation = build_rotation(1, sample_normal(rng, -2, 2))
        self._rotation = axial_rotation @ coronal_rotation @ build_rotation(0, -self.flexion)
        self._shift = to_column((sample_normal(rng, 0.5, 1.2), sample_normal(rng, 0, 2), sample_normal(rng, 0.8, 0.6)))
        self._thickness = rng.uniform(1.5, 3)
        self.insertion_x = sample_normal(rng, 14, 2.5) + lateralised * rng.uniform(1, 6)
        self.insertion_z = sample_normal(rng, -25.5, 4.5)
        self._prominence, self._tuberosity_ramp_mm = rng.triangular(0, 2, 6.5), rng.uniform(14, 28)
        self._slope, self._wall_slope = rng.uniform(0, 0.5), rng.uniform(-0.1, 0.35)
        self._rounding, self._sharpness = rng.uniform(2, 7), rng.uniform(0.4, 1)
        self._rim = self._fit_rim(sample_normal(rng, 1.2, 1.2))
        self._roughness = sample_roughness(rng, rough, 0.17, 0.8)
        self._facet_tilt = sample_normal(rng.spawn(1)[0], 0.55, 0.25)
        """Turns the bone under the tendon laterally. In the source bones it faces medially, unlike in clinical MRI."""

    def _fit_rim(self, setback: float) -> list[list[float]]:
        """Return the y and z of the anterior edge of the plateau, as quadratic polynomials in x."""
        low, high = int(_RIM_XS[0]), int(_RIM_XS[-1]) + 1
        anterior_wall = self._volume.find_surface(1, 1, (low, -50, -12), (high, 10, -11))[:, 0]
        plateau = self._volume.find_surface(2, -1, (low, -50, -25), (high, 30, 15))
        height = plateau[_RIM_XS - low, (anterior_wall + 50 + 10).astype(int)] - 10 * self._slope
        return [np.polyfit(_RIM_XS, values, 2).tolist() for values in (anterior_wall + setback, height)]

    def to_local(self, points: Floats) -> Floats:
        """Map `points` from the knee frame to the tibia's local frame, which the other methods use."""
        result: Floats = self._rotation @ (points - _FLEXION_AXIS) + _FLEXION_AXIS + self._shift
        return result

    def to_knee_frame(self, local_points: Floats) -> Floats:
        result: Floats = self._rotation.T @ (local_points - self._shift - _FLEXION_AXIS) + _FLEXION_AXIS
        return result

    def find_anterior_points(self, x: Floats | float, z: Floats | float) -> Floats:
        """Return the points (3 x N) on the anterior bone surface at `x` and `z`, in the local frame."""
        y = find_anterior_surface(lambda local_points: self.compute_distances(local_points).bone, x, z)
        return np.array(np.broadcast_arrays(x, y, z), np.float32)

    def compute_distances(self, local_points: Floats) -> BoneDistances:
        x, y, z = local_points
        anterior_weight = smoothstep(y, 6, -16)
        peak = self.insertion_z - 7
        lateral_distance = np.abs(x - self.insertion_x)
        tuberosity = (
            smoothstep(z, peak + self._tuberosity_ramp_mm, peak)
            * smoothstep(z, peak - 55, peak)
            * smoothstep(lateral_distance, 28, 3)
        )
        x_shift = (
            (self.insertion_x - _SOURCE_TUBEROSITY_X)
            * anterior_weight
            * smoothstep(z, -2, -22)
            * smoothstep(lateral_distance, 40, 8)
        )
        y_shift = (self._prominence + self._facet_tilt * (self.insertion_x - x)) * tuberosity * anterior_weight
        bone, normal_z = self._volume.sample_points(np.stack([x - x_shift, y + y_shift, z]))
        rim_offset_y, rim_offset_z = (
            coordinate - (a * x * x + b * x + c) for coordinate, (a, b, c) in zip((y, z), self._rim, strict=True)
        )
        corner = intersect_smoothly(
            self._wall_slope * rim_offset_z - rim_offset_y,
            (rim_offset_z - self._slope * rim_offset_y) * 0.95,
            self._rounding,
        )
        bone += (
            (corner - bone)
            * self._sharpness
            * smoothstep(np.hypot(rim_offset_y, rim_offset_z), 15, 5)
            * smoothstep(np.abs(x - 10), 28, 16)
        )
        bone += self._roughness.sample_points(local_points)[0]
        cartilage_weight = (
            smoothstep(normal_z, 0.6, 0.85)
            * smoothstep(z, -12, -8)
            * smoothstep(np.abs(x - 1), 4, 10)
            * smoothstep(y, -13, -5)
        )
        return BoneDistances(bone, bone - self._thickness * cartilage_weight)
