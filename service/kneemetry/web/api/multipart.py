"""Streaming multipart parser.

The body is buffered in an anonymous temporary file in the data directory, so a crash leaves no file to clean up.
"""

import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fastapi import HTTPException, Request, status
from fastapi.concurrency import run_in_threadpool
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from kneemetry.db.file_store import FileStore
from kneemetry.imaging.limits import MAX_ZIP_MEMBERS, MB
from kneemetry.services.upload import DiskFullError, open_incoming_file

_MAX_FIELD_BYTES, _CHUNK_BYTES = 1_000, 2 * MB


@dataclass
class BodyPart:
    """The offset and size in bytes of one part in the temporary file, and its Content-Disposition header."""

    offset: int
    size: int = 0
    disposition: bytes = b""

    def get_disposition_parameter(self, name: bytes) -> str | None:
        value = parse_options_header(self.disposition)[1].get(name)
        return None if value is None else value.decode(errors="backslashreplace")


class MultipartBody:
    """Parses a multipart body incrementally and appends the content of each part to `file`."""

    def __init__(self, file_store: FileStore, file: IO[bytes], boundary: bytes) -> None:
        self._file_store, self._file = file_store, file
        self._header_name = self._header_value = b""
        self.parts: list[BodyPart] = []
        self.is_complete = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._on_part_begin,
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )

    def write_chunk(self, chunk: bytes) -> None:
        """Parse the next `chunk` of the body. Raise `DiskFullError` if the file store has no free space."""
        if not self._file_store.has_free_space():
            raise DiskFullError
        self._parser.write(chunk)

    def read_fields(self) -> dict[str, str]:
        """Return the parts without a file name as form fields. Raise HTTP 400 if one is too long or is not UTF-8."""
        fields = {}
        for part in (part for part in self.parts if part.get_disposition_parameter(b"filename") is None):
            if part.size > _MAX_FIELD_BYTES:
                message = f"A form field exceeds {_MAX_FIELD_BYTES:,} bytes. A file part must have a filename."
                raise HTTPException(status.HTTP_400_BAD_REQUEST, message)
            self._file.seek(part.offset)
            name = part.get_disposition_parameter(b"name") or ""
            try:
                fields[name] = self._file.read(part.size).decode()
            except UnicodeDecodeError:
                raise HTTPException(status.HTTP_400_BAD_REQUEST, f"The field {name} is not UTF-8 text.") from None
        return fields

    def extract_files(self, parts: list[BodyPart]) -> Iterator[tuple[str, Path]]:
        """Yield the file name and a temporary path for each of `parts`.

        A path is valid only until the next iteration.
        """
        for number, part in enumerate(parts, 1):
            with open_incoming_file(self._file_store) as target:
                self._file.seek(part.offset)
                for copied_bytes in range(0, part.size, MB):
                    target.write(self._file.read(min(MB, part.size - copied_bytes)))
                target.close()
                yield part.get_disposition_parameter(b"filename") or f"Part {number}", Path(target.name)

    def _on_part_begin(self) -> None:
        if len(self.parts) >= MAX_ZIP_MEMBERS:
            raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE, f"The limit is {MAX_ZIP_MEMBERS:,} files.")
        self.parts.append(BodyPart(self._file.tell()))

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self.parts[-1].disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].size += self._file.write(data[start:end])

    def _on_end(self) -> None:
        self.is_complete = True


async def _iter_large_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yield the body of `request` in chunks of about `_CHUNK_BYTES`, because each costs a switch to another thread."""
    buffer = bytearray()
    async for chunk in request.stream():
        buffer += chunk
        if len(buffer) >= _CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


@asynccontextmanager
async def receive_body(request: Request, file_store: FileStore, media_type: str) -> AsyncIterator[MultipartBody]:
    """Read the entire body of `request`, then yield it. An incomplete body raises HTTP 400, so none of it is stored.

    Raise HTTP 415 unless the Content-Type is `media_type` with a boundary.
    """
    content_type, options = parse_options_header(request.headers.get("Content-Type"))
    if content_type.lower() != media_type.encode() or not options.get(b"boundary"):
        message = f"The Content-Type must be {media_type} with a boundary parameter."
        raise HTTPException(status.HTTP_415_UNSUPPORTED_MEDIA_TYPE, message)
    with tempfile.TemporaryFile(dir=file_store.incoming_directory) as file:
        try:
            body = MultipartBody(file_store, file, options[b"boundary"])
            async for chunk in _iter_large_chunks(request):
                await run_in_threadpool(body.write_chunk, chunk)
        except FormParserError, ClientDisconnect:
            raise HTTPException(status.HTTP_400_BAD_REQUEST, f"The body is not valid {media_type}.") from None
        if not body.is_complete:
            raise HTTPException(status.HTTP_400_BAD_REQUEST, "The multipart body is truncated.")
        yield body
