"""The checks of `kneemetry doctor`. They create the data directory if needed, but modify no job and no schema."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Literal

from kneemetry.analyses import ANALYSES
from kneemetry.concurrency.task_queue import TaskQueue
from kneemetry.config import tls
from kneemetry.config.addresses import format_endpoint
from kneemetry.config.endpoints import DEFAULT_DESTINATION, Destination, DestinationKind
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings, SettingsError, load_settings
from kneemetry.context import AppContext
from kneemetry.db.file_store import FileStore
from kneemetry.db.migration import get_schema_versions
from kneemetry.errors import KneemetryError
from kneemetry.inference import Models
from kneemetry.inference.models import CUDA_REQUIREMENTS, Device
from kneemetry.repositories import bundles, endpoints, heartbeats
from kneemetry.runtime import sockets
from kneemetry.scp import access_control
from kneemetry.services import message_delivery, retention, retrieval

DiagnosticLevel = Literal["ok", "warning", "problem"]
_CheckResult = tuple[DiagnosticLevel, str]
_LOW_SPACE_MARGIN_GB = 2


@dataclass(frozen=True)
class Diagnostic:
    """The result of one check."""

    subject: str
    level: DiagnosticLevel
    message: str


def run_diagnostics() -> Iterator[Diagnostic]:
    """Yield the result of each check. If the settings cannot be loaded, yield only that problem."""
    try:
        settings = load_settings()
    except SettingsError as error:
        yield Diagnostic("settings", "problem", str(error))
        return
    for subject, check in _CHECKS.items():
        try:
            yield Diagnostic(subject, *check(settings))
        except KneemetryError as error:
            yield Diagnostic(subject, "problem", str(error))


def _check_senders(settings: Settings) -> _CheckResult:
    context = _open_migrated_context(settings)
    senders = endpoints.list_senders(context.database, context.settings) if context else settings.allowed_senders
    if unresolved_hosts := [sender.host for sender in senders if not access_control.resolve_networks(sender.host)]:
        hosts = ", ".join(unresolved_hosts)
        return "problem", f"Cannot resolve {hosts}. Correct KNEEMETRY_ALLOWED_SENDERS or `kneemetry senders`."
    allowed = ", ".join(map(str, senders)) if senders else "this machine only"
    endpoint = format_endpoint(settings.bind, settings.dicom_port)
    return "ok", f"{settings.ae_title}@{endpoint} accepts images from {allowed}."


def _open_migrated_context(settings: Settings) -> AppContext | None:
    """Return the application context, or None if the database is unreachable or its schema is not current.

    `_check_database` reports the cause.
    """
    with suppress(SettingsError):
        context = AppContext(settings)
        actual, expected = get_schema_versions(context.database)
        return context if actual == expected else None
    return None


def _check_encryption(settings: Settings) -> _CheckResult:
    ports = {
        "DICOM": (tls.create_dicom_server_context(settings), settings.bind, "KNEEMETRY_DICOM_TLS_CERTIFICATE"),
        "HTTP": (tls.create_https_context(settings), settings.http_address, "KNEEMETRY_HTTPS_CERTIFICATE"),
    }
    unencrypted = {
        name: setting for name, (context, address, setting) in ports.items() if not (context or address.is_loopback)
    }
    if unencrypted:
        protocols, setting_names = " and ".join(unencrypted), " and ".join(unencrypted.values())
        return "warning", f"{protocols} can be read on the network. Set {setting_names}."
    return "ok", "; ".join(f"{name} {'has TLS' if port[0] else 'is on loopback'}" for name, port in ports.items()) + "."


def _check_data_directory(settings: Settings) -> _CheckResult:
    directory, file_store = settings.data_dir, FileStore(settings.data_dir, settings.reserve_gb)
    try:
        tempfile.TemporaryFile(dir=file_store.incoming_directory).close()
    except OSError as error:
        return "problem", f"Cannot write in {directory}: {error.strerror}. Change its owner or KNEEMETRY_DATA_DIR."
    free_gb = file_store.get_free_bytes() / 1e9
    if free_gb < settings.reserve_gb + _LOW_SPACE_MARGIN_GB:
        return "warning" if file_store.has_free_space() else "problem", (
            f"{directory} has only {free_gb:.1f} GB free, and images are refused below {settings.reserve_gb:g} GB. "
            "Free disk space, lower KNEEMETRY_KEEP_IMAGES_DAYS, or change KNEEMETRY_DATA_DIR."
        )
    return "ok", f"{directory}, {free_gb:.0f} GB free."


def _check_retention(settings: Settings) -> _CheckResult:
    context = _open_migrated_context(settings)
    if context is None:
        return "ok", "Nothing is removed before `kneemetry serve` has run."
    if retention.get_image_retention_days(context) is None:
        return "warning", "No image is removed from a database of release 0.1 until you set KNEEMETRY_KEEP_IMAGES_DAYS."
    return "ok", retention.describe_retention_policy(context)


def _check_database(settings: Settings) -> _CheckResult:
    context = AppContext(settings)
    actual, expected = get_schema_versions(context.database)
    schema = f"schema {actual}" if actual == expected else f"`kneemetry serve` will upgrade it to schema {expected}"
    return "ok", f"{context.database.engine.url.set(query={})}; {schema}."


def _check_broker(settings: Settings) -> _CheckResult:
    address = TaskQueue(settings).check_connection()
    return "ok", f"{address} is reachable." if settings.broker_url else "Message files in the data directory."


def _create_models(settings: Settings, device: Device) -> Models:
    context = _open_migrated_context(settings)
    return Models(device, bundles.get_active_directories(context.database, context.file_store) if context else {})


def _check_models(settings: Settings) -> _CheckResult:
    models = _create_models(settings, "cpu")
    labels = sorted({models.get_bundle(analysis.bundle_name).label for analysis in ANALYSES.values()})
    return "ok", f"{', '.join(labels)}; checksums match."


def _check_device(settings: Settings) -> _CheckResult:
    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return "problem", "onnxruntime has overwritten onnxruntime-gpu. Uninstall both, and install kneemetry again."
    models = _create_models(settings, settings.device)
    if models.device == "cpu" and settings.device == "auto":
        if models.cuda_error:
            return "warning", f"The models run on cpu, because the GPU failed: {models.cuda_error} {CUDA_REQUIREMENTS}"
        return "ok", f"The models run on cpu. {CUDA_REQUIREMENTS}"
    return "ok", f"The models run on {models.device}."


def _check_destinations(settings: Settings) -> _CheckResult:
    context = _open_migrated_context(settings)
    destinations = (
        endpoints.get_destinations(context.database, context.settings) if context else settings.all_destinations
    )
    if not destinations:
        return "warning", "There is none, so results are not sent. Set KNEEMETRY_DESTINATION to AET@host:port."
    reasons = {
        name: message_delivery.probe_destination(settings.ae_title, destination)
        for name, destination in destinations.items()
    }
    if failed_names := [name for name, reason in reasons.items() if reason]:
        setting_names = [
            "KNEEMETRY_DESTINATION" if name == DEFAULT_DESTINATION else f"destination {name}" for name in failed_names
        ]
        includes_pacs = any(destinations[name].kind is DestinationKind.DICOM for name in failed_names)
        advice = f"Check {', '.join(setting_names)}" + (
            f", and that {settings.ae_title} is registered in the PACS." if includes_pacs else "."
        )
        return "problem", " ".join([*filter(None, reasons.values()), advice])
    summary = " ".join(map(message_delivery.format_probe_success, destinations.values()))
    if unencrypted := [
        name
        for name, destination in destinations.items()
        if destination.kind is not DestinationKind.DICOM and _is_exposed(destination)
    ]:
        names = ", ".join(unencrypted)
        return "warning", f"{summary} Messages to {names} can be read on the network. Use https, or set tls."
    return "ok", summary


def _is_exposed(destination: Destination) -> bool:
    """Return whether traffic to `destination` leaves this machine unencrypted."""
    return not (
        destination.is_encrypted
        or all(network.is_loopback for network in access_control.resolve_networks(destination.address.host))
    )


def _check_fetch_source(settings: Settings) -> _CheckResult:
    """Check the PACS for fetching. A PACS without Query/Retrieve is a problem only if `fetch_from` is set."""
    context = _open_migrated_context(settings)
    is_configured = "fetch_from" in settings.model_fields_set or bool(settings.catch_up_minutes)
    source = endpoints.select_retrieval_source(
        settings,
        endpoints.get_destinations(context.database, context.settings) if context else settings.all_destinations,
    )
    if source is None and is_configured:
        return "problem", "KNEEMETRY_FETCH_FROM names no PACS destination. Name one, or write AET@host:port."
    if source is None:
        return "ok", "Off. To fetch studies by accession number, set KNEEMETRY_FETCH_FROM."
    if reason := retrieval.probe_source(settings, source):
        if is_configured:
            return "problem", f"{reason} Check KNEEMETRY_FETCH_FROM."
        return "ok", f"Not available: {reason}"
    return "ok", f"{source.address} offers {retrieval.describe_services(settings, source)}."


def _check_single_sign_on(settings: Settings) -> _CheckResult:
    if not settings.oidc_issuer:
        return "ok", "Off. To sign in by OpenID Connect, set KNEEMETRY_OIDC_ISSUER."
    from kneemetry.clients.oidc import OidcClient

    asyncio.run(OidcClient(settings).check_provider())
    return "ok", f"{settings.oidc_issuer} is reachable. It must allow the redirect URI {settings.oidc_redirect_url}."


def _check_service(settings: Settings) -> _CheckResult:
    context = _open_migrated_context(settings)
    processes = heartbeats.list_live_processes(context.database) if context else []
    if context and not processes and not context.file_store.has_free_space():
        return "warning", "Unknown, because a role cannot record its heartbeat on a full disk."
    if not processes:
        for role in sockets.LISTENING_ROLES:
            sockets.open_listening_socket(settings, role).close()
        return "ok", f"Not running; ports {settings.dicom_port} and {settings.http_port} are free."
    if missing := [role for role in Role if role not in {process.role for process in processes}]:
        return "problem", f"Some roles are not running. Start `kneemetry serve {' '.join(missing)}`."
    workers = ", ".join(f"{process.host} ({process.device})" for process in processes if process.device)
    return "ok", f"Every role is running. Workers: {workers}."


_CHECKS: dict[str, Callable[[Settings], _CheckResult]] = {
    "settings": _check_senders,
    "encryption": _check_encryption,
    "data directory": _check_data_directory,
    "database": _check_database,
    "retention": _check_retention,
    "broker": _check_broker,
    "models": _check_models,
    "device": _check_device,
    "destination": _check_destinations,
    "fetching": _check_fetch_source,
    "single sign-on": _check_single_sign_on,
    "service": _check_service,
}
