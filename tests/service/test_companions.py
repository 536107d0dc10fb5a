"""The series that the service passes to an analysis as companions, and a series with two analyses."""

from pathlib import Path

import pytest
from sqlalchemy import select

from factories import CORONAL, SAGITTAL, build_mr_series, build_patella_report
from kneemetry.db.study_tables import Instance, Job
from kneemetry.imaging import is_volume_acquisition, parsing
from kneemetry.measurements import AnalysisResult, Conventions, Report
from kneemetry.repositories.series_completion import list_companion_candidates
from kneemetry.workers import shadow_task


@pytest.fixture
def companion_numbers(harness, monkeypatch):
    """The Series Numbers of the companions in each run of the knee analysis, which accepts coronal companions."""
    runs, analysis = [], harness.knee_analysis
    analyse_series = analysis.analyse_series

    def record_companions(study, models, hints):
        runs.append([series.header.SeriesNumber for series in hints.companions])
        return analyse_series(study, models, hints)

    monkeypatch.setattr(analysis, "accepts_companion", lambda series: series.plane == "coronal")
    monkeypatch.setattr(analysis, "analyse_series", record_companions)
    return runs


@pytest.fixture
def harness(make_harness):
    return make_harness()


def build_coronal_series(number, **attributes):
    return build_mr_series(orientation=CORONAL, SeriesNumber=number, **attributes)


@pytest.mark.slow
def test_only_complete_series_of_the_same_patient_are_companions(harness, study, companion_numbers):
    harness.receive_images(build_coronal_series(2, **study))
    harness.receive_images(build_coronal_series(3, PatientID="other", **study))
    harness.receive_images(build_coronal_series(4, ImageType=["DERIVED", "SECONDARY", "MIP"], **study))
    harness.receive_images(build_coronal_series(5, **study)[:10], released=False)
    harness.ingest_images(build_coronal_series(6, **study))
    (job_id,) = harness.receive_images(build_mr_series(**study))
    harness.measure_due_jobs()
    assert companion_numbers == [[2]]
    with harness.context.database.begin_read() as session:
        assert session.get_one(Job, job_id).skipped == []


@pytest.mark.slow
def test_late_companion_and_resend_cause_no_run(harness, study, companion_numbers):
    axial, coronal = build_mr_series(**study), build_coronal_series(2, **study)
    for images in (axial, coronal, axial + coronal):
        harness.process_images(images)
    job = harness.get_job()
    assert (companion_numbers, job["state"], len(job["revisions"])) == ([[]], "done", 1)


@pytest.mark.parametrize("index", [3, 6])
@pytest.mark.slow
def test_damaged_companion_is_ignored(harness, study, companion_numbers, index):
    damaged = build_coronal_series(2, **study)
    harness.receive_images(damaged + build_coronal_series(3, **study))
    with harness.context.database.begin_read() as session:
        file = session.scalar(select(Instance.file).filter_by(uid=damaged[index].SOPInstanceUID))
    harness.context.file_store.get_path(file).write_bytes(b"damaged")
    harness.process_images(build_mr_series(**study))
    assert (companion_numbers, harness.get_job()["state"]) == ([[3]], "done")


def test_rejected_series_is_only_sampled(harness, study, companion_numbers, monkeypatch):
    harness.receive_images(build_mr_series(orientation=SAGITTAL, SeriesNumber=2, **study) + build_mr_series(**study))
    headers, read_header = [], parsing.read_header
    monkeypatch.setattr(parsing, "read_header", lambda file: headers.append(read_header(file)) or headers[-1])
    harness.measure_due_jobs()
    assert (companion_numbers, [header.SeriesNumber for header in headers].count(2)) == ([[]], 4)


def test_shadow_run_receives_companions(harness, study, companion_numbers, monkeypatch):
    monkeypatch.setattr(shadow_task, "ANALYSES", harness.analyses)
    monkeypatch.setattr(shadow_task, "_load_models", lambda *_: harness.measurement_worker.models)
    harness.process_images(build_coronal_series(2, **study) + build_mr_series(**study))
    with harness.context.database.begin_read() as session:
        job = session.scalar(select(Job))
        files, candidates = list(job.inputs.values()), list_companion_candidates(job)
    shadow_task._measure_files(harness.context.file_store, files, candidates, "trochlea", Path(), Conventions())
    assert companion_numbers == [[2], [2]]


@pytest.mark.slow
def test_volume_acquisition_is_measured_by_two_analyses(harness, monkeypatch):
    class VolumeAnalysis(type(harness.knee_analysis)):
        name = "patellar-height"

        def get_rejection_reason(self, series):
            return None if is_volume_acquisition(series) else "Not a volume."

        def analyse_series(self, study, models, hints):
            return AnalysisResult(reports=[build_patella_report(study[0])])

    def create_withheld_reports(study):
        fields = {"side": "right", "study": study[0].study, "model": "test 1", "images": [study[0].frames[0].source]}
        return [Report(analysis="trochlea", withheld={"SA": "Not visible."}, **fields)]

    harness.analyses[VolumeAnalysis.name] = VolumeAnalysis()
    monkeypatch.setattr(harness.knee_analysis, "get_rejection_reason", VolumeAnalysis().get_rejection_reason)
    monkeypatch.setattr(harness.knee_analysis, "create_reports", create_withheld_reports)
    images = build_mr_series(orientation=SAGITTAL, step=1.5)
    for _ in range(2):
        harness.process_images(images)
    jobs, names = harness.list_jobs(), ["patellar-height", "trochlea"]
    assert sorted(job["analysis"] for job in jobs) == names
    assert len({report.SeriesNumber for report in harness.pacs.list_reports()}) == len(harness.pacs.list_reports()) == 2
    for job in jobs:
        (series,) = job["series"]
        assert (job["state"], len(job["revisions"]), job["skipped"]) == ("done", 1, [])
        assert (sorted(series["analyses"]), series["used"], series["images"]) == (names, True, 12)
        assert series["label"] in harness.http.get(f"/jobs/{job['id']}").raise_for_status().text
