"""Association handling with nonconformant requests, timeouts and resource limits."""

import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from pydicom import uid
from pynetdicom import PYNETDICOM_IMPLEMENTATION_VERSION, build_context
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AssociationSocket

from factories import build_mr_series, build_radiograph, build_texture
from kneemetry.adapters.pynetdicom_internals import get_tcp_socket
from kneemetry.clients import commitment_scu
from kneemetry.db import file_store
from kneemetry.repositories import heartbeats, series_completion
from kneemetry.runtime import diagnostics
from kneemetry.scp import dimse_provider, server
from peers import wait_until
from pynetdicom_overrides import force_context, reduce_polling


@pytest.fixture
def start_listener(make_harness):
    def start_harness(**settings):
        harness = make_harness(**{"destination": None} | settings)
        harness.start_listener()
        return harness

    return start_harness


def open_connection(harness) -> socket.socket:
    return socket.create_connection(("127.0.0.1", harness.settings.dicom_port), timeout=30)


def is_closed_by_peer(connection: socket.socket) -> bool:
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def list_incoming_files(harness) -> list:
    return list(harness.context.file_store.incoming_directory.iterdir())


def test_incomplete_requests_do_not_count_as_associations(start_listener):
    harness = start_listener(most_associations=1)
    with ExitStack() as stack:
        stalled = [stack.enter_context(open_connection(harness)) for _ in range(server.MAX_PENDING_CONNECTIONS + 20)]
        for connection in stalled:
            with suppress(ConnectionError):
                connection.sendall(b"\x01\0\0\0\1\0half")
        wait_until(lambda: len(select.select(stalled, [], [], 0)[0]) >= 20)
        assert harness.store_images([build_radiograph()]) == [0]


@pytest.mark.parametrize(
    "initial_pdu",
    [b"GET / HTTP/1.1\r\n\r\n", b"\x01\0\xff\xff\xff\xff", b"\x01\0\0\0\0\4junk", b"\x16\x03\x01\0\5hello"],
    ids=["HTTP", "4 GB", "malformed", "TLS"],
)
def test_invalid_initial_pdu_closes_connection_immediately(start_listener, initial_pdu):
    harness = start_listener(most_associations=1)
    with open_connection(harness) as connection:
        connection.sendall(initial_pdu)
        assert is_closed_by_peer(connection)
    # pynetdicom's own timeout for a valid request is 30 seconds.
    wait_until(lambda: not harness.listener._ae.active_associations, timeout_seconds=25)
    assert harness.store_images([build_radiograph()]) == [0]


@pytest.mark.slow
def test_idle_association_is_polled_at_maximum_interval(start_listener, monkeypatch):
    harness, polls = start_listener(), []
    association = harness.open_association()
    wait_until(lambda: harness.listener._ae.active_associations[0].dul.socket.poll_timeout == 0.25)
    monkeypatch.setattr(server.BufferedAssociationSocket, "poll_timeout", property(lambda _: polls.append(1) or 0.25))
    started_at = time.monotonic()
    wait_until(lambda: len(polls) >= 6)
    assert len(polls) <= 2 * (4 * (time.monotonic() - started_at) + 1)  # Two threads poll; load lowers the count.
    assert association.send_c_store(build_radiograph()).Status == 0


def test_idle_association_is_aborted_and_its_series_measured(start_listener):
    harness = start_listener()
    association = harness.open_association()
    association.send_c_store(build_radiograph())
    harness.listener._ae.active_associations[0].network_timeout = 0.01
    wait_until(lambda: association.is_aborted)
    wait_until(lambda: harness.advance_clock(harness.settings.quiet_seconds) or harness.list_jobs(state="queued"))


@pytest.mark.slow
@pytest.mark.parametrize("timeout_seconds", [None, 1], ids=["default", "short"])
def test_only_the_association_timeout_limits_a_pause(start_listener, monkeypatch, timeout_seconds):
    """The pause is within a PDU and longer than the request timeout."""
    monkeypatch.setattr(server, "_REQUEST_TIMEOUT_SECONDS", 2)
    harness = start_listener(**{"association_timeout_seconds": timeout_seconds} if timeout_seconds else {})
    association, send = harness.open_association(), AssociationSocket.send

    def send_with_pause(connection, data):
        if len(data) > 100_000:
            send(connection, data[:50])
            time.sleep(3)
            data = data[50:]
        send(connection, data)

    (accepted,) = harness.listener._ae.active_associations
    assert accepted.network_timeout == (timeout_seconds or 900)
    assert get_tcp_socket(accepted).getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    monkeypatch.setattr(AssociationSocket, "send", send_with_pause)
    assert association.send_c_store(build_radiograph()).get("Status") == (None if timeout_seconds else 0)


@pytest.mark.slow
def test_data_pdus_restart_idle_timer(start_listener):
    association = start_listener(association_timeout_seconds=4).open_association()
    image, deadline = build_radiograph(build_texture(8, 8)), time.monotonic() + 5
    while time.monotonic() < deadline:
        assert association.send_c_store(image).Status == 0
        time.sleep(0.1)


def replace_in_request(monkeypatch, *replacements):
    encode = A_ASSOCIATE_RQ.encode

    def encode_with_replacements(pdu):
        data = encode(pdu)
        for old, new in replacements:
            assert old in data
            data = data.replace(old, new.ljust(len(old), b"\0"))
        return data

    monkeypatch.setattr(A_ASSOCIATE_RQ, "encode", encode_with_replacements)


CALLING, CALLED, VERSION = b"SCANNER".ljust(16), b"ANY-SCP".ljust(16), PYNETDICOM_IMPLEMENTATION_VERSION.encode()


@pytest.mark.parametrize(
    "replacements",
    [
        [(CALLING, b"SCANNER"), (CALLED, b"KNEEMETRY")],
        [(CALLING, b" SCANNER\0\xcd\xcdold")],
        [(CALLED, b"")],
        [(CALLED, b"GEN\xd6U\\1")],
        [(VERSION, b"V1")],
    ],
    ids=["NUL padding", "C string", "blank called title", "invalid called title", "version name"],
)
def test_nonconformant_text_fields_are_accepted(start_listener, monkeypatch, replacements):
    harness = start_listener(allowed_senders="SCANNER@127.0.0.1")
    replace_in_request(monkeypatch, *replacements)
    assert harness.store_images([build_radiograph()]) == [0]
    assert harness.get_job()["series"][0]["calling_ae"] == "SCANNER"


def test_invalid_calling_ae_title_is_rejected_and_logged(start_listener, monkeypatch, caplog):
    harness = start_listener(allowed_senders="SCANNER@127.0.0.1")
    replace_in_request(monkeypatch, (CALLING, b"SCANNER\xd6"))
    assert harness.open_association().is_rejected
    assert "Refused 'SCANNER?' at 127.0.0.1" in caplog.text


@pytest.mark.parametrize("pdu", [b"\x01\0\xff\xff\xff\xff", b"\x01\0\0\0\0\4junk"], ids=["4 GB", "malformed"])
def test_malformed_association_request_is_logged(start_listener, caplog, pdu):
    with open_connection(start_listener()) as connection:
        connection.sendall(pdu)
        wait_until(lambda: "Aborted 127.0.0.1: its association request is" in caplog.text)


def test_stored_senders_are_enforced_when_the_settings_list_none(start_listener):
    harness = start_listener()
    admin, sender = harness.create_client("admin"), {"sender": "MR1@127.0.0.1"}
    assert harness.store_images([build_radiograph()]) == [0]
    admin.post("/api/v1/senders", json=sender).raise_for_status()
    assert harness.open_association().is_rejected
    assert harness.store_images([build_radiograph()], "MR1") == [0]
    assert diagnostics._check_senders(harness.settings)[1].endswith("accepts images from MR1@127.0.0.1.")
    admin.delete("/api/v1/senders", params=sender).raise_for_status()
    assert harness.store_images([build_radiograph()]) == [0]


def test_oversized_pdu_aborts_association(start_listener):
    association = start_listener().open_association()
    get_tcp_socket(association).sendall(struct.pack(">BxL", 4, 2**32 - 1))
    wait_until(lambda: association.is_aborted)


@pytest.mark.parametrize("control_header", [b"\x01", b"\x00"], ids=["command", "data set"])
def test_oversized_message_aborts_association(start_listener, control_header):
    association = start_listener().open_association()
    for _ in range(dimse_provider.MAX_MESSAGE_BYTES // 100_000 + 1):
        fragment = P_DATA()
        fragment.presentation_data_value_list = [[1, control_header + bytes(100_000)]]
        association.dul.send_pdu(fragment)
    wait_until(lambda: association.is_aborted)


def test_oversized_object_is_refused_and_next_is_stored(start_listener):
    harness = start_listener(largest_object_mb=1)
    association = harness.open_association()
    response = association.send_c_store(build_radiograph(build_texture(1000, 1000)))
    assert (response.Status, response.ErrorComment) == (0xC001, "The object is larger than the limit of 1 MB.")
    assert list_incoming_files(harness) == harness.list_files() == []
    assert association.send_c_store(build_radiograph()).Status == 0
    assert harness.http.get("/api/v1/discards").json()["discards"][0]["reason"] == response.ErrorComment


def test_low_disk_space_refuses_images_but_jobs_continue(start_listener, monkeypatch):
    harness, (*first_images, last) = start_listener(), build_mr_series()
    heartbeats.send_heartbeat(harness.context.database, harness.context.metrics, "listener", 1)
    association = harness.open_association()
    assert {association.send_c_store(image).Status for image in first_images} == {0}
    monkeypatch.setattr(file_store.shutil, "disk_usage", lambda _: SimpleNamespace(free=900_000_000))
    assert (association.send_c_store(last).Status, list_incoming_files(harness)) == (0xA700, [])
    assert harness.http.get("/healthz").json()["detail"] == "The disk is nearly full, so images are refused."
    association.release()
    wait_until(lambda: not harness.listener._associations)
    assert (harness.enqueued_job_ids, harness.get_job()["state"]) == ([], "receiving")
    wait_until(lambda: harness.advance_clock(harness.settings.quiet_seconds) or harness.list_jobs(state="queued"))
    harness.measure_due_jobs()
    assert harness.get_job()["state"] == "done"


def test_disk_full_during_write_returns_a700(start_listener, monkeypatch):
    harness, original_write = start_listener(), file_store.PendingFile.write

    def write_to_full_disk(pending_file, data):
        if pending_file._unflushed_bytes > 200_000:
            pending_file._file.close()
            pending_file._file = open("/dev/full", "wb")  # noqa: PTH123, SIM115
        return original_write(pending_file, data)

    monkeypatch.setattr(file_store.PendingFile, "write", write_to_full_disk)
    assert harness.store_images([build_radiograph(build_texture(500, 500)), build_radiograph()]) == [0xA700, 0]
    assert (list_incoming_files(harness), len(harness.list_files())) == ([], 1)


@pytest.mark.slow
def test_association_above_limit_of_fifty_is_rejected_as_transient(start_listener):
    harness = start_listener(most_associations=50)
    context = [build_context(uid.DigitalXRayImageStorageForPresentation, uid.ExplicitVRLittleEndian)]
    harness.listener._ae.network_timeout = None
    associations = [reduce_polling(harness.open_association(contexts=context)) for _ in range(50)]
    assert harness.open_association().acceptor.primitive.result_str == "Rejected Transient"
    with ThreadPoolExecutor(50) as pool:
        statuses = pool.map(
            lambda association: association.send_c_store(build_radiograph(build_texture(8, 8))).Status, associations
        )
        assert list(statuses) == [0] * 50
        list(pool.map(lambda association: association.release(), associations))
    wait_until(lambda: len(harness.enqueued_job_ids) == 50)


def test_released_association_stops_counting_before_its_series_is_closed(start_listener, monkeypatch):
    harness, closing, resume = start_listener(most_associations=1), threading.Event(), threading.Event()
    monkeypatch.setattr(
        series_completion, "close_association", lambda *_, **__: closing.set() or (resume.wait() and [])
    )
    harness.store_images([build_radiograph()])
    wait_until(closing.is_set)
    established = harness.open_association().is_established
    resume.set()
    assert established


def test_commitment_destination_may_associate_but_not_store(start_listener):
    archive = {"address": "ARCHIVE@127.0.0.1:1", "commitment": True}
    harness = start_listener(allowed_senders="SCANNER@127.0.0.1", destinations={"archive": archive})
    image = build_radiograph()
    contexts = [
        build_context(sop_class, uid.ExplicitVRLittleEndian)
        for sop_class in (commitment_scu.SOP_CLASS, image.SOPClassUID)
    ]
    association = harness.open_association("ARCHIVE", contexts)
    (accepted,) = association.accepted_contexts
    assert accepted.abstract_syntax == commitment_scu.SOP_CLASS
    force_context(association, accepted)
    assert association.send_c_store(image).Status == 0x0124
    assert harness.list_files() == list_incoming_files(harness) == []


def test_added_sender_is_accepted_immediately(start_listener):
    harness = start_listener(allowed_senders="SCANNER@127.0.0.1")
    admin, new_sender = harness.create_client("admin"), {"sender": "NEW/1@127.0.0.0/8"}
    assert harness.open_association("NEW/1").is_rejected
    assert [admin.post("/api/v1/senders", json=new_sender).status_code for _ in range(2)] == [201, 409]
    assert harness.store_images([build_radiograph()], "NEW/1") == [0]
    assert [sender["fixed"] for sender in admin.get("/api/v1/senders").json()["senders"]] == [True, False]
    assert admin.delete("/api/v1/senders", params={"sender": "SCANNER@127.0.0.1"}).status_code == 409
    assert admin.delete("/api/v1/senders", params=new_sender).status_code == 204
    assert harness.open_association("NEW/1").is_rejected
