"""The STOW-RS user agent (PS3.18 10.5). It classifies each response, and the outbox decides whether to retry."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from uuid import uuid4

import httpx2
from pydicom import Dataset

from kneemetry.clients import dicomweb, store_scu
from kneemetry.clients.http_client import RequestError
from kneemetry.config.endpoints import Destination
from kneemetry.imaging import tags
from kneemetry.repositories.outbox import DeliveryResult, DeliveryStatus

_PROCESSING_FAILURE = 0x0110


def store_files(destination: Destination, paths: Sequence[Path]) -> list[DeliveryResult]:
    """Send the files at `paths`, and return one result for each file.

    Each file has its own request, because a server may store the parts of one request in any order.
    """
    results: list[DeliveryResult] = []
    for path in paths:
        results.append(result := _store_file(destination, path))
        if result.status in (DeliveryStatus.TRANSIENT, DeliveryStatus.UNREACHABLE):
            # The remaining objects are not sent, so that revisions arrive in order.
            is_transient = result.status is DeliveryStatus.TRANSIENT
            remaining = replace(result, status=DeliveryStatus.POSTPONED) if is_transient else result
            return results + [remaining] * (len(paths) - len(results))
    return results


def _store_file(destination: Destination, path: Path) -> DeliveryResult:
    try:
        content = path.read_bytes()
    except OSError as error:
        return store_scu.build_unreadable_result(error)
    boundary = uuid4().hex
    headers = {
        "Accept": dicomweb.JSON_MEDIA_TYPE,
        "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
    }
    part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\nContent-Length: {len(content)}\r\n\r\n"
    body = part_header.encode() + content + f"\r\n--{boundary}--\r\n".encode()
    try:
        with dicomweb.send_request(destination, "studies", headers, body) as response:
            return _classify_response(destination, response)
    except RequestError as error:
        return error.result


def _classify_response(destination: Destination, response: httpx2.Response) -> DeliveryResult:
    """Return the result of a request with one instance, from the Store Instances Response Module (PS3.18 I.1)."""
    datasets = dicomweb.read_datasets(response)
    report = datasets[0] if datasets else Dataset()
    if failures := tags.get_items(report, "FailedSOPSequence") + tags.get_items(report, "OtherFailuresSequence"):
        return _classify_failure_reason(destination, failures[0])
    if not response.is_success:
        return dicomweb.classify_failure(destination, response)
    if references := tags.get_items(report, "ReferencedSOPSequence"):
        warning = int(tags.get_number(references[0], "WarningReason") or 0)
        reason = store_scu.describe_status(destination, warning, _get_sop_class(references[0])) if warning else None
        return DeliveryResult(DeliveryStatus.STORED, reason)
    if response.status_code == HTTPStatus.OK and datasets == []:
        return DeliveryResult(DeliveryStatus.STORED)
    # A proxy can answer 200 with its sign-in page.
    reason = f"{destination.address} answered {response.status_code}, but did not list the instance as stored."
    return DeliveryResult(DeliveryStatus.TRANSIENT, reason, may_have_arrived=True)


def _classify_failure_reason(destination: Destination, failure: Dataset) -> DeliveryResult:
    code = int(tags.get_number(failure, "FailureReason") or _PROCESSING_FAILURE)
    reason = store_scu.describe_status(destination, code, _get_sop_class(failure))
    return DeliveryResult(store_scu.classify_failure_status(code), reason)


def _get_sop_class(item: Dataset) -> str:
    return tags.get_text(item, "ReferencedSOPClassUID")
