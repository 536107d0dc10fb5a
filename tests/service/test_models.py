"""Installation, activation and rollback of models, and shadow runs of a candidate."""

import os
from datetime import timedelta
from functools import partial

import onnx
import pytest
from onnx import numpy_helper
from pydicom import dcmread, uid
from sqlalchemy import select

from bundles import copy_shipped_bundle, replace_network, zip_bundle
from factories import build_leg_report, build_radiograph, set_attributes
from kneemetry.accounts.audit import Actor
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Hints
from kneemetry.concurrency import isolated_process
from kneemetry.datasets import Pseudonymizer
from kneemetry.db.model_tables import ShadowRun
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.errors import ModelError
from kneemetry.evaluation import bundle_validation
from kneemetry.inference import Manifest
from kneemetry.inference.models import SHIPPED_DIRECTORY
from kneemetry.measurements import AnalysisResult
from kneemetry.repositories import bundles, shadow_runs
from kneemetry.services import bundle_install, retention
from kneemetry.workers import shadow_task
from kneemetry.workers.active_models import ActiveModels
from kneemetry.workers.measure_task import MeasurementWorker

ACTOR, LEG_MODEL_URL = Actor("test:"), "/api/v1/models/long-leg"
SHIPPED_VERSION = Manifest.from_directory(SHIPPED_DIRECTORY / "long-leg").version


class InProcessExecutor:
    """A replacement for `IsolatedProcess` that runs functions in the test process."""

    def __init__(self, **_): ...

    def __enter__(self):
        return self

    def __exit__(self, *_): ...

    def kill(self): ...

    def call_function(self, function, *arguments):
        return function(*arguments)


@pytest.fixture(autouse=True)
def _in_process_execution(monkeypatch):
    monkeypatch.setattr(bundle_install, "IsolatedProcess", InProcessExecutor)
    monkeypatch.setattr(shadow_task, "IsolatedProcess", InProcessExecutor)


@pytest.fixture
def stub_smoke_test(monkeypatch):
    monkeypatch.setattr(bundle_validation, "run_smoke_test", lambda directory: None)


@pytest.fixture
def sqlite_harness(make_harness):
    return make_harness()


def install_bundle_copy(harness, tmp_path, version="site.1", **fields):
    return bundle_install.install_bundle(
        harness.context, ACTOR, copy_shipped_bundle("long-leg", tmp_path / version, version, **fields)
    )


def get_model_states(admin):
    models = [model for model in admin.get("/api/v1/models").json()["models"] if model["name"] == "long-leg"]
    return {
        state: model["version"] for model in models for state in ("active", "previous", "shadow_since") if model[state]
    }


def make_sample_radiograph(patient="P1"):
    uids = {f"{kind}InstanceUID": uid.generate_uid() for kind in ("Study", "Series", "SOP")}
    image = set_attributes(dcmread(SAMPLES_DIRECTORY / "long-leg.dcm"), PatientID=patient, **uids)
    image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
    return image


def list_shadow_runs(harness):
    with harness.context.database.begin_read() as session:
        return session.scalars(select(ShadowRun).order_by(ShadowRun.job_id)).all()


def test_rollback_reverts_activations_in_order(harness, tmp_path, stub_smoke_test):
    admin = harness.create_client("admin")
    for version in ("a", "b"):
        assert admin.post(
            "/api/v1/models", content=zip_bundle(copy_shipped_bundle("long-leg", tmp_path / version, version))
        ).is_success
    assert get_model_states(admin) == {"active": SHIPPED_VERSION}
    admin.put(f"{LEG_MODEL_URL}/shadow", json={"version": "b"}).raise_for_status()
    for version in ("a", "a"):
        admin.post(f"{LEG_MODEL_URL}/activate", json={"version": version}).raise_for_status()
    assert get_model_states(admin) == {"active": "a", "previous": SHIPPED_VERSION, "shadow_since": "b"}
    assert admin.put(f"{LEG_MODEL_URL}/shadow", json={"version": "a"}).status_code == 409
    admin.post(f"{LEG_MODEL_URL}/activate", json={"version": "b"})
    assert get_model_states(admin) == {"active": "b", "previous": "a"}
    restored_versions = [admin.post(f"{LEG_MODEL_URL}/roll-back").json().get("version") for _ in range(3)]
    assert restored_versions == ["a", SHIPPED_VERSION, None]
    assert admin.post(f"{LEG_MODEL_URL}/activate", json={"version": "../a"}).status_code == 404
    audit_entries = admin.get("/api/v1/audit", params={"action": "activate-model"}).json()["entries"]
    assert [(entry["actor"], entry["detail"]) for entry in audit_entries] == [
        ("admin", "long-leg b"),
        ("admin", "long-leg a"),
    ]


def flip_bit(directory):
    graph = bytearray((directory / "refiner.onnx").read_bytes())
    graph[len(graph) // 2] ^= 1
    (directory / "refiner.onnx").write_bytes(graph)


def scale_weights(directory, network, factor):
    model = onnx.load(directory / f"{network}.onnx")
    for weight in model.graph.initializer:
        if len(weight.dims) == 4:
            values = numpy_helper.to_array(weight)
            weight.CopyFrom(numpy_helper.from_array(values * values.dtype.type(factor), weight.name))
    replace_network(directory, network, model.SerializeToString())


def update_manifest(directory, **fields):
    Manifest.from_directory(directory).model_copy(update=fields).write_file(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (flip_bit, "does not match its checksum"),
        (lambda directory: (directory / "finder.onnx").unlink(), "no readable finder.onnx"),
        (lambda directory: (directory / "manifest.json").write_text("{"), "no usable manifest"),
        (lambda directory: (directory / "manifest.json").unlink(), "0 files named manifest.json"),
        (lambda directory: update_manifest(directory, name="knee-mri"), "has no survey network"),
        (lambda directory: update_manifest(directory, name="hip"), "No analysis uses a model named 'hip'"),
        (lambda directory: replace_network(directory, "refiner", landmarks=["v1"]), "other landmarks"),
        (lambda directory: replace_network(directory, "refiner", b"not a graph"), "fails its trial run"),
        (
            lambda directory: replace_network(directory, "refiner", (directory / "finder.onnx").read_bytes()),
            "refiner|trial run",
        ),
        (lambda directory: scale_weights(directory, "refiner", float("nan")), "not numbers|finds no anatomy"),
        (lambda directory: scale_weights(directory, "finder", 0), "finds no anatomy"),
    ],
)
def test_install_rejects_invalid_bundle_and_leaves_no_files(sqlite_harness, tmp_path, corrupt, message):
    corrupt(directory := copy_shipped_bundle("long-leg", tmp_path / "bundle"))
    admin = sqlite_harness.create_client("admin")
    response = admin.post("/api/v1/models", content=zip_bundle(directory))
    assert response.status_code in (409, 422)
    assert any(part in response.json()["detail"] for part in message.split("|")), response.text
    assert len(admin.get("/api/v1/models").json()["models"]) == 2
    assert list(sqlite_harness.settings.data_dir.rglob("*.onnx")) == []


def test_version_is_immutable_and_reinstall_repairs_it(sqlite_harness, tmp_path, stub_smoke_test):
    admin, installed = sqlite_harness.create_client("admin"), install_bundle_copy(sqlite_harness, tmp_path)
    assert admin.post("/api/v1/models", content=zip_bundle(tmp_path / "site.1")[:-99]).status_code == 422
    other = replace_network(copy_shipped_bundle("long-leg", tmp_path / "other"), "finder", b"another")
    assert admin.post("/api/v1/models", content=zip_bundle(other)).status_code == 409
    for number, (version, status) in enumerate({"../up": 422, "shipped": 422, SHIPPED_VERSION: 409}.items()):
        bundle = zip_bundle(copy_shipped_bundle("long-leg", tmp_path / str(number), version))
        assert admin.post("/api/v1/models", content=bundle).status_code == status
    flip_bit(installed.directory)
    assert admin.post(f"{LEG_MODEL_URL}/activate", json={"version": "site.1"}).status_code == 422
    bundle_install.install_bundle(sqlite_harness.context, ACTOR, tmp_path / "site.1")
    assert admin.post(f"{LEG_MODEL_URL}/activate", json={"version": "site.1"}).is_success


@pytest.mark.slow
def test_workers_switch_models_between_jobs(sqlite_harness, tmp_path, stub_smoke_test, monkeypatch):
    install_bundle_copy(sqlite_harness, tmp_path)
    workers = [
        MeasurementWorker(sqlite_harness.context, ANALYSES, ActiveModels(sqlite_harness.context, threads=1))
        for _ in range(2)
    ]

    def measure_job(worker, during_analysis=lambda: None):
        (job_id,) = sqlite_harness.receive_images([make_sample_radiograph()])
        worker.models.refresh_bundles()
        with monkeypatch.context() as patch:
            analyse = ANALYSES["long-leg"].analyse_series
            patch.setattr(
                ANALYSES["long-leg"], "analyse_series", lambda *arguments: (during_analysis(), analyse(*arguments))[1]
            )
            worker.measure_job(job_id)
        job = sqlite_harness.list_jobs()[-1]
        return job["attempts"], *{report["model"] for report in job["reports"]}

    database, file_store = sqlite_harness.context.database, sqlite_harness.context.file_store
    activate = partial(bundles.activate_bundle, database, file_store, ACTOR, "long-leg", "site.1")
    roll_back = partial(bundles.roll_back_activation, database, file_store, ACTOR, "long-leg")
    shipped = (1, f"long-leg {SHIPPED_VERSION}")
    assert measure_job(workers[0], activate) == shipped
    assert measure_job(workers[1], roll_back) == (1, "long-leg site.1")
    assert measure_job(workers[1]) == shipped


def test_corrupt_active_model_has_no_fallback(sqlite_harness, tmp_path, stub_smoke_test):
    installed, models = install_bundle_copy(sqlite_harness, tmp_path), ActiveModels(sqlite_harness.context, threads=1)
    bundles.activate_bundle(
        sqlite_harness.context.database, sqlite_harness.context.file_store, ACTOR, "long-leg", "site.1"
    )
    flip_bit(installed.directory)
    models.refresh_bundles()
    MeasurementWorker(sqlite_harness.context, ANALYSES, models).measure_job(
        *sqlite_harness.receive_images([make_sample_radiograph()])
    )
    assert (sqlite_harness.get_job()["state"], "checksum" in sqlite_harness.get_job()["reason"]) == ("queued", True)
    assert models.get_bundle("knee-mri").manifest.name == "knee-mri"


@pytest.fixture
def stub_candidate(monkeypatch, stub_smoke_test):
    """A candidate that predicts the ankle 6 mm more lateral than the scripted model, which adds 1.0° to the HKA."""

    def analyse_study(series, *_):
        report = build_leg_report(series[0])
        ankle = report.landmarks["v10"]
        moved = report.landmarks | {"v10": ankle.model_copy(update={"x": ankle.x - 3})}
        if series[0].header.PatientID == "crash":
            raise ModelError("It crashed.")
        return AnalysisResult(reports=[ANALYSES["long-leg"].measure_landmarks(series, moved, Hints(), report)])

    monkeypatch.setattr(shadow_task, "analyse_study", analyse_study)


def approve_with_correction(harness, reviewer, job, **edit):
    revision = job["revisions"][-1]
    ankle = revision["report"]["landmarks"]["v10"]
    edit["landmarks"] = {"v10": ankle | {"x": ankle["x"] - 3}}
    reviewer.post(f"/api/v1/revisions/{revision['id']}/approve", json=edit).raise_for_status()
    harness.send_due_deliveries()


@pytest.mark.slow
def test_comparison_reports_candidate_active_model_and_reviewers_by_week(harness, tmp_path, stub_candidate):
    admin, runner = harness.create_client("admin"), shadow_task.ShadowWorker(harness.context)
    training_patient = Pseudonymizer.from_data_directory(harness.settings.data_dir).derive_patient_id(
        build_radiograph(PatientID="trained")
    )
    install_bundle_copy(harness, tmp_path, patients=[training_patient])
    harness.process_images([build_radiograph(PatientID="before")])
    harness.advance_clock(1)
    admin.put(f"{LEG_MODEL_URL}/shadow", json={"version": "site.1"}).raise_for_status()
    for patient in ("a", "trained", "crash", None, "b"):
        harness.process_images([build_radiograph(PatientID=patient)]) if patient else harness.advance_clock(7 * 86_400)
    for job in harness.list_jobs()[1:3]:
        approve_with_correction(harness, admin, job, blind=job["patient_id"] == "a")
    before, sent_count, files = harness.list_jobs(), len(harness.pacs.stored), harness.list_files()
    assert admin.get(f"{LEG_MODEL_URL}/comparison").json()["waiting"] == 4

    runner.process_backlog()
    harness.send_due_deliveries()
    assert (harness.list_jobs(), len(harness.pacs.stored), harness.list_files()) == (before, sent_count, files)
    comparison = admin.get(f"{LEG_MODEL_URL}/comparison").json()
    assert (comparison["runs"], comparison["waiting"], comparison["learned"]) == (4, 0, 1)
    assert comparison["failures"] == {"It crashed.": 1}
    leg_comparison = comparison["analyses"]["long-leg"]
    metrics = {
        name: (item["cases"], item["mae"]["HKA"])
        for name, item in leg_comparison.items()
        if "_vs_" in name or "same" in name
    }
    assert metrics == {
        "active_vs_reviewers": (2, 1.0),
        "candidate_vs_active": (4, 1.0),
        "candidate_vs_reviewers": (1, 0.0),
        "active_on_same_cases": (1, 1.0),
    }
    assert leg_comparison["candidate_vs_active"]["measurements"]["HKA"]["reported"] == 3
    assert (leg_comparison["reviewed"], leg_comparison["corrected"], leg_comparison["blind"]) == (2, 1, 1)
    weeks = [(week["monday"], week["candidate_vs_active"]["cases"]) for week in leg_comparison["weeks"]]
    assert weeks == [("2024-12-30", 3), ("2025-01-06", 1)]
    assert {item["job_id"] for item in leg_comparison["largest"]} == {2, 3, 5}
    assert admin.get(f"{LEG_MODEL_URL}/comparison?blind=true").json()["analyses"]["long-leg"]["reviewed"] == 1

    admin.delete(f"{LEG_MODEL_URL}/shadow").raise_for_status()
    assert admin.get(f"{LEG_MODEL_URL}/comparison?version=site.1").json()["runs"] == 4
    assert admin.get(f"{LEG_MODEL_URL}/comparison").json()["analyses"]["long-leg"]["active_vs_reviewers"]["cases"] == 2


@pytest.mark.slow
def test_review_report_is_available_after_image_removal(sqlite_harness, tmp_path, stub_candidate):
    admin = sqlite_harness.create_client("admin")
    assert admin.get(f"{LEG_MODEL_URL}/report").status_code == 409
    sqlite_harness.process_images([build_radiograph(PatientID="MRN4711")])
    approve_with_correction(sqlite_harness, admin, sqlite_harness.get_job())
    html = admin.get(f"{LEG_MODEL_URL}/report").text
    assert ("<td>6.00</td>" in html, "data:image/jpeg" in html, "MRN4711" in html) == (True, True, False)
    sqlite_harness.advance_clock(40 * 86_400)
    retention.apply_retention(sqlite_harness.context)
    assert "The images are not available." in admin.get(f"{LEG_MODEL_URL}/report").text


def test_shadow_runs_wait_for_queued_jobs_and_repeat_for_new_images(harness, tmp_path, stub_candidate, study):
    runner = shadow_task.ShadowWorker(harness.context)
    install_bundle_copy(harness, tmp_path)
    harness.process_images([build_radiograph(**study)])
    harness.advance_clock(3_600)
    bundles.start_shadow(harness.context.database, harness.context.file_store, ACTOR, "long-leg", "site.1", days=1)
    harness.receive_images([build_radiograph(PatientID="waiting")])
    runner.process_backlog()
    assert list_shadow_runs(harness) == []
    harness.measure_due_jobs()
    runner.process_backlog()
    assert [(run.state, len(run.inputs)) for run in list_shadow_runs(harness)] == [("done", 1), ("done", 1)]
    harness.process_images([build_radiograph(**study)])
    runner.process_backlog()
    assert [len(run.inputs) for run in list_shadow_runs(harness)] == [2, 1]


def test_expired_shadow_run_is_reclaimed_and_erasure_deletes_it(harness, tmp_path, stub_candidate):
    install_bundle_copy(harness, tmp_path)
    bundle = bundles.start_shadow(harness.context.database, harness.context.file_store, ACTOR, "long-leg", "site.1")
    harness.process_images([build_radiograph()])
    assert shadow_runs.claim_next_job(harness.context.database, bundle)
    assert shadow_runs.claim_next_job(harness.context.database, bundle) is None
    harness.advance_clock((shadow_runs.RUN_TIMEOUT + timedelta(seconds=1)).total_seconds())
    claim = shadow_runs.claim_next_job(harness.context.database, bundle)
    harness.create_client("admin").post(f"/api/v1/jobs/{claim.job_id}/erase").raise_for_status()
    shadow_runs.finish_run(harness.context.database, claim, [], "Too late.", is_training_patient=False)
    shadow_task.ShadowWorker(harness.context).process_backlog()
    assert list_shadow_runs(harness) == []


def test_interrupted_shadow_run_is_requeued_and_failed_run_needs_restart(
    sqlite_harness, tmp_path, stub_candidate, monkeypatch
):
    install_bundle_copy(sqlite_harness, tmp_path)
    database, file_store = sqlite_harness.context.database, sqlite_harness.context.file_store
    bundle = bundles.start_shadow(database, file_store, ACTOR, "long-leg", "site.1")
    sqlite_harness.process_images([build_radiograph(PatientID="crash")])
    runner = shadow_task.ShadowWorker(sqlite_harness.context)
    with monkeypatch.context() as patch:
        patch.setattr(
            InProcessExecutor, "call_function", lambda _, function, *arguments: runner.stop() or function(*arguments)
        )
        runner.process_backlog()
    assert list_shadow_runs(sqlite_harness) == []
    shadow_task.ShadowWorker(sqlite_harness.context).process_backlog()
    assert [run.state for run in list_shadow_runs(sqlite_harness)] == ["failed"]
    assert shadow_runs.count_due_jobs(database, bundle) == 0
    restarted_bundle = bundles.start_shadow(database, file_store, ACTOR, "long-leg", "site.1", days=1)
    assert shadow_runs.count_due_jobs(database, restarted_bundle) == 1


def test_isolated_process_contains_errors_and_crashes():
    with isolated_process.IsolatedProcess(idle_priority=False) as process:
        assert process.call_function(os.getpid) != os.getpid()
        with pytest.raises(ModelError, match=r"^Unexpected error: ValueError\.$"):
            process.call_function(int, "a patient's name")
        with pytest.raises(ModelError, match="crashed"):
            process.call_function(os._exit, 1)


def test_idle_process_has_lowest_priority():
    with isolated_process.IsolatedProcess(idle_priority=True) as process:
        assert os.getpriority(os.PRIO_PROCESS, process._process.pid) == 19
