"""Tests of API authentication, authorisation, rate limits and the audit trail."""

import json
import re

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select

from factories import build_radiograph
from kneemetry.config.roles import UserRole
from kneemetry.context import AppContext
from kneemetry.db.base import OrmBase
from kneemetry.demo.scenario import find_free_ports
from kneemetry.web.app import create_app

PASSWORD = "correct horse battery"
ANN_CREDENTIALS = {"name": "ann", "password": PASSWORD}
ROUTES_BY_MIN_ROLE = {
    "monitor": ["GET /metrics", "GET /status", "GET /session", "DELETE /session", "PUT /session/password"],
    "viewer": [
        "GET /jobs",
        "GET /jobs/1",
        "GET /results/1",
        "GET /discards",
        *(f"GET /{path}" for path in ("refusals", "cohort", "trend", "trend.csv")),
        "GET /overview",
        "GET /jobs/1/download",
        "GET /revisions/1/pdf",
        *(f"GET /{path}" for path in ("reports", "reports/text", "reports/fhir", "jobs/1/text", "export.csv")),
    ],
    "reviewer": [
        *(f"POST /jobs/1/{action}" for action in ("retry", "rerun", "resend")),
        *("POST /jobs/retry", "POST /jobs/resend"),
        *(f"POST /revisions/1/{action}" for action in ("preview", "approve", "reject")),
        *("POST /uploads", "POST /fetches", "POST /dicomweb/studies", "POST /dicomweb/studies/1"),
    ],
}
"""All other routes require the role `admin`."""


@pytest.fixture
def harness_without_pacs(make_harness):
    return make_harness(destination=None)


def list_protected_operations(harness) -> list[tuple[str, str]]:
    paths = harness.http.get("/openapi.json").json()["paths"]
    operations = [
        (method.upper(), re.sub(r"{\w+}", "1", path)) for path, methods in paths.items() for method in methods
    ]
    return [
        operation for operation in operations if operation not in (("GET", "/healthz"), ("POST", "/api/v1/session"))
    ]


def create_admin_and_reviewer(harness) -> tuple[TestClient, TestClient]:
    """Return a client with an administrator's token, and a client with the session cookie of the reviewer "ann"."""
    admin, browser = harness.create_client("admin"), TestClient(harness.http.app, base_url="https://testserver")
    assert (
        admin.post("/api/v1/users", json=ANN_CREDENTIALS | {"role": "reviewer", "full_name": "Ann"}).status_code == 201
    )
    assert browser.post("/api/v1/session", json=ANN_CREDENTIALS | {"name": "ANN"}).json()["role"] == "reviewer"
    return admin, browser


def is_authenticated(client) -> bool:
    return client.get("/api/v1/session").is_success


def list_audit_entries(admin, **filters) -> list[tuple]:
    entries = admin.get("/api/v1/audit", params=filters).json()["entries"]
    return [(entry["actor"], entry["action"], entry["detail"], entry["jobs"]) for entry in reversed(entries)]


@pytest.mark.parametrize(
    "headers",
    [{}, {"Cookie": "kneemetry_session=wrong", "Sec-Fetch-Site": "same-origin"}]
    + [
        {"Authorization": authorization}
        for authorization in (b"Bearer wrong", b"Bearer ", b"Basic secret", b"Bearer s\xe9cret")
    ],
)
def test_protected_routes_reject_invalid_credentials(harness_without_pacs, headers):
    anonymous_client = TestClient(harness_without_pacs.http.app, headers={"Content-Type": "application/json"} | headers)
    extra_routes = [
        ("GET", path) for path in ("/", "/docs", "/openapi.json", "/healthz/", "/api/v1/session", "/nowhere")
    ]
    for method, path in list_protected_operations(harness_without_pacs) + extra_routes:
        assert anonymous_client.request(method, path, content="{not json").status_code == 401, (method, path)
    assert anonymous_client.get("/healthz").status_code == 503


def test_routes_require_minimum_role(harness_without_pacs):
    min_role_by_route = {route: UserRole(role) for role, routes in ROUTES_BY_MIN_ROLE.items() for route in routes}
    for role in UserRole:
        client = harness_without_pacs.create_client(role)
        for method, path in list_protected_operations(harness_without_pacs):
            required_role = min_role_by_route.get(f"{method} {path.removeprefix('/api/v1')}", UserRole.ADMIN)
            is_allowed = client.request(method, path).status_code != 403
            assert is_allowed == role.includes(required_role), (role, method, path)


@pytest.mark.parametrize(
    ("settings", "status"), [({}, 403), ({"api_token_role": "admin"}, 200), ({"api_token_role": "none"}, 401)]
)
def test_site_token_has_configured_role(make_harness, settings, status):
    assert make_harness(destination=None, **settings).http.get("/api/v1/users").status_code == status


def test_basic_auth_is_accepted_for_docs_but_not_api(harness_without_pacs):
    browser = TestClient(harness_without_pacs.http.app)
    assert browser.get("/docs").headers["WWW-Authenticate"].startswith("Basic")
    assert [browser.get(path, auth=("any", "secret")).status_code for path in ("/docs", "/api/v1/jobs")] == [200, 401]


def test_token_is_invalid_after_expiry_revocation_or_user_disable(harness):
    admin = harness.create_client("admin")
    assert [
        admin.post("/api/v1/users", json={"name": name, "role": "viewer"}).status_code for name in ("ris", "RIS")
    ] == [201, 409]
    created_tokens = [
        admin.post("/api/v1/tokens", json={"user": "ris", "days": days}).json() for days in (1, None, None)
    ]
    clients = [
        TestClient(harness.http.app, headers={"Authorization": f"Bearer {token['token']}"}) for token in created_tokens
    ]
    assert [*map(is_authenticated, clients)] == [True, True, True]
    harness.advance_clock(86_400)
    assert admin.delete(f"/api/v1/tokens/{created_tokens[1]['id']}").json()["revoked_at"]
    assert [*map(is_authenticated, clients)] == [False, False, True]
    admin.patch("/api/v1/users/ris", json={"role": "monitor"})
    assert clients[2].get("/api/v1/jobs").status_code == 403
    admin.patch("/api/v1/users/ris", json={"disabled": True})
    assert not is_authenticated(clients[2])
    assert not any("token" in token for token in admin.get("/api/v1/tokens").json()["tokens"])


def test_secrets_are_not_stored_or_echoed(harness_without_pacs):
    admin, browser = create_admin_and_reviewer(harness_without_pacs)
    token = admin.post("/api/v1/tokens", json={"user": "ann"}).json()["token"]
    admin.patch("/api/v1/users/ann", json={"password": PASSWORD})
    responses = [
        browser.post("/api/v1/session", json={"name": PASSWORD, "password": "ann"}),
        admin.post("/api/v1/users", json={"name": "bob", "role": "viewer", "password": "horse"}),
    ]
    with harness_without_pacs.context.database.begin_read() as session:
        database_dump = repr([session.execute(select(table)).all() for table in OrmBase.metadata.sorted_tables])
    assert [response.status_code for response in responses] == [401, 422]
    assert not [
        secret for secret in ("horse", token) if secret in database_dump + responses[0].text + responses[1].text
    ]


def test_session_cookie_is_http_only_and_same_origin(harness_without_pacs):
    _, browser = create_admin_and_reviewer(harness_without_pacs)
    response = browser.post("/api/v1/session", json=ANN_CREDENTIALS)
    assert {"HttpOnly", "SameSite=strict", "Secure"} <= set(response.headers["Set-Cookie"].split("; "))
    assert browser.get("/api/v1/jobs").headers["Cache-Control"] == "no-store"
    for cross_origin_headers in ({}, {"Origin": "https://other.example"}, {"Sec-Fetch-Site": "same-site"}):
        assert browser.delete("/api/v1/session", headers=cross_origin_headers).status_code == 403
    assert browser.delete("/api/v1/session", headers={"Origin": "https://testserver"}).status_code == 204
    assert not is_authenticated(
        TestClient(harness_without_pacs.http.app, headers={"Authorization": f"Bearer {response.json()['token']}"})
    )


def test_session_expires_after_idle_or_absolute_timeout(harness):
    _, browser = create_admin_and_reviewer(harness)
    assert [harness.advance_clock(3500) or is_authenticated(browser) for _ in range(13)] == [True] * 12 + [False]
    browser.post("/api/v1/session", json=ANN_CREDENTIALS)
    assert [harness.advance_clock(seconds) or is_authenticated(browser) for seconds in (3599, 3601)] == [True, False]


def test_password_change_requires_old_password_and_ends_sessions(harness_without_pacs):
    _, browser = create_admin_and_reviewer(harness_without_pacs)
    browser.headers["Sec-Fetch-Site"], new_password = "same-origin", "another long password"
    responses = [
        browser.put("/api/v1/session/password", json={"old": old_password, "new": new_password})
        for old_password in ("guess", PASSWORD)
    ]
    assert ([response.status_code for response in responses], is_authenticated(browser)) == ([403, 204], False)
    assert browser.post("/api/v1/session", json=ANN_CREDENTIALS).status_code == 401
    assert browser.post("/api/v1/session", json=ANN_CREDENTIALS | {"password": new_password}).status_code == 200


def test_sign_in_rate_limit_is_per_address(harness_without_pacs):
    _, browser = create_admin_and_reviewer(harness_without_pacs)
    other_client = TestClient(harness_without_pacs.http.app, client=("192.0.2.9", 1))
    responses = [
        other_client.post("/api/v1/session", json=ANN_CREDENTIALS | {"password": password})
        for password in ["wrong"] * 10 + [PASSWORD]
    ]
    assert [response.status_code for response in responses] == [401] * 10 + [429]
    assert browser.post("/api/v1/session", json=ANN_CREDENTIALS).status_code == 200
    assert browser.post("/api/v1/session", json={"name": "admin", "password": ""}).status_code == 401


@pytest.mark.parametrize("character", ["\ud800", "\0"], ids=["surrogate", "NUL"])
def test_invalid_characters_are_rejected_or_preserved(harness, character):
    def request_status(method: str, path: str, body: dict) -> int:
        headers = {"Content-Type": "application/json"}
        return admin.request(method, f"/api/v1/{path}", content=json.dumps(body), headers=headers).status_code

    admin, user = harness.create_client("admin"), ANN_CREDENTIALS | {"password": PASSWORD + character}
    assert request_status("POST", "users", user | {"role": "viewer", "full_name": character}) == 422
    assert request_status("POST", "users", user | {"role": "viewer"}) == 201
    assert [
        request_status("POST", "session", fields)
        for fields in (user, ANN_CREDENTIALS, user | {"name": f"an{character}n"})
    ] == [200, 401, 422]
    for fields in (
        {"tls": {"trusted": character}},
        {"analyses": [character]},
        {"address": f"A@{character}:1"},
        {character: 1},
    ):
        assert request_status("PUT", "destinations/a", {"address": "A@127.0.0.1:1"} | fields) == 422


def test_rate_limit_and_body_size_limit_reject_requests(make_harness):
    harness = make_harness(destination=None, requests_per_minute=3)
    other_client = TestClient(harness.http.app, client=("192.0.2.9", 1))
    rejected = next(
        response for response in (harness.http.get("/api/v1/jobs") for _ in range(20)) if not response.is_success
    )
    assert (rejected.status_code, rejected.json()["detail"]) == (429, "Too many requests: the limit is 3 per 1 minute.")
    assert 1 <= int(rejected.headers["Retry-After"]) <= 60
    for body in (bytes(2_000_000), iter([bytes(500_000)] * 4)):
        assert other_client.post("/api/v1/session", content=body).status_code == 413


def test_unreachable_database_returns_503(harness_without_pacs):
    unreachable_url = f"postgresql://nobody@127.0.0.1:{find_free_ports(1)[0]}/none"
    settings = type(harness_without_pacs.settings)(
        data_dir=harness_without_pacs.settings.data_dir, api_token="secret", database_url=unreachable_url
    )
    client = TestClient(create_app(AppContext(settings)))
    responses = [
        client.get("/api/v1/jobs", headers={"Authorization": f"Bearer {token}"}) for token in ("secret", "km_x")
    ]
    assert [response.status_code for response in [*responses, client.get("/healthz")]] == [503] * 3


def test_audit_log_records_access_without_patient_identifiers(harness):
    harness.pacs.script = [0xA900]
    harness.process_images([build_radiograph(PatientID="P7", AccessionNumber="A7"), build_radiograph()])
    admin, browser = create_admin_and_reviewer(harness)
    for _ in range(3):
        browser.get("/api/v1/jobs", params={"accession": "A7"})
    browser.get(f"/api/v1/results/{browser.get('/api/v1/jobs/1').json()['deliveries'][0]['result_uid']}")
    browser.post("/api/v1/jobs/1/retry", headers={"Sec-Fetch-Site": "same-origin"})
    browser.get("/api/v1/users")
    harness.http.get("/api/v1/jobs/2")
    harness.advance_clock(60)
    browser.get("/api/v1/jobs/1")
    expected_events = [
        ("list-jobs", "accession"),
        ("read-job", ""),
        ("read-result", ""),
        ("retry-job", ""),
        ("read-job", ""),
    ]
    assert list_audit_entries(admin, patient_id="P7") == [("ann", *event, [1]) for event in expected_events]
    assert list_audit_entries(admin, job=2) == [("api-token:", "read-job", "", [2])]
    assert list_audit_entries(admin, actor="ann", action="refused") == [("ann", "refused", "list_users", [])]
    assert ("admin", "add-user", "ann: role=reviewer", []) in list_audit_entries(admin)
    assert not re.search("P7|A7|Test", repr(list_audit_entries(admin)))
