"""The settings of the demo, and its simulated modality and RIS, which use the service's real DICOM and HTTP ports."""

import json
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from kneemetry.accounts import users
from kneemetry.accounts.audit import Actor
from kneemetry.clients import store_scu
from kneemetry.config.addresses import Address
from kneemetry.config.endpoints import Destination
from kneemetry.config.roles import UserRole
from kneemetry.config.settings import Settings, load_settings
from kneemetry.context import AppContext
from kneemetry.errors import KneemetryError
from kneemetry.repositories.outbox import DeliveryStatus
from kneemetry.web.api.schemas import JobDetail
from kneemetry.web.dependencies import get_api_token

SAMPLES_DIRECTORY = Path(__file__).with_name("samples")
USER_NAME = "demo"
_LOOPBACK = "127.0.0.1"


def find_free_ports(count: int) -> list[int]:
    """Return `count` different TCP ports that are currently free on the loopback interface."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def build_demo_settings(data_dir: Path, destination: Address) -> Settings:
    """Return settings that take only `device` from the user, so that the demo never uses a real database, broker or
    PACS.
    """
    dicom_port, http_port = find_free_ports(2)
    return Settings.model_construct(
        data_dir=data_dir,
        dicom_port=dicom_port,
        http_port=http_port,
        destination=destination,
        api_token=SecretStr(secrets.token_urlsafe(16)),
        device=load_settings().device,
    )


def add_user(settings: Settings) -> str:
    """Add an administrator named `USER_NAME` and return the generated password."""
    context, password = AppContext(settings), secrets.token_hex(8)
    user = users.NewUser(name=USER_NAME, full_name="Demo User", role=UserRole.ADMIN, password=SecretStr(password))
    users.add_user(context.database, Actor("demo:"), user)
    context.database.engine.dispose()
    return password


def list_sample_files() -> list[Path]:
    """Return the DICOM files of the sample studies. Raise `KneemetryError` if there are none."""
    if files := sorted(SAMPLES_DIRECTORY.rglob("*.dcm")):
        return files
    raise KneemetryError("The sample studies are missing. Reinstall kneemetry.")


def send_images(settings: Settings, files: Sequence[Path]) -> None:
    """Send `files` to the service by C-STORE. Raise `KneemetryError` if one is not stored."""
    listener = Destination(address=Address(ae_title=settings.ae_title, host=_LOOPBACK, port=settings.dicom_port))
    for result in store_scu.store_files("DEMO-SCANNER", listener, files):
        if result.status is not DeliveryStatus.STORED:
            raise KneemetryError(f"The samples were not stored. {result.reason}")


def fetch_jobs(settings: Settings) -> list[JobDetail]:
    """Return the jobs from the REST API, oldest first."""
    summaries = _get_json(settings, "/api/v1/jobs")["jobs"]
    return [JobDetail.model_validate(_get_json(settings, f"/api/v1/jobs/{job['id']}")) for job in reversed(summaries)]


def _get_json(settings: Settings, path: str) -> Any:
    with closing(HTTPConnection(_LOOPBACK, settings.http_port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {get_api_token(settings)}"})
        return json.load(connection.getresponse())
