"""Tests of the dashboard's HTTP responses, without a browser."""

import re

import numpy as np
import pytest
from fastapi.testclient import TestClient

from factories import build_mr_series, build_radiograph, build_texture
from kneemetry.config.roles import UserRole
from kneemetry.services import retention

FIRST_USER = {"name": "zoe", "password": "correct horse battery"}
PATHS_BY_ROLE = {
    "monitor": ["/", "/account"],
    "viewer": [
        "/jobs?q=Test",
        "/jobs?measurement=CPAK",
        "/jobs/trends?measurement=CPAK",
        "/jobs/discards",
        "/jobs/1",
        "/jobs/1/viewer",
        "/jobs/1/scene?revision=1",
        "/revisions/1/key-image",
    ],
    "reviewer": [
        "/worklist",
        "/worklist/next",
        "/upload",
        "/labelling",
        "/labelling/1",
        "/labelling/revisions/1/scene",
    ],
    "admin": [
        "/admin",
        "/admin/senders",
        "/admin/users",
        "/admin/discards",
        "/admin/audit",
        "/models",
        "/models/long-leg",
        "/models/long-leg/figures",
    ],
}


def request_tile(harness, image, level=0, column=0, row=0, job_id=1):
    params = {"image": image.SOPInstanceUID, "frame": 1, "level": level, "column": column, "row": row}
    return harness.http.get(f"/jobs/{job_id}/tile", params=params)


def decode_tile(response) -> np.ndarray:
    width, height, intercept, slope = np.frombuffer(response.raise_for_status().content[:16], "<f4")
    return intercept + slope * np.frombuffer(response.content[16:], "<u2").reshape(int(height), int(width))


def test_pages_require_minimum_role(make_harness, database_url):
    harness = make_harness(database_url=database_url)
    harness.process_images([build_radiograph()])
    anonymous_client = TestClient(harness.http.app, headers={"Accept": "text/html"}, follow_redirects=False)
    clients = {role: harness.create_client(role) for role in UserRole}
    for required_role, paths in PATHS_BY_ROLE.items():
        for path in paths:
            assert anonymous_client.get(path).headers["Location"].startswith("/sign-in?next=")
            for role, client in clients.items():
                expected_status = 200 if role.includes(UserRole(required_role)) else 403
                assert client.get(path).status_code == expected_status, (path, role)
    assert "default-src 'none'" in clients["viewer"].get("/jobs").headers["Content-Security-Policy"]


def test_first_user_requires_single_use_setup_code(harness):
    browser, code_path = TestClient(harness.http.app), harness.context.settings.data_dir / "set-up-code"
    assert "first user" in browser.get("/sign-in").text
    body = FIRST_USER | {"code": code_path.read_text()}
    assert code_path.stat().st_mode & 0o077 == 0
    for wrong_code in ("", harness.context.settings.api_token.get_secret_value()):
        assert browser.post("/sign-in/first", json=body | {"code": wrong_code}).status_code == 403
    assert browser.post("/sign-in/first", json=body).json()["role"] == "admin"
    assert browser.get("/admin/users").status_code == 200
    assert browser.post("/sign-in/first", json=body | {"name": "mallory"}).status_code == 409
    assert "first user" not in browser.get("/sign-in").text
    assert not code_path.exists()


def test_sign_in_redirects_only_to_local_paths(harness):
    for external_url in ("//example.org", "/\\example.org", "https://example.org", "javascript:1", "/\t/example.org"):
        assert 'data-redirect="/"' in harness.http.get("/sign-in", params={"next": external_url}).text
    assert 'data-redirect="/jobs?q=A1"' in harness.http.get("/sign-in", params={"next": "/jobs?q=A1"}).text


def test_tiles_preserve_stored_values_and_downsample_from_origin(harness):
    stored = build_texture(1031, 601)
    harness.process_images([image := build_radiograph(stored, ImagerPixelSpacing=[0.87, 0.5])])
    full_image = np.block(
        [[decode_tile(request_tile(harness, image, 0, column, row)) for column in range(2)] for row in range(3)]
    )
    assert np.array_equal(full_image.round(), stored)
    quarter_scale = decode_tile(request_tile(harness, image, 2))
    assert quarter_scale.shape == (258, 151)
    assert quarter_scale[:257, :150] == pytest.approx(
        stored[:1028, :600].reshape(257, 4, 150, 4).mean((1, 3)), abs=0.05
    )
    assert request_tile(harness, image, 0, 2).status_code == 404


def test_tiles_are_scoped_to_job_and_audited(harness):
    for image in (images := [build_radiograph(), build_radiograph()]):
        harness.process_images([image])
    assert [request_tile(harness, images[0], job_id=job_id).status_code for job_id in (1, 2)] == [200, 404]
    audit_entries = harness.create_client("admin").get("/api/v1/audit?action=view-images").json()["entries"]
    assert [entry["jobs"] for entry in audit_entries] == [[1]]


def test_measurements_remain_after_image_retention_but_not_after_erasure(harness):
    harness.process_images([image := build_radiograph()])
    request_tile(harness, image).raise_for_status()
    harness.advance_clock(31 * 86_400)
    retention.apply_retention(harness.context)
    assert request_tile(harness, image).status_code == 404
    assert "no longer kept" in harness.http.get("/jobs/1/scene?revision=1").json()["detail"]
    assert all('data-key="HKA"' in harness.http.get(path).text for path in ("/jobs/1", "/jobs/1/viewer"))
    assert harness.http.get("/revisions/1/key-image").content.startswith(b"\xff\xd8")
    harness.create_client("admin").post("/api/v1/jobs/1/erase").raise_for_status()
    assert harness.http.get("/revisions/1/key-image").status_code == 404
    for path in ("/jobs", "/jobs/1", "/jobs/1/viewer"):
        text = harness.http.get(path).raise_for_status().text
        assert "Test, Knee" not in text
        assert "HKA" not in re.sub(r"(?s)<form [^>]*role=\"search\".*?</form>", "", text)  # The filters list every key.


def test_slices_are_sorted_by_position_not_instance_number(harness):
    slices = build_mr_series()
    for image, number in zip(slices, [1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 6, 12], strict=True):
        image.InstanceNumber = number
    harness.process_images(slices)
    (stack,) = harness.http.get("/jobs/1/scene").json()["stacks"]
    assert [frame["image"] for frame in stack["frames"]] == [image.SOPInstanceUID for image in slices]


def test_label_is_not_blind_after_reviewer_viewed_results(harness):
    for _ in range(2):
        harness.process_images([build_radiograph()])
    reviewer = harness.create_client("reviewer")
    labels = [job["reports"][0]["landmarks"] for job in harness.list_jobs()]
    reviewer.get("/jobs/2")
    assert "not recorded as blind" in reviewer.get("/labelling/2").text
    for revision, landmarks in enumerate(labels, 1):
        reviewer.post(
            f"/labelling/revisions/{revision}", json={"landmarks": landmarks, "blind": True}
        ).raise_for_status()
    assert [job["revisions"][-1]["blind"] for job in harness.list_jobs()] == [True, False]
