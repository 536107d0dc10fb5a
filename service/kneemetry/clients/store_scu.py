"""The Storage and Verification SCU. It classifies each response, and the outbox decides whether to retry."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import UID, ImplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from kneemetry.adapters import pynetdicom_internals
from kneemetry.clients.sockets import CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS, enable_quickack
from kneemetry.config import tls
from kneemetry.config.addresses import Address
from kneemetry.config.endpoints import ClientTls, Destination
from kneemetry.config.settings import SettingsError
from kneemetry.errors import KneemetryError
from kneemetry.imaging import identifiers, tags
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

_SUCCESS, _DUPLICATE = 0x0000, 0x0111
_RESOURCE_LIMITATION, _OUT_OF_RESOURCES = 0x0213, 0xA7


class AssociationError(KneemetryError):
    """An association could not be established. `result` is the delivery result to record."""

    def __init__(self, status: DeliveryStatus, reason: str) -> None:
        super().__init__(reason)
        self.result = DeliveryResult(status, reason)


def send_echo(calling_ae: str, destination: Destination) -> str | None:
    """Send a C-ECHO to `destination`. Return the reason for a failure, or None on success."""
    try:
        with open_association(calling_ae, destination, [build_context(Verification)]) as association:
            if association.send_c_echo().get("Status") == _SUCCESS:
                return None
    except AssociationError as error:
        return str(error)
    except RuntimeError:
        pass
    return f"{destination.address} did not answer the C-ECHO."


def build_interrupted_result(destination: Destination) -> DeliveryResult:
    """Return the result of a request to `destination` that got no response, and may have been processed."""
    reason = f"{destination.address} did not respond before the connection ended."
    return DeliveryResult(DeliveryStatus.TRANSIENT, reason, may_have_arrived=True)


def build_unreadable_result(error: Exception) -> DeliveryResult:
    """Return the result for a stored file whose reading raised `error`."""
    return DeliveryResult(DeliveryStatus.LIMITED_RETRY, f"The stored result cannot be read: {error}")


def store_files(calling_ae: str, destination: Destination, paths: Sequence[Path]) -> list[DeliveryResult]:
    """Send the files at `paths` in order on one association, and return one result for each file."""
    loaded = [_load_dataset(path) for path in paths]
    results = iter(_store_datasets(calling_ae, destination, [item for item in loaded if isinstance(item, Dataset)]))
    return [item if isinstance(item, DeliveryResult) else next(results) for item in loaded]


def _load_dataset(path: Path) -> Dataset | DeliveryResult:
    try:
        dataset = dcmread(path)
    except (OSError, InvalidDicomError) as error:
        return build_unreadable_result(error)
    # The identifiers must keep their bytes if the destination selects another transfer syntax.
    identifiers.preserve_raw_values(dataset)
    identifiers.copy_identifiers(dataset, dataset, same_character_set=True)
    return dataset


def _store_datasets(calling_ae: str, destination: Destination, datasets: Sequence[Dataset]) -> list[DeliveryResult]:
    results: list[DeliveryResult] = []
    try:
        with open_association(calling_ae, destination, _build_contexts(datasets)) as association:
            for dataset in datasets:
                results.append(_store_dataset(association, destination, dataset))
                if results[-1].status is DeliveryStatus.TRANSIENT:
                    # Postpone the remaining objects, so that revisions arrive in order.
                    postponed = replace(results[-1], status=DeliveryStatus.POSTPONED)
                    return results + [postponed] * (len(datasets) - len(results))
    except AssociationError as error:
        return [error.result] * len(datasets)
    return results


def _build_contexts(datasets: Sequence[Dataset]) -> list[PresentationContext]:
    class_syntax_pairs = dict.fromkeys(
        (dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets
    )
    return [
        build_context(sop_class, [syntax] if syntax.is_compressed else [syntax, ImplicitVRLittleEndian])
        for sop_class, syntax in class_syntax_pairs
    ]


def _store_dataset(association: Association, destination: Destination, dataset: Dataset) -> DeliveryResult:
    try:
        response = association.send_c_store(dataset)
    except ValueError:
        return DeliveryResult(
            DeliveryStatus.LIMITED_RETRY, f"{destination.address} does not accept {dataset.SOPClassUID.name}."
        )
    except RuntimeError:
        response = Dataset()
    if (status := response.get("Status")) is None:
        return build_interrupted_result(destination)
    if status == _SUCCESS:
        return DeliveryResult(DeliveryStatus.STORED)
    is_warning = code_to_category(status) == STATUS_WARNING
    return DeliveryResult(
        DeliveryStatus.STORED if is_warning else classify_failure_status(status),
        describe_status(destination, status, dataset.SOPClassUID),
        tags.get_text(response, "ErrorComment"),
    )


def describe_status(destination: Destination, status: int, sop_class_uid: str) -> str:
    """Return a sentence that states the storage `status` that `destination` gave an object of `sop_class_uid`."""
    description = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", ""))[1] or "unknown status"
    sop_class = UID(sop_class_uid)
    subject = sop_class.name if sop_class.keyword else "an object"
    return f"{destination.address} answered {status:04X} ({description}) to {subject}."


def classify_failure_status(status: int) -> DeliveryStatus:
    """Return the delivery status for a C-STORE failure `status` (PS3.4 B.2.3, PS3.7 C) or a STOW-RS Failure Reason.

    No failure is permanent, because the configuration of the archive can cause each one.
    """
    if status == _DUPLICATE:
        return DeliveryStatus.STORED
    if status == _RESOURCE_LIMITATION or status >> 8 == _OUT_OF_RESOURCES:
        return DeliveryStatus.TRANSIENT
    return DeliveryStatus.LIMITED_RETRY


@contextmanager
def open_association(
    calling_ae: str,
    destination: Destination,
    contexts: list[PresentationContext],
    handlers: Sequence[Any] = (),
    roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
) -> Iterator[Association]:
    """Open an association to `destination` that proposes `contexts`, and release it when the block ends.

    `handlers` are additional pynetdicom event handlers. Raises `AssociationError` if no association is established.
    """
    if not contexts:
        raise AssociationError(DeliveryStatus.PERMANENT, "There is nothing to send.")
    ae, address = AE(calling_ae), destination.dicom_address
    ae.connection_timeout = CONNECT_TIMEOUT_SECONDS
    ae.acse_timeout = ae.dimse_timeout = RESPONSE_TIMEOUT_SECONDS
    tls_errors: list[ssl.SSLError] = []
    tls_args = _build_tls_args(destination.tls, address, tls_errors) if destination.tls else None
    try:
        association = ae.associate(
            address.host,
            address.port,
            contexts,
            address.ae_title,
            ext_neg=list(roles),
            tls_args=tls_args,
            evt_handlers=[(evt.EVT_CONN_OPEN, _configure_socket), (evt.EVT_DATA_SENT, _on_data_sent), *handlers],
        )
    except OSError, ValueError:
        raise AssociationError(DeliveryStatus.UNREACHABLE, f"The host name of {address} cannot be resolved.") from None
    if tls_errors:  # Not permanent: a new certificate can correct the error.
        raise AssociationError(
            DeliveryStatus.UNREACHABLE, f"TLS with {address} failed: {tls.describe_error(tls_errors[0])}."
        )
    if not association.is_established:
        raise _build_association_error(association, address)
    pynetdicom_internals.reserve_responses(association)
    try:
        yield association
    finally:
        association.release()


def _build_tls_args(
    settings: ClientTls, address: Address, tls_errors: list[ssl.SSLError]
) -> tuple[ssl.SSLContext, str]:
    """Return pynetdicom's `tls_args` for `settings`.

    pynetdicom only logs a TLS error, so the socket also appends it to `tls_errors`.
    """

    @contextmanager
    def record_errors() -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            tls_errors.append(error)
            raise

    class ErrorRecordingSocket(ssl.SSLSocket):
        do_handshake, read = record_errors()(ssl.SSLSocket.do_handshake), record_errors()(ssl.SSLSocket.read)

    try:
        context = tls.create_client_context(settings)
    except SettingsError as error:
        raise AssociationError(DeliveryStatus.UNREACHABLE, str(error)) from None
    context.sslsocket_class = ErrorRecordingSocket
    return context, settings.server_name or address.host


def _build_association_error(association: Association, address: Address) -> AssociationError:
    response = association.acceptor.primitive
    if association.is_rejected and isinstance(response, A_ASSOCIATE):
        # "Rejected-permanent" (PS3.8 9.3.4) is retried too: it ends when the calling AE title is registered.
        return AssociationError(
            DeliveryStatus.UNREACHABLE, f"{address} rejected the association: {response.reason_str}."
        )
    if rejected_classes := [
        context.abstract_syntax.name for context in association.rejected_contexts if context.abstract_syntax
    ]:
        return AssociationError(
            DeliveryStatus.LIMITED_RETRY, f"{address} does not accept {' or '.join(rejected_classes)}."
        )
    return AssociationError(DeliveryStatus.UNREACHABLE, f"{address} cannot be reached, or did not answer.")


def _configure_socket(event: Event) -> None:
    """Disable Nagle's algorithm, and set a timeout so that a peer that stops reading cannot block a send."""
    if connection := pynetdicom_internals.get_tcp_socket(event.assoc):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(RESPONSE_TIMEOUT_SECONDS)


def _on_data_sent(event: Event) -> None:
    enable_quickack(pynetdicom_internals.get_tcp_socket(event.assoc))
