"""An HL7 v2 client for the Minimal Lower Layer Protocol (MLLP), with original-mode acknowledgements."""

import socket
import ssl
import time
from contextlib import ExitStack
from dataclasses import replace

from hl7apy.consts import MLLP_ENCODING_CHARS

from kneemetry.clients.sockets import CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS
from kneemetry.clients.store_scu import build_interrupted_result
from kneemetry.config import tls
from kneemetry.config.endpoints import Destination
from kneemetry.config.settings import SettingsError
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

_START_BLOCK, _END_BLOCK = MLLP_ENCODING_CHARS.SB.encode(), (MLLP_ENCODING_CHARS.EB + MLLP_ENCODING_CHARS.CR).encode()
_MAX_RESPONSE_BYTES, _MAX_DETAIL_LENGTH = 1_000_000, 200
_ACCEPT_CODES, _REJECT_CODES = ("AA", "CA"), ("AE", "AR", "CE", "CR")  # HL7 table 0008.


def send_message(destination: Destination, message: str | None) -> DeliveryResult:
    """Send `message` to `destination`, and return the result that its acknowledgement implies.

    If `message` is None, only test the connection, because HL7 has no echo message.
    """
    address = destination.address
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(
                socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_SECONDS)
            )
            if destination.tls:
                server_name = destination.tls.server_name or address.host
                connection = stack.enter_context(
                    tls.create_client_context(destination.tls).wrap_socket(connection, server_hostname=server_name)
                )
        except SettingsError as error:
            return DeliveryResult(DeliveryStatus.UNREACHABLE, str(error))
        except ssl.SSLError as error:
            return _describe_tls_failure(destination, error)
        except socket.gaierror, UnicodeError:
            return DeliveryResult(DeliveryStatus.UNREACHABLE, f"The host name of {address} cannot be resolved.")
        except OSError:
            return DeliveryResult(DeliveryStatus.UNREACHABLE, f"{address} cannot be reached.")
        try:
            if not message:
                return DeliveryResult(DeliveryStatus.STORED)
            return _parse_acknowledgement(destination, message, _exchange_message(connection, message))
        except ssl.SSLError as error:  # TLS 1.3 reports a rejected client certificate only after the handshake.
            reason = _describe_tls_failure(destination, error).reason
            return replace(build_interrupted_result(destination), reason=reason)
        except OSError:
            return build_interrupted_result(destination)


def _describe_tls_failure(destination: Destination, error: ssl.SSLError) -> DeliveryResult:
    return DeliveryResult(
        DeliveryStatus.UNREACHABLE, f"TLS with {destination.address} failed: {tls.describe_error(error)}."
    )


def _exchange_message(connection: socket.socket, message: str) -> str:
    deadline, response = time.monotonic() + RESPONSE_TIMEOUT_SECONDS, b""
    connection.settimeout(RESPONSE_TIMEOUT_SECONDS)
    connection.sendall(_START_BLOCK + message.encode() + _END_BLOCK)
    while _END_BLOCK[:1] not in response and len(response) < _MAX_RESPONSE_BYTES:
        if time.monotonic() > deadline or not (chunk := connection.recv(65_536)):
            raise ConnectionError
        response += chunk
    return response.partition(_END_BLOCK[:1])[0].removeprefix(_START_BLOCK).decode(errors="replace")


def _parse_acknowledgement(destination: Destination, message: str, response: str) -> DeliveryResult:
    """Return the delivery result for the acknowledgement `response` to `message`.

    The fields are split directly, because an HL7 parser rejects versions and segments that real receivers send.
    """
    segments = {line[:3]: [*line.split(line[3]), *[""] * 8] for line in response.splitlines() if len(line) > 3}
    _, code, control_id, error_text, *_ = segments.get("MSA", [""] * 4)
    code, control_id = code.strip().upper(), control_id.strip()
    has_matching_id = control_id == message.split("|")[9]
    if has_matching_id and code in _ACCEPT_CODES:
        return DeliveryResult(DeliveryStatus.STORED)
    # A receiver that cannot parse a message rejects it with an empty MSA-2.
    if code not in _REJECT_CODES or (control_id and not has_matching_id):
        return DeliveryResult(
            DeliveryStatus.TRANSIENT, f"{destination.address} did not acknowledge this message.", may_have_arrived=True
        )
    detail = f"{code} {error_text or ' '.join(filter(None, segments.get('ERR', [])[1:]))}".strip()[:_MAX_DETAIL_LENGTH]
    return DeliveryResult(DeliveryStatus.LIMITED_RETRY, f"{destination.address} refused the message.", detail)
