"""What all DICOMweb transactions share (PS3.18): authorization, error statuses and the JSON model."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from http import HTTPStatus

import httpx2
from pydicom import Dataset

from kneemetry.clients import http_client
from kneemetry.clients.sockets import RESPONSE_TIMEOUT_SECONDS
from kneemetry.config.endpoints import Destination
from kneemetry.imaging.limits import MB
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

JSON_MEDIA_TYPE = "application/dicom+json"
_MAX_JSON_BYTES = 32 * MB


def send_request(
    destination: Destination,
    resource: str,
    headers: Mapping[str, str],
    body: bytes | None = None,
    timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS,
) -> AbstractContextManager[httpx2.Response]:
    """Call `http_client.send_request` for `resource`, relative to the base URL, with the bearer token."""
    token = destination.secret.get_secret_value() if destination.secret else ""
    headers = {**headers, "Authorization": f"Bearer {token}"} if token else headers
    return http_client.send_request(
        destination, f"{destination.dicomweb_url}/{resource}", headers, body, timeout_seconds
    )


def classify_failure(destination: Destination, response: httpx2.Response) -> DeliveryResult:
    """Return the delivery result for a `response` whose status is not a success.

    A refused token or a redirect affects every request, like a rejected association. The response body is never
    quoted, because it can repeat the token.
    """
    result = http_client.classify_failure(destination, response)
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = "Check the bearer token in `secret`."
    elif response.is_redirect:
        advice = "Redirects are not followed: set `address` to the final base URL."
    else:
        return result
    return replace(result, status=DeliveryStatus.UNREACHABLE, reason=f"{result.reason} {advice}")


def read_datasets(response: httpx2.Response) -> list[Dataset] | None:
    """Return the data sets in the body of `response`, or None unless it is DICOM JSON within `_MAX_JSON_BYTES`."""
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > _MAX_JSON_BYTES:
            return None
    try:
        content = json.loads(body.decode("utf-8-sig", errors="replace").strip() or "[]")
    except ValueError, RecursionError:
        return None
    items = content if isinstance(content, list) else [content]
    return [_parse_dataset(item) for item in items] if all(isinstance(item, dict) for item in items) else None


def _parse_dataset(elements: Mapping[str, object]) -> Dataset:
    """Return the data set of the valid `elements`. A malformed element must not hide the others."""
    dataset = Dataset()
    for tag, element in elements.items():
        with suppress(Exception):  # pydicom raises many exception types.
            dataset.update(Dataset.from_json({tag: element}))
    return dataset
