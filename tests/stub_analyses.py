"""The `kneemetry` program with fast stub analyses. Each stub report states the pixel values of its images."""

import multiprocessing
import os
import sys
import time

PROGRAM = (sys.executable, __file__)
CRASH_PIXEL_VALUE = 65_535
"""A study that has this pixel value kills its worker process."""


def format_pixel_summary(values) -> str:
    """Return the text that a stub analysis reports for images whose first pixels have `values`."""
    return f"Saw {len(values)} images of {sorted(set(values))}."


def _install_stub_analyses() -> None:
    from kneemetry.analyses import ANALYSES
    from kneemetry.analyses.base import Analysis
    from kneemetry.measurements import AnalysisResult, Report, Side

    class StubAnalysis(Analysis):
        def __init__(self, real: Analysis, modality: str, key: str) -> None:
            self.name, self.bundle_name, self._modality, self._key = real.name, real.bundle_name, modality, key

        def get_rejection_reason(self, series):
            return None if series.modality == self._modality else "Another modality."

        def analyse_series(self, study, models, hints):
            frames = [frame for series in study for frame in series.frames]
            values = [int(frame.stored_pixels[0, 0]) for frame in frames]
            if CRASH_PIXEL_VALUE in values:
                os.kill(os.getpid(), 9)
            time.sleep(0.05)  # Gives a test time to kill the process during the analysis.
            report = Report(
                analysis=self.name,
                side=Side.RIGHT,
                study=study[0].study,
                withheld={self._key: format_pixel_summary(values)},
                model="none 0",
                images=[frames[0].source],
            )
            return AnalysisResult(reports=[report])

    stubs = [StubAnalysis(ANALYSES["trochlea"], "MR", "SA"), StubAnalysis(ANALYSES["long-leg"], "DX", "HKA")]
    ANALYSES.clear()
    ANALYSES.update({stub.name: stub for stub in stubs})


if multiprocessing.current_process().name in ("listener", "worker"):  # Each role's process imports this file again.
    _install_stub_analyses()

if __name__ == "__main__":
    from kneemetry.cli import app

    app()
