"""The commands of `docs/tutorial.md`, run against the service with a few radiographs and two training steps."""

import re
import shlex
from itertools import count
from pathlib import Path

import pytest
from pydicom import dcmread, uid

import normal_priority
from factories import save_datasets, set_attributes
from kneemetry.datasets import DataSet, Pseudonymizer, Split
from kneemetry.datasets.pseudonyms import assign_split
from kneemetry.demo.mock_pacs import MockPacs
from kneemetry.demo.scenario import SAMPLES_DIRECTORY
from kneemetry.inference import Manifest
from kneemetry.inference.models import SHIPPED_DIRECTORY
from peers import ServiceProcess, wait_until

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
SHIPPED_MODEL = f"long-leg {Manifest.from_directory(SHIPPED_DIRECTORY / 'long-leg').version}"


def build_radiograph(patient_id: str):
    uids = {f"{level}InstanceUID": uid.generate_uid() for level in ("Study", "Series", "SOP")}
    return set_attributes(dcmread(SAMPLES_DIRECTORY / "long-leg.dcm"), PatientID=patient_id, **uids)


@pytest.mark.needs("storescu")
def test_tutorial_runs_from_export_through_training_and_shadow_to_roll_back(tmp_path):
    blocks = iter(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL))
    pacs, patient_numbers = MockPacs(), count()

    def run_next_block(*extra_arguments: str) -> str:
        results = [service.run_command(*shlex.split(line)[1:], *extra_arguments) for line in next(blocks).splitlines()]
        assert [item.returncode for item in results] == [0] * len(results), [item.stderr for item in results]
        return results[-1].stdout

    def measure_new_patient(split: Split = Split.TEST) -> dict:
        pseudonymizer = Pseudonymizer.from_data_directory(tmp_path / "kneemetry-data")
        candidates = (build_radiograph(f"P{number}") for number in patient_numbers)
        radiograph = next(item for item in candidates if assign_split(pseudonymizer.derive_patient_id(item)) is split)
        service.run_storescu(save_datasets([radiograph], tmp_path / "images"))
        (job,) = service.wait_for_jobs(patient_id=radiograph.PatientID)
        assert (job["state"], job["attempts"]) == ("done", 1)
        return job

    def has_tuned_results() -> bool:
        return any(
            "site.1" in element.value for item in pacs.stored for element in item.iterall() if element.VR == "UT"
        )

    def approve_job(job: dict) -> None:
        for revision in job["revisions"]:
            knee = revision["report"]["landmarks"]["v4"]
            edit = {"landmarks": {"v4": knee | {"y": knee["y"] - 0.3}}}
            url = f"/api/v1/revisions/{revision['id']}/approve"
            service.http.post(url, json=edit, headers=reviewer_headers).raise_for_status()
        service.wait_for_jobs()

    with pacs.run_server() as address:
        service = ServiceProcess(tmp_path, destination=str(address), api_token_role="admin")
        with service.run_server(program=normal_priority.PROGRAM):
            service.http.post("/api/v1/users", json={"name": "ann", "role": "reviewer"}).raise_for_status()
            token = service.http.post("/api/v1/tokens", json={"user": "ann"}).json()["token"]
            reviewer_headers = {"Authorization": f"Bearer {token}"}
            worker_pid = service.get_processes()["worker"]["pid"]
            for split in (Split.TRAIN, Split.TRAIN, Split.VALIDATION, Split.TEST):
                approve_job(measure_new_patient(split))

            run_next_block()
            data_set = DataSet.read(tmp_path / "site")
            assert [len(data_set.list_cases(split)) for split in Split] == [4, 2, 2]
            assert "Leg alignment: 2 cases of 1 patients" in run_next_block()
            run_next_block("--steps", "2")
            training_patients = {case.patient for case in data_set.list_cases(Split.TRAIN, Split.VALIDATION)}
            assert set(Manifest.from_directory(tmp_path / "tuned").patients) == training_patients
            assert re.search(r"HKA +2/2", run_next_block())
            assert f"Evaluation of {SHIPPED_MODEL}" in (tmp_path / "before.html").read_text()
            assert "Evaluation of long-leg site.1" in (tmp_path / "after.html").read_text()

            run_next_block()
            approve_job(job := measure_new_patient())
            assert job["reports"][0]["model"] == SHIPPED_MODEL
            wait_until(lambda: service.http.get("/api/v1/models/long-leg/comparison").json()["runs"])
            assert re.search(r"cases +2 +2 +2\n.*MAE HKA", run_next_block(), re.DOTALL)
            assert "Evaluation of long-leg site.1" in (tmp_path / "shadow.html").read_text()
            assert not has_tuned_results()

            assert re.search(r"long-leg +site.1 +active", run_next_block())
            assert measure_new_patient()["reports"][0]["model"] == "long-leg site.1"
            assert has_tuned_results()
            run_next_block()
            assert measure_new_patient()["reports"][0]["model"] == SHIPPED_MODEL
            assert service.get_processes()["worker"]["pid"] == worker_pid
    assert next(blocks, None) is None
