"""Tests of docker/ and deploy/ without a container engine: the files are linted and their commands run directly."""

import configparser
import json
import re
import shlex
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import kubernetes_validate
import pytest
import yaml

import peers
from kneemetry.demo.scenario import SAMPLES_DIRECTORY, find_free_ports
from peers import ServiceProcess, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY, DOCKERFILE, BIN = ROOT / "deploy", ROOT / "docker/Dockerfile", Path(sys.executable).parent
CPU_IMAGE_STAGES = DOCKERFILE.read_text().partition(" AS gpu")[0]


def run_checked(*command) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def parse_instruction(name: str) -> list[str]:
    return json.loads(re.search(rf"^{name} .*?(\[.*\])$", CPU_IMAGE_STAGES, re.MULTILINE)[1])


def build_container_service(directory: Path, environment: dict[str, str]) -> ServiceProcess:
    """Return a service with the image's variables and `environment`, bound to loopback, with data in `directory`."""
    variables = dict(re.findall(r"(KNEEMETRY_\w+)=(\S+)", CPU_IMAGE_STAGES)) | environment
    settings = {name.removeprefix("KNEEMETRY_").lower(): value for name, value in variables.items()}
    return ServiceProcess(directory, **settings | {"bind": "127.0.0.1", "data_dir": directory / "data"})


def load_manifests() -> list[dict]:
    resources = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
    documents = [
        document for name in resources for document in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
    ]
    return [item for document in documents for item in document.get("items", [document])]


@pytest.mark.skipif(sys.platform != "linux", reason="hadolint is installed only on Linux")
def test_dockerfile_passes_hadolint_and_uses_non_root_user():
    run_checked(BIN / "hadolint", DOCKERFILE)
    assert re.findall(r"^USER (\d+)", DOCKERFILE.read_text(), re.MULTILINE) == ["10001"]


def test_compose_file_and_manifests_match_schemas():
    run_checked(BIN / "check-jsonschema", "--builtin-schema", "vendor.compose-spec", DEPLOY / "compose/compose.yaml")
    for manifest in load_manifests():
        kubernetes_validate.validate(manifest, "1.34", strict=True)


@pytest.mark.needs("promtool")
def test_alert_rules_are_valid_and_reference_existing_metrics():
    run_checked("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml")
    run_checked("promtool", "check", "rules", DEPLOY / "prometheus/alerts.yml")
    metric_names = set(re.findall(r"kneemetry_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()))
    sources = "".join((ROOT / "service/kneemetry" / path).read_text() for path in ("web/metrics.py", "db/metrics.py"))
    assert {name.removesuffix("_total") for name in metric_names} <= set(re.findall(r'"(kneemetry_\w+)"', sources))


@pytest.mark.needs("promtool")
def test_alert_fires_for_deliveries_that_stay_pending(tmp_path):
    series = 'kneemetry_deliveries{{destination="{}",state="pending"}}'.format
    summary = "Deliveries to ris are delayed and will be retried. See the error on the overview page."
    alert = {"exp_labels": {"destination": "ris", "state": "pending"}, "exp_annotations": {"summary": summary}}
    case = {
        "interval": "1m",
        "input_series": [{"series": series("ris"), "values": "1x11"}, {"series": series("pacs"), "values": "3 0x9 3"}],
        "alert_rule_test": [{"eval_time": "11m", "alertname": "KneemetryDeliveriesDelayed", "exp_alerts": [alert]}],
    }
    path = tmp_path / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [case]}))
    assert "SUCCESS" in run_checked("promtool", "test", "rules", path)


@pytest.mark.needs("postgres", "redis-server", "Orthanc")
def test_compose_routes_radiograph_from_orthanc_and_returns_results(tmp_path, postgres_url):
    redis_port, dicom_port = find_free_ports(2)
    orthanc = peers.Orthanc(tmp_path)
    substitutions = {
        r"postgresql://\S+": postgres_url,
        r"\$\{\w+(:\?)?\}": "password",
        "@redis:6379": f"@127.0.0.1:{redis_port}",
        "@orthanc": "@127.0.0.1",
        '"Host": "kneemetry"': '"Host": "127.0.0.1"',
        "4242": str(orthanc.dicom_port),
        r"\b8042": str(orthanc.http_port),
        r"\b11112": str(dicom_port),
        "/var/lib/orthanc/db": str(tmp_path / "pacs"),
        "/etc/orthanc": str(DEPLOY / "compose"),
    }

    def read_with_substitutions(name: str) -> str:
        text = (DEPLOY / "compose" / name).read_text()
        pattern = "|".join(f"(?P<p{index}>{regex})" for index, regex in enumerate(substitutions))
        return re.sub(pattern, lambda match: list(substitutions.values())[int(match.lastgroup[1:])], text)

    services = yaml.safe_load(read_with_substitutions("compose.yaml"))["services"]
    access_restrictions = {"RemoteAccessAllowed": False, "DicomAlwaysAllowStore": False, "DicomCheckModalityHost": True}
    (tmp_path / "orthanc.json").write_text(
        json.dumps(json.loads(read_with_substitutions("orthanc.json")) | access_restrictions)
    )
    orthanc.http.auth = ("orthanc", "password")
    service = build_container_service(
        tmp_path, services["kneemetry"]["environment"] | {"KNEEMETRY_DICOM_PORT": dicom_port}
    )
    redis_command = [*services["redis"]["command"], "--bind", "127.0.0.1", "--port", str(redis_port)]
    (program, *_), (command, *roles) = parse_instruction("ENTRYPOINT"), parse_instruction("CMD")
    assert (program, command) == ("kneemetry", "serve")
    with orthanc.run_server():  # The radiograph arrives while kneemetry is down, and Orthanc is then restarted.
        orthanc.http.post("/instances", content=(SAMPLES_DIRECTORY / "long-leg.dcm").read_bytes()).raise_for_status()
        wait_until(lambda: "connecting to AET" in (tmp_path / "orthanc.log").read_text())
    with (
        peers.run_process(redis_command, tmp_path / "redis.log", lambda: peers.is_port_open(redis_port), cwd=tmp_path),
        orthanc.run_server(),
        service.run_server(*roles),
    ):
        (job,) = service.wait_for_jobs()
        assert {delivery["state"] for delivery in job["deliveries"]} == {"committed"}
        assert service.run_command(*parse_instruction("HEALTHCHECK")[1:]).returncode == 0
    lines = [json.loads(line) for line in service.log.read_text().splitlines()]
    assert {line["role"] for line in lines if line.get("job") == job["id"]} == {"worker", "sender"}


@pytest.mark.needs("postgres")
def test_kubernetes_deployments_start_and_pass_readiness_probes(tmp_path, postgres_url):
    (settings,) = [manifest["data"] for manifest in load_manifests() if manifest["kind"] == "ConfigMap"]
    service = build_container_service(tmp_path, settings | {"KNEEMETRY_DATABASE_URL": postgres_url})
    pods = [manifest["spec"]["template"]["spec"] for manifest in load_manifests() if manifest["kind"] == "Deployment"]
    with ExitStack() as stack:
        for pod in pods:
            (command, *roles), probe = pod["containers"][0]["args"], pod["containers"][0]["readinessProbe"]
            assert (command, pod["enableServiceLinks"]) == ("serve", False)
            stack.enter_context(service.run_server(*roles))
            if "exec" in probe:
                assert service.run_command(*probe["exec"]["command"][1:]).returncode == 0
            else:
                assert service.http.get(probe["httpGet"]["path"]).is_success
        wait_until(lambda: len(service.get_processes()) == 5)


@pytest.mark.slow
@pytest.mark.needs("systemd-analyze")
def test_systemd_unit_is_valid_serves_https_and_stops_cleanly(tmp_path):
    unit = tmp_path / "kneemetry.service"
    unit.write_text((DEPLOY / "systemd/kneemetry.service").read_text().replace("/opt/kneemetry/bin", str(BIN)))
    assert "kneemetry.service" not in run_checked("systemd-analyze", "verify", unit)

    (unit_config := configparser.ConfigParser()).read(unit)
    authority = peers.CertificateAuthority(tmp_path)
    program, command = shlex.split(unit_config["Service"]["ExecStart"])
    certificate, key = authority.issue_certificate("web")
    settings = {"data_dir": tmp_path / "data", "bind": "127.0.0.1", "https_certificate": certificate, "https_key": key}
    service = ServiceProcess(tmp_path, config=DEPLOY / "systemd/kneemetry.toml", **settings)
    https = peers.create_http_client(service.http_port, verify=ssl.create_default_context(cafile=authority.pem))
    assert command == "serve"
    with service.run_server(program=[program]) as supervisor:
        assert https.get(f"https://127.0.0.1:{service.http_port}/healthz").json() == {"status": "ok"}
        with pytest.raises(httpx2.TransportError):
            service.http.get("/healthz")
    assert (supervisor.returncode, "Traceback" in service.log.read_text()) == (0, False)
