"""Delivery retries: which failures are retried, their schedule and order, and the connection and log rates."""

import logging
import shutil
import socket
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import hl7
import pytest
from pydicom import Dataset

import factories
import peers
from factories import build_radiograph, set_attributes
from kneemetry.clients import mllp, store_scu
from kneemetry.demo.scenario import find_free_ports
from kneemetry.measurements.records import Side
from kneemetry.services import retention
from peers import Hl7Receiver, WebhookReceiver

DAY_SECONDS = 86_400


@pytest.fixture
def make_receiver(make_harness):
    """A factory that returns a harness and the receiver that is its only destination."""
    with ExitStack() as stack:

        def create_receiver(receiver_class, **settings):
            receiver = stack.enter_context(peers.run_receiver(receiver_class))
            return make_harness(destination=None, destinations={"ris": receiver.definition}, **settings), receiver

        yield create_receiver


def send_next_attempt(harness) -> float:
    """Advance the clock to the next attempt and send. Return the delay in seconds."""
    due_times = [
        delivery["due_at"] for job in harness.list_jobs() for delivery in job["deliveries"] if delivery["due_at"]
    ]
    harness.advance_clock(seconds := (min(map(datetime.fromisoformat, due_times)) - harness.now).total_seconds())
    harness.send_due_deliveries()
    return seconds


def send_for_duration(harness, seconds: int, step_seconds: int = 1) -> None:
    for _ in range(seconds // step_seconds):
        harness.advance_clock(step_seconds)
        harness.send_due_deliveries()


def assert_retried(harness, receiver, responses, reason: str) -> None:
    """Assert that a result is delivered after `receiver` has failed once a day for a week."""
    for day in range(7):
        receiver.script = list(responses)
        if day == 0:
            harness.process_images([build_radiograph()])
        else:
            send_for_duration(harness, DAY_SECONDS, DAY_SECONDS)
        assert reason in harness.http.get("/api/v1/overview").json()["destinations"][0]["reason"]
    assert (harness.get_job()["state"], reason in harness.get_job()["reason"]) == ("sending", True)
    receiver.script = []
    send_for_duration(harness, 300, 300)
    assert (harness.get_job()["state"], harness.get_job()["reason"]) == ("done", None)


def report_both_legs(harness) -> None:
    harness.leg_analysis.create_reports = lambda study: [
        factories.build_leg_report(study[0], **harness.leg_analysis.report_fields).model_copy(update={"side": side})
        for side in Side
    ]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0x0110, 0x0117, 0x0122, 0x0124, 0x0210, 0x0213, 0xA7FF, 0xA900, 0xC000, 0x1234])
def test_every_c_store_failure_is_retried(make_harness, status):
    harness = make_harness()
    assert_retried(harness, harness.pacs, [status], f"answered {status:04X}")
    assert len({dataset.SOPInstanceUID for dataset in harness.pacs.stored}) == len(harness.pacs.stored) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "reason"),
    [
        *((code, f"({code} No order for P1)") for code in ("AR", "AE", "CR", "CE")),
        ("MSH|^~\\&\rMSA|AR||Cannot parse", "(AR Cannot parse)"),
        ("MSH|^~\\&\rMSA|AA|another", "did not acknowledge"),
        ("<html>|</html>", "did not acknowledge"),
    ],
)
def test_every_hl7_failure_is_retried(make_receiver, response, reason):
    harness, ris = make_receiver(Hl7Receiver)
    assert_retried(harness, ris, [response], reason)
    assert len(set(ris.received)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("status", [301, 307, 400, 401, 403, 404, 413, 429, 500])
def test_every_http_failure_is_retried(make_receiver, status):
    harness, webhook = make_receiver(WebhookReceiver)
    assert_retried(harness, webhook, [status], f"answered {status}")
    assert webhook.received == webhook.received[:1] * 8


def test_webhook_status_410_parks_delivery(make_receiver):
    harness, webhook = make_receiver(WebhookReceiver)
    webhook.script = [410]
    harness.process_images([build_radiograph()])
    assert (harness.get_job()["state"], harness.get_job()["deliveries"][0]["state"]) == ("failed", "parked")


def test_dismissed_result_is_not_sent_and_can_be_resent(make_receiver):
    harness, webhook = make_receiver(WebhookReceiver)
    webhook.script, admin = [410], harness.create_client("admin")
    harness.process_images([build_radiograph()])
    assert harness.get_job()["can_dismiss"]
    job = admin.post("/api/v1/jobs/1/dismiss").json()
    assert (job["outcome"], "dismissed" in job["reason"], job["can_dismiss"]) == ("not-sent", True, False)
    assert admin.post("/api/v1/jobs/1/dismiss").status_code == 409
    assert len(admin.get("/api/v1/audit?action=dismiss-deliveries").json()["entries"]) == 1
    admin.post("/api/v1/jobs/1/resend").raise_for_status()
    harness.send_due_deliveries()
    assert harness.get_job()["outcome"] == "done"


def test_parked_withdrawal_can_be_dismissed(make_receiver):
    harness, webhook = make_receiver(WebhookReceiver)
    harness.process_images([build_radiograph()])
    webhook.script, admin = [410], harness.create_client("admin")
    admin.post("/api/v1/revisions/1/reject", json={"reason": "Blurred."}).raise_for_status()
    harness.send_due_deliveries()
    assert harness.get_job()["state"] == "failed"
    job = admin.post("/api/v1/jobs/1/dismiss").json()
    assert (job["outcome"], job["deliveries"][-1]["state"]) == ("rejected", "cancelled")
    assert admin.get("/api/v1/overview").json()["destinations"][0]["health"] == "working"


def test_refusal_with_control_characters_is_recorded(make_receiver, database_url):
    harness, ris = make_receiver(Hl7Receiver, database_url=database_url)
    ris.script = ["MSH|^~\\&\rMSA|AE||Bad\0 byte"]
    harness.process_images([build_radiograph()])
    assert harness.get_job()["reason"].endswith("(AE Bad byte)")


def test_error_comment_of_pacs_is_shown_but_not_logged(make_harness, caplog):
    harness, response = make_harness(), Dataset()
    response.Status, response.ErrorComment = 0x0110, "No order for P1"
    harness.pacs.script = [response]
    harness.process_images([build_radiograph()])
    assert harness.get_job()["reason"].endswith("(No order for P1)")
    assert ("0110" in caplog.text, "P1" in caplog.text) == (True, False)


@pytest.mark.parametrize("receiver_class", [Hl7Receiver, WebhookReceiver])
def test_name_resolution_failure_is_shown_and_retried(make_receiver, monkeypatch, receiver_class):
    def fail_lookup(*_arguments, **_options):
        raise socket.gaierror(socket.EAI_NONAME, "host name not known")

    harness, receiver = make_receiver(receiver_class)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", fail_lookup)
        harness.process_images([build_radiograph()])
    assert "host name" in harness.get_job()["reason"]
    send_next_attempt(harness)
    assert (harness.get_job()["state"], len(receiver.received)) == ("done", 1)


@pytest.mark.slow
def test_refusal_is_retried_for_two_weeks_with_its_files_kept_and_is_then_parked(make_receiver, caplog):
    harness, ris = make_receiver(Hl7Receiver, keep_images_days=1, keep_records_days=1)
    ris.script = ["AR"] * 400
    caplog.set_level(logging.INFO, "kneemetry.workers.send_task")
    harness.process_images([build_radiograph()])
    assert [send_next_attempt(harness) for _ in range(20)] == [2, 4, 8, 16, 32, 64, 128, 256] + [300] * 11 + [3600]
    assert len(caplog.records) == 4  # The first attempt, and its reason once an hour.
    send_for_duration(harness, 14 * DAY_SECONDS - 7200, 3600)
    retention.apply_retention(harness.context)
    assert (harness.get_job()["state"], len(harness.list_files())) == ("sending", 4)
    send_next_attempt(harness)
    retention.apply_retention(harness.context)
    assert (harness.get_job()["state"], harness.get_job()["deliveries"][0]["state"], len(harness.list_files())) == (
        "failed",
        "parked",
        4,
    )
    ris.script = []
    harness.http.post("/api/v1/jobs/1/retry")
    harness.process_images([])
    assert (harness.get_job()["state"], len(set(ris.received))) == ("done", 1)


@pytest.mark.slow
def test_unreachable_destination_gets_few_connections_and_log_lines_for_many_jobs(make_harness, monkeypatch, caplog):
    harness = make_harness(destination=f"PACS@127.0.0.1:{find_free_ports(1)[0]}")
    calls, associate = [], store_scu.open_association
    monkeypatch.setattr(
        store_scu, "open_association", lambda *arguments: calls.append(harness.now) or associate(*arguments)
    )
    for _ in range(8):
        harness.receive_images([build_radiograph()])
        harness.measure_due_jobs()
        send_for_duration(harness, 5)
    send_for_duration(harness, 80)
    assert len(calls) <= 8  # After 1, 2, 4, 8, 16, 30 and 30 seconds.
    assert len([record for record in caplog.records if record.name.startswith("kneemetry")]) == 1
    assert all("cannot be reached" in job["reason"] for job in harness.list_jobs())


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_delays_every_job(make_receiver, as_date):
    harness, webhook = make_receiver(WebhookReceiver)
    harness.receive_images([build_radiograph(), build_radiograph()])
    harness.measure_due_jobs()
    webhook.script = [429]
    webhook.retry_after = (
        format_datetime(datetime.now(UTC) + timedelta(seconds=1800), usegmt=True) if as_date else "1800"
    )
    harness.send_due_deliveries()
    send_for_duration(harness, 1500, 100)
    assert (len(webhook.received), ["429" in job["reason"] for job in harness.list_jobs()]) == (1, [True, True])
    send_for_duration(harness, 400, 100)
    assert [job["state"] for job in harness.list_jobs()] == ["done", "done"]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0xA700, 0x0110, None])
def test_patient_whose_results_always_fail_delays_no_other(make_harness, status):
    harness = make_harness()
    harness.pacs.script = [status] * (3 if status == 0x0110 else 1)
    harness.receive_images([build_radiograph(PatientID="P1"), build_radiograph(PatientID="P2")])
    harness.measure_due_jobs()
    harness.send_due_deliveries()
    assert [job["state"] for job in harness.list_jobs()] == ["sending", "done"]


@pytest.mark.slow
def test_messages_that_time_out_cannot_starve_another_patients(make_receiver, monkeypatch):
    def time_out(connection, message):
        if "STUCK" not in message:
            return exchange(connection, message)
        harness.now += timedelta(seconds=20)
        raise TimeoutError

    (harness, ris), exchange = make_receiver(Hl7Receiver), mllp._exchange_message
    monkeypatch.setattr(mllp, "_exchange_message", time_out)
    harness.process_images([build_radiograph(PatientID=f"STUCK{index}") for index in range(3)])
    for _ in range(8):
        send_next_attempt(harness)
    harness.receive_images([build_radiograph(PatientID="P2")])
    harness.measure_due_jobs()
    harness.send_due_deliveries()
    assert harness.get_job(patient_id="P2")["state"] == "sending"
    send_for_duration(harness, 90, 10)
    assert [hl7.parse(message)["PID.3"] for message in ris.received] == ["P2"]


def test_refused_report_does_not_block_other_leg(make_receiver):
    harness, ris = make_receiver(Hl7Receiver)
    report_both_legs(harness)
    ris.script = ["AE"]
    harness.process_images([build_radiograph()])
    assert [delivery["state"] for delivery in harness.get_job()["deliveries"]] == ["pending", "sent"]


def test_object_that_aborts_association_does_not_block_other_objects(make_harness):
    harness = make_harness()
    harness.pacs.script = [None] * 5 + [0, 0, None]
    harness.process_images([build_radiograph()])
    for _ in range(5):
        send_next_attempt(harness)
    assert [delivery["state"] for delivery in harness.get_job()["deliveries"]] == ["pending", "sent", "sent"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "failure_count", "expected_deliveries"),
    [(None, 7, ["sent", "sent"]), (None, 10, ["cancelled", "sent"]), ("AR", 7, ["cancelled", "sent"])],
)
def test_revision_never_arrives_after_its_successor(make_receiver, response, failure_count, expected_deliveries):
    harness, ris = make_receiver(Hl7Receiver)
    ris.script = [response] * failure_count
    harness.process_images([image := build_radiograph()])
    harness.leg_analysis.report_fields = {"side_assumed": True}
    harness.process_images([set_attributes(image, PatientOrientation=None)])
    while harness.get_job()["state"] == "sending":
        send_next_attempt(harness)
    is_successor = [message != ris.received[0] for message in ris.received]
    assert (is_successor, is_successor[-1]) == (sorted(is_successor), True)
    assert [delivery["state"] for delivery in harness.get_job()["deliveries"]] == expected_deliveries


@pytest.mark.parametrize(("response", "expected_patients"), [(None, ["P1", "P1", "P2"]), ("AR", ["P1", "P2"])])
def test_wrong_patients_result_is_withdrawn_if_it_may_have_arrived(make_receiver, response, expected_patients):
    harness, ris = make_receiver(Hl7Receiver)
    ris.script = [response]
    harness.process_images([image := build_radiograph()])
    harness.process_images([set_attributes(image, PatientID="P2")])
    assert [hl7.parse(message)["PID.3"] for message in ris.received] == expected_patients


def test_refused_withdrawal_is_delivered_before_corrected_result(make_receiver):
    harness, ris = make_receiver(Hl7Receiver)
    harness.process_images([image := build_radiograph()])
    ris.script = ["AR"] * 7
    harness.process_images([set_attributes(image, PatientID="P2")])
    send_for_duration(harness, 7 * DAY_SECONDS, DAY_SECONDS)
    messages = map(hl7.parse, ris.received[8:])
    assert [(message["PID.3"], message["OBR.3"]) for message in messages] == [("P1", "1"), ("P2", "2")]


@pytest.mark.slow
def test_always_refused_withdrawal_does_not_block_corrected_result_or_its_successor(make_receiver, monkeypatch):
    def exchange_message(connection, message):
        ris.script = ["AR"] if hl7.parse(message)["PID.3"] == "P1" else []
        return original(connection, message)

    (harness, ris), original = make_receiver(Hl7Receiver), mllp._exchange_message
    harness.process_images([image := build_radiograph()])
    with monkeypatch.context() as patch:
        patch.setattr(mllp, "_exchange_message", exchange_message)
        harness.process_images([set_attributes(image, PatientID="P2")])
        send_for_duration(harness, 12 * 300, 300)
        harness.leg_analysis.report_fields = {"side_assumed": True}
        harness.process_images([set_attributes(image, PatientOrientation=None)])
    patient_ids = [hl7.parse(message)["PID.3"] for message in ris.received]
    assert (patient_ids.index("P2"), patient_ids.count("P2")) == (12, 2)
    job = harness.get_job(patient_id="P2")
    assert (job["outcome"], "has not been withdrawn" in job["reason"]) == ("delayed", True)
    ris.script = []
    send_next_attempt(harness)
    assert (harness.get_job(patient_id="P2")["outcome"], ris.received[-1]) == ("done", ris.received[1])


def test_delivery_that_release_0_4_0_parked_stays_parked_until_retry_and_is_then_retried(make_harness, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("released") / "0.4.0-sqlite.tar.xz", tmp_path)
    harness = make_harness()
    harness.advance_clock(DAY_SECONDS)
    harness.process_images([])
    job = harness.get_job(accession="PARKED")
    assert (job["state"], job["deliveries"][0]["state"]) == ("failed", "parked")
    harness.pacs.script = [0xA900] * 6
    harness.http.post(f"/api/v1/jobs/{job['id']}/retry").raise_for_status()
    harness.process_images([])
    send_for_duration(harness, 6 * 3600, 3600)
    assert harness.get_job(accession="PARKED")["state"] == "done"
