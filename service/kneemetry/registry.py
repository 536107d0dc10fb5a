"""The registry of analyses. Every other list of analysis, measurement or bundle names is derived from it.

Entries are import paths, so that the command line and the settings can list the names without importing NumPy or
ONNX Runtime.
"""

from typing import NamedTuple


class AnalysisEntry(NamedTuple):
    bundle: str
    """The name of the model bundle that the analysis runs."""
    measurement_set: str
    """The `module:name` of its `MeasurementSet`."""
    implementation: str
    """The `module:name` of its `Analysis` subclass."""


# Append new entries: an entry's index is a digit of the Series Number of its DICOM results.
REGISTRY = {
    "trochlea": AnalysisEntry(
        bundle="knee-mri",
        measurement_set="kneemetry.measurements.trochlea:TROCHLEA",
        implementation="kneemetry.analyses.knee_mri.trochlea:TrochleaAnalysis",
    ),
    "patellar-height": AnalysisEntry(
        bundle="knee-mri",
        measurement_set="kneemetry.measurements.patellar_height:PATELLAR_HEIGHT",
        implementation="kneemetry.analyses.knee_mri.patellar_height:PatellarHeightAnalysis",
    ),
    "long-leg": AnalysisEntry(
        bundle="long-leg",
        measurement_set="kneemetry.measurements.long_leg:LONG_LEG",
        implementation="kneemetry.analyses.long_leg.analysis:LongLegAnalysis",
    ),
}
