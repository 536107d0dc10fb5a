"""The measurement set of the fourth analysis."""

import numpy as np

from kneemetry.measurements.definition import (
    MeasurementSet,
    NormalRange,
    Quantity,
    SnomedConcept,
    Unit,
    connect_landmarks,
)

NOTCH = MeasurementSet(
    name="notch",
    title="Intercondylar notch",
    body_part="knee",
    modalities=("CT",),
    is_slice_stack=True,
    landmarks={"N1": "lateral wall of the notch", "N2": "medial wall of the notch"},
    order_constraints=(),
    definitions=(
        Quantity(
            key="NW",
            name="Notch width",
            finding_site=SnomedConcept("72696002", "Knee region structure"),
            landmarks=("N1", "N2"),
            drawing=lambda points: [connect_landmarks(points, "N1", "N2")],
            label_anchors=("N1", "N2"),
            unit=Unit.MILLIMETRE,
            formula=lambda points: float(np.linalg.norm(points["N1"] - points["N2"])),
            normal=NormalRange("Test range", low=17, finding_below="narrow"),
            plausible_range=(0, 60),
            max_half_width=3,
        ),
    ),
)
