"""Lists the studies of one date from a PACS that may limit the number of matches, with or without saying so."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

from pydicom import Dataset

from kneemetry.clients import study_search
from kneemetry.clients.retrieval_types import Matches, QueryFailedError
from kneemetry.config.endpoints import Destination
from kneemetry.errors import PeerError
from kneemetry.imaging import tags

_WHOLE_DAY = range(24 * 3600)
_ADJACENT_DAY_OFFSETS = ((-1, -1), (1, 1), (-7, -1), (1, 7))
# Modalities in Study is not a matching key: Orthanc applies its limit before it filters by that attribute.
_OPTIONAL_KEYS = dict.fromkeys(("ModalitiesInStudy", "NumberOfStudyRelatedInstances", "StudyDescription"), "")


@dataclass(frozen=True)
class DateListing:
    """The responses for the studies of one date, by Study Instance UID."""

    studies: dict[str, Dataset]
    is_complete: bool


def list_studies(ae_title: str, source: Destination, study_date: date) -> DateListing:
    """Return the studies of `study_date`. Raises `PeerError` if a query fails."""
    search = _DateSearch(ae_title, source, study_date)
    is_complete = search.search_window(_WHOLE_DAY, search.query_window(_WHOLE_DAY), is_capped=False)
    return DateListing(search.studies, is_complete)


class _DateSearch:
    """Bisects the Study Time. A window is a range of seconds since midnight."""

    def __init__(self, ae_title: str, source: Destination, study_date: date) -> None:
        self._ae_title, self._source, self._study_date = ae_title, source, study_date
        self.studies: dict[str, Dataset] = {}

    def query_window(self, window: range) -> Matches:
        """Query the studies in `window`, and add them to `studies`."""
        # Adjacent ranges share a limit, so that no time lies between them, even for a PACS that compares strings.
        times = "" if window == _WHOLE_DAY else f"{_format_limit(window.start)}-{_format_limit(window.stop)}"
        date_text = f"{self._study_date:%Y%m%d}"
        keys = {"StudyInstanceUID": "", "StudyDate": date_text, "StudyTime": times}
        matches = study_search.send_query(self._ae_title, self._source, keys, _OPTIONAL_KEYS)
        for response in matches.responses:
            if not (uid := tags.get_text(response, "StudyInstanceUID")):
                raise PeerError(f"{self._source.address} answered the query without StudyInstanceUID.")
            # An undated study matches every date (PS3.4 C.2.2.1.2), and may be of any age.
            if re.sub(r"\D", "", tags.get_text(response, "StudyDate")) == date_text:
                self.studies[uid] = response
        return matches

    def search_window(self, window: range, matches: Matches, *, is_capped: bool) -> bool:
        """Find the studies in `window` that `matches` omits. Return False if some may remain unlisted.

        Each half of `window` contains fewer of `matches` than the limit, so its query reveals a silent limit.
        `is_capped` means that `matches` is as long as a result that proved to be truncated.
        """
        is_capped = is_capped or matches.truncation_reason is not None
        times = [_parse_time(response) for response in matches.responses]
        if (split := _choose_split(window, times, is_capped)) is None:
            if matches.truncation_reason and not times:
                raise PeerError(matches.truncation_reason)
            return not (is_capped or self._has_reached_limit(matches))
        halves = [(half, self.query_window(half)) for half in (range(window.start, split), range(split, window.stop))]
        has_new_match = any(_get_uids(half_matches) - _get_uids(matches) for _, half_matches in halves)
        if not (has_new_match or is_capped):
            is_divided = all(len(half_matches.responses) < len(times) for _, half_matches in halves)
            return is_divided or not self._has_reached_limit(matches)
        results = [
            self.search_window(half, half_matches, is_capped=True)
            for half, half_matches in halves
            if half_matches.truncation_reason or 0 < len(times) <= len(half_matches.responses)
        ]
        # No time range selects a study without a Study Time.
        return all(results) and None not in times

    def _has_reached_limit(self, matches: Matches) -> bool:
        """Return whether `matches`, the result for the whole date, has the length of a limit that is not reported.

        It has if adjacent dates have other studies, but adding these dates to the query gives no more matches.
        """
        if len(matches.responses) < 2:
            return False
        with suppress(QueryFailedError):  # A PACS that refuses a range of dates must not stop the back-fill.
            for first, last in _ADJACENT_DAY_OFFSETS:
                if _get_uids(self._query_dates(first, last)) - _get_uids(matches):
                    extended = self._query_dates(min(first, 0), max(last, 0))
                    return not extended.truncation_reason and len(extended.responses) <= len(matches.responses)
        return False

    def _query_dates(self, *day_offsets: int) -> Matches:
        dates = "-".join(f"{self._study_date + timedelta(days=offset):%Y%m%d}" for offset in day_offsets)
        return study_search.send_query(self._ae_title, self._source, {"StudyInstanceUID": "", "StudyDate": dates}, {})


def _choose_split(window: range, times: list[int | None], is_capped: bool) -> int | None:
    """Return the first second of the second half of `window`, or None if a split cannot reveal more matches."""
    distinct = sorted({time for time in times if time is not None})
    ignores_time = any(not window.start <= time <= window.stop for time in distinct)
    if ignores_time or len(window) == 1 or (times and not distinct):
        return None
    if len(distinct) > 1:
        index = len(distinct) // 2
        return min((distinct[index - 1] + distinct[index] + 1) // 2, window[-1])
    return window[len(window) // 2] if is_capped else None


def _get_uids(matches: Matches) -> set[str]:
    return {tags.get_text(response, "StudyInstanceUID") for response in matches.responses}


def _parse_time(response: Dataset) -> int | None:
    """Return the Study Time of `response` in seconds since midnight, or None if it is absent or malformed."""
    text = tags.get_text(response, "StudyTime").replace(":", "")
    if not (match := re.fullmatch(r"([01]\d|2[0-3])([0-5]\d)?([0-5]\d)?(?:\.\d*)?", text)):
        return None
    hours, minutes, seconds = (int(group or 0) for group in match.groups())
    return 3600 * hours + 60 * minutes + seconds


def _format_limit(seconds: int) -> str:
    """Return the TM value of `seconds` since midnight. It is empty, for an open range, at both ends of the day."""
    if seconds in (_WHOLE_DAY.start, _WHOLE_DAY.stop):
        return ""
    return f"{seconds // 3600:02}{seconds // 60 % 60:02}{seconds % 60:02}"
