"""HL7 and webhook deliveries, verified with independent libraries."""

import logging
import ssl
from contextlib import ExitStack

import hl7
import pytest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message
from sqlalchemy import select

import peers
from factories import build_mr_series, build_radiograph, set_attributes
from kneemetry.db.base import OrmBase
from kneemetry.demo.scenario import find_free_ports
from kneemetry.runtime import diagnostics
from peers import Hl7Receiver, WebhookReceiver

LANDMARK_ERROR_FIELDS = {"landmark_errors": {"v2": "The shaft is hidden."}}


@pytest.fixture
def webhook_receiver():
    with peers.run_receiver(WebhookReceiver) as server:
        yield server


@pytest.fixture
def make_messaging_harness(make_harness, ris, webhook_receiver):
    names = {"hl7": {"receiving_application": "RIS"}}
    destinations = {"ris": ris.definition | names, "hook": webhook_receiver.definition}
    return lambda **settings: make_harness(destination=None, destinations=destinations, **settings)


def parse_messages(ris):
    for text in ris.received:
        assert parse_message(text, VALIDATION_LEVEL.STRICT).validate()
    return [hl7.parse(text) for text in ris.received]


def get_observation(message, key):
    """Return the value, unit, range, flag and status of the OBX segment for the measurement `key`."""
    (segment,) = [candidate for candidate in message.segments("OBX") if str(candidate[3]).startswith(f"{key}^")]
    return tuple(str(segment[number]).partition("^")[0] for number in (5, 6, 7, 8, 11))


def submit_review(harness, client, action, **body):
    revision = harness.list_jobs()[-1]["revisions"][-1]
    if shift := body.pop("shift", 0):
        point = revision["report"]["landmarks"]["v1"]
        body["landmarks"] = {"v1": point | {"x": point["x"] + shift}}
    return client.post(f"/api/v1/revisions/{revision['id']}/{action}", json=body).raise_for_status().json()


def test_result_approval_correction_and_withdrawal_each_send_message(
    make_messaging_harness, ris, webhook_receiver, database_url
):
    harness = make_messaging_harness(database_url=database_url, organisation="Clinic")
    harness.leg_analysis.report_fields = LANDMARK_ERROR_FIELDS
    reviewer = harness.create_client("reviewer", full_name="Zoë & Co")
    harness.process_images([build_radiograph(IssuerOfPatientID="H1")])
    for action, body in (("approve", {}), ("approve", {"shift": 10}), ("reject", {"reason": "Flexed."})):
        submit_review(harness, reviewer, action, **body)
        harness.send_due_deliveries()
    messages = parse_messages(ris)
    corrected = webhook_receiver.received[2]["data"]["report"]["measurements"]["HKA"]["value"]
    assert [message["OBR.25"] for message in messages] == ["P", "F", "C", "C"]
    assert [get_observation(message, "HKA") for message in messages] == [
        ("-6.1", "deg", "-3-3", "L", "P"),
        ("-6.1", "deg", "-3-3", "L", "F"),
        (str(corrected), "deg", "-3-3", "L", "C"),
        ("", "", "", "", "W"),
    ]
    assert (corrected != -6.1, get_observation(messages[0], "AMA")[-1]) == (True, "X")
    assert {
        (message["MSH.5"], message["PID.3"], message["PID.3.1.4"], message["PID.7"], message["OBR.2"], message["OBR.3"])
        for message in messages
    } == {("RIS", "P1", "H1", "19800101", "A1", "1")}
    assert (messages[1]["OBR.32.1.1.2"], ris.received[0].isascii()) == ("Zoë & Co", True)
    assert "Flexed." in ris.received[3]
    assert [(event["type"], event["data"]["status"]) for event in webhook_receiver.received] == [
        ("report.issued", "preliminary"),
        ("report.revised", "final"),
        ("report.revised", "corrected"),
        ("report.withdrawn", "withdrawn"),
    ]
    assert webhook_receiver.received[3]["data"]["report"]["measurements"] == {}
    assert {delivery["state"] for delivery in harness.get_job()["deliveries"]} == {"sent"}

    harness.create_client("admin").post("/api/v1/jobs/1/erase").raise_for_status()
    with harness.context.database.begin_read() as session:
        assert "Test" not in repr([session.execute(select(table)).all() for table in OrmBase.metadata.sorted_tables])


def test_hl7_delimiters_in_attributes_are_escaped(make_messaging_harness, ris):
    harness, attributes = make_messaging_harness(), {"PatientID": "1|2~3&4\\H\\5", "AccessionNumber": "A^B\rOBX|9"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pydicom.config.settings.reading_validation_mode", 0)
        harness.process_images(
            build_mr_series(PatientName="Łoś|X^Zoë^^Dr^Jr=山田", SpecificCharacterSet="ISO_IR 192", **attributes)
        )
    (message,) = parse_messages(ris)
    assert (message["PID.3"], message["OBR.2"]) == (attributes["PatientID"], "A^B OBX|9")
    assert [message[f"PID.5.1.{number}"] for number in (1, 2, 4, 5)] == ["Łoś|X", "Zoë", "Jr", "Dr"]


def test_patient_correction_sends_withdrawal_before_new_result(make_messaging_harness, ris, webhook_receiver):
    harness = make_messaging_harness()
    harness.process_images([image := build_radiograph()])
    harness.process_images([set_attributes(image, PatientID="P2", AccessionNumber="A2")])
    sent = [
        (message["PID.3"], message["OBR.2"], message["OBR.3"], get_observation(message, "HKA")[-1])
        for message in parse_messages(ris)
    ]
    assert sent == [("P1", "A1", "1", "P"), ("P1", "A1", "1", "W"), ("P2", "A2", "2", "P")]
    assert "P2" not in ris.received[1]
    assert [(event["type"][7:], event["data"]["order"]["patient_id"]) for event in webhook_receiver.received] == [
        ("issued", "P1"),
        ("withdrawn", "P1"),
        ("issued", "P2"),
    ]


def test_result_is_withdrawn_when_image_moves_to_another_study(make_messaging_harness, ris, webhook_receiver):
    harness = make_messaging_harness()
    harness.process_images([image := build_radiograph()])
    harness.process_images([set_attributes(image, PatientID="P2", AccessionNumber="A2", StudyInstanceUID="1.2.9")])
    statuses = [
        (message["PID.3"], message["OBR.2"], get_observation(message, "HKA")[-1]) for message in parse_messages(ris)
    ]
    assert sorted(statuses) == [("P1", "A1", "P"), ("P1", "A1", "W"), ("P2", "A2", "P")]
    events = sorted((event["data"]["order"]["patient_id"], event["type"][7:]) for event in webhook_receiver.received)
    assert events == [("P1", "issued"), ("P1", "withdrawn"), ("P2", "issued")]


def test_superseded_pending_withdrawal_is_still_sent(make_messaging_harness, ris):
    harness, (*early, late, last) = make_messaging_harness(), build_mr_series()
    harness.process_images(early)
    for harness.knee_analysis.skip_reason, image in (("The sides disagree.", late), (None, last)):
        harness.receive_images([image])
        harness.advance_clock(15)
        harness.measure_due_jobs()
    harness.send_due_deliveries()
    assert [get_observation(message, "SA")[-1] for message in parse_messages(ris)] == ["P", "W", "P"]


def test_retries_are_identical_and_rejection_text_is_not_logged(make_messaging_harness, ris, webhook_receiver, caplog):
    harness = make_messaging_harness()
    ris.script = [None, "MSH|^~\\&\rMSA|AA|another", "AR", "AE", "AE", "AE", "AE"]
    webhook_receiver.script = [503] * 5 + [307]
    caplog.set_level(logging.INFO, "kneemetry")
    harness.process_images([build_radiograph()])
    for _ in range(6):
        harness.advance_clock(300)
        harness.send_due_deliveries()
    job = harness.get_job()
    assert (len(ris.received), len(set(ris.received))) == (7, 1)
    assert webhook_receiver.received == webhook_receiver.received[:1] * 7
    assert (job["state"], [delivery["state"] for delivery in job["deliveries"]]) == ("sending", ["pending", "sent"])
    assert ("AE No order for P1" in job["reason"], "refused" in caplog.text, "P1" in caplog.text) == (True, True, False)
    assert "hush" not in repr(job) + caplog.text
    harness.http.post("/api/v1/jobs/1/retry")
    harness.process_images([])
    assert (harness.get_job()["state"], len(set(ris.received))) == ("done", 1)


def test_webhook_secret_is_required_retained_and_never_returned(make_harness, webhook_receiver):
    harness = make_harness(destination=None)
    admin, without_secret = harness.create_client("admin"), {"address": webhook_receiver.definition["address"]}
    responses = [
        admin.put("/api/v1/destinations/hook", json=definition)
        for definition in (without_secret, webhook_receiver.definition, without_secret)
    ]
    assert [response.status_code for response in responses] == [422, 200, 200]
    echo_result = admin.post("/api/v1/destinations/hook/echo").json()
    assert (echo_result["answered"], webhook_receiver.received[0]["type"]) == (True, "ping")
    responses += map(admin.get, ["/api/v1/destinations", "/api/v1/audit"])
    assert not any("abcd" in response.text for response in responses)
    for invalid in (
        without_secret | {"secret": "short"},
        without_secret | {"commitment": True},
        without_secret | {"tls": {}},
        {"address": "mllp://127.0.0.1"},
        {"address": "mllp://127.0.0.1:99999"},
        {"address": "ftp://127.0.0.1/"},
        {"address": "http://user:password@127.0.0.1/"},
        {"address": "A@127.0.0.1:1", "hl7": {}},
    ):
        assert admin.put("/api/v1/destinations/hook", json=invalid).status_code == 422, invalid


@pytest.mark.parametrize("handler_class", [Hl7Receiver, WebhookReceiver])
def test_receiver_certificate_is_verified(make_harness, tmp_path, handler_class):
    trusted_ca, untrusted_ca = peers.CertificateAuthority(tmp_path), peers.CertificateAuthority(tmp_path, "other")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*trusted_ca.issue_certificate("ris"))
    with ExitStack() as stack:
        definition = stack.enter_context(peers.run_receiver(handler_class, context)).definition
        for authority, level in ((trusted_ca, "ok"), (untrusted_ca, "problem")):
            destinations = {"ris": definition | {"tls": {"trusted": authority.pem}}}
            settings = make_harness(destination=None, destinations=destinations).settings
            assert diagnostics._check_destinations(settings)[0] == level


def test_doctor_reports_unreachable_receiver_and_non_dicom_source(make_harness):
    unreachable = {"ris": {"address": f"mllp://127.0.0.1:{find_free_ports(1)[0]}"}}
    settings = make_harness(destination=None, destinations=unreachable, fetch_from="ris").settings
    assert diagnostics._check_destinations(settings)[1].endswith("cannot be reached. Check destination ris.")
    assert diagnostics._check_fetch_source(settings)[0] == "problem"
