"""Tests of conditional and idempotent changes to users."""

import pytest
from fastapi.testclient import TestClient

PASSWORD = "correct horse battery"
USER_PATH = "/api/v1/users/ann"


@pytest.fixture
def admin(harness):
    client = harness.create_client("admin")
    assert client.post("/api/v1/users", json={"name": "ann", "role": "admin"}).json()["version"] == 1
    return client


def test_stale_change_is_refused_and_describes_both_states(admin):
    assert admin.patch(USER_PATH, json={"role": "viewer", "version": 1}).json()["version"] == 2
    response = admin.patch(USER_PATH, json={"role": "admin", "password": PASSWORD, "version": 1})
    assert (response.status_code, response.json()["code"]) == (409, "conflict")
    assert response.json()["detail"].endswith(
        "is now: role viewer, no full name, enabled. Not saved: role admin, a new password."
    )
    user = admin.get("/api/v1/users").json()["users"][1]
    assert (user["role"], user["can_sign_in"], user["version"]) == ("viewer", False, 2)


def test_repeated_change_is_applied_once(harness, admin):
    body, browser = {"role": "viewer", "password": PASSWORD, "version": 1}, TestClient(harness.http.app)
    first_response = admin.patch(USER_PATH, json=body)
    browser.post("/api/v1/session", json={"name": "ann", "password": PASSWORD})
    assert admin.patch(USER_PATH, json=body).json() == first_response.json()
    assert browser.get("/api/v1/session").is_success
    assert len(admin.get("/api/v1/audit?action=change-user").json()["entries"]) == 1
    assert admin.patch(USER_PATH, json=body | {"password": "another long password"}).status_code == 409


def test_change_without_version_is_unconditional(admin):
    users = [admin.patch(USER_PATH, json={"role": role}).json() for role in ("viewer", "viewer", "reviewer")]
    assert [(user["role"], user["version"]) for user in users] == [("viewer", 2), ("viewer", 2), ("reviewer", 3)]
