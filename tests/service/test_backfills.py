"""Back-fills and scheduled catch-ups from a real Orthanc."""

from contextlib import ExitStack
from datetime import timedelta

import pytest
from pydicom import uid
from sqlalchemy import text

import peers
from factories import build_mr_series, build_radiograph, build_texture
from kneemetry.db.base import OrmBase
from kneemetry.demo.scenario import find_free_ports
from kneemetry.services import retention, retrieval
from kneemetry.workers.backfill_task import BackfillWorker

pytestmark = pytest.mark.needs("Orthanc")

PROTOCOLS = ["c-move", "c-get", "dicomweb"]
MARCH = {"start_date": "2024-03-01", "end_date": "2024-03-02"}
TODAY = "20250101"


class Site:
    """A harness that fetches from Orthanc, and sends results to the harness's PACS."""

    def __init__(self, harness, orthanc, orthanc_stack) -> None:
        self.harness, self.orthanc, self.orthanc_stack = harness, orthanc, orthanc_stack
        self.admin, self.worker = (
            harness.create_client("admin"),
            BackfillWorker(harness.context, harness.analyses, bool),
        )
        harness.now += timedelta(hours=12)

    def start_backfill(self, **fields) -> dict:
        return self.admin.post("/api/v1/backfills", json=MARCH | fields).raise_for_status().json()

    def get_latest(self) -> dict:
        latest = self.admin.get("/api/v1/backfills").json()["backfills"][0]
        return self.admin.get(f"/api/v1/backfills/{latest['id']}").json()

    def get_counts(self) -> dict:
        return {state: count for state, count in self.get_latest()["study_counts"].items() if count}

    def run_steps(self, count: int, seconds: float = 2, *, measure: bool = True) -> None:
        for _ in range(count):
            self.worker.run_due_steps()
            peers.wait_until(lambda: not self.harness.listener._associations)
            self.harness.advance_clock(seconds)
            if measure:
                self.harness.measure_due_jobs()
                self.harness.send_due_deliveries()

    def run_to_end(self, seconds: float = 2) -> dict:
        for _ in range(60):
            self.run_steps(1, seconds)
            if self.get_latest()["state"] == "done":
                return self.get_counts()
        raise AssertionError(self.get_latest())

    def run_catch_up(self) -> dict:
        self.harness.advance_clock(60 * self.harness.settings.catch_up_minutes)
        return self.run_to_end()

    def list_accessions(self) -> list[str]:
        return sorted(job["accession"] for job in self.harness.list_jobs())


@pytest.fixture
def make_site(make_harness, tmp_path):
    def create_site(protocol="dicomweb", orthanc_settings=None, **settings):
        (port,) = find_free_ports(1)
        orthanc = peers.Orthanc(tmp_path, port, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN], **orthanc_settings or {})
        stack.enter_context(orthanc.run_server())
        harness = make_harness(
            dicom_port=port, **orthanc.get_fetch_settings(protocol), **{"backfill_reserve_gb": 0} | settings
        )
        harness.start_listener()
        return Site(harness, orthanc, stack)

    with ExitStack() as stack:
        yield create_site


def dump_tables(harness) -> str:
    with harness.context.database.begin_read() as session:
        tables = [session.execute(text(f"SELECT * FROM {name}")).all() for name in OrmBase.metadata.tables]
    return repr([[tuple(row) for row in table] for table in tables])


def build_film(accession, **attributes):
    return build_radiograph(**{"AccessionNumber": accession, "PatientID": accession} | attributes)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_only_acceptable_series_in_range_are_fetched_and_not_sent(make_site, protocol):
    site, knee = make_site(protocol), build_mr_series(AccessionNumber="KNEE", StudyDate="20240302")
    same_study = {"AccessionNumber": "KNEE", "StudyDate": "20240302", "StudyInstanceUID": knee[0].StudyInstanceUID}
    compressed = build_film("LEG")
    compressed.compress(uid.RLELossless)
    site.orthanc.upload_images(
        [
            *knee,
            compressed,
            build_mr_series(BodyPartExamined="BRAIN", **same_study)[0],
            build_radiograph(Modality="US", **same_study),
            build_film("LONG-SPINE", BodyPartExamined="SPINE"),
            build_film("CHEST", BodyPartExamined="CHEST"),
            build_film("CT", Modality="CT"),
            build_film("EARLY", StudyDate="20240229"),
            build_film("LATE", StudyDate="20240303"),
        ]
    )
    site.start_backfill()
    assert site.run_to_end() == {"fetched": 3, "unsuitable": 1}
    assert site.list_accessions() == ["KNEE", "LEG", "LONG-SPINE"]
    assert [len(job["series"]) for job in site.harness.list_jobs()] == [1, 1, 1]
    assert {(job["state"], "back-fill" in job["reason"]) for job in site.harness.list_jobs()} == {("done", True)}
    assert (site.harness.knee_analysis.analysed_patient_ids, site.harness.pacs.stored) == ([["P1"] * 12], [])
    site.start_backfill(send_results=True)
    assert (site.run_to_end(), site.harness.pacs.stored) == ({"known": 3, "unsuitable": 1}, [])
    fetched = site.admin.post("/api/v1/fetches", json={"accession": "LATE"}).json()
    assert ([study["sent"] for study in fetched["studies"]], len(fetched["jobs"])) == ([1], 1)


def test_filters_and_sending_on_request(make_site, database_url):
    site = make_site(database_url=database_url)
    films = [build_film("A", StudyDescription="XR Long Leg"), build_film("B", StudyDescription="XR Knee")]
    site.orthanc.upload_images([*films, *build_mr_series(StudyDescription="long leg")])
    request = {"modalities": ["dx"], "descriptions": ["LONG LEG"], "send_results": True}
    assert site.start_backfill(**request)["id"] == site.start_backfill(**request)["id"]
    assert site.run_to_end() == {"fetched": 1}
    assert [report.AccessionNumber for report in site.harness.pacs.list_reports()] == ["A"]
    actions = [entry["action"] for entry in site.admin.get("/api/v1/audit").json()["entries"]]
    assert (actions.count("start-backfill"), actions.count("fetch-study")) == (1, 1)


@pytest.mark.parametrize("protocol", ["c-move", "dicomweb"])
def test_limit_of_matches_misses_no_study_or_is_reported(make_site, protocol):
    site = make_site(protocol, {"LimitFindResults": 3})
    times = ["000000", "08", "0800", "080001.5", "080002", "101500", "101501", "150000", "235959.9", "235958"]
    chests = [build_film("A", BodyPartExamined="CHEST", StudyTime=time) for time in times]
    simultaneous = [build_film("A", BodyPartExamined="CHEST", StudyDate="20240302") for _ in range(5)]
    simultaneous += [build_film("A", Modality="CT", StudyDate="20240302", StudyTime=time) for time in ("07", "23")]
    site.orthanc.upload_images([*simultaneous[-2:], *chests, *simultaneous[:-2]])
    site.start_backfill(end_date="2024-03-01")
    assert (site.run_to_end(), site.get_latest()["incomplete_dates"]) == ({"unsuitable": 10}, [])
    site.start_backfill(start_date="2024-03-02")
    site.run_to_end()
    assert site.get_latest()["incomplete_dates"] == ["2024-03-02"]


def test_rate_and_in_flight_limits_and_priority_of_live_jobs(make_site, database_url):
    site = make_site(database_url=database_url, backfill_studies_per_minute=6)
    harness = site.harness
    site.orthanc.upload_images(map(build_film, "ABCD"))
    site.start_backfill(end_date="2024-03-01")
    site.run_steps(4, seconds=5, measure=False)
    assert site.get_counts() == {"measuring": 1, "pending": 3}
    site.run_steps(5, seconds=10, measure=False)
    assert site.get_counts() == {"measuring": 2, "pending": 2}
    harness.receive_images([build_film("LIVE")])
    harness.measure_due_jobs()
    assert harness.leg_analysis.analysed_patient_ids == [["LIVE"]]
    assert site.run_to_end(10) == {"fetched": 4}


def test_pause_resume_cancel_and_low_disk(make_site, monkeypatch):
    site = make_site(backfill_reserve_gb=0.001)
    site.orthanc.upload_images(map(build_film, "ABCD"))
    url = f"/api/v1/backfills/{site.start_backfill(end_date='2024-03-01')['id']}"
    site.run_steps(2)
    assert [site.admin.post(f"{url}/pause").json()["state"] for _ in range(2)] == ["paused"] * 2
    site.run_steps(3)
    assert site.get_counts() == {"fetched": 1, "pending": 3}
    site.admin.post(f"{url}/resume").raise_for_status()
    with monkeypatch.context() as patch:
        patch.setattr(site.harness.context.file_store, "get_free_bytes", lambda: 1.0005e9)
        site.run_steps(3)
        assert site.harness.context.file_store.has_free_space()
        assert (site.get_counts()["pending"], "The disk has less" in site.get_latest()["reason"]) == (3, True)
    site.run_steps(1)
    assert site.get_latest()["reason"] is None
    site.admin.post(f"{url}/cancel").raise_for_status()
    site.run_steps(3)
    assert (site.get_counts(), len(site.list_accessions())) == ({"fetched": 2, "cancelled": 2}, 2)
    assert [site.admin.post(f"{url}/{action}").status_code for action in ("pause", "resume", "cancel")] == [
        409,
        409,
        200,
    ]


def test_erased_expired_and_live_studies_are_not_fetched(make_site, database_url):
    site = make_site(database_url=database_url, keep_images_days=1)
    harness, (erased, expired, live) = site.harness, map(build_film, ("ERASED", "EXPIRED", "LIVE"))
    late_films = [build_film(film.AccessionNumber, StudyInstanceUID=film.StudyInstanceUID) for film in (expired, live)]
    site.orthanc.upload_images([erased, expired, live, *late_films])
    harness.process_images([erased, expired])
    harness.advance_clock(2 * 86_400)
    retention.apply_retention(harness.context)
    harness.process_images([live])
    site.start_backfill()
    site.run_steps(2)
    site.admin.post(f"/api/v1/jobs/{harness.get_job(accession='ERASED')['id']}/erase").raise_for_status()
    assert site.run_to_end() == {"removed": 2, "known": 1}
    site.start_backfill(send_results=True)
    assert site.run_to_end() == {"removed": 2, "fetched": 1}
    assert erased.StudyInstanceUID not in dump_tables(harness)


@pytest.mark.parametrize("protocol", ["c-move", "dicomweb"])
def test_catch_up_fetches_and_sends_missed_studies_and_late_series(make_site, protocol):
    site = make_site(protocol, catch_up_minutes=30)
    missed, routed = build_film("MISSED", StudyDate=TODAY), build_film("ROUTED", StudyDate=TODAY)
    site.orthanc.upload_images([missed, routed, build_film("OLD", StudyDate="20241228")])
    site.harness.process_images([routed])
    assert [site.run_catch_up() for _ in range(3)] == [{}, {"fetched": 1, "known": 1}, {}]
    assert [report.AccessionNumber for report in site.harness.pacs.list_reports()] == ["ROUTED", "MISSED"]
    site.orthanc.upload_images([build_film("ROUTED", StudyDate=TODAY, StudyInstanceUID=routed.StudyInstanceUID)])
    assert [site.run_catch_up() for _ in range(2)] == [{}, {"fetched": 1}]
    assert len(site.harness.get_job(accession="ROUTED")["series"]) == 2
    site.orthanc.upload_images([build_film("OUTAGE", StudyDate="20250102")])
    site.harness.advance_clock(9 * 86_400)
    assert (site.run_catch_up(), site.list_accessions()) == ({"fetched": 1}, ["MISSED", "OUTAGE", "ROUTED"])
    assert len(site.admin.get("/api/v1/backfills").json()["backfills"]) == 3  # Empty catch-ups are deleted.


@pytest.mark.parametrize("protocol", ["c-move", "dicomweb"])
def test_outage_of_pacs_fails_no_study(make_site, protocol):
    site = make_site(protocol)
    site.orthanc.upload_images(map(build_film, "AB"))
    site.start_backfill()
    site.run_steps(2)
    site.orthanc_stack.close()
    site.run_steps(8, seconds=300)
    assert (site.get_counts(), "cannot be reached" in site.get_latest()["reason"]) == ({"pending": 2}, True)
    with site.orthanc.run_server():
        assert site.run_to_end(300) == {"fetched": 2}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_oversized_object_fails_only_its_study_which_can_be_retried(make_site, protocol):
    site = make_site(protocol, largest_object_mb=1)
    large = build_radiograph(build_texture(1500, 500), AccessionNumber="LARGE")
    site.orthanc.upload_images([large, build_film("SMALL")])
    backfill_id = site.start_backfill()["id"]
    assert (site.run_to_end(60), site.list_accessions()) == ({"fetched": 1, "failed": 1}, ["SMALL"])
    assert [failure["study_uid"] for failure in site.get_latest()["failures"]] == [large.StudyInstanceUID]
    assert list(site.harness.context.file_store.incoming_directory.iterdir()) == []
    site.admin.post(f"/api/v1/backfills/{backfill_id}/resume").raise_for_status()
    assert site.get_counts() == {"fetched": 1, "pending": 1}
    site.harness.process_images([build_film("LARGE", StudyInstanceUID=large.StudyInstanceUID)])
    assert [report.AccessionNumber for report in site.harness.pacs.list_reports()] == ["LARGE"]


def test_retention_removes_uids_of_failed_study(make_site, database_url):
    site = make_site(database_url=database_url, largest_object_mb=1, keep_records_days=1)
    site.orthanc.upload_images([large := build_radiograph(build_texture(1500, 500))])
    site.start_backfill()
    site.run_to_end(60)
    for expected_state in ("failed", "removed"):
        retention.apply_retention(site.harness.context)
        assert site.get_counts() == {expected_state: 1}
        site.harness.advance_clock(86_400)
    assert not any(uid in dump_tables(site.harness) for uid in (large.StudyInstanceUID, large.SeriesInstanceUID))


def test_interrupted_study_is_not_measured_until_all_series_have_arrived(make_site, database_url, monkeypatch):
    site = make_site(database_url=database_url)
    harness, retrieve_target, targets = site.harness, retrieval.retrieve_target, []
    site.orthanc.upload_images([build_film("A", StudyInstanceUID="1.2.3") for _ in range(2)])

    def exit_at_second_series(*arguments):
        targets.append(arguments[-1].series_uid)
        if len(targets) == 2:
            raise SystemExit
        return retrieve_target(*arguments)

    monkeypatch.setattr(retrieval, "retrieve_target", exit_at_second_series)
    site.start_backfill()
    with pytest.raises(SystemExit):
        site.run_steps(3)
    site.run_steps(3)
    assert (site.get_counts(), harness.leg_analysis.analysed_patient_ids) == ({"retrieving": 1}, [])
    assert site.run_to_end(10) == {"fetched": 1}
    assert (harness.leg_analysis.analysed_patient_ids, targets[1:]) == ([["A", "A"]], [targets[1]] * 2)
