"""The quadriceps and patellar tendons of a synthetic knee."""

import numpy as np
from scipy import ndimage

from kneemetry_training.knee_mri.synthesis.distance_fields import (
    Floats,
    Rng,
    interpolate_linear,
    intersect_smoothly,
    sample_normal,
    to_column,
)
from kneemetry_training.knee_mri.synthesis.patella import KneePatella
from kneemetry_training.knee_mri.synthesis.tibia import KneeTibia
from kneemetry_training.smoothstep import smoothstep

_LATERAL_OFFSETS = np.arange(-18, 19, 3, dtype=np.float32)
_HEIGHTS = np.arange(-110, 130, dtype=np.float32)


class ExtensorMechanism:
    """Random tendons that connect the thigh, `patella` and the tuberosity of `tibia`, in the knee frame."""

    def __init__(self, rng: Rng, patella: KneePatella, tibia: KneeTibia) -> None:
        self._thickness, self._quadriceps_thickness = rng.uniform(3, 6.3), rng.uniform(6, 10)
        self._half_width, self._attachment_length = rng.uniform(10, 16), rng.uniform(16, 34)
        self._wedge = rng.spawn(1)[0].uniform(-0.015, 0.035)
        """The relative increase in thickness for each millimetre toward the lateral edge."""
        self._slack = (sample_normal(rng, 0.2, 1.2), rng.uniform(0, 1.2) * (rng.random() < 0.25), rng.uniform(0, 6.3))
        self._flare, self._curvature = rng.uniform(0, 3), rng.uniform(0.003, 0.018)
        heights = (
            tibia.insertion_z
            + sample_normal(rng, 0, 0.08) * _LATERAL_OFFSETS
            + sample_normal(rng, 0.004, 0.005) * _LATERAL_OFFSETS**2
        )
        line = tibia.find_anterior_points(tibia.insertion_x + _LATERAL_OFFSETS, heights)
        middle_index = len(_LATERAL_OFFSETS) // 2
        line[1] = np.minimum(line[1], line[1, middle_index] + 0.8 * np.abs(_LATERAL_OFFSETS))
        self._attachment_line = tibia.to_knee_frame(line)
        """The proximal edge of the tibial attachment of the patellar tendon."""
        self.insertion = self._attachment_line[:, [middle_index]]
        distal_point = tibia.to_knee_frame(line[:, [middle_index]] + to_column((0, 6, -45)))
        apex = patella.to_knee_frame(patella.apex + to_column((0, sample_normal(rng, 0, 1), 0)))
        patella_front = patella.to_knee_frame(to_column((0, self._thickness - patella.thickness, -patella.length / 2)))
        base = patella.to_knee_frame(to_column((0, self._quadriceps_thickness + 2.5 - patella.thickness, -5)))
        proximal_point = to_column((sample_normal(rng, 11, 3), sample_normal(rng, -36, 3), 125))
        # Control points on the deep surface of the mechanism, from distal to proximal.
        self._x, self._y, self._z = np.hstack(
            [distal_point, self.insertion, apex, patella_front, base, proximal_point]
        ).tolist()
        self._skew = float(np.tan(np.radians(0.7 * patella.tilt + sample_normal(rng, 0, 4))))
        radii = (9, 20, 29, 30, 31, 34)
        self._envelope = [
            ndimage.gaussian_filter1d(interpolate_linear(_HEIGHTS, self._z, values), 6)
            for values in (self._x, self._y, radii)
        ]

    def compute_envelope_distance(self, points: Floats) -> Floats:
        """Return the distance to a tube around the mechanism, which forms the anterior contour of the limb."""
        x, y, radius = (interpolate_linear(points[2], _HEIGHTS, values) for values in self._envelope)
        result: Floats = np.hypot(points[0] - x, y - points[1] + radius - self._thickness - 0.5) - radius
        return result

    def compute_posterior_offset(self, points: Floats) -> Floats:
        """Return the signed distance along y from the deep surface of the mechanism to `points`."""
        x, y, z = points
        lateral_offset = x - interpolate_linear(z, self._z, self._x)
        return np.asarray(y - interpolate_linear(z, self._z, self._y) - self._skew * lateral_offset)

    def compute_tendon_distances(self, points: Floats, tibia_distance: Floats) -> tuple[Floats, Floats]:
        """Return the distances from `points` to the patellar tendon and to the quadriceps tendon."""
        x, y, z = points
        _, _, apex_z, middle_z, base_z, _ = self._z
        lateral_offset = x - interpolate_linear(z, self._z, self._x)
        anterior_offset = (
            interpolate_linear(z, self._z, self._y)
            - y
            + self._skew * lateral_offset
            + self._curvature * lateral_offset**2
        )
        patellar = np.maximum(
            self._compute_patellar_tendon_distance(lateral_offset, anterior_offset, z, tibia_distance),
            z - (apex_z + middle_z) / 2,
        )
        quadriceps = intersect_smoothly(
            np.abs(anterior_offset - self._quadriceps_thickness / 2) - self._quadriceps_thickness / 2,
            np.abs(lateral_offset) - 17,
            5,
        )
        return patellar, np.maximum(quadriceps, base_z - 5 - z)

    def _compute_patellar_tendon_distance(
        self, lateral_offset: Floats, anterior_offset: Floats, z: Floats, tibia_distance: Floats
    ) -> Floats:
        """Return the distance to a tendon that is straight from the apex to its attachment, and then follows the
        tibia.
        """
        (_, start_y, apex_y, *_), (_, start_z, apex_z, *_) = self._y, self._z
        line_y, line_z = (
            interpolate_linear(lateral_offset, self._attachment_line[0] - self._x[1], values)
            for values in self._attachment_line[1:]
        )
        slope = (apex_y - start_y) / (apex_z - start_z)
        length_fraction = np.clip((z - line_z) / (apex_z - line_z), 0, 1)
        residual = (
            line_y
            - start_y
            - slope * (line_z - start_z)
            - self._skew * lateral_offset
            - self._curvature * lateral_offset**2
        )
        sag, ripple, phase = self._slack
        slack = np.sin(np.pi * length_fraction) * (sag + ripple * np.sin(z * 0.3 + phase))
        free_depth = (anterior_offset + residual * (1 - length_fraction) + slack) / (1 + slope**2) ** 0.5
        attached = smoothstep(z - line_z, 0, -5)
        thickness = (
            self._thickness
            * (0.2 + 0.8 * smoothstep(z - line_z, -self._attachment_length, 0))
            * (1 + self._wedge * lateral_offset - 0.0018 * lateral_offset**2)
        )
        depth = free_depth + (tibia_distance - free_depth) * attached
        distance = np.maximum(depth - thickness, -depth - self._flare * length_fraction**4 - 3 * attached)
        distance = intersect_smoothly(
            distance, np.abs(lateral_offset) - self._half_width * (0.95 + 0.25 * length_fraction), 3
        )
        return np.maximum(distance, np.maximum(line_z - self._attachment_length - z, -anterior_offset - 16))
