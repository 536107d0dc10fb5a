"""Reading of the stored series that an analysis accepts as companions."""

from collections.abc import Sequence
from contextlib import suppress

from kneemetry.analyses.base import Analysis
from kneemetry.analyses.run import is_companion
from kneemetry.db.file_store import FileStore
from kneemetry.imaging import Series
from kneemetry.imaging.study_reader import ItemReader, read_items
from kneemetry.services.result_encoding import CorruptFileError, read_headers, read_verified_series


def read_companions(
    file_store: FileStore, analysis: Analysis, candidates: Sequence[Sequence[str]], read: ItemReader = read_items
) -> list[Series]:
    """Return the companions of `analysis` among `candidates`, each of which lists the stored files of one series.

    A series is read only if one of its sample headers is accepted. A series with a damaged file is ignored.
    """
    companions = []
    for files in candidates:
        with suppress(CorruptFileError):
            samples = (series for file in _select_samples(files) for series in read_headers(file_store, [file], read))
            if any(is_companion(sample, analysis) for sample in samples):
                companions += read_verified_series(file_store, files, read)
    return companions


def _select_samples(files: Sequence[str]) -> list[str]:
    """Return up to four of `files`. One is not sufficient, because a series can include planning images and maps."""
    middle = len(files) // 2
    return list(dict.fromkeys([files[middle], files[middle - 1], files[0], files[-1]]))
