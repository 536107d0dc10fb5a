"""Edits of the impression, the comment, the osteotomy plan and the scale through the review API."""

import pytest

from factories import build_mr_series
from review_factories import process_both_legs


@pytest.fixture
def harness(make_harness):
    process_both_legs(harness := make_harness())
    return harness


@pytest.fixture
def post_edit(harness):
    """Return a function that posts an edit to the latest revision of the right leg."""
    client = harness.create_client("reviewer", "zoe")

    def post(action, **edit):
        revisions = [item for item in harness.get_job()["revisions"] if item["report"]["side"] == "right"]
        return client.post(f"/api/v1/revisions/{revisions[-1]['id']}/{action}", json=edit)

    return post


def get_report(harness, side="right"):
    return next(report for report in harness.get_job()["reports"] if report["side"] == side)


def get_value(harness, key, side="right"):
    return get_report(harness, side)["measurements"][key]["value"]


def move_hip(harness, dx=4):
    hip = get_report(harness)["landmarks"]["v1"]
    return {"v1": hip | {"x": hip["x"] + dx}}


def build_ruler(harness, length_mm, end_y=210):
    """Return a ruler whose points are, by default, 400 mm apart by the pixel spacing."""
    start = get_report(harness)["landmarks"]["v1"] | {"x": 150, "y": 10}
    return {"start": start, "end": start | {"y": end_y}, "length_mm": length_mm}


def test_text_edit_changes_no_value_and_can_be_removed(harness, post_edit):
    automatic = get_report(harness)
    post_edit("approve", impression=" Varus,\nas before. ", comment="<b>Rotated</b>").raise_for_status()
    report = get_report(harness)
    assert (report["impression"], report["comment"]) == ("Varus, as before.", "<b>Rotated</b>")
    assert report["measurements"] == automatic["measurements"]
    assert "&lt;b&gt;Rotated" in harness.http.get("/jobs/1").text
    post_edit("approve", impression="", comment="").raise_for_status()
    assert get_report(harness) == automatic


def test_impression_is_outdated_after_later_edit_until_confirmed(harness, post_edit):
    post_edit("approve", impression="Mild varus.", comment="Checked.").raise_for_status()
    post_edit("approve", landmarks=move_hip(harness)).raise_for_status()
    report = get_report(harness)
    assert (report["impression_edit"]["is_outdated"], report["comment"]) == (True, "Checked.")
    assert report["impression"].startswith("Varus malalignment")
    assert "<q>Mild varus.</q>" in harness.http.get("/jobs/1").text
    assert post_edit("preview", impression="Mild varus.").json()["impression"] == "Mild varus."


def test_impression_written_for_other_values_is_outdated(harness, post_edit):
    digest = post_edit("preview", impression="Mild varus.").json()["impression_edit"]["values_digest"]
    for landmarks, is_outdated in (({}, False), (move_hip(harness), True)):
        report = post_edit("preview", impression="Mild varus.", values_digest=digest, landmarks=landmarks).json()
        assert (report["impression"] != "Mild varus.") is report["impression_edit"]["is_outdated"] is is_outdated


def test_osteotomy_request_persists_until_reset(harness, post_edit):
    proposal = get_report(harness)["osteotomy"]
    post_edit("approve", osteotomy_request={"level": "both", "target_percent": 55}).raise_for_status()
    plan = post_edit("preview", landmarks=move_hip(harness)).json()["osteotomy"]
    assert [cut["bone"] for cut in plan["cuts"]] == ["femur", "tibia"]
    assert plan["predicted"]["WBL_percent"] == pytest.approx(55, abs=0.5)
    assert get_report(harness, "left")["osteotomy_request"] is None
    post_edit("approve", osteotomy_request="automatic").raise_for_status()
    assert get_report(harness)["osteotomy"] == proposal


@pytest.mark.slow
def test_ruler_scales_both_legs_until_removed(harness, post_edit):
    sides = ("right", "left")
    automatic = [get_report(harness, side)["measurements"] for side in sides]
    length, hka = get_value(harness, "leg_length"), get_value(harness, "HKA")
    post_edit("approve", ruler=build_ruler(harness, 360)).raise_for_status()
    for side in sides:
        assert get_value(harness, "leg_length", side) == pytest.approx(0.9 * length, abs=1)
        assert get_value(harness, "HKA", side) == hka
    moved = post_edit("preview", landmarks=move_hip(harness, 1)).json()
    assert moved["measurements"]["leg_length"]["value"] == pytest.approx(0.9 * length, abs=1)
    post_edit("approve", ruler="automatic").raise_for_status()
    assert [get_report(harness, side)["measurements"] for side in sides] == automatic


def test_invalid_edit_is_refused_with_its_cause(harness, post_edit):
    hinge = get_report(harness)["landmarks"]["v1"]
    for edit, expected_text in (
        ({"impression": "x" * 1001}, "1000 characters"),
        ({"comment": "a\0b"}, "control character"),
        ({"osteotomy_request": {"target_percent": 10}}, "the minimum is 30"),
        ({"osteotomy_request": {"level": "tibia", "tibia": {"hinge": hinge}}}, "metaphysis"),
        ({"ruler": build_ruler(harness, 100)}, "in millimetres"),
        ({"ruler": build_ruler(harness, 400, end_y=451)}, "outside the image"),
    ):
        response = post_edit("approve", **edit)
        assert response.is_client_error
        assert expected_text in response.text
    assert len(harness.get_job()["revisions"]) == 2


def test_plan_and_ruler_are_refused_for_mri(harness):
    ruler, client = build_ruler(harness, 400), harness.create_client("reviewer")
    harness.process_images(build_mr_series())
    for edit in ({"ruler": ruler}, {"osteotomy_request": {}}):
        assert "long-leg report" in client.post("/api/v1/revisions/3/preview", json=edit).json()["detail"]


def test_blind_labelling_responses_contain_no_conclusion(harness, post_edit):
    post_edit("approve", impression="Secret impression.", comment="Secret comment.").raise_for_status()
    client, labels = harness.create_client("reviewer"), {"landmarks": get_report(harness)["landmarks"]}
    for response in (
        client.get("/labelling/1?revision=3"),
        client.get("/labelling/revisions/3/scene"),
        client.post("/labelling/revisions/3/reading", json=labels),
    ):
        text = response.raise_for_status().text
        assert [word for word in ("Secret", "malalignment", "wedge of", "hinges", "follow-up") if word in text] == []
