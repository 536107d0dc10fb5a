"""C-STORE: durability, access control and presentation context negotiation."""

import errno
import os
import socket
import stat
from contextlib import ExitStack

import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pynetdicom import _config, build_context
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.sop_class import PatientRootQueryRetrieveInformationModelFind
from pynetdicom.status import code_to_category

from factories import build_mr_series, build_radiograph, save_datasets, set_attributes
from kneemetry.config.addresses import Sender
from kneemetry.scp import access_control
from peers import wait_until
from pynetdicom_overrides import skip_responses

DX = uid.DigitalXRayImageStorageForPresentation
PRIVATE_SYNTAX = "1.2.840.113619.5.2"


@pytest.fixture
def harness(make_harness):
    harness = make_harness(destination=None)
    harness.start_listener()
    return harness


def test_release_enqueues_job_for_complete_series(harness):
    assert harness.store_images(build_mr_series()) == [0] * 12
    assert wait_until(lambda: harness.enqueued_job_ids) == [harness.get_job(state="queued")["id"]]
    assert harness.get_job()["series"][0]["calling_ae"] == "SCANNER"


def test_success_is_sent_after_fsync_with_owner_only_permissions(harness, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    association = harness.open_association()
    assert association.send_c_store(build_radiograph()).Status == 0
    (file,) = harness.list_files()
    assert {file.stat().st_ino, file.parent.stat().st_ino, file.parent.parent.stat().st_ino} <= set(synced)
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    assert harness.get_job()["state"] == "receiving"
    association.release()


@pytest.mark.parametrize(
    "image", [build_radiograph(), build_radiograph(SeriesInstanceUID="")], ids=["valid", "malformed"]
)
def test_image_is_not_acknowledged_if_fsync_fails(harness, monkeypatch, image):
    """The fsync runs in another thread. Linux reports the error only once, so a second fsync would succeed."""
    failed = []

    def fail_once(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and not failed:
            failed.append(descriptor)
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_once)
    assert harness.store_images([image]) == [0xA700]
    assert harness.list_jobs() == harness.list_files() == []
    assert list(harness.context.file_store.incoming_directory.iterdir()) == []


def test_failed_write_returns_retryable_status(harness, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert harness.store_images([build_radiograph()]) == [0xA700]
    assert harness.list_jobs() == []


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_file_paths_contain_no_uid(harness):
    assert harness.store_images([build_radiograph(StudyInstanceUID="../../out", SeriesInstanceUID="a/b")]) == [0]
    (file,) = harness.list_files()
    assert all(part.isalnum() for part in (file.stem, file.parent.name, file.parent.parent.name))


def test_malformed_file_is_recorded_without_affecting_study(harness, study, tmp_path, monkeypatch):
    (malformed,) = save_datasets([build_radiograph(**study)], tmp_path / "broken")
    content = malformed.read_bytes()
    malformed.write_bytes(content[: content.index(b"\x20\x00\x0e\x00UI")])
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)
    assert harness.store_images([malformed, build_radiograph(**study)]) == [0xB007, 0]
    wait_until(lambda: harness.enqueued_job_ids)
    (discard,) = harness.http.get("/api/v1/discards").json()["discards"]
    assert "no SeriesInstanceUID" in discard["reason"]
    assert harness.get_job()["skipped"] == [{"source": discard["uid"], "reason": discard["reason"]}]
    assert len(harness.list_files()) == 2


def test_unsupported_objects_are_acknowledged_with_skip_reason(harness, study):
    scan = build_radiograph(SOPClassUID=uid.CTImageStorage, Modality="CT", **study)
    text = set_attributes(
        build_radiograph(SOPClassUID=uid.BasicTextSRStorage, **study), Rows=None, Columns=None, PixelData=None
    )
    assert harness.store_images([scan, text]) == [0, 0]
    job = wait_until(lambda: harness.list_jobs(state="skipped"))[0]
    assert [item["reason"] for item in job["skipped"]] == [
        "No analysis measures CT images.",
        "Not an image: Basic Text SR Storage.",
    ]


def test_port_probes_and_idle_connections_do_not_count_as_associations(harness):
    address = "127.0.0.1", harness.settings.dicom_port
    with ExitStack() as stack:
        for _ in range(70):
            socket.create_connection(address).close()
            stack.enter_context(socket.create_connection(address))
        assert harness.store_images([build_radiograph()]) == [0]


def test_abort_during_transfer_leaves_no_partial_file(harness, monkeypatch):
    encode_message = C_STORE_RQ.encode_msg
    monkeypatch.setattr(C_STORE_RQ, "encode_msg", lambda *arguments: list(encode_message(*arguments))[:-1])
    association = harness.open_association()
    skip_responses(association)
    association.send_c_store(build_radiograph())
    wait_until(lambda: list(harness.context.file_store.incoming_directory.iterdir()))
    association.abort()
    wait_until(lambda: not list(harness.context.file_store.incoming_directory.iterdir()))
    assert harness.list_jobs() == []


def test_check_associations_keeps_slow_series_open(harness):
    association = harness.open_association()
    association.send_c_store(build_radiograph())
    for _ in range(3):
        harness.advance_clock(20)
        harness.listener.check_associations()
    assert harness.get_job()["state"] == "receiving"
    association.release()


def test_only_listed_senders_are_accepted(make_harness):
    harness = make_harness(destination=None, allowed_senders="SCANNER@localhost,ELSEWHERE@192.0.2.1")
    harness.start_listener()
    assert [harness.open_association(title).is_rejected for title in ("UNLISTED", "ELSEWHERE")] == [True, True]
    assert harness.store_images([build_radiograph()]) == [0]


@pytest.mark.parametrize(
    ("senders", "host", "allowed"),
    [
        ([], "127.0.0.1", True),
        ([], "192.0.2.1", False),
        (["A@192.0.2.0/24"], "192.0.2.7", True),
        (["A@192.0.2.0/24"], "::ffff:192.0.2.7", True),
        (["A@192.0.2.0/24"], "127.0.0.1", False),
        (["A@192.0.2.1", "B@192.0.2.2"], "192.0.2.2", False),
    ],
)
def test_allow_list_matches_ae_title_and_address(senders, host, allowed):
    assert access_control.is_allowed([Sender.model_validate(sender) for sender in senders], "A", host) is allowed


def test_negotiation_prefers_decodable_lossless_syntax(harness):
    offers = [
        build_context(DX, [uid.JPEGBaseline8Bit, uid.MPEG2MPML, uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian]),
        build_context(DX, [uid.JPEGBaseline8Bit]),
        build_context(DX, [uid.MPEG2MPML]),
        build_context(PatientRootQueryRetrieveInformationModelFind),
    ]
    association = harness.open_association(contexts=offers)
    accepted = [context.transfer_syntax[0] for context in association.accepted_contexts]
    association.release()
    assert accepted == [uid.JPEGLosslessSV1, uid.JPEGBaseline8Bit, uid.MPEG2MPML]


def test_undecodable_syntax_is_rejected_only_if_another_is_proposed(harness):
    offers = [(DX, PRIVATE_SYNTAX), (DX, uid.ImplicitVRLittleEndian), (uid.CTImageStorage, PRIVATE_SYNTAX)]
    association = harness.open_association(contexts=[build_context(*offer) for offer in offers])
    accepted = [(context.abstract_syntax, context.transfer_syntax[0]) for context in association.accepted_contexts]
    association.release()
    assert accepted == offers[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sop_class", "syntax", "attributes"),
    [
        ("1.3.12.2.1107.5.9.1", uid.ExplicitVRLittleEndian, {}),
        ("1.3.46.670589.11.0.0.12.2", uid.ImplicitVRLittleEndian, {"Modality": "MR"}),
        ("1.2.840.10008.5.1.4.1.1.9", uid.ExplicitVRLittleEndian, {}),
        (uid.ColorPaletteStorage, uid.ExplicitVRLittleEndian, {"StudyInstanceUID": None, "SeriesInstanceUID": None}),
        (uid.VideoEndoscopicImageStorage, uid.MPEG4HP41, {"Modality": "ES"}),
    ],
    ids=["Siemens", "Philips", "retired", "non-patient", "video"],
)
def test_unmeasured_object_is_accepted_with_its_study(harness, study, sop_class, syntax, attributes):
    other = set_attributes(build_radiograph(SOPClassUID=sop_class, **study), **attributes)
    other.file_meta.TransferSyntaxUID = syntax
    if syntax.is_compressed:
        other.PixelData = encapsulate([b"video "])
    else:
        set_attributes(other, Rows=None, Columns=None, PixelData=None)
    contexts = [build_context(sop_class, syntax), build_context(DX, uid.ExplicitVRLittleEndian)]
    first, second = harness.store_images([other, build_radiograph(**study)], contexts=contexts)
    assert (code_to_category(first) in ("Success", "Warning"), second) == (True, 0)
    assert wait_until(lambda: harness.enqueued_job_ids) == [harness.get_job(state="queued")["id"]]
    assert harness.get_job()["skipped"] or harness.http.get("/api/v1/discards").json()["discards"]
