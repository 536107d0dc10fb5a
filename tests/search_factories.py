"""Long-leg jobs with given values, and objects that are discarded, for the tests of the search."""

from pydicom import Dataset, uid

import factories
from kneemetry.measurements import QUANTITIES, Report, Side


def build_structured_report(**attributes) -> Dataset:
    dataset = factories.build_radiograph(SOPClassUID=uid.BasicTextSRStorage, Modality="SR", **attributes)
    del dataset[0x00280000:]
    return dataset


def build_report_with_hka(series, side: str, hka: float | None) -> Report:
    """Return a leg report whose HKA is `hka`, or is withheld if `hka` is None."""
    if hka is None:
        return factories.build_leg_report(series, side=Side(side), landmark_errors={"v10": "The ankle is cut off."})
    report = factories.build_leg_report(series, side=Side(side))
    fields = {"value": hka, "finding": QUANTITIES["HKA"].normal.classify_value(hka)}
    measurement = report.measurements["HKA"].model_copy(update=fields)
    return report.model_copy(update={"measurements": report.measurements | {"HKA": measurement}})


def process_film(harness, hka_by_side: dict[str, float | None], **attributes):
    """Measure a radiograph with `attributes` and the legs of `hka_by_side`, and return the radiograph."""
    harness.leg_analysis.create_reports = lambda study: [
        build_report_with_hka(study[0], side, hka) for side, hka in hka_by_side.items()
    ]
    harness.process_images([film := factories.build_radiograph(**attributes)])
    return film


def process_cohort(harness) -> None:
    """Create jobs 1 to 3, from two scanners and two weeks."""
    first_scanner = {"Manufacturer": "Acme", "ManufacturerModelName": "X1", "StationName": "ROOM1"}
    process_film(harness, {"right": -6.1, "left": 0.0}, PatientID="P1", StudyDate="20240304", **first_scanner)
    process_film(harness, {"right": -2.0, "left": None}, PatientID="P2", StudyDate="20240310", **first_scanner)
    process_film(harness, {"left": -5.0}, PatientID="P3", StudyDate="20240311", Manufacturer="")
