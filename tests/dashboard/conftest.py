"""Fixtures that serve the dashboard in this process and open it in Debian's Chromium."""

import shutil
import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from kneemetry.accounts import users
from kneemetry.accounts.audit import Actor
from service.conftest import ServiceHarness

PASSWORD = "correct horse battery"
DESKTOP_OPTIONS = {"viewport": {"width": 1280, "height": 800}}
PHONE_OPTIONS = {
    "viewport": {"width": 390, "height": 844},
    "is_mobile": True,
    "has_touch": True,
    "device_scale_factor": 2,
}
TIMEOUT_MS = 180_000

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page_factory(browser):
    """Yield a function that opens a page.

    A script error, a CSP violation or a request to another host fails the test.
    """
    errors = []

    def create_page(server_url: str, *, phone: bool = False):
        context = stack.enter_context(
            browser.new_context(base_url=server_url, **PHONE_OPTIONS if phone else DESKTOP_OPTIONS)
        )
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda event: errors.append(event.error.stack))
        context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        context.on("request", lambda request: request.url.startswith(server_url) or errors.append(request.url))
        return context.new_page()

    with ExitStack() as stack:
        yield create_page
    assert not errors


@pytest.fixture
def make_harness(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda **settings: ServiceHarness(tmp_path / "data", stack, **settings)


@pytest.fixture
def harness(make_harness):
    return make_harness()


@pytest.fixture
def server_socket():
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        yield listening_socket


@pytest.fixture
def server_url(harness, server_socket):
    server = uvicorn.Server(uvicorn.Config(harness.http.app, log_config=None, timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, args=([server_socket],))
    thread.start()
    yield f"http://127.0.0.1:{server_socket.getsockname()[1]}"
    server.should_exit = True
    thread.join()


@pytest.fixture
def signed_in_page_factory(harness, server_url, page_factory):
    """Return a function that creates a user, signs in and opens `path` in a new browser context."""

    def create_page(path: str, name: str = "zoe", role: str = "admin", **options):
        new_user = users.NewUser(name=name, full_name=name.capitalize(), role=role, password=PASSWORD)
        users.add_user(harness.context.database, Actor("test:"), new_user)
        page = page_factory(server_url, **options)
        assert page.request.post("/api/v1/session", data={"name": name, "password": PASSWORD}).ok
        page.goto(path)
        return page

    return create_page
