"""ZIP archives that are generated while they are sent."""

import io
import zipfile
from collections.abc import Buffer, Iterable, Iterator
from pathlib import Path

from kneemetry.imaging.limits import MB

type ZipEntry = tuple[str, str | Path]
"""A member's name in the archive, and its text or the path of its file."""


class _ChunkBuffer(io.RawIOBase):
    """An unseekable stream that retains the written bytes until `drain` is called."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def write(self, data: Buffer, /) -> int:
        self._buffer += data
        return memoryview(data).nbytes

    def drain(self) -> bytes:
        chunk, self._buffer = bytes(self._buffer), bytearray()
        return chunk


def stream_zip(entries: Iterable[ZipEntry], *, compress: bool = False) -> Iterator[bytes]:
    """Yield an archive of `entries` in chunks of about 1 MB. Each file is read before the next entry is requested."""
    buffer = _ChunkBuffer()
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as archive:
        for name, content in entries:
            if isinstance(content, str):
                archive.writestr(name, content)
                continue
            member = zipfile.ZipInfo.from_file(content, name)
            member.compress_type, member.compress_level = archive.compression, archive.compresslevel
            with content.open("rb") as source, archive.open(member, "w") as target:
                while target.write(source.read(MB)):
                    yield buffer.drain()
    yield buffer.drain()
