"""Manifest entries of baseline networks, which reproduce published methods.

A baseline network outputs only `points`. It has no uncertainty output.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, TypeAdapter

from kneemetry.inference import Bundle, Network

VALIDATION_SD_KEY = "held_out_sd_mm"
"""Contract key that identifies a baseline network. Its value maps landmarks to (x, y) standard deviations."""
MAX_DISAGREEMENT_MM = 10.0
"""A landmark is withheld if the baseline and refiner predictions are further apart than this."""
_SD_ADAPTER = TypeAdapter(dict[str, tuple[PositiveFloat, PositiveFloat]])


def get_baseline_networks(bundle: Bundle) -> dict[str, Network]:
    """Return the baseline networks of `bundle`, by name."""
    return {
        name: network for name, network in bundle.manifest.networks.items() if VALIDATION_SD_KEY in network.contract
    }


def get_validation_sds(network: Network) -> dict[str, NDArray[np.float64]]:
    """Return the standard deviation of each landmark that `network` was trained on, measured on validation patients.

    The values are in millimetres, along the x and y axes of the network input.
    """
    return {name: np.array(sd) for name, sd in _SD_ADAPTER.validate_python(network.contract[VALIDATION_SD_KEY]).items()}
