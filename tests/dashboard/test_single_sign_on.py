"""Browser tests of single sign-on against Glewlwyd, a real OpenID Connect provider."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from dashboard.conftest import PASSWORD, TIMEOUT_MS
from identity_providers import CLIENT_SECRET, PROVIDER_PASSWORD, build_oidc_settings, run_glewlwyd
from kneemetry.config.settings import Settings
from kneemetry.errors import PeerError
from kneemetry.runtime import diagnostics

pytestmark = pytest.mark.needs("chromium", "glewlwyd")


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with run_glewlwyd(tmp_path_factory.mktemp("glewlwyd")) as glewlwyd:
        yield glewlwyd


@pytest.fixture
def oidc_settings(provider, server_socket):
    settings = build_oidc_settings(provider.issuer, f"http://127.0.0.1:{server_socket.getsockname()[1]}")
    provider.register_client(settings["oidc_redirect_url"])
    return settings


@pytest.fixture
def harness(make_harness, oidc_settings):
    return make_harness(destination=None, **oidc_settings)


@pytest.fixture
def sign_in(browser, server_url):
    """Yield a function that opens `path` in a new browser context and signs in at the provider as `name`.

    It does not use `page_factory`, which fails a test on a request to another host.
    """

    def open_page(name: str, path: str = "/"):
        context = stack.enter_context(browser.new_context(base_url=server_url, locale="en"))
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.goto(path)
        page.get_by_role("link", name="Continue with single sign-on").click()
        page.locator("#username").fill(name)
        page.locator("#password").fill(PROVIDER_PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Continue").click()
        expect(page.locator(".user-menu, #single-sign-on-error")).to_be_visible()
        return page

    with ExitStack() as stack:
        yield open_page


def test_sign_in_opens_requested_page_and_role_follows_groups(provider, sign_in, caplog):
    caplog.set_level(logging.DEBUG)
    provider.set_user("ann", ["porters", "pacs-admins"])
    page = sign_in("ann", "/jobs?q=A1")
    assert page.url.endswith("/jobs?q=A1")
    page.get_by_role("link", name="Dr Ann").click()
    expect(page.get_by_text("Signed in as ann, with the role admin.")).to_be_visible()
    expect(page.get_by_label("Current password")).to_have_count(0)

    provider.set_user("ann", ["orthopaedics"])
    expect(sign_in("ann", "/account").get_by_text("with the role viewer")).to_be_visible()
    assert page.goto("/admin/users").status == 403

    provider.set_user("ann", ["porters"])
    refused_page = sign_in("ann")
    expect(refused_page.locator("#single-sign-on-error")).to_contain_text("no group of the account has a role")
    assert page.request.get("/api/v1/session").status == 401
    assert CLIENT_SECRET not in caplog.text + refused_page.content()


def test_local_account_is_not_taken_over_and_disabled_user_is_refused(provider, sign_in, signed_in_page_factory):
    admin_page = signed_in_page_factory("/admin/users", "zoe")
    provider.set_user("zoe", ["orthopaedics"])
    expect(sign_in("zoe", "/account").get_by_text("Signed in as zoe-2, with the role viewer.")).to_be_visible()
    admin_page.reload()
    with admin_page.expect_navigation():
        admin_page.get_by_role("button", name="Disable: zoe-2").click()
    page = sign_in("zoe")
    expect(page.locator("#single-sign-on-error")).to_contain_text("the account is disabled")
    page.get_by_label("User name").fill("zoe")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("link", name="Admin")).to_be_visible()


def test_sign_in_after_sign_out_requires_password_at_provider(provider, sign_in):
    provider.set_user("bob", ["radiologists"])
    page = sign_in("bob")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_role("link", name="Continue with single sign-on").click()
    expect(page.locator("#password")).to_be_visible()
    assert page.url.startswith(provider.issuer.removesuffix("api/oidc"))


def test_doctor_checks_client_secret(oidc_settings):
    check = diagnostics._CHECKS["single sign-on"]
    with ThreadPoolExecutor() as executor:  # Playwright's event loop occupies the main thread.
        assert executor.submit(check, Settings(**oidc_settings)).result()[0] == "ok"
        with pytest.raises(PeerError, match="refused the client"):
            executor.submit(check, Settings(**oidc_settings | {"oidc_client_secret": "wrong"})).result()
