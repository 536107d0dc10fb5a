"""Scripted reports of both legs, computed by the shipped analysis."""

import factories
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Hints
from kneemetry.analyses.long_leg.projection import estimate_projection
from kneemetry.measurements import ErrorModel, Side


def measure_both_legs(study):
    """Return the reports that the shipped analysis computes for both legs on a radiograph that is 600 mm wide."""
    frame, analysis = study[0].frames[0], ANALYSES["long-leg"]
    drafts = []
    for side, sign in ((Side.RIGHT, -1), (Side.LEFT, 1)):
        points = {
            name: frame.create_landmark((300 + sign * (100 + x)) / 2, (60 + y) / 2)
            for name, (x, y) in factories.PLAN.items()
        }
        landmarks = {name: landmark for name, landmark in points.items() if not name.startswith("other")}
        draft = analysis.measure_landmarks(study, landmarks, Hints(side=side))
        error_model = ErrorModel(projection=estimate_projection(draft, frame, None))
        drafts.append(draft.model_copy(update={"error_model": error_model}))
    return [analysis.measure_landmarks(study, draft.landmarks, Hints(), draft, drafts) for draft in drafts]


def process_both_legs(harness, **attributes) -> None:
    """Measure a radiograph of two varus legs with a spacing of 2 mm. `attributes` override its header."""
    harness.leg_analysis.create_reports = measure_both_legs
    harness.process_images([factories.build_radiograph(factories.build_texture(450, 300), **attributes)])
