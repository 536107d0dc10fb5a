"""Tests of single sign-on against a mock provider: token validation, user mapping, settings and `doctor`."""

import logging
import ssl
import subprocess
import sys
from urllib.parse import parse_qsl, urlsplit

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from fastapi.testclient import TestClient
from joserfc import jws, jwt
from joserfc.jwk import OctKey
from pydantic import ValidationError

import peers
from identity_providers import CLIENT_SECRET, build_oidc_settings, run_mock_provider
from kneemetry.config.settings import Settings
from kneemetry.demo.scenario import find_free_ports
from kneemetry.errors import PeerError
from kneemetry.runtime import diagnostics

SERVER_URL, CALLBACK_PATH = "https://testserver", "/sign-in/oidc/callback"
PASSWORD = "correct horse battery"
ANN_CLAIMS = {"sub": "1", "preferred_username": "ann", "name": "Ann Example", "groups": ["radiologists"]}


@pytest.fixture
def provider():
    with run_mock_provider() as mock_provider:
        yield mock_provider


@pytest.fixture
def oidc_settings(provider):
    return build_oidc_settings(provider.issuer, SERVER_URL)


@pytest.fixture
def harness(make_harness, oidc_settings):
    return make_harness(destination=None, api_token_role="admin", **oidc_settings)


def create_browser(harness) -> TestClient:
    headers = {"Sec-Fetch-Site": "same-origin"}
    return TestClient(harness.http.app, base_url=SERVER_URL, headers=headers, follow_redirects=False)


def start_sign_in(browser, **params) -> dict:
    """Return the parameters of the authorization request."""
    return dict(parse_qsl(urlsplit(browser.get("/sign-in/oidc", params=params).headers["Location"]).query))


def complete_sign_in(browser, provider, parameters: dict, **claims):
    provider.claims = ANN_CLAIMS | {"nonce": parameters["nonce"]} | claims
    return browser.get(CALLBACK_PATH, params={"state": parameters["state"], "code": "code"})


def sign_in(harness, provider, **claims):
    """Sign in with a new browser. Return the browser and the response to the callback."""
    browser = create_browser(harness)
    return browser, complete_sign_in(browser, provider, start_sign_in(browser), **claims)


def get_session(browser) -> dict | None:
    response = browser.get("/api/v1/session")
    return response.json() if response.is_success else None


def list_users(harness) -> list[tuple]:
    return [(user["name"], user["role"]) for user in harness.http.get("/api/v1/users").json()["users"]]


def assert_refused(harness, browser, response, message: str) -> None:
    assert (response.status_code, get_session(browser), list_users(harness)) == (403, None, [])
    assert message in response.text
    assert message in harness.http.get("/api/v1/audit?action=refused").json()["entries"][0]["detail"]


def test_sign_in_uses_pkce_and_sets_restricted_cookies(harness, provider):
    browser = create_browser(harness)
    state_cookie = browser.get("/sign-in/oidc").headers["Set-Cookie"]
    assert {"HttpOnly", "Secure", "Max-Age=600", f"Path={CALLBACK_PATH}"} <= set(state_cookie.split("; "))
    parameters = start_sign_in(browser, next="/jobs?q=A1")
    response = complete_sign_in(browser, provider, parameters)
    assert get_session(browser) == {"name": "ann", "full_name": "Ann Example", "role": "reviewer"}
    assert "url=/jobs?q=A1" in response.text
    assert {"HttpOnly", "Secure", "SameSite=strict"} <= set(response.headers.get_list("Set-Cookie")[0].split("; "))
    assert parameters["code_challenge"] == create_s256_code_challenge(provider.token_requests[0]["code_verifier"])
    assert 'url=/"' in complete_sign_in(browser, provider, start_sign_in(browser, next="//example.org")).text


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"iss": "https://other.example"}, "wrong issuer"),
        ({"aud": "other-client"}, "wrong audience"),
        ({"aud": ["kneemetry", "other-client"], "azp": "other-client"}, "no valid claim azp"),
        ({"nonce": "other"}, "wrong nonce"),
        ({"nonce": None}, "wrong nonce"),
        ({"exp": 1_700_000_000}, "has expired"),
        ({"sub": ""}, "no valid claim sub"),
        ({"groups": ["porters"]}, "no group of the account has a role"),
        ({"groups": None}, "sent no groups"),
    ],
)
def test_invalid_claim_is_refused(harness, provider, claims, message):
    assert_refused(harness, *sign_in(harness, provider, **claims), message)


@pytest.mark.filterwarnings("ignore:.*none")
@pytest.mark.parametrize("algorithm", ["ES256", "HS256", "none"])
def test_invalid_signature_is_refused(harness, provider, algorithm):
    key = provider.generate_key() if algorithm == "ES256" else OctKey.import_key(CLIENT_SECRET)
    registry = jws.JWSRegistry(algorithms=[algorithm])
    provider.encode_id_token = lambda claims: jwt.encode({"alg": algorithm, "kid": "1"}, claims, key, registry=registry)
    assert_refused(harness, *sign_in(harness, provider), "no valid signature")


def test_state_is_bound_to_browser_and_used_once(harness, provider):
    browser, other_browser = create_browser(harness), create_browser(harness)
    first_tab, second_tab = start_sign_in(browser), start_sign_in(browser)
    for client, parameters in ((other_browser, first_tab), (browser, first_tab | {"state": "other"})):
        assert_refused(harness, client, complete_sign_in(client, provider, parameters), "started in another browser")
    assert not provider.token_requests
    responses = [complete_sign_in(browser, provider, tab) for tab in (first_tab, second_tab, first_tab)]
    assert [response.status_code for response in responses] == [200, 200, 403]


def test_error_from_authorization_endpoint_is_shown(harness):
    browser = create_browser(harness)
    response = browser.get(CALLBACK_PATH, params={"state": start_sign_in(browser)["state"], "error": "access_denied"})
    assert_refused(harness, browser, response, "refused the sign-in (access_denied)")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, {"error": "invalid_client", "error_description": CLIENT_SECRET}, "Check oidc_client_id"),
        (400, {"error": CLIENT_SECRET}, "refused the sign-in."),
        (500, CLIENT_SECRET, "HTTP status 500 for /token"),
        (200, CLIENT_SECRET, "not valid OpenID Connect"),
        (200, {"access_token": "access"}, "no ID token"),
    ],
)
def test_token_endpoint_failure_does_not_reveal_secret(harness, provider, caplog, status, body, message):
    caplog.set_level(logging.DEBUG)
    provider.responses["/token"] = status, body
    browser, response = sign_in(harness, provider)
    assert_refused(harness, browser, response, message)
    assert message in caplog.text
    assert CLIENT_SECRET not in response.text + caplog.text + harness.http.get("/api/v1/audit").text


def test_identity_is_issuer_and_subject_not_name(make_harness, oidc_settings, provider, database_url):
    harness = make_harness(destination=None, api_token_role="admin", database_url=database_url, **oidc_settings)
    harness.create_client("admin", "ann", password=PASSWORD)
    claim_sets = [{}, {"sub": "2"}, {"preferred_username": "renamed"}, {"sub": "3", "preferred_username": "A\\Müller"}]
    names = [get_session(sign_in(harness, provider, **claims)[0])["name"] for claims in claim_sets]
    assert names == ["ann-2", "ann-3", "ann-2", "a-muller"]
    with run_mock_provider() as other_provider:
        settings = build_oidc_settings(other_provider.issuer, SERVER_URL)
        other_harness = make_harness(destination=None, database_url=database_url, **settings)
        assert get_session(sign_in(other_harness, other_provider)[0])["name"] == "ann-4"
    response = create_browser(harness).post("/api/v1/session", json={"name": "ann", "password": PASSWORD})
    assert response.json()["role"] == "admin"


def test_long_names_are_truncated_and_stay_unique(harness, provider):
    claims = {"preferred_username": "a" * 80, "name": "Ann\n" + "e" * 80}
    sessions = [get_session(sign_in(harness, provider, sub=subject, **claims)[0]) for subject in "12"]
    assert [session["name"] for session in sessions] == ["a" * 64, "a" * 62 + "-2"]
    assert sessions[0]["full_name"] == "Ann " + "e" * 60


def test_role_follows_groups_at_each_sign_in(harness, provider):
    browser, _ = sign_in(harness, provider, groups=["orthopaedics", "pacs-admins", "porters"])
    assert get_session(browser)["role"] == "admin"
    sign_in(harness, provider, groups="orthopaedics")
    assert get_session(browser)["role"] == "viewer"
    assert sign_in(harness, provider, groups=["porters"])[1].status_code == 403
    assert get_session(browser) is None
    (entry,) = harness.http.get("/api/v1/audit?action=change-user").json()["entries"]
    assert (entry["actor"], entry["detail"]) == ("single-sign-on:", "ann: role=viewer")


def test_user_can_only_be_disabled_and_enabled_locally(harness, provider):
    sign_in(harness, provider)
    for body in ({"password": PASSWORD}, {"role": "admin"}):
        assert harness.http.patch("/api/v1/users/ann", json=body).status_code == 409
    assert harness.http.post("/api/v1/tokens", json={"user": "ann"}).status_code == 409
    assert create_browser(harness).post("/api/v1/session", json={"name": "ann", "password": ""}).status_code == 401
    for disabled, status in ((True, 403), (False, 200)):
        harness.http.patch("/api/v1/users/ann", json={"disabled": disabled})
        assert sign_in(harness, provider)[1].status_code == status


def test_nested_groups_claim_is_read_from_user_info_of_same_subject(make_harness, oidc_settings, provider):
    harness = make_harness(destination=None, oidc_groups_claim="realm_access.roles", **oidc_settings)
    provider.responses["/userinfo"] = 200, {"sub": "1", "realm_access": {"roles": ["pacs-admins"]}}
    assert get_session(sign_in(harness, provider)[0])["role"] == "admin"
    assert get_session(sign_in(harness, provider, sub="2")[0]) is None


def test_sign_in_after_sign_out_asks_for_credentials(harness, provider):
    browser, _ = sign_in(harness, provider)
    browser.delete("/api/v1/session")
    parameters = start_sign_in(browser)
    assert parameters["prompt"] == "login"
    complete_sign_in(browser, provider, parameters)
    assert "prompt" not in start_sign_in(browser)


def test_unreachable_provider_leaves_local_sign_in_available(make_harness):
    settings = build_oidc_settings(f"http://127.0.0.1:{find_free_ports(1)[0]}", SERVER_URL)
    response = create_browser(make_harness(destination=None, **settings)).get("/sign-in/oidc")
    assert response.status_code == 502
    assert "cannot be reached" in response.text
    assert "Sign in with a local account" in response.text


def test_routes_do_not_exist_without_issuer(make_harness):
    browser = create_browser(make_harness(destination=None))
    assert [browser.get(path).status_code for path in ("/sign-in/oidc", CALLBACK_PATH)] == [404, 404]
    assert "single sign-on" not in browser.get("/sign-in").text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"oidc_roles": {}}, "also needs oidc_roles"),
        ({"oidc_issuer": "http://login.example.org"}, "http is only for loopback"),
        ({"oidc_redirect_url": SERVER_URL}, "write it as https://host/sign-in/oidc/callback"),
        ({"oidc_scopes": "openid,profile"}, "must include openid"),
    ],
)
def test_invalid_settings_are_refused(oidc_settings, overrides, message):
    with pytest.raises(ValidationError, match=message):
        Settings(**oidc_settings | overrides)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"issuer": "https://other.example"}, "another issuer"), ({"token_endpoint": None}, "no HTTPS token_endpoint")],
)
def test_doctor_reports_invalid_metadata(provider, oidc_settings, metadata, message):
    provider.metadata |= metadata
    with pytest.raises(PeerError, match=message):
        diagnostics._CHECKS["single sign-on"](Settings(**oidc_settings))


def test_provider_certificate_is_verified(tmp_path):
    authority, tls_context = peers.CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(*authority.issue_certificate("provider"))
    with run_mock_provider(tls_context) as provider:
        settings, check = build_oidc_settings(provider.issuer, SERVER_URL), diagnostics._CHECKS["single sign-on"]
        assert check(Settings(**settings, oidc_trusted=authority.pem))[0] == "ok"
        with pytest.raises(PeerError, match="certificate verify failed"):
            check(Settings(**settings))


@pytest.mark.slow
def test_other_roles_do_not_import_authlib():
    modules = "cli", "runtime.entry_points", "scp.listener", "workers.measure_task", "workers.send_task"
    imports = ", ".join(f"kneemetry.{module}" for module in modules)
    subprocess.run([sys.executable, "-c", f"import sys, {imports}; assert 'authlib' not in sys.modules"], check=True)
