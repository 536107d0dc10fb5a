"""Tests of validation messages, and of the responses that a browser gets from the API."""

import pytest
from fastapi.testclient import TestClient

USER = {"name": "ann", "role": "viewer"}
DESTINATION = {"address": "A@127.0.0.1:1"}
NAVIGATION_HEADERS = {"Accept": "text/html", "Upgrade-Insecure-Requests": "1"}
VALIDATION_CASES = [
    ("PUT /destinations/a", DESTINATION | {"outputs": []}, "choose at least one"),
    ("PUT /destinations/a", DESTINATION | {"outputs": 1}, "give a list"),
    ("PUT /destinations/a", DESTINATION | {"calling_aes": ["A" * 17]}, "enter at most 16 characters"),
    ("PUT /destinations/a", DESTINATION | {"calling_aes": [" "]}, "a value is required"),
    ("PUT /destinations/a", DESTINATION | {"tls": "on"}, "give a JSON object"),
    ("POST /users", {"name": "ann"}, "a value is required"),
    ("POST /users", USER | {"name": "a b"}, "use 1 to 64 of a-z, 0-9 and . _ @ -, and start with a letter or a digit"),
    ("POST /users", USER | {"full_name": "\n"}, "it has a character or a format that is not allowed"),
    ("POST /users", USER | {"role": "chief"}, "choose 'monitor', 'viewer', 'reviewer' or 'admin'"),
    ("POST /users", USER | {"password": "short"}, "it must have 12 to 256 characters"),
    ("POST /users", USER | {"colour": "red"}, "there is no such field"),
    ("POST /session", {"name": "ann", "password": "a" * 257}, "enter at most 256 characters"),
    ("POST /tokens", {"user": "ann", "days": 0}, "the minimum is 1"),
    ("POST /tokens", {"user": "ann", "days": 1.5}, "enter a whole number"),
    ("GET /data-set?since=yesterday", None, "enter a date as YYYY-MM-DD"),
]


@pytest.fixture
def harness(make_harness):
    return make_harness(destination=None, api_token_role="admin")


def test_validation_messages_describe_correction(harness):
    for route, body, expected_message in VALIDATION_CASES:
        method, path = route.split()
        errors = harness.http.request(method, f"/api/v1{path}", json=body).json()["detail"]
        assert [error["msg"] for error in errors] == [expected_message], (route, body)


def test_failed_download_is_page_only_for_browser_navigation(harness):
    response = harness.http.get("/api/v1/data-set?since=yesterday", headers=NAVIGATION_HEADERS)
    assert (response.status_code, response.headers["Content-Type"]) == (422, "text/html; charset=utf-8")
    assert "since: enter a date as YYYY-MM-DD" in response.text
    response = TestClient(harness.http.app).get("/api/v1/export.csv", headers={"Accept": "text/html, */*"})
    assert (response.status_code, response.json()["code"]) == (401, "unauthenticated")


def test_download_without_session_returns_to_referrer_only_on_same_host(harness):
    browser = TestClient(harness.http.app, headers=NAVIGATION_HEADERS, follow_redirects=False)
    locations = [
        browser.get("/api/v1/export.csv", headers={"Referer": referrer}).headers["Location"]
        for referrer in ("http://testserver/jobs", "http://ris.example.org/orders")
    ]
    assert locations == ["/sign-in?next=%2Fjobs", "/sign-in?next=%2Fapi%2Fv1%2Fexport.csv"]
