"""Tests of the search by value, the histogram of a cohort, and the trend by scanner and week."""

import csv

import pytest

from kneemetry.measurements import QUANTITIES
from kneemetry.repositories import cohorts
from kneemetry.services import retention
from search_factories import process_cohort, process_film


def get_json(harness, path: str):
    return harness.http.get(f"/api/v1/{path}").raise_for_status().json()


def read_csv_rows(harness, path: str) -> list[dict]:
    return list(csv.DictReader(harness.http.get(f"/api/v1/{path}").content.decode("utf-8-sig").splitlines()))


def test_jobs_cohort_and_csv_select_the_same_legs(harness):
    process_cohort(harness)
    expected_legs = {
        "": [(1, -6.1), (1, 0), (2, -2), (3, -5)],
        "value_to=-5": [(1, -6.1), (3, -5)],
        "value_from=0": [(1, 0)],
        "value_from=-5&value_to=-2": [(2, -2), (3, -5)],
        "side=left&value_to=-1": [(3, -5)],
        "side=left&finding=Varus": [(3, -5)],
        "patient_id=P1&finding=normal": [(1, 0)],
        "date_to=2024-03-10&side=right": [(1, -6.1), (2, -2)],
        "value_from=1&value_to=-1": [],
    }
    for criteria, legs in expected_legs.items():
        query = f"measurement=HKA&{criteria}"
        job_ids = [job["id"] for job in get_json(harness, f"jobs?order=oldest&{query}")["jobs"]]
        rows = read_csv_rows(harness, f"export.csv?layout=wide&{query}")
        cohort = get_json(harness, f"cohort?{query}")
        assert job_ids == sorted({job_id for job_id, _ in legs}), query
        assert [(int(row["job"]), float(row["HKA"])) for row in rows] == legs, query
        assert cohort["count"] == sum(item["count"] for item in cohort["bins"]) == len(legs), query
    assert [job["id"] for job in get_json(harness, "jobs?side=right")["jobs"]] == [2, 1]
    assert [job["id"] for job in get_json(harness, "jobs?side=right&finding=varus")["jobs"]] == [2, 1]
    assert len(read_csv_rows(harness, "export.csv?layout=wide")) == 5
    assert {row["scanner"] for row in read_csv_rows(harness, "export.csv?identifiers=true")} == {
        "Acme X1 ROOM1",
        "Sender SCANNER",
    }

    cohort = get_json(harness, "cohort?measurement=HKA")
    assert (cohort["unit"], cohort["withheld_count"]) == ("deg", 1)
    assert list(cohort["summary"].values()) == pytest.approx([-6.1, -5.275, -3.5, -1.5, 0, -3.275, 2.7873], abs=1e-3)
    assert get_json(harness, "cohort?measurement=HKA&side=right")["withheld_count"] == 0
    types = get_json(harness, "cohort?measurement=CPAK")
    assert (types["count"], sum(types["types"].values()), len(types["types"]), types["bins"]) == (4, 4, 9, [])


def test_trend_groups_reports_by_scanner_and_week(harness):
    process_cohort(harness)
    process_film(harness, {"right": 1.0}, StudyDate="20221231")
    process_film(harness, {"right": 2.0}, StudyDate="20241399")
    weeks = get_json(harness, "trend?measurement=HKA")["weeks"]
    assert [tuple(week.values()) for week in weeks] == [
        ("Acme X1 ROOM1", "2024-03-04", 3, 1, 0.25, -2.7, pytest.approx(3.1097, abs=1e-3)),
        ("Sender SCANNER", "2024-03-11", 1, 0, 0, -5, None),
        ("Test", "2024-12-30", 1, 0, 0, 2, None),
    ]
    for query, expected_means in {
        "side=left&scanner=Acme X1 ROOM1": [0],
        "date_from=2023-01-01&date_to=2024-03-04": [1, -2.7],
        "date_to=2023-06-01": [1],
    }.items():
        assert [
            float(row["mean"]) for row in read_csv_rows(harness, f"trend.csv?measurement=HKA&{query}")
        ] == expected_means


def test_values_follow_rejection_identity_correction_erasure_and_retention(make_harness, database_url):
    harness = make_harness(database_url=database_url, destination=None, keep_records_days=10)
    admin = harness.create_client("admin")

    def count_values() -> int:
        count = get_json(harness, "cohort?measurement=HKA")["count"]
        assert sum(week["count"] for week in get_json(harness, "trend?measurement=HKA")["weeks"]) == count
        return count

    process_film(harness, {"right": -6.1, "left": 0.0}, PatientID="P1")
    film = process_film(harness, {"right": 4.0}, PatientID="P2")
    film.PatientID = "P3"
    harness.process_images([film])
    assert (count_values(), get_json(harness, "cohort?measurement=HKA&patient_id=P2")["count"]) == (3, 0)
    admin.post("/api/v1/revisions/1/reject", json={"reason": "Rotated."}).raise_for_status()
    assert count_values() == 2
    admin.post("/api/v1/jobs/3/erase").raise_for_status()
    assert count_values() == 1
    harness.advance_clock(11 * 86_400)
    retention.apply_retention(harness.context)
    assert count_values() == 0


@pytest.mark.parametrize(
    "path",
    [
        "jobs?value_from=1",
        "cohort",
        "cohort?measurement=hka",
        "trend?measurement=X",
        "jobs?measurement=HKA&value_to=nan",
    ],
)
def test_invalid_value_filter_is_rejected(make_harness, path):
    assert make_harness(destination=None).http.get(f"/api/v1/{path}").json()["code"] == "invalid"


def test_value_on_bin_edge_is_counted_in_upper_bin():
    values = [round(0.01 * number, 2) for number in range(-57, 58)]
    bins = cohorts._build_bins(QUANTITIES["PTI"], dict.fromkeys(values, 1))
    assert [item.count for item in bins] == [sum(item.low <= value < item.high for value in values) for item in bins]
    assert (len(bins), sum(item.count for item in bins)) == (24, len(values))
