"""External programs and servers for tests. Each uses free loopback ports and stops when its block ends."""

import io
import json
import os
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from itertools import groupby
from pathlib import Path

import hl7
import httpx2
import trustme
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_file_meta_info
from standardwebhooks import Webhook

from kneemetry.demo.scenario import find_free_ports

KNEEMETRY = str(Path(sys.executable).with_name("kneemetry"))
TOKEN = "test-token"
FINAL_STATES = {"done", "skipped", "failed", "awaiting-review"}
PROPOSAL_OPTIONS = {
    uid.JPEGLosslessSV1: "--propose-lossless",
    uid.JPEGLSLossless: "--propose-jls-lossless",
    uid.JPEG2000Lossless: "--propose-j2k-lossless",
}


def wait_until(condition: Callable, timeout_seconds: float = 180):
    """Poll `condition` and return its first true value. `timeout_seconds` only prevents a failing test from hanging."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition is still false after {timeout_seconds} s."
        time.sleep(0.1)
    return value


DICOM_MULTIPART_HEADERS = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}


def encode_dicom_part(content: bytes) -> bytes:
    """Return the DICOM file `content` as one part of a body with `DICOM_MULTIPART_HEADERS`."""
    return b"--b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % content


def encode_stow_request(contents: Iterable[bytes]) -> tuple[bytes, dict[str, str]]:
    """Return the body and the headers of a STOW-RS request with the DICOM files `contents`."""
    return b"".join(map(encode_dicom_part, contents)) + b"--b--", DICOM_MULTIPART_HEADERS


def reset_peak_rss(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def read_peak_rss_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def create_http_client(port: int, **options) -> httpx2.Client:
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60, **options)


@contextmanager
def run_process(
    command: list, log: Path, is_ready: Callable, stop_signal=signal.SIGTERM, **options
) -> Iterator[subprocess.Popen]:
    """Run `command` with its output appended to `log`. The block starts when `is_ready()` is true."""
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        wait_until(lambda: process.poll() is not None or is_ready())
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@dataclass
class PostgresCluster:
    """A PostgreSQL cluster whose server can be restarted after a crash."""

    directory: Path
    port: int
    user: str | None

    @property
    def url(self) -> str:
        return f"postgresql://test@127.0.0.1:{self.port}/postgres"

    def run_server(self):
        serve = ["postgres", "-D", "db", "-F", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        probe = ["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "test"]
        options = {"user": self.user, "cwd": self.directory}
        return run_process(
            serve, self.directory / "log", lambda: subprocess.call(probe) == 0, signal.SIGQUIT, **options
        )


@contextmanager
def create_postgres_cluster() -> Iterator[PostgresCluster]:
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        command = ["initdb", "-D", "db", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(command, check=True, capture_output=True, user=user, cwd=directory)
        yield PostgresCluster(Path(directory), *find_free_ports(1), user)


@contextmanager
def run_postgres() -> Iterator[str]:
    with create_postgres_cluster() as database, database.run_server():
        yield database.url


def run_redis_server(directory: Path, port: int):
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    return run_process(command, directory / "redis.log", lambda: is_port_open(port), cwd=directory)


@contextmanager
def run_redis(directory: Path, port: int) -> Iterator[str]:
    with run_redis_server(directory, port):
        yield f"redis://127.0.0.1:{port}/0"


class Orthanc:
    """An Orthanc PACS. Version 1.10 listens on all interfaces, so it is set to accept only KNEEMETRY on loopback."""

    DICOMWEB_PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"

    def __init__(self, directory: Path, callback_port: int = 1, **settings) -> None:
        """Write the configuration. Orthanc sends storage commitment reports to `callback_port`.

        `dicomweb_address` works if the setting `Plugins` lists `DICOMWEB_PLUGIN`.
        """
        self.directory = directory
        self.dicom_port, self.http_port = find_free_ports(2)
        self.destination, self.http = f"ORTHANC@127.0.0.1:{self.dicom_port}", create_http_client(self.http_port)
        self.dicomweb_address = f"dicomweb+http://127.0.0.1:{self.http_port}/dicom-web"
        modality = {"AET": "KNEEMETRY", "Host": "127.0.0.1", "Port": callback_port}
        defaults = {
            "DicomAet": "ORTHANC",
            "DicomPort": self.dicom_port,
            "HttpPort": self.http_port,
            "StorageDirectory": str(directory / "orthanc"),
            "DicomModalities": {"kneemetry": modality | {"UseDicomTls": settings.get("DicomTlsEnabled", False)}},
            "DicomCheckModalityHost": True,
        }
        disabled_options = (
            "DicomAlwaysAllowEcho",
            "DicomAlwaysAllowStore",
            "RemoteAccessAllowed",
            "AuthenticationEnabled",
        )
        (directory / "orthanc.json").write_text(
            json.dumps(defaults | dict.fromkeys(disabled_options, False) | settings)
        )

    def run_server(self):
        command, log = ["Orthanc", self.directory / "orthanc.json"], self.directory / "orthanc.log"
        environment = os.environ | {"TCP_NODELAY": "1"}
        return run_process(command, log, lambda: is_port_open(self.http_port), cwd=self.directory, env=environment)

    def get_fetch_settings(self, protocol: str) -> dict:
        """Return the settings for fetching with `protocol`: "c-move", "c-get" or "dicomweb"."""
        if protocol == "dicomweb":
            return {"fetch_from": {"address": self.dicomweb_address}}
        return {"fetch_from": self.destination, "fetch_method": protocol}

    def upload_images(self, images) -> None:
        for image in images:
            image.save_as(content := io.BytesIO(), enforce_file_format=True)
            self.http.post("/instances", content=content.getvalue()).raise_for_status()

    def read_instances(self, **read_options) -> list[Dataset]:
        files = (
            self.http.get(f"/instances/{instance_id}/file").content
            for instance_id in self.http.get("/instances").json()
        )
        return [dcmread(io.BytesIO(file), **read_options) for file in files]


class Hl7Receiver(socketserver.BaseRequestHandler):
    """An MLLP receiver that uses python-hl7.

    It acknowledges with the codes in the server's `script`, and then with AA. None closes the connection.
    """

    def handle(self) -> None:
        block = b""
        while not block.endswith(b"\x1c\r") and (chunk := self.request.recv(65_536)):
            block += chunk
        if block:
            assert block.startswith(b"\x0b")
            self.server.received.append(text := block[1:-2].decode())
            if code := self.server.script.pop(0) if self.server.script else "AA":
                response = (
                    code if "|" in code else f"{hl7.parse(text).create_ack(code)}".rstrip("\r") + "|No order for P1"
                )
                self.request.sendall(b"\x0b%b\r\x1c\r" % response.encode())


class WebhookReceiver(BaseHTTPRequestHandler):
    """A webhook receiver that verifies signatures with the Standard Webhooks library.

    It responds with the statuses in the server's `script`, and then with 204.
    """

    SECRET = "whsec_" + "abcd" * 8

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append(Webhook(self.SECRET).verify(body, dict(self.headers)))
        self.send_response(self.server.script.pop(0) if self.server.script else 204)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_) -> None:
        pass


@contextmanager
def run_receiver(handler_class, tls: ssl.SSLContext | None = None) -> Iterator[socketserver.TCPServer]:
    """Run a server with `handler_class`.

    Its attributes are `received` (the messages), `script` (the next responses) and `definition` (its destination
    settings).
    """
    with socketserver.TCPServer(("127.0.0.1", 0), handler_class) as server:
        endpoint, server.received, server.script = f"127.0.0.1:{server.server_address[1]}", [], []
        server.retry_after = None
        webhook = {
            "address": f"http{'s' if tls else ''}://{endpoint}/hook/hush?key=hush",
            "secret": WebhookReceiver.SECRET,
        }
        server.definition = webhook if handler_class is WebhookReceiver else {"address": f"mllp://{endpoint}"}
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class CertificateAuthority:
    """A test CA that writes PEM files to `directory`."""

    def __init__(self, directory: Path, name: str = "authority") -> None:
        self._directory, self.pem = directory, directory / f"{name}.pem"
        self._ca = trustme.CA(key_type=trustme.KeyType.RSA)
        self._ca.cert_pem.write_to_path(self.pem)

    def issue_certificate(self, name: str, host: str = "127.0.0.1") -> tuple[Path, Path]:
        """Issue a certificate for `host`, and return the paths of the certificate and its key."""
        issued = self._ca.issue_cert(host, key_type=trustme.KeyType.RSA)
        certificate, key = self._directory / f"{name}.pem", self._directory / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(certificate)
        issued.private_key_pem.write_to_path(key)
        return certificate, key


class ServiceProcess:
    """`kneemetry serve` in `directory`, controlled through its CLI, DICOM port and HTTP API."""

    def __init__(self, directory: Path, **settings: str) -> None:
        self.directory, self.log = directory, directory / "serve.log"
        self.dicom_port, self.http_port = find_free_ports(2)
        overrides = {"dicom_port": self.dicom_port, "http_port": self.http_port, "api_token": TOKEN} | settings
        self.environment = dict(os.environ)
        self.update_settings({name: str(value) for name, value in overrides.items()})
        self.http = create_http_client(self.http_port, headers={"Authorization": f"Bearer {TOKEN}"})

    def update_settings(self, settings: dict) -> None:
        """Set `settings` for the next process. A value that is not a string is encoded as JSON."""
        for name, value in settings.items():
            self.environment[f"KNEEMETRY_{name.upper()}"] = value if isinstance(value, str) else json.dumps(value)

    def create_first_user(self, **user: str) -> str:
        """Create the first user as the dashboard's set-up page does, and return the session token."""
        browser = create_http_client(self.http_port)
        browser.get("/sign-in").raise_for_status()
        (file,) = self.directory.glob("*/set-up-code")
        return browser.post("/sign-in/first", json=user | {"code": file.read_text()}).raise_for_status().json()["token"]

    def run_server(self, *roles: str, program=(KNEEMETRY,)):
        """Run `serve` with `roles`. Several can run concurrently, like hosts that share the data directory."""
        initial_count = self._count_ready_messages()
        options = {"cwd": self.directory, "env": self.environment}
        return run_process(
            [*program, "serve", *roles], self.log, lambda: self._count_ready_messages() > initial_count, **options
        )

    def _count_ready_messages(self) -> int:
        return self.log.read_text().count("Ready.") if self.log.exists() else 0

    def run_command(self, *arguments: str, **options) -> subprocess.CompletedProcess:
        options |= {
            "cwd": self.directory,
            "env": self.environment,
            "capture_output": True,
            "text": True,
            "timeout": 300,
        }
        return subprocess.run([KNEEMETRY, *arguments], **options)

    def run_storescu(self, files, *options) -> None:
        """Send `files` with storescu.

        Each consecutive group with one transfer syntax gets its own association, because storescu proposes only one
        compressed syntax.
        """
        for syntax, group in groupby(files, lambda file: read_file_meta_info(file).TransferSyntaxUID):
            proposal = PROPOSAL_OPTIONS[syntax] if syntax.is_compressed else "--propose-uncompr"
            command = ["storescu", proposal, *options, "-aec", "KNEEMETRY", "127.0.0.1", str(self.dicom_port), *group]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, result.stderr

    def list_jobs(self, **filters: str) -> list[dict]:
        summaries = self.http.get("/api/v1/jobs", params=filters).json()["jobs"]
        return [self.http.get(f"/api/v1/jobs/{job['id']}").json() for job in summaries]

    def wait_for_jobs(self, **filters: str) -> list[dict]:
        wait_until(lambda: (jobs := self.list_jobs(**filters)) and all(job["state"] in FINAL_STATES for job in jobs))
        return self.list_jobs(**filters)

    def get_processes(self) -> dict[str, dict]:
        return {process["role"]: process for process in self.http.get("/api/v1/status").json()["processes"]}
