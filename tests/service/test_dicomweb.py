"""DICOMweb as a destination and as a source, against Orthanc and against a server with scripted responses."""

import io
import json
import logging
import ssl
from http.server import BaseHTTPRequestHandler

import pytest
from pydantic import ValidationError

import peers
from factories import build_dataset, build_radiograph
from kneemetry.config.endpoints import Destination
from kneemetry.repositories import endpoints
from kneemetry.runtime import diagnostics

TOKEN = "pacs-t0ken.secret"
SR_CLASS = "1.2.840.10008.5.1.4.1.1.88.22"


class DicomwebServer(BaseHTTPRequestHandler):
    """Responds with the (status, body, headers) in the server's `script`, and then with an empty status 200."""

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append((self.path, self.headers.get("Authorization")))
        status, body, headers = self.server.script.pop(0) if self.server.script else (200, b"", {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_) -> None:
        pass


def build_definition(server, scheme="http", **options) -> dict:
    return {"address": f"dicomweb+{scheme}://127.0.0.1:{server.server_address[1]}/web/", "secret": TOKEN} | options


def build_report(status, sequence, **attributes):
    item = build_dataset(ReferencedSOPClassUID=SR_CLASS, **attributes)
    return status, build_dataset(**{sequence: [item]}).to_json().encode(), {}


def script_retrieval(server, image, response) -> None:
    match = build_dataset(StudyInstanceUID=image.StudyInstanceUID, AccessionNumber="A1").to_json_dict()
    malformed = {"00100030": {"vr": "DA", "Value": 5}}
    server.script[:] = [(200, json.dumps([match | malformed]).encode(), {}), (204, b"", {}), response]


def encode_part(image) -> bytes:
    image.save_as(content := io.BytesIO(), enforce_file_format=True)
    return peers.encode_dicom_part(content.getvalue())


@pytest.fixture
def server():
    with peers.run_receiver(DicomwebServer) as running:
        yield running


@pytest.fixture
def harness(make_harness, server):
    return make_harness(destination=None, destinations={"default": build_definition(server, outputs=["sr"])})


@pytest.mark.needs("Orthanc")
def test_orthanc_stores_results_and_rejection_note_after_outage(make_harness, tmp_path):
    orthanc = peers.Orthanc(tmp_path, Plugins=[peers.Orthanc.DICOMWEB_PLUGIN])
    harness = make_harness(
        destination=None, destinations={"default": {"address": orthanc.dicomweb_address, "rejection_notes": True}}
    )
    admin, image = harness.create_client("admin"), build_radiograph()
    harness.process_images([image])
    assert "cannot be reached" in harness.get_job()["reason"]
    with orthanc.run_server():
        assert admin.post("/api/v1/destinations/default/echo").json() == {"answered": True, "reason": None}
        assert "QIDO-RS" in diagnostics._check_fetch_source(harness.settings)[1]
        harness.advance_clock(60)
        harness.send_due_deliveries()
        assert (harness.get_job()["state"], len(orthanc.read_instances())) == ("done", 3)
        image.PatientID = "P2"
        harness.process_images([image])
        modalities = [instance.Modality for instance in orthanc.read_instances()]
    assert (modalities.count("KO"), modalities.count("SR"), harness.get_job(patient_id="P2")["state"]) == (1, 2, "done")


STORE_RESPONSES = {
    "warning": (build_report(202, "ReferencedSOPSequence", WarningReason=0xB000), "sent", "B000"),
    "duplicate": (build_report(409, "FailedSOPSequence", FailureReason=0x0111), "sent", "0111"),
    "failure with status 200": (build_report(200, "FailedSOPSequence", FailureReason=0x0122), "pending", "0122"),
    "failure with a warning code": (build_report(409, "FailedSOPSequence", FailureReason=0xB007), "pending", "B007"),
    "other failure": (build_report(202, "OtherFailuresSequence", FailureReason=0xA700), "pending", "A700"),
    "sign-in page": ((200, b"<html>Sign in</html>", {}), "pending", "did not list the instance"),
    "202 without a report": ((202, b"", {}), "pending", "did not list the instance"),
    "refused token": ((401, f"Invalid token {TOKEN}".encode(), {}), "pending", "Check the bearer token"),
    "busy": ((503, b"", {"Retry-After": "30"}), "pending", "503"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("response", "state", "reason"), STORE_RESPONSES.values(), ids=STORE_RESPONSES)
def test_store_response_determines_delivery_state(harness, server, response, state, reason):
    server.script.append(response)
    harness.process_images([build_radiograph()])
    (delivery,) = harness.get_job()["deliveries"]
    assert (delivery["state"], reason in delivery["reason"], TOKEN in delivery["reason"]) == (state, True, False)
    harness.advance_clock(60)
    harness.send_due_deliveries()
    assert harness.get_job()["state"] == "done"
    assert server.received == [("/web/studies", f"Bearer {TOKEN}")] * (1 if state == "sent" else 2)


def test_redirect_is_not_followed(harness, server):
    with peers.run_receiver(DicomwebServer) as other:
        server.script += [(307, b"", {"Location": f"http://127.0.0.1:{other.server_address[1]}/web/studies"})] * 2
        harness.process_images([build_radiograph()])
        response = harness.http.post("/api/v1/fetches", json={"accession": "A1"})
    assert all("Redirects are not followed" in text for text in (harness.get_job()["reason"], response.text))
    assert (len(server.received), other.received) == (2, [])


def test_stored_token_is_hidden_and_kept_only_for_same_origin(make_harness, server, caplog):
    caplog.set_level(logging.DEBUG)
    harness, definition = make_harness(destination=None), build_definition(server)
    admin, address = harness.create_client("admin"), definition["address"]
    texts = [admin.put("/api/v1/destinations/default", json=definition).text]
    harness.process_images([build_radiograph()])
    paths = (
        "api/v1/destinations",
        "api/v1/audit",
        "api/v1/overview",
        "api/v1/jobs/1",
        "admin/destinations",
        "admin/backfills",
    )
    texts += [admin.get(f"/{path}").raise_for_status().text for path in paths]
    texts.append(admin.put("/api/v1/destinations/default", json=definition | {"secret": f"Bearer {TOKEN}"}).text)
    assert "token alone" in texts[-1]
    assert (server.received[0][1], [text for text in (*texts, caplog.text) if TOKEN in text]) == (f"Bearer {TOKEN}", [])
    for changes, is_kept in (
        ({"address": f"{address}v2"}, True),
        ({"address": address.replace("127.0.0.1", "localhost")}, False),
        ({"address": address, "secret": ""}, False),
    ):
        for body in (definition, changes):
            admin.put("/api/v1/destinations/default", json=body).raise_for_status()
        assert bool(endpoints.get_destination(harness.context.database, harness.settings, "default").secret) is is_kept


@pytest.mark.slow
def test_server_certificate_is_verified(make_harness, tmp_path):
    authority, context = peers.CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue_certificate("pacs"))
    with peers.run_receiver(DicomwebServer, context) as server:
        trusting = build_definition(server, "https", tls={"trusted": authority.pem})
        harness = make_harness(destination=None, destinations={"a": trusting, "b": build_definition(server, "https")})
        harness.process_images([build_radiograph()])
    assert (len(server.received), "CERTIFICATE_VERIFY_FAILED" in harness.get_job()["reason"]) == (3, True)


@pytest.mark.parametrize(
    "definition",
    [
        {"address": "dicomweb+https://user:password@pacs/web"},
        {"address": "dicomweb+https://pacs/web?key=1"},
        {"address": "dicomweb+mllp://pacs:1"},
        {"address": "dicomweb+https://pacs/web", "commitment": True},
        {"address": "dicomweb+http://pacs/web", "tls": {}},
        {"address": "dicomweb+https://pacs/web", "secret": "a\nb"},
    ],
)
def test_invalid_definition_is_refused(definition):
    with pytest.raises(ValidationError):
        Destination.model_validate(definition)


def test_truncated_retrieval_keeps_only_complete_objects(harness, server):
    first, second = (build_radiograph(StudyInstanceUID="1.2.3") for _ in range(2))
    script_retrieval(
        server, first, (200, encode_part(first) + encode_part(second)[:-5_000], peers.DICOM_MULTIPART_HEADERS)
    )
    response = harness.http.post("/api/v1/fetches", json={"accession": "A1"})
    assert (response.status_code, "truncated" in response.text, len(harness.list_files())) == (502, True, 1)
    assert (harness.get_job()["state"], list(harness.context.file_store.incoming_directory.iterdir())) == (
        "receiving",
        [],
    )
    assert {authorization for _, authorization in server.received} == {f"Bearer {TOKEN}"}


@pytest.mark.parametrize(("status", "extra_part"), [(206, b""), (200, b"--b\r\n\r\nNot DICOM.\r\n")])
def test_partial_retrieval_is_counted(harness, server, status, extra_part):
    image = build_radiograph()
    script_retrieval(
        server, image, (status, encode_part(image) + extra_part + b"--b--\r\n", peers.DICOM_MULTIPART_HEADERS)
    )
    (study,) = harness.http.post("/api/v1/fetches", json={"accession": "A1"}).json()["studies"]
    assert (study["sent"], study["failed"]) == (1, 1)
