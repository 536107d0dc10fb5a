"""Withholding of the angles that a photo, or a picture of unknown roll, does not determine well enough."""

from collections.abc import Callable

from kneemetry.measurements import QUANTITIES, Report, Unit

_MAX_PHOTO_HALF_WIDTH_DEGREES = 2.0
"""A normal error with this 95% half-width exceeds 3° in 0.3% of cases. The errors in photos have longer tails."""
_PHOTO_REASON = (
    "This angle may be over 3° off in this photo. Send the original radiograph, or take the photo again: close, "
    "straight on, and with all four edges of the film visible against a plain background."
)
_ROLL_REASON = "The picture may be rotated, so the horizontal is not known. Send the original DICOM radiograph."

type MeasureFunction = Callable[[Report], Report]


def limit_photo_angles(draft: Report, measure: MeasureFunction) -> Report:
    """Return `draft` with each angle withheld that may be over 3° off, until a user moves one of its landmarks."""
    precise = {
        key
        for key, measurement in measure(draft).measurements.items()
        if (measurement.uncertainty or 0) <= _MAX_PHOTO_HALF_WIDTH_DEGREES
    }
    return _withhold_other_angles(draft, measure, precise, _PHOTO_REASON)


def explain_unknown_roll(draft: Report, measure: MeasureFunction) -> Report:
    """Return `draft` with a specific reason for each angle whose interval the roll makes too wide."""
    return _withhold_other_angles(draft, measure, set(measure(draft).measurements), _ROLL_REASON)


def _withhold_other_angles(draft: Report, measure: MeasureFunction, kept_keys: set[str], reason: str) -> Report:
    """Give `reason` to the angles outside `kept_keys`, unless an exact projection would also withhold them."""
    error_model = draft.error_model
    if error_model is None or error_model.projection is None:
        return draft
    exact = error_model.model_copy(
        update={"projection": error_model.projection.model_copy(update={"perturbed_matrices": []})}
    )
    measurable = measure(draft.model_copy(update={"error_model": exact})).measurements
    keys = [key for key in measurable if key in QUANTITIES.keys() - kept_keys and QUANTITIES[key].unit is Unit.DEGREE]
    disputed = dict.fromkeys(keys, reason) | error_model.disputed
    return draft.model_copy(update={"error_model": error_model.model_copy(update={"disputed": disputed})})
