"""DICOM TLS against DCMTK, in both directions."""

import socket
import subprocess

import pytest

import peers
from factories import build_radiograph, save_datasets
from kneemetry.config.settings import SettingsError
from kneemetry.demo.scenario import find_free_ports

pytestmark = pytest.mark.needs("storescu", "storescp")


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pki")
    trusted_ca, untrusted_ca = peers.CertificateAuthority(directory), peers.CertificateAuthority(directory, "other")
    issued = {
        "service": trusted_ca.issue_certificate("service"),
        "peer": trusted_ca.issue_certificate("peer"),
        "untrusted": untrusted_ca.issue_certificate("untrusted"),
    }
    return issued | {"authority": trusted_ca.pem, "other": untrusted_ca.pem}


def build_dcmtk_options(pki, name: str) -> list:
    certificate, key = pki[name]
    return ["+tls", key, certificate, "+cf", pki["authority"]]


def test_only_sender_with_trusted_certificate_is_accepted(make_harness, pki, tmp_path, caplog):
    certificate, key = pki["service"]
    harness = make_harness(dicom_tls_certificate=certificate, dicom_tls_key=key, dicom_tls_trusted=pki["authority"])
    harness.start_listener()

    def try_store(*options) -> bool:
        command = ["storescu", "-R", *options, "127.0.0.1", str(harness.settings.dicom_port)]
        paths = save_datasets([build_radiograph()], tmp_path / "images")
        return subprocess.run([*command, *paths], timeout=120).returncode == 0

    assert not any(
        [try_store(), try_store("+tla", "+cf", pki["authority"]), try_store(*build_dcmtk_options(pki, "untrusted"))]
    )
    assert harness.list_jobs() == []
    peers.wait_until(lambda: "TLS failed (peer did not return a certificate)" in caplog.text)

    def list_refusal_reasons() -> list[str]:
        harness.listener.check_associations()
        return [refusal["reason"] for refusal in harness.http.get("/api/v1/refusals").json()["refusals"]]

    peers.wait_until(lambda: "TLS failed (peer did not return a certificate)." in list_refusal_reasons())
    with socket.create_connection(("127.0.0.1", harness.settings.dicom_port)):  # It never starts a handshake.
        assert try_store(*build_dcmtk_options(pki, "peer"))
    assert len(harness.list_jobs()) == 1


def test_error_names_unusable_certificate(make_harness, pki):
    harness = make_harness(dicom_tls_certificate=pki["service"][0], dicom_tls_key=pki["peer"][1])
    with pytest.raises(SettingsError, match=r"service\.pem with its key \(KEY_VALUES_MISMATCH\)"):
        harness.start_listener()


def test_results_are_sent_only_to_authenticated_server(make_harness, pki, tmp_path):
    (port,), (certificate, key) = find_free_ports(1), pki["service"]
    untrusted_certificate, untrusted_key = pki["untrusted"]
    valid = {"trusted": pki["authority"], "certificate": certificate, "key": key}
    tls_settings = {
        "valid": valid,
        "pinned": valid | {"trusted": pki["peer"][0]},
        "untrusted": valid | {"trusted": pki["other"]},
        "misnamed": valid | {"server_name": "elsewhere.example"},
        "untrusted-client": valid | {"certificate": untrusted_certificate, "key": untrusted_key},
        "missing": valid | {"trusted": tmp_path / "absent.pem"},
    }
    shared = {"address": f"PACS@127.0.0.1:{port}", "outputs": ["sr"]}
    harness = make_harness(
        destination=None, destinations={name: shared | {"tls": tls} for name, tls in tls_settings.items()}
    )
    command = ["storescp", "--ignore", *build_dcmtk_options(pki, "peer"), str(port)]
    with peers.run_process(command, tmp_path / "storescp.log", lambda: peers.is_port_open(port)):
        harness.process_images([build_radiograph()])
    deliveries = {delivery["destination_name"]: delivery for delivery in harness.get_job()["deliveries"]}
    assert [deliveries[name]["state"] for name in tls_settings] == ["sent"] * 2 + ["pending"] * 4
    assert "TLS with PACS@127.0.0.1" in deliveries["untrusted"]["reason"]
    assert "not valid for 'elsewhere.example'" in deliveries["misnamed"]["reason"]
    assert "absent.pem: No such file" in deliveries["missing"]["reason"]
