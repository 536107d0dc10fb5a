"""Synthesis of the ankle joint.

The source tibia, fibula and talus are from different subjects, so all three are fitted to one analytic talar dome.
"""

from dataclasses import dataclass

import numpy as np

from kneemetry.analyses.long_leg.preprocessing import Floats
from kneemetry_training.long_leg.synthesis.anatomy import MORTISE_TORSION_DEGREES, MORTISE_WIDTH_MM
from kneemetry_training.long_leg.synthesis.projection import ClosedMesh
from kneemetry_training.long_leg.synthesis.warps import blend_points, displace_locally, rotate_externally, rotate_points
from kneemetry_training.smoothstep import smoothstep

_SHOULDER_MM = 1.0


@dataclass(frozen=True)
class AnkleMortise:
    """An analytic talar dome, in millimetres.

    In its local frame, x is lateral and the origin is the top of the dome.
    """

    origin: Floats
    half_width: float
    radius: float
    groove_depth: float
    flares: Floats
    """The slopes of the medial and the lateral wall."""
    taper: float
    """The posterior taper of the medial wall, which makes the medial gutter visible in a frontal projection."""
    joint_space: float

    @classmethod
    def sample_for_tibia(cls, tibia: Floats, plafond: Floats, rng: np.random.Generator) -> AnkleMortise:
        """Sample a mortise that fits the `tibia` vertices below the point `plafond`."""
        x, y, z = rotate_externally(tibia - plafond, -MORTISE_TORSION_DEGREES).T
        rim, roof_mask = x[np.abs(y + 3) < 4], (np.abs(x) < 10) & (np.abs(z) < 6) & (np.abs(y) < 10)
        width, joint_space = float(np.ptp(rim)), rng.uniform(2, 3.6)
        centre = np.array([[rim.min() + width * rng.normal(0.6, 0.015), y[roof_mask].mean() + joint_space, 0]])
        origin = plafond + rotate_externally(centre, MORTISE_TORSION_DEGREES)[0]
        flares = rng.uniform((0.1, 0), (0.5, 0.25))
        return cls(
            origin,
            width * rng.uniform(0.29, 0.33),
            rng.uniform(19, 25),
            rng.uniform(0.1, 1.3),
            flares,
            rng.uniform(0.05, 0.35),
            joint_space,
        )

    @property
    def landmarks(self) -> dict[str, Floats]:
        """The plafond landmarks above the centre and the two shoulders of the dome, in the tibial frame."""
        fractions = {"AM": -0.8, "v10": 0.0, "AL": 0.8}
        local = np.array([(fraction * self.half_width, -self.joint_space, 0) for fraction in fractions.values()])
        return dict(zip(fractions, self._to_tibial_frame(local), strict=True))

    def fit_tibia(self, tibia: ClosedMesh, rng: np.random.Generator) -> Floats:
        """Return the vertices of `tibia` with the articular surface at `joint_space` from the dome."""
        points = self._to_local_frame(tibia.vertices)
        tip = points[points[:, 1].argmax()]
        points = displace_locally(points, tip, (9, 8, 14), (rng.uniform(-1, 2), rng.uniform(10, 16) - tip[1], 0))
        normals = rotate_externally(tibia.compute_vertex_normals(), -MORTISE_TORSION_DEGREES)
        inward = (normals * -self._compute_outward_normals(points)).sum(axis=1)
        height = self._compute_dome_distance(points) - self.joint_space
        articular = smoothstep(inward, 0.1, 0.6) * smoothstep(height, 9, 5) * smoothstep(np.abs(points[:, 2]), 19, 13)
        return self._to_tibial_frame(self._move_to_surface(points, self.joint_space, np.maximum(articular, height < 0)))

    def fit_fibula(self, fibula: Floats, rng: np.random.Generator) -> Floats:
        """Return the `fibula` vertices with the distal end moved next to the lateral wall."""
        points = self._to_local_frame(fibula)
        if len(adjacent_points := points[np.abs(points[:, 1] - 4) < 5]):
            shift = self.half_width + rng.uniform(2, 5) - adjacent_points[:, 0].min()
            points[:, 0] += smoothstep(points[:, 1], -200, -20) * shift
        return self._to_tibial_frame(points)

    def fit_foot(self, foot: list[ClosedMesh], rng: np.random.Generator) -> list[ClosedMesh]:
        """Return the bones of `foot` in a random standing pose below the mortise. The first bone must be the talus."""
        pitch_degrees, toe_out_degrees, roll_degrees = rng.uniform(10, 35), rng.normal(0, 10), rng.normal(0, 7)
        bones = []
        for bone in foot:
            points = rotate_points(bone.vertices, "x", -pitch_degrees, (0, 20, 0))
            below_dome = smoothstep(np.linalg.norm(points, axis=1), 22, 60)
            points = blend_points(points, rotate_points(points, "z", roll_degrees, (0, 25, 0)), below_dome)
            bones.append(
                rotate_externally(points * 2 * self.half_width / MORTISE_WIDTH_MM, toe_out_degrees * below_dome)
            )
        dome_points = bones[0][np.abs(bones[0][:, 2]) < 8]
        dome_points = dome_points[dome_points[:, 1] < dome_points[:, 1].min() + 8]
        dome_top = ((dome_points[:, 0].min() + dome_points[:, 0].max()) / 2, dome_points[:, 1].min(), 0)
        bones = [points - dome_top for points in bones]
        weights = smoothstep(bones[0][:, 1], 19, 11) * smoothstep(np.abs(bones[0][:, 2]), 24, 16)
        bones[0] = self._move_to_surface(bones[0], 0, weights)
        return [bone.with_vertices(self._to_tibial_frame(points)) for bone, points in zip(foot, bones, strict=True)]

    def _to_local_frame(self, points: Floats) -> Floats:
        return rotate_externally(points - self.origin, -MORTISE_TORSION_DEGREES)

    def _to_tibial_frame(self, points: Floats) -> Floats:
        return rotate_externally(points, MORTISE_TORSION_DEGREES) + self.origin

    def _compute_dome_distance(self, points: Floats) -> Floats:
        """Return the approximate signed distance to the dome, which is a grooved cylinder with flared walls."""
        x, y, z = points.T
        radial_distance = np.hypot(y - self.radius, z) - self.radius
        wall_distance = np.abs(x) - self.half_width + np.where(x < 0, *self.flares) * radial_distance.clip(max=0)
        wall_distance += self.taper * z.clip(-15, 15) * smoothstep(x, 0, -8)
        top_distance = radial_distance + self.groove_depth * np.exp(-((x / (0.5 * self.half_width)) ** 2))
        return np.asarray(_SHOULDER_MM * np.logaddexp(top_distance / _SHOULDER_MM, wall_distance / _SHOULDER_MM))

    def _compute_outward_normals(self, points: Floats) -> Floats:
        distance = self._compute_dome_distance
        gradients = np.stack([distance(points + step) - distance(points - step) for step in np.eye(3) / 2], axis=1)
        return np.asarray(gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-9))

    def _move_to_surface(self, points: Floats, distance: float, weights: Floats) -> Floats:
        """Move `points` toward the surface that lies `distance` mm outside the dome, by the fractions in `weights`."""
        moved, mask = points.copy(), weights > 0
        for _ in range(2):
            excess = self._compute_dome_distance(moved[mask]) - distance
            moved[mask] -= self._compute_outward_normals(moved[mask]) * excess[:, None]
        return blend_points(points, moved, weights)
