"""The QIDO-RS and WADO-RS user agent (PS3.18 10.6 and 10.4)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import quote, urlencode

import httpx2
from pydicom import Dataset
from pydicom.tag import Tag
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from kneemetry.clients import dicomweb
from kneemetry.clients.http_client import RequestError
from kneemetry.clients.retrieval_types import (
    MAX_MATCHES,
    RETRIEVE_TIMEOUT_SECONDS,
    Matches,
    ObjectSink,
    PeerUnavailableError,
    QueryFailedError,
    RetrieveTarget,
)
from kneemetry.clients.sockets import RESPONSE_TIMEOUT_SECONDS
from kneemetry.config.endpoints import Destination
from kneemetry.errors import PeerError
from kneemetry.imaging import tags
from kneemetry.repositories.outbox import DeliveryStatus

_PAGE_SIZE = 200
_INSTANCES_MEDIA_TYPE = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_PROBE_RESOURCE = "studies?StudyInstanceUID=2.25.0&limit=1"
_UNAVAILABLE_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)


class _StatusError(QueryFailedError):
    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


def probe_server(server: Destination, *, requires_search: bool) -> str | None:
    """Search `server` for a study that does not exist. Return the reason for a failure, or None on success.

    Unless `requires_search`, status 405 is a success: it comes from a server that supports only STOW-RS.
    """
    try:
        _read_page(server, _PROBE_RESOURCE)
    except PeerError as error:
        is_store_only = isinstance(error, _StatusError) and error.status_code == HTTPStatus.METHOD_NOT_ALLOWED
        return None if is_store_only and not requires_search else str(error)
    return None


def send_query(source: Destination, keys: Mapping[str, str], study_uid: str | None = None) -> Matches:
    """Search for studies, or for the series of `study_uid`. An empty value in `keys` only requests the attribute.

    A server can shorten a page without a warning, so pages are requested until one has no new match.
    """
    resource = f"studies/{_quote_uid(study_uid)}/series" if study_uid else "studies"
    unique_key = "SeriesInstanceUID" if study_uid else "StudyInstanceUID"
    parameters = {keyword: value for keyword, value in keys.items() if value}
    parameters["includefield"] = ",".join(f"{Tag(keyword):08X}" for keyword, value in keys.items() if not value)
    responses: list[Dataset] = []
    uids: set[str] = set()
    while len(responses) < MAX_MATCHES:
        query = urlencode({**parameters, "limit": _PAGE_SIZE, "offset": len(responses)}, safe=",", quote_via=quote)
        page = _read_page(source, f"{resource}?{query}")
        page_uids = {tags.get_text(response, unique_key) for response in page}
        if page_uids <= uids:
            ignores_offset = len(page) == _PAGE_SIZE
            return Matches(responses, f"{source.address} ignores the offset of a search." if ignores_offset else None)
        responses += page
        uids |= page_uids
    return Matches(responses, f"{source.address} has {MAX_MATCHES} or more matches for this query.")


def _read_page(source: Destination, resource: str) -> list[Dataset]:
    with _get_resource(source, resource, dicomweb.JSON_MEDIA_TYPE, RESPONSE_TIMEOUT_SECONDS) as response:
        if (datasets := dicomweb.read_datasets(response)) is None:
            raise PeerUnavailableError(f"{source.address} did not answer the search with DICOM JSON.")
        return datasets


def retrieve_objects(source: Destination, target: RetrieveTarget, sink: ObjectSink) -> bool:
    """Stream the instances of `target` to `sink`, in their stored transfer syntaxes.

    Return False if the server states that it sent only some. Raises `PeerError` if the response is incomplete.
    """
    resource = f"studies/{_quote_uid(target.study_uid)}"
    resource += f"/series/{_quote_uid(target.series_uid)}" if target.series_uid else ""
    with _get_resource(source, resource, _INSTANCES_MEDIA_TYPE, RETRIEVE_TIMEOUT_SECONDS) as response:
        media_type, options = parse_options_header(response.headers.get("Content-Type"))
        if media_type.lower() != b"multipart/related" or not options.get(b"boundary"):
            raise PeerError(f"{source.address} did not answer the retrieval with multipart/related.")
        if not _parse_parts(response, options[b"boundary"], sink):
            raise PeerError(f"{source.address} sent a truncated or malformed multipart response.")
        return response.status_code != HTTPStatus.PARTIAL_CONTENT


def _parse_parts(response: httpx2.Response, boundary: bytes, sink: ObjectSink) -> bool:
    """Pass each part of `response` to `sink`. Return whether the body ends with the closing delimiter."""
    is_complete = False

    def on_part_end() -> None:
        sink.finish_object()

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    def on_part_data(data: bytes, start: int, end: int) -> None:
        sink.write_chunk(data[start:end])

    try:
        parser = MultipartParser(boundary, {"on_part_data": on_part_data, "on_part_end": on_part_end, "on_end": on_end})
        for chunk in response.iter_bytes():
            parser.write(chunk)
    except FormParserError:
        return False
    return is_complete


@contextmanager
def _get_resource(
    source: Destination, resource: str, media_type: str, timeout_seconds: float
) -> Iterator[httpx2.Response]:
    """Yield the successful response to a GET of `resource`. Raises `PeerError` for any failure."""
    try:
        with dicomweb.send_request(source, resource, {"Accept": media_type}, None, timeout_seconds) as response:
            if not response.is_success:
                result = dicomweb.classify_failure(source, response)
                if result.status is DeliveryStatus.UNREACHABLE or response.status_code in _UNAVAILABLE_STATUSES:
                    raise PeerUnavailableError(str(result.reason), result.retry_after)
                raise _StatusError(str(result.reason), response.status_code)
            yield response
    except RequestError as error:
        error_class = PeerUnavailableError if error.result.status is DeliveryStatus.UNREACHABLE else PeerError
        raise error_class(str(error.result.full_reason)) from None


def _quote_uid(uid: str) -> str:
    """Return `uid` as one path segment. It comes from the PACS, and must not select another resource."""
    if not uid.strip("."):
        raise PeerError("The PACS stated a UID without digits.")
    return quote(uid, safe="")
