"""Input size limits. Each is far above clinical sizes and is checked before memory is allocated."""

import zipfile
from collections.abc import Sequence

from pydicom import Dataset

from kneemetry.errors import UnreadableError
from kneemetry.imaging import tags

MB = 1_000_000
MAX_FILE_BYTES = 2_000 * MB
MAX_HEADER_BYTES = 16 * MB
MAX_FRAMES = 4_096
MAX_IMAGE_PIXELS = 300_000_000
MAX_COMPRESSED_FRAME_PIXELS = 80_000_000
MAX_SLICE_PIXELS = 4096 * 4096
MAX_SERIES_PIXELS = 1_000_000_000
MAX_ZIP_MEMBERS = 100_000
MAX_ZIP_RATIO = 200
ZIP_RATIO_EXEMPT_BYTES = 1_000 * MB


def count_frames(header: Dataset) -> int:
    """Return Number of Frames, or 1 if it is absent or less than 1."""
    return max(int(tags.get_number(header, "NumberOfFrames") or 1), 1)


def count_samples(header: Dataset) -> int:
    """Return the number of samples in the instance: rows x columns x samples per pixel x frames."""
    rows, columns, samples_per_pixel = (
        int(tags.get_number(header, keyword) or 1) for keyword in ("Rows", "Columns", "SamplesPerPixel")
    )
    return abs(rows * columns * samples_per_pixel) * count_frames(header)


def count_frame_bytes(header: Dataset) -> int:
    """Return the size of one uncompressed frame of the instance, in bytes."""
    return count_samples(header) // count_frames(header) * int(tags.get_number(header, "BitsAllocated") or 8) // 8


def check_file_size(size: int) -> None:
    """Raise UnreadableError if `size`, in bytes, exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        raise UnreadableError(f"The file has {size // MB} MB; the limit is {MAX_FILE_BYTES // MB} MB.")


def check_image_size(header: Dataset) -> None:
    """Raise UnreadableError if `header` exceeds `MAX_FRAMES` or `MAX_IMAGE_PIXELS`."""
    if (frame_count := count_frames(header)) > MAX_FRAMES:
        raise UnreadableError(f"The header states {frame_count} frames; the limit is {MAX_FRAMES}.")
    if (sample_count := count_samples(header)) > MAX_IMAGE_PIXELS:
        raise UnreadableError(f"The header states {sample_count:,} pixels; the limit is {MAX_IMAGE_PIXELS:,}.")


def check_archive(members: Sequence[zipfile.ZipInfo], size: int) -> None:
    """Raise UnreadableError if a ZIP archive of `size` bytes exceeds a limit or uses a method other than Deflate.

    The declared sizes of `members` are reliable because `zipfile` reads no further. However, it decompresses bzip2 and
    LZMA without a bound.
    """
    if len(members) > MAX_ZIP_MEMBERS:
        raise UnreadableError(f"The archive holds {len(members):,} files; the limit is {MAX_ZIP_MEMBERS:,}.")
    uncompressed_size = sum(member.file_size for member in members)
    if uncompressed_size > max(MAX_ZIP_RATIO * size, ZIP_RATIO_EXEMPT_BYTES):
        raise UnreadableError(
            f"The archive expands to {uncompressed_size // MB} MB, over {MAX_ZIP_RATIO} times its size."
        )
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise UnreadableError("The archive is packed by another method than Deflate: unpack it first.")
