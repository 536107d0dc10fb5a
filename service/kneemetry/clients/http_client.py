"""HTTP requests to a destination, and the delivery results of their failures."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx2

from kneemetry import __version__
from kneemetry.clients.sockets import CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS
from kneemetry.config import tls
from kneemetry.config.endpoints import ClientTls, Destination
from kneemetry.config.settings import SettingsError
from kneemetry.errors import KneemetryError
from kneemetry.repositories.outbox import MAX_RETRY_DELAY, DeliveryResult, DeliveryStatus

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_DEFAULT_RETRY_AFTER = timedelta(seconds=10)


class RequestError(KneemetryError):
    """A request got no complete response. `result` is the delivery result to record."""

    def __init__(self, result: DeliveryResult) -> None:
        super().__init__(result.reason)
        self.result = result


@contextmanager
def send_request(
    destination: Destination,
    url: str,
    headers: Mapping[str, str],
    body: str | bytes | None = None,
    timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS,
) -> Iterator[httpx2.Response]:
    """POST `body` to `url`, or GET `url` if `body` is None, and yield the streaming response.

    Requests contain patient data and credentials, so redirects are not followed and proxy environment variables are
    ignored. Raises `RequestError`, also if the connection fails while the block reads the response.
    """
    address, settings = destination.address, destination.tls or ClientTls()
    timeout = httpx2.Timeout(timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS)
    extensions = {"sni_hostname": settings.server_name} if settings.server_name else {}
    method, headers = "GET" if body is None else "POST", {"User-Agent": f"kneemetry/{__version__}", **headers}
    try:
        tls_context = destination.is_encrypted and tls.create_client_context(settings)
        with (
            httpx2.Client(verify=tls_context, timeout=timeout, trust_env=False) as client,
            client.stream(method, url, content=body, headers=headers, extensions=extensions) as response,
        ):
            yield response
    except SettingsError as error:
        raise RequestError(DeliveryResult(DeliveryStatus.UNREACHABLE, str(error))) from None
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL, UnicodeError) as error:
        result = DeliveryResult(DeliveryStatus.UNREACHABLE, f"{address} cannot be reached.", str(error))
        raise RequestError(result) from None
    except httpx2.HTTPError as error:
        # The message of a protocol error quotes the response, which can repeat the request's credentials.
        detail = type(error).__name__
        result = DeliveryResult(DeliveryStatus.TRANSIENT, f"{address} did not answer.", detail, may_have_arrived=True)
        raise RequestError(result) from None


def classify_failure(destination: Destination, response: httpx2.Response) -> DeliveryResult:
    """Return the delivery result for a `response` whose status is not a success."""
    reason = f"{destination.address} answered {response.status_code}."
    if response.is_server_error or response.status_code in _TRANSIENT_STATUSES:
        return DeliveryResult(DeliveryStatus.TRANSIENT, reason, retry_after=_parse_retry_after(response))
    return DeliveryResult(DeliveryStatus.LIMITED_RETRY, reason)


def _parse_retry_after(response: httpx2.Response) -> timedelta:
    """Return the delay in the `Retry-After` header of `response`, at most `MAX_RETRY_DELAY`.

    The header holds seconds or a date (RFC 9110 10.2.3). Status 429 without a valid header gives
    `_DEFAULT_RETRY_AFTER`.
    """
    value = response.headers.get("Retry-After", "")
    try:
        if value.isdecimal():
            seconds = float(value)
        else:
            date = parsedate_to_datetime(value)
            seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    except ValueError, OverflowError:
        return _DEFAULT_RETRY_AFTER if response.status_code == HTTPStatus.TOO_MANY_REQUESTS else timedelta()
    return timedelta(seconds=min(max(seconds, 0), MAX_RETRY_DELAY.total_seconds()))
