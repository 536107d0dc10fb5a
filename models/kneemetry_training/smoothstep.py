"""The smoothstep function, which the synthesis of both models uses for blending."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def smoothstep[Values: NDArray[np.floating[Any]]](
    values: Values, zero_edge: float | Values, one_edge: float | Values
) -> Values:
    """Interpolate cubically from 0 at `zero_edge` to 1 at `one_edge`, and clamp. The edges may be in either order."""
    fraction: Any = np.clip((values - zero_edge) / (one_edge - zero_edge), 0, 1)
    result: Values = fraction * fraction * (3 - 2 * fraction)
    return result
