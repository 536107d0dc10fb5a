"""`kneemetry` with one more entry in its registry. Each role's process imports this file again."""

from kneemetry.registry import REGISTRY, AnalysisEntry

REGISTRY["notch"] = AnalysisEntry(
    bundle="long-leg",  # The worker loads a bundle for every analysis, although this one runs no network.
    measurement_set="notch_measurements:NOTCH",
    implementation="notch_analysis:NotchAnalysis",
)

if __name__ == "__main__":
    from kneemetry.cli import app

    app()
