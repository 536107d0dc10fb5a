"""Source meshes of a left leg.

Each mesh is in the frame of its own joint, in millimetres: x is lateral, y is distal and z is posterior.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from kneemetry.analyses.long_leg.preprocessing import Floats
from kneemetry_training.long_leg.synthesis.projection import ClosedMesh
from kneemetry_training.long_leg.synthesis.warps import fit_sphere, rotate_externally, rotate_points, transform_to_frame

MODE_COUNT = 25
MORTISE_WIDTH_MM = 29.0
MORTISE_TORSION_DEGREES = 20.0
_FOOT_BONES = "talus calcaneous navicular cuboid medialcuneiform intermediatecuneiform lateralcuneiform phalanges"


@dataclass(frozen=True)
class BoneTemplate:
    """Bone vertices and landmarks, stored in one array so that one deformation applies to all of them."""

    points: Floats
    bones: Mapping[str, tuple[slice, NDArray[np.int64]]]
    landmarks: Mapping[str, int]
    modes: Floats = field(repr=False)

    def sample_shape(self, rng: np.random.Generator) -> Floats:
        """Return `points` deformed by random shape modes, with the rigid motion of the modes removed."""
        points = self.points + np.tensordot(rng.normal(0, 1, MODE_COUNT).clip(-2.5, 2.5), self.modes, 1)
        points -= points.mean(axis=0)
        centre = self.points.mean(axis=0)
        return np.asarray(Rotation.align_vectors(self.points[::9] - centre, points[::9])[0].apply(points) + centre)

    def get_mesh(self, bone: str, points: Floats) -> ClosedMesh:
        """Return the mesh of `bone`, with its vertices taken from `points`."""
        rows, faces = self.bones[bone]
        return ClosedMesh(points[rows], faces)

    def get_landmark(self, name: str, points: Floats) -> Floats:
        """Return a copy of the row of `points` that stores landmark `name`."""
        return np.array(points[self.landmarks[name]])


@dataclass(frozen=True)
class LegAnatomy:
    """The bone templates and implant meshes from which legs are synthesised."""

    femur: BoneTemplate
    femoral_head: NDArray[np.bool_]
    """The mask of the femur points that lie on the sphere of the femoral head."""
    pelvis: BoneTemplate
    patella: BoneTemplate
    smooth_lower_leg: BoneTemplate
    scanned_lower_leg: BoneTemplate
    feet: list[list[ClosedMesh]]
    """The bones of each foot. The origin is the top of the talar dome, whose width is `MORTISE_WIDTH_MM`."""
    femoral_component: ClosedMesh
    tibial_tray: ClosedMesh

    @classmethod
    def from_directory(cls, directory: Path) -> LegAnatomy:
        """Read the meshes in the `lower-limb`, `shank-and-foot` and `knee-prosthesis` subdirectories of `directory`."""
        model = np.load(directory / "lower-limb" / "shape-model.npz")
        femur, pelvis, patella, lower_leg = (
            _BoneShapeModel.from_arrays(model, name) for name in ("femur", "pelvis", "patella", "tibfib")
        )
        vertices = femur.mesh.vertices
        hip, _ = fit_sphere(vertices[_compute_head_mask(vertices)])
        femur_template = _build_femur_template(femur, hip)
        patella = patella.apply_transform(lambda points: points - patella.mesh.vertices.mean(axis=0))
        lower_leg = lower_leg.apply_transform(_compute_tibial_frame(_split_components(lower_leg.mesh)[0].vertices))
        scans = directory / "shank-and-foot"
        return cls(
            femur=femur_template,
            femoral_head=_compute_head_mask(femur_template.points),
            pelvis=_build_pelvis_template(pelvis, hip),
            patella=patella.build_template({"patella": _subdivide_mesh(patella.mesh)}, {}),
            smooth_lower_leg=_build_smooth_lower_leg(lower_leg),
            scanned_lower_leg=_build_scanned_lower_leg(lower_leg, scans),
            feet=_read_feet(scans),
            femoral_component=_read_implant(directory / "knee-prosthesis" / "femoral-component.ply"),
            tibial_tray=_read_implant(directory / "knee-prosthesis" / "tibial-tray.ply"),
        )


@dataclass(frozen=True)
class _BoneShapeModel:
    """The mean mesh and the deformation modes of one bone of the statistical shape model."""

    mesh: ClosedMesh
    modes: Floats

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats], name: str) -> _BoneShapeModel:
        mesh = ClosedMesh(_convert_from_lps(arrays[f"{name}_vertices"]), arrays[f"{name}_faces"].astype(np.int64))
        return cls(mesh, _convert_from_lps(arrays[f"{name}_modes"]))

    def apply_transform(self, rigid_transform: Callable[[Floats], Floats]) -> _BoneShapeModel:
        vertices = rigid_transform(self.mesh.vertices)
        modes = np.stack([rigid_transform(self.mesh.vertices + mode) - vertices for mode in self.modes])
        return _BoneShapeModel(self.mesh.with_vertices(vertices), modes)

    def build_template(self, bones: Mapping[str, ClosedMesh], landmarks: Mapping[str, ArrayLike]) -> BoneTemplate:
        """Interpolate the modes onto `bones` and `landmarks`, which must be aligned with this model's mesh."""
        points = np.vstack([*(mesh.vertices for mesh in bones.values()), *map(np.asarray, landmarks.values())])
        distances, nearest = KDTree(self.mesh.vertices).query(points, 24)
        weights = np.exp(-(distances**2 - distances[:, :1] ** 2) / 30)
        weights /= weights.sum(axis=1, keepdims=True)
        modes = np.stack([np.einsum("ik,ikj->ij", weights, mode[nearest]) for mode in self.modes])
        offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in bones.values())])
        rows = {name: (slice(offsets[k], offsets[k + 1]), mesh.faces) for k, (name, mesh) in enumerate(bones.items())}
        return BoneTemplate(points, rows, {name: int(offsets[-1]) + k for k, name in enumerate(landmarks)}, modes)


def _convert_from_lps(points: Floats) -> Floats:
    return np.stack([points[..., 0], -points[..., 2], points[..., 1]], axis=-1).astype(np.float64)


def _convert_trimesh(mesh: trimesh.Trimesh) -> ClosedMesh:
    return ClosedMesh(np.array(mesh.vertices, np.float64), np.array(mesh.faces, np.int64))


def _split_components(mesh: ClosedMesh) -> list[ClosedMesh]:
    components = trimesh.Trimesh(mesh.vertices, mesh.faces).split()
    return [_convert_trimesh(component) for component in sorted(components, key=lambda component: -component.volume)]


def _subdivide_mesh(mesh: ClosedMesh) -> ClosedMesh:
    """Return `mesh` with four times as many faces, which is enough to model tibial spines and osteophytes."""
    return ClosedMesh(*trimesh.remesh.subdivide_loop(mesh.vertices, mesh.faces, iterations=1))


def _compute_head_mask(femur: Floats) -> NDArray[np.bool_]:
    top = femur[femur[:, 1] < femur[:, 1].min() + 45]
    medial = top[:, 0].min()
    return np.asarray((femur[:, 1] < femur[:, 1].min() + 30) & (femur[:, 0] < medial + 32))


def _build_femur_template(shape_model: _BoneShapeModel, hip: Floats) -> BoneTemplate:
    vertices = shape_model.mesh.vertices
    knee = vertices[vertices[:, 1] > vertices[:, 1].max() - 30].mean(axis=0)
    condylar_axis = np.array([0.99, 0, 0.14])
    shape_model = shape_model.apply_transform(
        partial(transform_to_frame, origin=knee, distal=knee - hip, lateral=condylar_axis)
    )
    mesh = _subdivide_mesh(shape_model.mesh)
    lateral = mesh.vertices[mesh.vertices[:, 0] > 35]
    return shape_model.build_template({"femur": mesh}, {"knee": (0, 0, 0), "GT": lateral[lateral[:, 1].argmin()]})


def _compute_principal_axis(points: Floats) -> Floats:
    axis = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][0]
    return np.asarray(axis * np.sign(axis[0]))


def _build_pelvis_template(shape_model: _BoneShapeModel, hip: Floats) -> BoneTemplate:
    """Build the pelvis template, with its origin on the plane of symmetry."""
    vertices = shape_model.mesh.vertices
    lateral = _compute_principal_axis(vertices)
    distal = np.cross([0, 0, 1], lateral)
    to_frame = partial(transform_to_frame, origin=vertices.mean(axis=0), distal=distal, lateral=lateral)
    shape_model = shape_model.apply_transform(to_frame)
    return shape_model.build_template({"pelvis": _subdivide_mesh(shape_model.mesh)}, {"hip": to_frame(hip[None])[0]})


def _compute_tibial_frame(tibia: Floats) -> Callable[[Floats], Floats]:
    y = tibia[:, 1]
    top, bottom = tibia[y < y.min() + 20], tibia[(y > y.max() - 25) & (y < y.max() - 10)]
    knee = top.mean(axis=0)
    return partial(
        transform_to_frame, origin=knee, distal=bottom.mean(axis=0) - knee, lateral=_compute_principal_axis(top)
    )


def _build_lower_leg_template(
    shape_model: _BoneShapeModel, tibia: ClosedMesh, fibula: ClosedMesh, plafond: tuple[float, float, float]
) -> BoneTemplate:
    def find_plateau_point(x: float) -> tuple[float, float, float]:
        neighbours = tibia.vertices[np.hypot(tibia.vertices[:, 0] - x, tibia.vertices[:, 2] - 2) < 4]
        return x, float(neighbours[neighbours[:, 1] < 15, 1].mean()), 2

    landmarks = {
        "v8": find_plateau_point(-21),
        "v7": find_plateau_point(2),
        "v6": find_plateau_point(25),
        "v10": plafond,
    }
    head = fibula.vertices[fibula.vertices[:, 1].argmin()]
    return shape_model.build_template({"tibia": tibia, "fibula": fibula}, {**landmarks, "fibular_head": head})


def _build_smooth_lower_leg(shape_model: _BoneShapeModel) -> BoneTemplate:
    tibia, fibula = _split_components(shape_model.mesh)
    return _build_lower_leg_template(shape_model, _subdivide_mesh(tibia), fibula, (1.5, 345.0, 2.0))


def _read_scanned_bone(directory: Path, subject: str, bone: str) -> ClosedMesh:
    mesh = _convert_trimesh(trimesh.load_mesh(directory / f"{subject}-{bone}.ply"))
    return mesh.with_vertices(_convert_from_lps(mesh.vertices * ((-1, -1, 1) if subject == "female" else (1, -1, -1))))


def _build_scanned_lower_leg(shape_model: _BoneShapeModel, directory: Path) -> BoneTemplate:
    """Build a template from the CT tibia and fibula, stretched along the shaft to the length of `shape_model`."""
    tibia, fibula = _read_scanned_bone(directory, "female", "tibia"), _read_scanned_bone(directory, "female", "fibula")
    to_frame = _compute_tibial_frame(tibia.vertices)

    def align_mesh(mesh: ClosedMesh) -> ClosedMesh:
        smooth = trimesh.Trimesh(to_frame(mesh.vertices), mesh.faces)
        points = np.array(trimesh.smoothing.filter_taubin(smooth, iterations=6).vertices)
        points[:, 1] += np.interp(points[:, 1], (40, 280), (0, 30))
        return ClosedMesh(points, np.array(smooth.faces))

    return _build_lower_leg_template(shape_model, align_mesh(tibia), align_mesh(fibula), (-0.5, 345.5, 0.0))


def _read_feet(directory: Path) -> list[list[ClosedMesh]]:
    """Read both feet. The female foot is aligned by its tibia; the male scan has none, so fixed angles are used."""
    female, male = (
        [_read_scanned_bone(directory, subject, bone) for bone in _FOOT_BONES.split()] for subject in ("female", "male")
    )
    to_frame = _compute_tibial_frame(_read_scanned_bone(directory, "female", "tibia").vertices)
    dome = male[0].vertices.mean(axis=0) + np.array([2, -19, 9])
    return [
        [
            bone.with_vertices(rotate_externally(to_frame(bone.vertices) - (-0.5, 318, 0), -MORTISE_TORSION_DEGREES))
            for bone in female
        ],
        [
            bone.with_vertices(
                rotate_externally(rotate_points(bone.vertices - dome, "z", 2), -15) * MORTISE_WIDTH_MM / 33
            )
            for bone in male
        ],
    ]


def _read_implant(path: Path) -> ClosedMesh:
    """Read an implant mesh whose file is in metres, with x anterior and y proximal."""
    mesh = _convert_trimesh(trimesh.load_mesh(path))
    return mesh.with_vertices(mesh.vertices[:, ::-1] * -1000)
