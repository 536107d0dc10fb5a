"""Exact parallel projection of closed meshes. The frame is x lateral, y distal, z posterior, in millimetres."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kneemetry.analyses.long_leg.preprocessing import FloatImage, Floats


@dataclass(frozen=True)
class ClosedMesh:
    """A watertight triangle mesh."""

    vertices: Floats
    faces: NDArray[np.int64]

    def with_vertices(self, vertices: Floats) -> ClosedMesh:
        return replace(self, vertices=vertices)

    def compute_face_normals(self) -> Floats:
        """Return the outward normal of each face. Its length is twice the area of the face."""
        a, b, c = (self.vertices[self.faces[:, k]] for k in range(3))
        return np.cross(b - a, c - a)

    def sum_onto_vertices(self, face_vectors: Floats) -> Floats:
        """Return, for each vertex, the sum of `face_vectors` over the faces that contain it."""
        vertex_indices, vertex_count = self.faces.ravel(), len(self.vertices)
        return np.stack(
            [np.bincount(vertex_indices, np.repeat(column, 3), vertex_count) for column in face_vectors.T], axis=1
        )

    def compute_vertex_normals(self) -> Floats:
        """Return unit vertex normals, averaged over two rings of faces so that a deep inset of the mesh is smooth."""
        summed = self.sum_onto_vertices(self.sum_onto_vertices(self.compute_face_normals())[self.faces].sum(axis=1))
        return np.asarray(summed / (np.linalg.norm(summed, axis=1, keepdims=True) + 1e-12))


@dataclass(frozen=True)
class ProjectionGrid:
    """A pixel grid in which pixel [row, column] has its centre at `origin + pitch * (column, row)`."""

    origin: Floats
    pitch: float
    shape: tuple[int, int]

    @classmethod
    def from_points(cls, points: Floats, pitch: float, margin: float = 6.0) -> ProjectionGrid:
        """Return a grid that covers `points` with a border of `margin` mm."""
        low, high = points[:, :2].min(axis=0) - margin, points[:, :2].max(axis=0) + margin
        columns, rows = np.ceil((high - low) / pitch).astype(int)
        return cls(low, pitch, (int(rows), int(columns)))


def compute_thickness(mesh: ClosedMesh, grid: ProjectionGrid) -> FloatImage:
    """Return the length in millimetres of each ray inside `mesh`, which must lie within `grid`.

    Along a pixel row, this length is piecewise linear, and its slope changes only where the row crosses a mesh edge. It
    is therefore the double cumulative sum of the slope changes.
    """
    points = (mesh.vertices[:, :2] - grid.origin) / grid.pitch
    normals = mesh.compute_face_normals()
    slopes = np.repeat(-normals[:, 0] / np.maximum(np.abs(normals[:, 2]), 1e-12) * np.sign(normals[:, 2]), 3)
    start, end = points[mesh.faces.ravel()], points[np.roll(mesh.faces, -1, axis=1).ravel()]
    edge, row = _find_row_crossings(start[:, 1], end[:, 1])
    start, edge_vector = start[edge], (end - start)[edge]
    x = start[:, 0] + edge_vector[:, 0] * (row - start[:, 1]) / edge_vector[:, 1]
    slope_change = -np.sign(edge_vector[:, 1]) * slopes[edge] * grid.pitch
    column = np.ceil(x)
    cell, size = row * grid.shape[1] + column.astype(np.int64), grid.shape[0] * grid.shape[1]
    left_part, right_part = slope_change * (column - x), slope_change * (1 - column + x)
    slope_changes = np.bincount(cell, left_part, size) + np.bincount(cell + 1, right_part, size)
    return slope_changes.reshape(grid.shape).cumsum(axis=1).cumsum(axis=1).astype(np.float32)


def compute_lower_edge(mesh: ClosedMesh, first_x: float, pitch: float, count: int) -> Floats:
    """Return the maximum y of the projection of `mesh` at `count` x positions, from `first_x` in steps of `pitch`.

    At a position outside the projection, the value is the minimum y of the mesh.
    """
    xs, ys = (mesh.vertices[:, 0] - first_x) / pitch, mesh.vertices[:, 1]
    start, end = mesh.faces.ravel(), np.roll(mesh.faces, -1, axis=1).ravel()
    edge, column = _find_row_crossings(xs[start].clip(0, count), xs[end].clip(0, count))
    start, end, levels = start[edge], end[edge], np.full(count, ys.min())
    np.maximum.at(levels, column, ys[start] + (ys[end] - ys[start]) * (column - xs[start]) / (xs[end] - xs[start]))
    return levels


def _find_row_crossings(start: Floats, end: Floats) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the edge index and the row index of every crossing of an edge with a pixel row."""
    first = np.ceil(np.minimum(start, end)).astype(np.int64)
    counts = np.ceil(np.maximum(start, end)).astype(np.int64) - first
    edge = np.repeat(np.arange(len(counts)), counts)
    return edge, np.arange(len(edge)) + (first - np.cumsum(counts) + counts)[edge]
