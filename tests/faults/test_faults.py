"""Studies are sent while each process and server is killed. FAULT_STUDIES and FAULT_SEED configure the run."""

import os
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx2
import psutil
import pytest

import peers
from kneemetry.demo.scenario import find_free_ports
from modalities import SEND_PATTERNS, SimulatedStudy, send_with_retry
from peers import ServiceProcess, wait_until
from stub_analyses import CRASH_PIXEL_VALUE, PROGRAM

pytestmark = pytest.mark.needs("Orthanc")

STUDY_COUNT, SEED = int(os.environ.get("FAULT_STUDIES", 24)), os.environ.get("FAULT_SEED", "0")
ROUND_COUNT = STUDY_COUNT // 160
"""The number of times that each process of each host is killed. With 0, those of one host are killed once."""
ROLES = ("listener", "worker", "sender", "sweeper", "web")
FAST_SETTINGS = {"quiet_seconds": 1, "lease_seconds": 8, "requests_per_minute": 10**6}
UNFINISHED_STATES = ("receiving", "queued", "running", "sending")


class RestartableServer:
    """A server that can be stopped with SIGKILL, including its child processes, and restarted."""

    def __init__(self, stack: ExitStack, run_server) -> None:
        self._run_server, self._exit_stack = run_server, stack.enter_context(ExitStack())
        self.process = self._exit_stack.enter_context(run_server())

    def kill_and_restart(self, downtime_seconds: float) -> None:
        parent = psutil.Process(self.process.pid)
        for process in (processes := [parent, *parent.children(recursive=True)]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._exit_stack.close()
        wait_until(lambda: all(map(has_exited, processes)))
        time.sleep(downtime_seconds)
        self.process = self._exit_stack.enter_context(self._run_server())


def has_exited(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class FaultInjectionHarness:
    def __init__(self, directory, stack: ExitStack, *, servers: bool) -> None:
        self.rng, settings, self.faults = random.Random(SEED), FAST_SETTINGS | {"data_dir": directory / "data"}, []
        if servers:
            database, (port,) = stack.enter_context(peers.create_postgres_cluster()), find_free_ports(1)
            settings |= {"database_url": database.url, "broker_url": f"redis://127.0.0.1:{port}/0"}
            self.add_server("database", RestartableServer(stack, database.run_server))
            self.add_server("broker", RestartableServer(stack, partial(peers.run_redis_server, directory, port)))
        else:
            self.faults.append(
                ("broker", lambda: [path.write_bytes(b"") for path in directory.glob("data/broker/*.msg")])
            )
        roles_by_host = [
            ROLES,
            ("listener", "listener", "worker", "worker", "sender", "sweeper")[:: 1 if ROUND_COUNT else 2],
        ]
        self.services = [
            ServiceProcess(create_directory(directory / f"host-{index}"), **settings)
            for index in range(2 if servers else 1)
        ]
        self.ports = [service.dicom_port for service in self.services]
        self.orthanc = peers.Orthanc(directory, self.ports[0], SyncStorageArea=False)
        self.add_server("PACS", RestartableServer(stack, self.orthanc.run_server))
        options = ("--commitment", "--rejection-notes")
        result = self.services[0].run_command("destinations", "set", "pacs", self.orthanc.destination, *options)
        assert result.returncode == 0
        for service, roles in zip(self.services, roles_by_host, strict=False):
            host = RestartableServer(stack, partial(service.run_server, *roles, program=PROGRAM))
            if ROUND_COUNT or roles is ROLES:
                self.add_server("host", host)
                self.faults += [(role, partial(self.kill_role, host, role)) for role in roles]

    def add_server(self, name: str, server: RestartableServer) -> None:
        self.faults.append((name, lambda: server.kill_and_restart(self.rng.uniform(0, 12 if ROUND_COUNT else 1))))

    def get_json(self, path: str, **query):
        """Return the JSON response for `path`, retrying while the API or its database is unavailable."""

        def try_request():
            with suppress(httpx2.TransportError):
                response = self.services[0].http.get(path, params=query or None)
                assert response.status_code in (200, 503), response.text
                return response.is_success and response.json()

        return wait_until(try_request)

    def kill_role(self, host: RestartableServer, role: str) -> None:
        def list_processes() -> list[psutil.Process]:
            pids = {
                process["pid"] for process in self.get_json("/api/v1/status")["processes"] if process["role"] == role
            }
            return [child for child in psutil.Process(host.process.pid).children() if child.pid in pids]

        target = self.rng.choice(wait_until(list_processes))
        for _ in range(40 if role == "worker" else 0):  # Prefer to kill a worker during a job.
            if self.get_json("/api/v1/jobs", state="running")["jobs"]:
                break
            time.sleep(0.05)
        target.kill()

    def list_jobs(self) -> list[dict]:
        page = self.get_json("/api/v1/jobs", limit=500)
        jobs = page["jobs"]
        while page["next"]:
            jobs += (page := self.get_json(page["next"]))["jobs"]
        return [self.get_json(f"/api/v1/jobs/{job['id']}") for job in jobs]

    def is_idle(self) -> bool:
        time.sleep(1)
        return not any(self.get_json("/api/v1/jobs", state=state, limit=1)["jobs"] for state in UNFINISHED_STATES * 2)


def create_directory(directory):
    directory.mkdir()
    return directory


def get_referenced_uids(dataset, keyword: str) -> set[str]:
    studies = dataset.get(keyword, [])
    return {
        element.value
        for study in studies
        for element in study.iterall()
        if element.keyword == "ReferencedSOPInstanceUID"
    }


def assert_one_current_set(study: SimulatedStudy, stored: list, jobs: list[dict]) -> None:
    """Assert that the objects `stored` in the PACS include one current set of results, and that `jobs` agree."""
    notes, reports = ([dataset for dataset in stored if dataset.Modality == modality] for modality in ("KO", "SR"))
    rejected = {uid for note in notes for uid in get_referenced_uids(note, "CurrentRequestedProcedureEvidenceSequence")}
    replaced = {uid for report in reports for uid in get_referenced_uids(report, "PredecessorDocumentsSequence")}
    unrejected = [dataset for dataset in stored if dataset.Modality != "KO" and dataset.SOPInstanceUID not in rejected]
    current = {
        dataset.Modality: dataset for dataset in unrejected if not dataset.SeriesDescription.startswith("WITHDRAWN")
    }
    modalities = sorted(dataset.Modality for dataset in unrejected if "WITHDRAWN" not in dataset.SeriesDescription)
    assert modalities == ["OT", "PR", "SR"]
    report_uids = {report.SOPInstanceUID for report in reports}
    assert report_uids & rejected == report_uids & replaced
    assert {dataset.PatientID for dataset in unrejected} == {study.images[0].PatientID}
    assert any(
        study.pixel_summary in element.value for element in current["SR"].iterall() if element.keyword == "TextValue"
    )

    (job,) = [job for job in jobs if job["reports"]]
    (revision,) = [item for item in job["revisions"] if item["state"] == "current"]
    committed = {delivery["result_uid"] for delivery in job["deliveries"] if delivery["state"] == "committed"}
    uids = {dataset.SOPInstanceUID for dataset in current.values()}
    assert (job["state"], job["patient_id"]) == ("done", study.images[0].PatientID)
    assert uids == {result["uid"] for result in revision["results"][:3]} <= committed


def group_by(items, key) -> dict[str, list]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@pytest.mark.parametrize(
    "servers",
    [False, pytest.param(True, marks=pytest.mark.needs("postgres", "redis-server"))],
    ids=["sqlite", "servers"],
)
def test_each_acknowledged_study_has_one_current_result_set_after_faults(tmp_path, servers):
    with ExitStack() as stack, ThreadPoolExecutor(4) as senders:
        harness = FaultInjectionHarness(tmp_path, stack, servers=servers)
        studies = [
            SimulatedStudy.generate_random(index + 1, harness.rng, SEND_PATTERNS[index % len(SEND_PATTERNS)])
            for index in range(STUDY_COUNT)
        ]
        faults, previous_batch = harness.faults * max(ROUND_COUNT, 1), []
        harness.rng.shuffle(studies)
        harness.rng.shuffle(faults)
        for fault_index, (_, fault) in enumerate([*faults, (None, lambda: None)]):
            batch = studies[fault_index :: len(faults)] if fault_index < len(faults) else []
            futures = [senders.submit(send_with_retry, harness.ports, study.later_images) for study in previous_batch]
            futures += [senders.submit(study.send_initial_images, harness.ports) for study in batch]
            time.sleep(harness.rng.uniform(0.1, 1))
            fault()
            previous_batch = [future.result() for future in futures] and batch
        wait_until(harness.is_idle, timeout_seconds=900)
        stored, jobs = harness.orthanc.read_instances(stop_before_pixels=True), harness.list_jobs()

    stored_by_study = group_by(stored, lambda dataset: dataset.StudyInstanceUID)
    jobs_by_study = group_by(jobs, lambda job: job["study_uid"])
    assert stored_by_study.keys() == jobs_by_study.keys() == {study.images[0].StudyInstanceUID for study in studies}
    for study in studies:
        study_uid = study.images[0].StudyInstanceUID
        assert_one_current_set(study, stored_by_study[study_uid], jobs_by_study[study_uid])
    logs = "".join(service.log.read_text() for service in harness.services)
    assert not [
        identifier for identifier in ("PATIENT-", "Patient^", "ACCESSION-", "WRONG-", "1.2.826.") if identifier in logs
    ]
    interrupted_count = sum("The worker stopped" in (event["reason"] or "") for job in jobs for event in job["events"])
    resent_count = sum(delivery["attempts"] > 1 for job in jobs for delivery in job["deliveries"])
    print(f"\n{STUDY_COUNT} studies; faults: {dict(Counter(name for name, _ in faults))}")
    modality_counts = Counter(dataset.Modality for dataset in stored)
    print(f"{interrupted_count} attempts interrupted, {resent_count} results retried; the PACS has {modality_counts}")


def test_study_that_crashes_worker_fails_without_blocking_other_jobs(tmp_path):
    service, rng = ServiceProcess(tmp_path, quiet_seconds=1), random.Random(0)
    with service.run_server("listener", "worker", "sweeper", "web", program=PROGRAM):
        for number in (CRASH_PIXEL_VALUE, 1, 2):
            SimulatedStudy.generate_random(number, rng).send_initial_images([service.dicom_port])
        *others, crashing_job = service.wait_for_jobs()
    assert ([job["state"] for job in others], crashing_job["state"]) == (["done"] * 2, "failed")
    assert crashing_job["reason"].startswith("Gave up after 3 attempts. The worker stopped")
