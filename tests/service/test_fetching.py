"""Query/Retrieve against a PACS with scripted C-FIND and C-MOVE responses."""

from io import BytesIO

import pytest
from pydicom import Dataset, uid
from pynetdicom import AE
from pynetdicom.dimse_messages import C_FIND_RSP, C_MOVE_RSP
from pynetdicom.dimse_primitives import C_FIND
from pynetdicom.dsutils import decode, encode
from pynetdicom.service_class import QueryRetrieveServiceClass

from factories import build_mr_series
from kneemetry.clients import query_retrieve_scu

STUDY_UID = "1.2.3"
SUCCESS, WARNING, PENDING, CANCEL, ABORT = 0x0000, 0xB000, 0xFF00, 0xFE00, None


def make_dataset(**attributes) -> Dataset:
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_match(status=PENDING, **attributes):
    defaults = {"StudyInstanceUID": STUDY_UID, "AccessionNumber": "A1", "PatientID": "P1"}
    return status, {}, {key: value for key, value in (defaults | attributes).items() if value is not None}


def make_response(status, failed_uids=None, **counts):
    """Return a scripted response. A count of None is encoded with zero length."""
    elements = {f"NumberOf{name.capitalize()}Suboperations": value for name, value in counts.items()}
    return status, elements, {"FailedSOPInstanceUIDList": failed_uids} if failed_uids else {}


class ScriptedPacs:
    """Sends `images` for a C-MOVE of STUDY_UID. A response is a status, command elements and an identifier."""

    def __init__(self) -> None:
        self.images, self.harness = build_mr_series(StudyInstanceUID=STUDY_UID)[:3], None
        self.find_responses, self.move_responses = [make_match(), make_response(SUCCESS)], [make_response(SUCCESS)]
        self.unsupported_key = "PatientWeight"

    def handle_request(self, service, request, context) -> None:
        query = decode(request.Identifier, True, True)
        if isinstance(request, C_FIND):
            responses = [make_response(0xA900)] if self.unsupported_key in query else self.find_responses
        elif query.StudyInstanceUID == STUDY_UID:
            self.harness.store_images(self.images)
            responses = self.move_responses
        else:
            responses = [make_response(0xC000)]
        for status, elements, identifier in responses:
            if status is ABORT:
                service.assoc.abort()
                return
            message, primitive = (C_FIND_RSP if isinstance(request, C_FIND) else C_MOVE_RSP)(), type(request)()
            primitive.MessageIDBeingRespondedTo, primitive.Status = request.MessageID, status
            if identifier:
                primitive.Identifier = BytesIO(encode(make_dataset(**identifier), True, True))
            message.primitive_to_message(primitive)
            message.command_set.update(elements)
            del message.command_set.CommandGroupLength
            message.command_set.CommandGroupLength = len(encode(message.command_set, True, True))
            for fragment in message.encode_msg(context.context_id, 16_382):
                service.assoc.dul.send_pdu(fragment)

    def request_fetch(self, **body):
        return self.harness.http.post("/api/v1/fetches", json={"accession": "A1", **body})

    def fetch_counts(self) -> tuple[int, int]:
        response = self.request_fetch()
        assert response.status_code == 200, response.text
        (study,) = response.json()["studies"]
        return study["sent"], study["failed"]


@pytest.fixture
def pacs(make_harness, monkeypatch):
    pacs, ae = ScriptedPacs(), AE("PACS")
    monkeypatch.setattr(QueryRetrieveServiceClass, "SCP", lambda *arguments: pacs.handle_request(*arguments))
    for sop_class in (query_retrieve_scu.STUDY_ROOT_FIND, query_retrieve_scu.STUDY_ROOT_MOVE):
        ae.add_supported_context(sop_class, uid.ImplicitVRLittleEndian)
    port = ae.start_server(("127.0.0.1", 0), block=False).server_address[1]
    pacs.harness = make_harness(destination=None, fetch_from=f"PACS@127.0.0.1:{port}")
    pacs.harness.start_listener()
    yield pacs
    ae.shutdown()


STARTED = make_response(PENDING, remaining=2, completed=1, warning=0, failed=0)
STARTED_WITH_FIVE = make_response(PENDING, remaining=4, completed=1, warning=0, failed=0)
COMPLETE_MOVES = {
    "no counts": [make_response(SUCCESS)],
    "counts only while pending": [STARTED, make_response(SUCCESS)],
    "zero-length counts": [make_response(SUCCESS, completed=None, warning=None, failed=None)],
    "zero counts": [make_response(SUCCESS, completed=0, warning=0, failed=0)],
    "warning without counts": [make_response(WARNING)],
    "warning with counts only while pending": [STARTED, make_response(WARNING)],
    "warnings only": [make_response(WARNING, completed=0, warning=3, failed=0)],
    "warnings counted as failures": [make_response(WARNING, completed=0, warning=0, failed=3)],
    "other warning status": [make_response(0x0107)],
    "cancel after the last object": [STARTED, make_response(CANCEL)],
    "failure after the last object": [STARTED, make_response(0xA702)],
    "abort after the last object": [STARTED, make_response(ABORT)],
}
PARTIAL_MOVES = {
    "final counts": [make_response(WARNING, completed=3, warning=0, failed=2)],
    "only the failed count": [make_response(WARNING, failed=2)],
    "counts only while pending": [STARTED_WITH_FIVE, make_response(WARNING)],
    "only the failed UIDs": [make_response(WARNING, failed_uids=["1.8", "1.9"])],
}


@pytest.mark.slow
@pytest.mark.parametrize("responses", COMPLETE_MOVES.values(), ids=COMPLETE_MOVES)
def test_completely_received_study_is_reported_as_sent(pacs, responses):
    pacs.move_responses = responses
    assert pacs.fetch_counts() == (3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("responses", PARTIAL_MOVES.values(), ids=PARTIAL_MOVES)
def test_partial_failure_is_counted(pacs, responses):
    pacs.move_responses = responses
    assert pacs.fetch_counts() == (3, 2)


def test_partial_failure_is_detected_from_query_instance_count(pacs):
    pacs.find_responses[0], pacs.move_responses = make_match(NumberOfStudyRelatedInstances=4), [make_response(WARNING)]
    assert pacs.fetch_counts() == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("status", [CANCEL, 0xA702, ABORT])
def test_interrupted_move_reports_received_count(pacs, status):
    pacs.move_responses = [STARTED_WITH_FIVE, make_response(status)]
    response = pacs.request_fetch()
    assert (response.status_code, response.json()["detail"].endswith("arrived: 3 of 5.")) == (502, True)
    pacs.move_responses = [make_response(status, completed=3, failed=0)]
    assert pacs.request_fetch().json()["detail"].endswith("arrived: 3.")


def test_count_includes_duplicates_and_discards_but_not_previous_fetch(pacs):
    pacs.images[0].ManufacturerModelName = "kneemetry results"
    assert [pacs.fetch_counts() for _ in range(2)] == [(3, 0)] * 2
    pacs.images, pacs.move_responses = [], [make_response(WARNING)]
    assert "host and port" in pacs.request_fetch().json()["detail"]


def test_failed_study_does_not_stop_other_studies(pacs):
    pacs.find_responses.insert(0, make_match(StudyInstanceUID="1.2.4"))
    assert (pacs.request_fetch().status_code, pacs.harness.get_job()["study_uid"]) == (502, STUDY_UID)


USABLE_QUERIES = {
    "final warning": [make_match(0xFF01), make_response(WARNING)],
    "one response for each instance": [*[make_match()] * 60, make_response(SUCCESS)],
    "many loose matches": [*[make_match(AccessionNumber="A12", PatientID="P2")] * 60, make_match(), make_response(0)],
    "response without an identifier": [make_response(PENDING), make_match(), make_response(SUCCESS)],
    "padding, case and an empty count": [
        make_match(AccessionNumber=" a1\0", NumberOfStudyRelatedInstances=""),
        make_response(SUCCESS),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("responses", USABLE_QUERIES.values(), ids=USABLE_QUERIES)
def test_study_is_found_in_unusual_query_responses(pacs, responses):
    pacs.find_responses = responses
    assert pacs.fetch_counts() == (3, 0)


def test_query_is_repeated_without_optional_keys(pacs):
    pacs.unsupported_key = "NumberOfStudyRelatedInstances"
    assert pacs.fetch_counts() == (3, 0)


def test_failed_or_unverifiable_query_sends_no_move(pacs, monkeypatch):
    monkeypatch.setattr(query_retrieve_scu, "MAX_MATCHES", 4)
    for responses, detail in (
        ([make_match(AccessionNumber=None), make_response(SUCCESS)], "without AccessionNumber"),
        ([make_match(), make_response(0xA700)], "answered A700"),
        ([make_match(), make_response(ABORT)], "did not respond"),
        ([make_match()] * 4, "sent 4 C-FIND responses"),
    ):
        pacs.find_responses = responses
        response = pacs.request_fetch()
        assert (response.status_code, detail in response.json()["detail"], pacs.harness.list_jobs()) == (502, True, [])


@pytest.mark.parametrize(("patient_id", "keyword"), [("P1", "IssuerOfPatientID"), ("", "PatientName")])
def test_patients_with_equal_ids_are_distinguished(pacs, patient_id, keyword):
    matches = [
        make_match(StudyInstanceUID=f"1.2.{number}", PatientID=patient_id, **{keyword: f"X{number}"})
        for number in (3, 4)
    ]
    pacs.find_responses = [*matches, make_response(SUCCESS)]
    assert pacs.request_fetch().status_code == 409
    selection = {"patient_id_issuer": "X3"} if patient_id else {"study_uid": STUDY_UID}
    assert [retrieved["study_uid"] for retrieved in pacs.request_fetch(**selection).json()["studies"]] == [STUDY_UID]
