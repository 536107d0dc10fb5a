"""The service in one process: the real database, workers and encoder, with a test clock and scripted analyses."""

import socket
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from argon2 import PasswordHasher, profiles
from fastapi.testclient import TestClient
from pydicom import Dataset, uid
from pynetdicom import AE, DEFAULT_TRANSFER_SYNTAXES, build_context, evt
from pynetdicom.sop_class import Verification

import factories
import peers
from kneemetry.accounts import tokens, users
from kneemetry.accounts.audit import Actor
from kneemetry.adapters import pynetdicom_internals
from kneemetry.analyses import ANALYSES
from kneemetry.analyses.base import Analysis
from kneemetry.config.addresses import Address
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.migration import upgrade_schema
from kneemetry.demo.mock_pacs import MockPacs
from kneemetry.demo.scenario import find_free_ports
from kneemetry.imaging import Plane, tags
from kneemetry.measurements import AnalysisResult
from kneemetry.repositories import leases, outbox, series_completion
from kneemetry.repositories.instances import InstanceSource
from kneemetry.runtime import sockets
from kneemetry.scp.listener import Listener
from kneemetry.services import ingest
from kneemetry.web.app import create_app
from kneemetry.workers.measure_task import MeasurementWorker
from kneemetry.workers.send_task import DeliveryWorker

SOP_CLASS_UIDS = (
    Verification,
    uid.DigitalXRayImageStorageForPresentation,
    uid.MRImageStorage,
    uid.CTImageStorage,
    uid.BasicTextSRStorage,
)


class ScriptedAnalysis(Analysis):
    """An analysis that reports fixed landmarks.

    `report_fields` overrides fields of the report, `skip_reason` makes it skip every series, and the callback
    `on_analyse` runs during the analysis.
    """

    bundle_name = "none"

    def __init__(self) -> None:
        self.report_fields, self.skip_reason, self.on_analyse = {}, None, lambda: None
        self.analysed_patient_ids: list[list[str]] = []

    def analyse_series(self, study, models, hints):
        self.analysed_patient_ids.append(
            [tags.get_text(frame.header, "PatientID") for series in study for frame in series.frames]
        )
        self.on_analyse()
        if self.skip_reason:
            return AnalysisResult(skipped=[series.create_skipped(self.skip_reason) for series in study])
        return AnalysisResult(reports=self.create_reports(study))

    def compute_measurements(self, *arguments):
        return ANALYSES[self.name].compute_measurements(*arguments)


class ScriptedKneeAnalysis(ScriptedAnalysis):
    name = "trochlea"

    def get_rejection_reason(self, series):
        return None if series.plane is Plane.AXIAL else "Not axial."

    def create_reports(self, study):
        return [factories.build_trochlea_report(study[-1], **self.report_fields)]


class ScriptedLegAnalysis(ScriptedAnalysis):
    name = "long-leg"

    def get_rejection_reason(self, series):
        return None if series.modality == "DX" else "Not a radiograph."

    def create_reports(self, study):
        return [factories.build_leg_report(series, **self.report_fields) for series in study]


@cache
def build_pacs_contexts(preferred_syntax: str):
    """Return presentation contexts with `preferred_syntax` as the first transfer syntax.

    They cover only the SOP classes of results, because pynetdicom copies every context for each association.
    """
    syntaxes = list(dict.fromkeys([preferred_syntax, *DEFAULT_TRANSFER_SYNTAXES]))
    sop_class_uids = (
        Verification,
        uid.EnhancedSRStorage,
        uid.ComprehensiveSRStorage,
        uid.Comprehensive3DSRStorage,
        uid.GrayscaleSoftcopyPresentationStateStorage,
        uid.SecondaryCaptureImageStorage,
        uid.EncapsulatedPDFStorage,
        uid.KeyObjectSelectionDocumentStorage,
    )
    return [build_context(sop_class_uid, syntaxes) for sop_class_uid in sop_class_uids]


def connect_and_close(address: tuple[str, int]) -> None:
    with suppress(OSError):
        socket.create_connection(address, timeout=1).close()


@cache
def build_sqlite_template() -> bytes:
    """Run the migrations on an empty SQLite database, once per process, and return the database file."""
    with tempfile.TemporaryDirectory() as directory:
        database = AppContext(Settings(data_dir=directory, database_url=None)).database
        upgrade_schema(database)
        database.engine.dispose()
        return Path(directory, "ledger.sqlite").read_bytes()


class RecordingPacs(MockPacs):
    """A PACS that responds with the statuses in `script`, then with success. None aborts the association.

    It prefers `transfer_syntax`. With Implicit VR, the sender must transcode each result, which is much slower.
    """

    def __init__(self, transfer_syntax: str = uid.ExplicitVRLittleEndian) -> None:
        super().__init__()
        self.script: list[int | None] = []
        self.store_requests: list[bytes] = []
        self._transfer_syntax = transfer_syntax

    @contextmanager
    def run_server(self, port: int = 0):
        """Listen on loopback, and yield the address. The default `port` is a free one."""
        ae = AE("DEMO-PACS")
        ae.supported_contexts = build_pacs_contexts(self._transfer_syntax)
        server = ae.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, self.on_store)])
        try:
            yield Address(ae_title=ae.ae_title, host="127.0.0.1", port=server.server_address[1])
        finally:
            # The server checks for a shutdown request only every 0.5 s, or when a client connects.
            timer = threading.Timer(0.01, connect_and_close, [server.server_address])
            timer.start()
            ae.shutdown()
            timer.cancel()
            timer.join()

    def on_store(self, event):
        self.store_requests.append(event.encoded_dataset())
        status = self.script.pop(0) if self.script else super().on_store(event)
        if status is None:
            event.assoc.abort()
        return status

    def list_reports(self) -> list[Dataset]:
        return [dataset for dataset in self.stored if dataset.Modality == "SR"]


class ServiceHarness:
    """Runs each step of the pipeline on request. `now` is the service's clock, and `http` is a client of its API."""

    def __init__(self, data_dir: Path, stack: ExitStack, *, pacs_syntax=uid.ExplicitVRLittleEndian, **settings) -> None:
        self.now = datetime(2025, 1, 1, tzinfo=UTC)
        self.pacs = RecordingPacs(pacs_syntax)
        self.knee_analysis, self.leg_analysis = ScriptedKneeAnalysis(), ScriptedLegAnalysis()
        self.analyses = {analysis.name: analysis for analysis in (self.knee_analysis, self.leg_analysis)}
        self._stack = stack
        if "destination" not in settings:
            settings["destination"] = stack.enter_context(self.pacs.run_server())
        settings.setdefault("dicom_port", find_free_ports(1)[0])
        self.settings = Settings(data_dir=data_dir, api_token="secret", **settings)
        self.context = AppContext(self.settings, lambda: self.now)
        stack.callback(self.context.database.engine.dispose)
        if self.settings.database_url is None and not (database_file := data_dir / "ledger.sqlite").exists():
            database_file.write_bytes(build_sqlite_template())
        upgrade_schema(self.context.database)
        stub_models = SimpleNamespace(device="cpu", map_parallel=map)
        self.measurement_worker = MeasurementWorker(self.context, self.analyses, stub_models)
        self.enqueued_tasks: list[tuple[str, int]] = []
        app = create_app(self.context, self.analyses, lambda *task: self.enqueued_tasks.append(task))
        self.http = TestClient(app, headers={"Authorization": "Bearer secret"})
        self.delivery_worker = DeliveryWorker(self.context)
        self.enqueued_job_ids: list[int] = []

    def create_client(self, role: str, name: str | None = None, **user_fields) -> TestClient:
        """Create a user with `role`, and return an API client for that user. `name` defaults to `role`."""
        database, actor = self.context.database, Actor("test:")
        user = users.add_user(database, actor, users.NewUser(name=name or role, role=role, **user_fields))
        _, secret = tokens.create_token(database, actor, tokens.NewToken(user=user.name))
        return TestClient(self.http.app, headers={"Authorization": f"Bearer {secret}"})

    def open_association(self, calling_ae: str = "SCANNER", contexts=None, **options):
        """Request an association with the listener, and return it. It is aborted at teardown if it is still open."""
        contexts = contexts or [build_context(sop_class, uid.ExplicitVRLittleEndian) for sop_class in SOP_CLASS_UIDS]
        association = AE(calling_ae).associate("127.0.0.1", self.settings.dicom_port, contexts, **options)
        pynetdicom_internals.reserve_responses(association)
        self._stack.callback(lambda: association.is_established and association.abort())
        return association

    def store_images(self, images, calling_ae: str = "SCANNER", **options) -> list[int]:
        """Send `images` to the listener on one association, and return the C-STORE statuses."""
        association = self.open_association(calling_ae, **options)
        statuses = [association.send_c_store(image).Status for image in images]
        association.release()
        return statuses

    def list_files(self) -> list[Path]:
        return list(self.settings.data_dir.glob("studies/*/*/*"))

    def start_listener(self) -> None:
        self.listener = Listener(self.context, self.analyses, self.enqueued_job_ids.append)
        self.listener.start(self._stack.enter_context(sockets.open_listening_socket(self.settings, Role.LISTENER)))
        self._stack.callback(self.listener.stop, 0)

    def ingest_images(
        self, images, association_id: str = "open", truncate_to: int | None = None, sender: str = "SCANNER"
    ) -> None:
        """Ingest `images` without the network, each truncated to `truncate_to` bytes. The association stays open."""
        source = InstanceSource(association_id, sender)
        for image in images:
            path = self.context.file_store.incoming_directory / uuid4().hex
            image.save_as(path, enforce_file_format=True)
            path.write_bytes(path.read_bytes()[:truncate_to])
            ingest.ingest_file(self.context, self.analyses, source, path, image.SOPInstanceUID)
            path.unlink(missing_ok=True)

    def receive_images(self, images, *, released: bool = True, **options) -> list[int]:
        """Ingest `images` and close their association. Return the IDs of the jobs that this queues."""
        database, association_id = self.context.database, uuid4().hex
        self.ingest_images(images, association_id, **options)
        return series_completion.close_association(database, self.context.settings, association_id, released=released)

    def advance_clock(self, seconds: float) -> None:
        """Advance the clock by `seconds`, then queue complete series and release expired leases."""
        self.now += timedelta(seconds=seconds)
        series_completion.queue_quiet_studies(self.context.database)
        leases.release_expired_leases(self.context.database)

    def measure_due_jobs(self) -> None:
        for job_id, _ in leases.list_due_jobs(self.context.database, 100):
            self.measurement_worker.measure_job(job_id)

    def send_due_deliveries(self) -> None:
        for job_id, _ in outbox.list_due_jobs(self.context.database, 100):
            self.delivery_worker.send_results(job_id)

    def process_images(self, images, **options) -> None:
        """Receive `images`, advance the clock by the quiet period, and measure and send everything that is due."""
        self.receive_images(images, **options)
        self.advance_clock(self.settings.quiet_seconds)
        self.measure_due_jobs()
        self.send_due_deliveries()

    def list_jobs(self, **filters) -> list[dict]:
        """Return the API's details of each job that matches `filters`, oldest first."""
        summaries = self.http.get("/api/v1/jobs", params=filters).json()["jobs"]
        return [self.http.get(f"/api/v1/jobs/{job['id']}").json() for job in reversed(summaries)]

    def get_job(self, **filters) -> dict:
        """Return the API's details of the only job that matches `filters`."""
        (job,) = self.list_jobs(**filters)
        return job


@pytest.fixture(autouse=True)
def _isolated_working_directory(tmp_path, monkeypatch):
    """Run the test in a directory without a kneemetry.toml."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _fast_password_hasher(monkeypatch):
    """Use the cheapest Argon2 parameters. The default parameters take 0.3 s for each hash."""
    monkeypatch.setattr(users, "_HASHER", PasswordHasher.from_parameters(profiles.CHEAPEST))


@pytest.fixture
def make_harness(tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: ServiceHarness(tmp_path / "data", stack, **settings)


@pytest.fixture
def harness(make_harness, database_url) -> ServiceHarness:
    """A harness, once for SQLite and once for PostgreSQL."""
    return make_harness(database_url=database_url)


@pytest.fixture
def make_pacs():
    """A factory that starts an additional PACS, with `RecordingPacs` arguments, and returns it with its address."""
    with ExitStack() as stack:
        yield lambda *arguments: (pacs := RecordingPacs(*arguments), str(stack.enter_context(pacs.run_server())))


@pytest.fixture
def ris():
    with peers.run_receiver(peers.Hl7Receiver) as server:
        yield server


@pytest.fixture
def study():
    """The attributes that put images in one study."""
    return {"StudyInstanceUID": "1.2.3"}
