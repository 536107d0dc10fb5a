"""Repeated and conditional review requests, and the checks of a report's side."""

import numpy as np
import pytest

from demo_films import MODELS, PIXEL_MM, TRUTH, load_demo_pixels
from factories import build_radiograph
from kneemetry.analyses import ANALYSES
from kneemetry.repositories import reviews
from review_factories import measure_both_legs, process_both_legs
from service.test_reviews import LANDMARK_ERROR_FIELDS, build_move_edit, get_latest_revision, post_review


@pytest.fixture
def sqlite_harness(make_harness):
    return make_harness()


def get_latest_by_side(harness):
    return {item["report"]["side"]: item for item in harness.get_job()["revisions"] if item["reviewable"]}


def rerun_job(harness, client):
    client.post("/api/v1/jobs/1/rerun").raise_for_status()
    harness.process_images([])


def test_repeated_request_has_no_effect_and_any_other_is_stale(harness, monkeypatch):
    harness.process_images([build_radiograph()])
    client, other_client = (harness.create_client("reviewer", name) for name in ("zoe", "max"))
    base, commit = get_latest_revision(harness.get_job()), reviews.commit_review
    edit = build_move_edit(base, x=4)

    def commit_after_duplicate(*arguments):
        monkeypatch.setattr(reviews, "commit_review", commit)
        post_review(client, base, "approve", edit).raise_for_status()
        commit(*arguments)

    monkeypatch.setattr(reviews, "commit_review", commit_after_duplicate)
    approved = get_latest_revision(post_review(client, base, "approve", edit).raise_for_status().json())
    responses = [
        post_review(other_client, base, "approve", edit),
        post_review(client, base, "approve", build_move_edit(base, x=5)),
        *(post_review(client, approved, "reject", {"reason": reason}) for reason in ("Blurred.", "Blurred.", "Other.")),
        post_review(client, base, "approve", edit),
    ]
    assert [response.status_code for response in responses] == [409, 409, 200, 200, 409, 200]
    assert [revision["verdict"] for revision in harness.get_job()["revisions"]] == [None, "approved", "rejected"]


def test_review_with_version_is_stale_after_new_proposal(sqlite_harness):
    harness, client = sqlite_harness, sqlite_harness.create_client("reviewer")
    harness.process_images([build_radiograph()])
    base = get_latest_revision(post_review(client, {"id": 1}, "approve").json())
    harness.leg_analysis.report_fields = LANDMARK_ERROR_FIELDS
    rerun_job(harness, client)
    for action, body in (("preview", {}), ("approve", {}), ("reject", {"reason": "Blurred."})):
        problem = post_review(client, base, action, body | {"version": base["version"]}).json()
        assert (problem["code"], problem["current_revision_id"]) == ("stale-revision", base["id"])
    version = get_latest_revision(harness.get_job())["version"]
    post_review(client, base, "approve", {"version": version}).raise_for_status()


def test_swapped_sides_persist_after_new_model_result(sqlite_harness):
    def measure_shifted_legs(study):
        return [report.model_copy(update={"side_assumed": True}) for report in measure_both_legs(study)]

    harness, client = sqlite_harness, sqlite_harness.create_client("reviewer")
    process_both_legs(harness)
    left_hip = get_latest_by_side(harness)["left"]["report"]["landmarks"]["v1"]
    post_review(client, {"id": 1}, "approve", {"side": "left"}).raise_for_status()
    harness.leg_analysis.create_reports = measure_shifted_legs
    rerun_job(harness, client)
    right = get_latest_by_side(harness)["right"]
    assert (right["number"], right["verdict"], right["report"]["landmarks"]["v1"]) == (3, None, left_hip)
    assert "LLD" in right["report"]["measurements"]
    response = post_review(client, right, "approve", {"side": "left"})
    assert "Another verified report is for the left leg" in response.json()["detail"]
    rerun_job(harness, client)
    assert get_latest_by_side(harness)["right"]["id"] == right["id"]


def test_landmarks_on_other_leg_are_refused_also_after_its_rejection(sqlite_harness):
    harness, client = sqlite_harness, sqlite_harness.create_client("reviewer")
    process_both_legs(harness)
    left = get_latest_by_side(harness)["left"]
    edit = {"start": "blank", "landmarks": left["report"]["landmarks"]}
    assert "not on that leg" in post_review(client, {"id": 1}, "approve", edit).json()["detail"]
    post_review(client, left, "reject", {"reason": "Rotated."}).raise_for_status()
    right = get_latest_by_side(harness)["right"]
    assert "not on that leg" in post_review(client, right, "approve", edit).json()["detail"]
    post_review(client, right, "preview", build_move_edit(right, x=90)).raise_for_status()


@pytest.mark.slow
def test_stating_side_of_single_leg_removes_side_conflict(sqlite_harness):
    harness, client, pixels = sqlite_harness, sqlite_harness.create_client("reviewer"), load_demo_pixels()
    harness.leg_analysis.analyse_series = lambda study, _, hints: ANALYSES["long-leg"].analyse_series(
        study, MODELS, hints
    )
    right_leg = np.ascontiguousarray(pixels[:, : pixels.shape[1] // 2])
    harness.process_images([build_radiograph(right_leg, ImagerPixelSpacing=[PIXEL_MM] * 2, ImageLaterality="L")])
    assert "stated as left" in post_review(client, {"id": 1}, "preview").json()["withheld"]["HKA"]
    report = post_review(client, {"id": 1}, "preview", {"side": "left"}).json()
    assert report["withheld"]["HKA"] == "The centre of the femoral head was not found."
    (report,) = post_review(client, {"id": 1}, "approve", {"side": "right"}).json()["reports"]
    assert report["measurements"]["HKA"]["value"] == pytest.approx(TRUTH["right"]["HKA"], abs=0.6)
