"""Plane geometry. Points are 2-vectors in one orthonormal frame, in millimetres; angles are degrees."""

import cmath
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Points = Mapping[str, Vector]

_MIN_LENGTH_MM = 1e-3


class DegenerateError(ArithmeticError):
    """Raised if two points that must define a line coincide."""


def compute_length(vector: Vector) -> float:
    """Return the length of `vector`. Raise `DegenerateError` if it is less than `_MIN_LENGTH_MM`."""
    length = math.hypot(*vector.tolist())
    if length < _MIN_LENGTH_MM:
        raise DegenerateError
    return length


def normalise_vector(vector: Vector) -> Vector:
    return vector / compute_length(vector)


def compute_cross_product(a: Vector, b: Vector) -> float:
    return float(a[0] * b[1] - a[1] * b[0])


def compute_angle(start: Vector, end: Vector) -> float:
    """Return the signed angle in degrees from the direction `start` to `end`. It is positive from +x toward +y."""
    # Complex arithmetic is several times faster than NumPy for two elements.
    first, second = (complex(*vector.tolist()) / compute_length(vector) for vector in (start, end))
    return math.degrees(cmath.phase(second * first.conjugate()))


def project_onto_line(point: Vector, a: Vector, b: Vector) -> Vector:
    """Return the orthogonal projection of `point` onto the line through `a` and `b`."""
    direction = normalise_vector(b - a)
    return a + direction * float((point - a) @ direction)
