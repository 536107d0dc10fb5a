"""Tests of deploy/compose/route.lua in a real Orthanc, with a scripted storage SCP instead of kneemetry."""

import io
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydicom import Dataset
from pynetdicom import AE, StoragePresentationContexts, evt

import factories
import peers
from factories import build_mr_series, build_radiograph
from kneemetry.demo.scenario import find_free_ports
from kneemetry.imaging import read_studies
from kneemetry.reports import encode
from peers import wait_until

pytestmark = pytest.mark.needs("Orthanc")

COMPOSE = Path(__file__).parents[2] / "deploy/compose"
TIMEOUT_SECONDS = 120


class ScriptedStorageScp:
    def __init__(self) -> None:
        (self.port,) = find_free_ports(1)
        self.refused_uids, self.stored_uids, self.associations = set(), [], set()

    def on_store(self, event) -> int:
        if (uid := event.request.AffectedSOPInstanceUID) in self.refused_uids:
            return 0xA700
        self.stored_uids.append(uid)
        self.associations.add(event.assoc)
        return 0

    @contextmanager
    def listen(self):
        ae = AE("KNEEMETRY")
        ae.supported_contexts = StoragePresentationContexts
        ae.start_server(("127.0.0.1", self.port), block=False, evt_handlers=[(evt.EVT_C_STORE, self.on_store)])
        try:
            yield
        finally:
            ae.shutdown()

    def wait_for_images(self, images) -> None:
        wait_until(lambda: get_uids(images) <= set(self.stored_uids), TIMEOUT_SECONDS)


def get_uids(images) -> set[str]:
    return {dataset.SOPInstanceUID for dataset in images}


def upload_images(orthanc, images: list[Dataset]) -> list[dict]:
    responses = []
    for image in images:
        image.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        responses.append(orthanc.http.post("/instances", content=buffer.getvalue()).raise_for_status().json())
    return responses


def read_queue(orthanc) -> list[str]:
    path = orthanc.directory / "orthanc/kneemetry-queue"
    return path.read_text().split() if path.exists() else []


def wait_for_failure(orthanc) -> None:
    wait_until(lambda: (orthanc.directory / "orthanc.log").read_text().count("connecting to AET"), TIMEOUT_SECONDS)


@pytest.fixture
def scp():
    return ScriptedStorageScp()


@pytest.fixture
def orthanc(tmp_path, scp):
    period = json.loads((COMPOSE / "orthanc.json").read_text())["LuaHeartBeatPeriod"]
    return peers.Orthanc(tmp_path, scp.port, LuaScripts=[str(COMPOSE / "route.lua")], LuaHeartBeatPeriod=period)


def test_series_received_during_outage_is_sent_later_on_one_association(orthanc, scp):
    images = build_mr_series()
    with orthanc.run_server():
        upload_images(orthanc, images)
        wait_for_failure(orthanc)
        with scp.listen():
            scp.wait_for_images(images)
            wait_until(lambda: not read_queue(orthanc))
    assert (len(scp.stored_uids), len(scp.associations)) == (len(images), 1)


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_queue_persists_across_orthanc_restart_and_drops_deleted_series(orthanc, scp, stop_method):
    radiograph_image = build_radiograph()
    with orthanc.run_server() as process:
        deleted, _ = upload_images(orthanc, [build_radiograph(), radiograph_image])
        wait_for_failure(orthanc)
        orthanc.http.delete(f"/studies/{deleted['ParentStudy']}").raise_for_status()
        getattr(process, stop_method)()
        process.wait()
    (orthanc.directory / "orthanc.log").unlink()
    with orthanc.run_server():
        wait_for_failure(orthanc)
        with scp.listen():
            scp.wait_for_images([radiograph_image])
            wait_until(lambda: not read_queue(orthanc))
    assert set(scp.stored_uids) == get_uids([radiograph_image])


def test_refused_instance_is_retried_and_does_not_block_other_instances(orthanc, scp):
    refused_radiograph = build_radiograph()
    radiograph_image = build_radiograph()
    first, refused_slice, last = build_mr_series()[:3]
    scp.refused_uids = get_uids([refused_radiograph, refused_slice])
    with orthanc.run_server(), scp.listen():
        upload_images(orthanc, [refused_radiograph, first, refused_slice, last, radiograph_image])
        scp.wait_for_images([radiograph_image, first, last])
        assert scp.refused_uids.isdisjoint(scp.stored_uids)
        scp.refused_uids = set()
        scp.wait_for_images([refused_radiograph, refused_slice])


def test_kneemetry_results_are_not_routed_back(orthanc, scp, tmp_path):
    radiograph_image = build_radiograph()
    (study,), _ = read_studies(factories.save_datasets([radiograph_image], tmp_path / "radiograph"))
    results = list(encode(factories.build_leg_report(study.series[0]), study.series))
    with orthanc.run_server(), scp.listen():
        upload_images(orthanc, [*results, radiograph_image])
        scp.wait_for_images([radiograph_image])
        wait_until(lambda: not read_queue(orthanc))
    assert {dataset.Modality for dataset in results} == {"SR", "PR", "OT"}
    assert scp.stored_uids == [radiograph_image.SOPInstanceUID]
