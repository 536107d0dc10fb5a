"""Parsing of user-written landmark labels."""

from kneemetry.datasets.csv_reader import normalize_column_name, parse_side
from kneemetry.imaging.laterality import normalize_text
from kneemetry.measurements import MEASUREMENT_SETS, Side

_LANDMARKS = {
    name.casefold(): (measurement_set.name, name)
    for measurement_set in MEASUREMENT_SETS.values()
    for name in measurement_set.editable_landmarks
}


def parse_landmark_label(label: str) -> tuple[str, str, Side | None] | None:
    """Return (analysis, landmark, side) for a `label` such as "V1", "R_v1" or "v1 left", or None if it is unknown."""
    if normalize_column_name(label) in _LANDMARKS:
        return *_LANDMARKS[normalize_column_name(label)], None
    words = normalize_text(label).split()
    if len(words) == 2:
        for name, side_word in (words, words[::-1]):
            if name in _LANDMARKS and (side := parse_side(side_word)):
                return *_LANDMARKS[name], side
    return None
