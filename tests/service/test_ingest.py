"""The fast paths of C-STORE ingest give the same results as pynetdicom and the general database path."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO

import pytest
from pydicom import dcmread, uid
from pynetdicom.dimse_messages import C_STORE_RQ, C_STORE_RSP
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode, encode_file_meta
from pynetdicom.pdu import P_DATA_TF
from sqlalchemy import select

from factories import CORONAL, build_mr_series, build_radiograph, build_texture, set_attributes
from kneemetry.adapters.pynetdicom_internals import get_tcp_socket
from kneemetry.db.group_commit import GroupCommit
from kneemetry.db.study_tables import Instance, Job, OpenTransfer, StoredSeries, StoredStudy
from kneemetry.repositories import instances
from kneemetry.scp.c_store_codec import StoreRequest, StoreResponse
from peers import wait_until


def build_message(message_class, **fields):
    primitive = C_STORE()
    primitive.AffectedSOPClassUID, primitive.AffectedSOPInstanceUID = uid.MRImageStorage, "1.2.3"
    for name, value in fields.items():
        setattr(primitive, name, value)
    message = message_class()
    message.primitive_to_message(primitive)
    return message


@pytest.fixture
def store_request():
    command = build_message(C_STORE_RQ, MessageID=513, Priority=2, DataSet=BytesIO(b"some")).command_set
    return StoreRequest.from_command(3, encode(command, True, True))


@pytest.mark.parametrize("max_pdu_length", [0, 16384, 40])
@pytest.mark.parametrize("response", [StoreResponse(0), StoreResponse(0xA700, "Odd")])
def test_encoded_response_equals_pynetdicom_encoding(store_request, response, max_pdu_length):
    expected = build_message(
        C_STORE_RSP, MessageIDBeingRespondedTo=513, Status=response.status, ErrorComment=response.comment
    )
    assert store_request.encode_response(response, max_pdu_length) == b"".join(
        P_DATA_TF(primitive).encode() for primitive in expected.encode_msg(3, max_pdu_length)
    )


def test_encoded_file_header_equals_pynetdicom_encoding(store_request):
    syntax = uid.ImplicitVRLittleEndian
    meta = create_file_meta(sop_class_uid=uid.MRImageStorage, sop_instance_uid="1.2.3", transfer_syntax=syntax)
    assert store_request.encode_file_header(syntax) == bytes(128) + b"DICM" + encode_file_meta(meta)


@pytest.fixture
def listening_harness(make_harness):
    harness = make_harness(destination=None)
    harness.start_listener()
    return harness


def encode_pdu(*fragments: bytes, context_id: int = 3) -> bytes:
    body = b"".join(struct.pack(">LB", len(fragment) + 1, context_id) + fragment for fragment in fragments)
    return struct.pack(">BxL", 4, len(body)) + body


def encode_store_command(image) -> bytes:
    uids = {"AffectedSOPClassUID": image.SOPClassUID, "AffectedSOPInstanceUID": image.SOPInstanceUID}
    return encode(
        build_message(C_STORE_RQ, MessageID=1, Priority=2, DataSet=BytesIO(b"x"), **uids).command_set, True, True
    )


def test_arbitrary_fragmentation_is_accepted(listening_harness):
    association, image = listening_harness.open_association(), build_radiograph(build_texture(90, 30))
    command, data = encode_store_command(image), encode(image, False, True)
    first_pdu = encode_pdu(b"\1" + command[:9])
    second_pdu = encode_pdu(b"\3" + command[9:], b"\0" + data[:101], b"\0", b"\0" + data[101:])
    get_tcp_socket(association).sendall(first_pdu + second_pdu + encode_pdu(b"\2"))
    assert association.dimse.get_msg(block=True)[1].Status == 0
    (file,) = listening_harness.list_files()
    assert dcmread(file) == image
    assert listening_harness.context.file_store.is_intact(str(file.relative_to(listening_harness.settings.data_dir)))


@pytest.mark.parametrize(
    "malformed_pdu",
    [
        encode_pdu(b"\3again"),
        encode_pdu(b"\2data", context_id=5),
        encode_pdu(b""),
        struct.pack(">BxLLB", 4, 7, 99, 3) + b"\2x",
    ],
    ids=["a command inside a data set", "another context", "an empty fragment", "longer than its PDU"],
)
def test_malformed_message_aborts_association_and_leaves_no_file(listening_harness, malformed_pdu):
    association, image = listening_harness.open_association(), build_radiograph(build_texture(90, 30))
    get_tcp_socket(association).sendall(
        encode_pdu(b"\3" + encode_store_command(image), b"\0" + encode(image, False, True)) + malformed_pdu
    )
    wait_until(lambda: association.is_aborted and not listening_harness.listener._associations)
    incoming_directory = listening_harness.context.file_store.incoming_directory
    assert list(incoming_directory.iterdir()) == listening_harness.list_files() == []


def test_concurrent_studies_are_each_stored_completely(listening_harness):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(listening_harness.store_images, [build_mr_series() for _ in range(4)])) == [[0] * 12] * 4
    wait_until(lambda: len(listening_harness.enqueued_job_ids) == 4)
    assert [job["series"][0]["images"] for job in listening_harness.list_jobs()] == [12] * 4


def read_rows(harness) -> list:
    with harness.context.database.begin_read() as session:
        tables = (model.__table__ for model in (StoredStudy, StoredSeries, Instance, OpenTransfer, Job))
        return [session.execute(select(table).order_by(table.c.id)).all() for table in tables]


def test_append_fast_path_writes_same_rows_as_general_path(make_harness, monkeypatch, study):
    axial, coronal = build_mr_series(**study), build_mr_series(orientation=CORONAL, **study)
    set_attributes(axial[0], ImageOrientationPatient=list(CORONAL))
    set_attributes(coronal[2], ImageOrientationPatient=None)
    changed = set_attributes(
        build_mr_series(**study)[5], **{key: axial[5].get(key) for key in ("SeriesInstanceUID", "SOPInstanceUID")}
    )
    other = set_attributes(axial[9], PatientID="OTHER")
    steps = [*coronal[:4], *axial[:7], axial[3], changed, 70, *axial[7:9], other, "queue", *axial[10:], *coronal[4:]]
    original_append, appended, snapshots = instances._append_to_open_series, [], []
    for append in (lambda *arguments: appended.append(original_append(*arguments)) or appended[-1], lambda *_: False):
        monkeypatch.setattr(instances, "_append_to_open_series", append)
        harness = make_harness(destination=None, database_url=f"sqlite:///{len(snapshots)}.sqlite")
        snapshots.append([])
        for step in steps:
            if step == "queue":
                with harness.context.database.lock_job(1) as (_, job):
                    job.set_state("queued", harness.now)
            else:
                harness.advance_clock(step) if step == 70 else (harness.advance_clock(1), harness.ingest_images([step]))
            snapshots[-1].append(read_rows(harness))
    assert snapshots[0] == snapshots[1]
    assert sum(appended) >= 12


def test_queued_changes_share_one_commit_and_its_failure():
    entered, resume, transactions = threading.Event(), threading.Event(), []

    @contextmanager
    def open_transaction():
        transactions.append(changes := [])
        yield changes
        entered.set()
        resume.wait()
        if len(changes) > 1:
            raise OSError

    committer = GroupCommit(open_transaction)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(committer.run_operation, lambda changes: changes.append(0) or "made")
        entered.wait()
        queued = [pool.submit(committer.run_operation, lambda changes: changes.append(1)) for _ in range(3)]
        wait_until(lambda: len(committer._pending) == 3)
        assert not first.done()
        resume.set()
    assert (first.result(), transactions) == ("made", [[0], [1, 1, 1]])
    assert all(isinstance(future.exception(), OSError) for future in queued)
