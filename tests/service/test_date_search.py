"""The listing of one date from a simulated PACS that limits its matches and compares times as strings."""

import random
from datetime import date

import pytest

from factories import build_dataset
from kneemetry.clients import date_search, study_search
from kneemetry.clients.retrieval_types import Matches
from kneemetry.errors import PeerError


@pytest.fixture
def list_studies(monkeypatch):
    def run_search(times, limit, behaviour="silent"):
        studies = [
            build_dataset(StudyInstanceUID=f"1.{index}", StudyDate="20240301", StudyTime=time)
            for index, time in enumerate(times)
        ]

        def send_query(_ae_title, _source, keys, _optional_keys):
            start, _, end = ("" if behaviour == "ignores time" else keys["StudyTime"]).partition("-")
            found = [study for study in studies if start <= study.StudyTime <= (end or "~")]
            if len(found) <= limit or behaviour == "silent":
                return Matches(found[:limit])
            return Matches([] if behaviour == "refuses" else found[:limit], "Too many matches.")

        monkeypatch.setattr(study_search, "send_query", send_query)
        listing = date_search.list_studies("KNEEMETRY", None, date(2024, 3, 1))
        return len(listing.studies), listing.is_complete

    return run_search


@pytest.mark.parametrize("behaviour", ["silent", "reports", "refuses"])
@pytest.mark.parametrize("seed", range(5))
def test_all_studies_are_listed_despite_limit(list_studies, behaviour, seed):
    rng = random.Random(seed)
    formatted = (f"{rng.randrange(24):02}{rng.randrange(60):02}{rng.randrange(60):02}.5" for _ in range(100))
    times = [time[: rng.choice([4, 6, 8])] for time in formatted] + ["00", "12", "235959.9"]
    assert list_studies(sorted(times) if seed == 0 else times, 5 + 4 * seed, behaviour) == (103, True)


@pytest.mark.parametrize(
    ("times", "behaviour"),
    [(["1200"] * 9, "reports"), ([""] * 9, "reports"), ([f"0{hour}" for hour in range(9)], "ignores time")],
)
def test_truncation_that_cannot_be_bisected_is_reported(list_studies, times, behaviour):
    assert list_studies(times, 5, behaviour) == (5, False)


def test_pacs_that_refuses_every_query_raises_error(list_studies):
    with pytest.raises(PeerError, match="Too many matches"):
        list_studies([], -1, "refuses")


@pytest.mark.parametrize("other_date", ["20240229", "20240302", "20240224", "20240306"])
@pytest.mark.parametrize("times", [["1200"] * 9, [""] * 9, [f"0{hour}" for hour in range(9)]])
@pytest.mark.parametrize(("limit", "is_complete"), [(5, False), (10, True)])
def test_silent_limit_is_detected_if_pacs_ignores_time(monkeypatch, other_date, times, limit, is_complete):
    studies = [
        build_dataset(StudyInstanceUID=f"1.{index}", StudyDate=day, StudyTime=time)
        for index, (day, time) in enumerate([*(("20240301", time) for time in times), (other_date, "08")])
    ]

    def send_query(_ae_title, _source, keys, _optional_keys):
        dates = keys["StudyDate"].split("-")
        return Matches([study for study in studies if dates[0] <= study.StudyDate <= dates[-1]][:limit])

    monkeypatch.setattr(study_search, "send_query", send_query)
    listing = date_search.list_studies("KNEEMETRY", None, date(2024, 3, 1))
    assert (len(listing.studies), listing.is_complete) == (min(limit, 9), is_complete)
