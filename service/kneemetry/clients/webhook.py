"""A webhook client that signs its requests according to the Standard Webhooks specification."""

import base64
import hashlib
import hmac
import json
import time
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus

from kneemetry.clients import http_client
from kneemetry.config.addresses import Url
from kneemetry.config.endpoints import Destination, decode_signing_key
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus


def build_event(event_id: str, event_type: str, timestamp: datetime, data: object) -> str:
    """Return the JSON body of a webhook event."""
    return json.dumps({"id": event_id, "type": event_type, "timestamp": timestamp.isoformat(), "data": data})


def send_event(destination: Destination, body: str) -> DeliveryResult:
    """POST the signed `body` to `destination`, and return the delivery result."""
    address = destination.address
    assert isinstance(address, Url)
    try:
        with http_client.send_request(destination, address.text, _build_headers(destination, body), body) as response:
            if response.is_success:
                return DeliveryResult(DeliveryStatus.STORED)
    except http_client.RequestError as error:
        return error.result
    result = http_client.classify_failure(destination, response)
    # Standard Webhooks defines 410 as the receiver's request to stop sending.
    return replace(result, status=DeliveryStatus.PERMANENT) if response.status_code == HTTPStatus.GONE else result


def _build_headers(destination: Destination, body: str) -> dict[str, str]:
    assert destination.secret
    event_id, timestamp = json.loads(body)["id"], str(int(time.time()))
    digest = hmac.digest(
        decode_signing_key(destination.secret), f"{event_id}.{timestamp}.{body}".encode(), hashlib.sha256
    )
    return {
        "Content-Type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
