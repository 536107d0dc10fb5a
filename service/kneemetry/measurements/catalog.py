"""The measurement sets of the registered analyses, and indexes over their measurements."""

from collections import Counter
from collections.abc import Mapping
from pkgutil import resolve_name

from kneemetry.measurements.definition import MeasurementSet
from kneemetry.registry import REGISTRY, AnalysisEntry

_MAX_ANALYSIS_COUNT = 10  # The Series Number of a result has one digit for the analysis.


def load_measurement_sets(registry: Mapping[str, AnalysisEntry]) -> dict[str, MeasurementSet]:
    """Import the measurement set of each entry of `registry`. Raise `ValueError` if their names are ambiguous."""
    if len(registry) > _MAX_ANALYSIS_COUNT:
        raise ValueError(f"The registry has {len(registry)} analyses; the maximum is {_MAX_ANALYSIS_COUNT}.")
    sets: dict[str, MeasurementSet] = {name: resolve_name(entry.measurement_set) for name, entry in registry.items()}
    keys: Counter[str] = Counter()
    landmarks: Counter[str] = Counter()
    for name, measurement_set in sets.items():
        if measurement_set.name != name:
            raise ValueError(f"The measurement set {measurement_set.name!r} is registered as {name!r}.")
        keys.update(definition.key.casefold() for definition in measurement_set.definitions)
        landmarks.update(map(str.casefold, measurement_set.editable_landmarks))
    # Settings, readers' tables and imported landmarks name these in any letter case, and without their analysis.
    for kind, counts in (("measurement key", keys), ("landmark name", landmarks)):
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"The {kind} {duplicates[0]!r} is defined more than once.")
    return sets


MEASUREMENT_SETS = load_measurement_sets(REGISTRY)
DEFINITIONS = {definition.key: definition for entry in MEASUREMENT_SETS.values() for definition in entry.definitions}
QUANTITIES = {quantity.key: quantity for entry in MEASUREMENT_SETS.values() for quantity in entry.quantities}
_STACK_MODALITIES = {
    modality for entry in MEASUREMENT_SETS.values() if entry.is_slice_stack for modality in entry.modalities
}


def is_stack_modality(modality: str) -> bool:
    """Return whether a series of `modality` is one stack of slices. Otherwise each of its images is independent."""
    return modality in _STACK_MODALITIES
