"""Measurement definitions, and the computation of values, findings and drawings from landmarks."""

from kneemetry.measurements.age_bands import AgeBand
from kneemetry.measurements.anatomical_frame import get_projection_axis, record_slice_obliquity
from kneemetry.measurements.catalog import DEFINITIONS, MEASUREMENT_SETS, QUANTITIES, is_stack_modality
from kneemetry.measurements.compute import (
    Z95,
    evaluate_measurements,
    remove_finding,
    widen_intervals,
    withhold_all_measurements,
)
from kneemetry.measurements.conventions import Conventions
from kneemetry.measurements.definition import (
    DrawingLine,
    MeasurementDefinition,
    MeasurementSet,
    NormalRange,
    Quantity,
    Unit,
)
from kneemetry.measurements.records import BORDERLINE, NORMAL, Landmark, Measurement, NormalLimits, Side
from kneemetry.measurements.report import (
    AnalysisResult,
    AnatomicalFrame,
    ErrorModel,
    GrooveSection,
    Projection,
    Report,
    SkippedInput,
)

__all__ = [
    "BORDERLINE",
    "DEFINITIONS",
    "MEASUREMENT_SETS",
    "NORMAL",
    "QUANTITIES",
    "Z95",
    "AgeBand",
    "AnalysisResult",
    "AnatomicalFrame",
    "Conventions",
    "DrawingLine",
    "ErrorModel",
    "GrooveSection",
    "Landmark",
    "Measurement",
    "MeasurementDefinition",
    "MeasurementSet",
    "NormalLimits",
    "NormalRange",
    "Projection",
    "Quantity",
    "Report",
    "Side",
    "SkippedInput",
    "Unit",
    "evaluate_measurements",
    "get_projection_axis",
    "is_stack_modality",
    "record_slice_obliquity",
    "remove_finding",
    "widen_intervals",
    "withhold_all_measurements",
]
