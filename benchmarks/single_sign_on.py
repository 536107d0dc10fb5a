"""The time of the two requests of a single sign-on with Glewlwyd, for a user with few and with many groups."""

import shutil
from functools import partial
from urllib.parse import urljoin

import httpx2

import peers
from benchmarks.runner import BenchmarkRunner
from identity_providers import PROVIDER_PASSWORD, build_oidc_settings, run_glewlwyd
from kneemetry.config.oidc import START_PATH

_GROUP_COUNTS = (1, 200)


def run_benchmark(runner: BenchmarkRunner) -> None:
    if not shutil.which("glewlwyd"):
        runner.print_skipped("single sign-on", "glewlwyd is not installed")
        return
    service = peers.ServiceProcess(runner.directory)
    with run_glewlwyd(runner.directory) as provider:
        settings = build_oidc_settings(provider.issuer, f"http://127.0.0.1:{service.http_port}")
        service.update_settings(settings)
        provider.register_client(settings["oidc_redirect_url"])
        for group_count in _GROUP_COUNTS:
            user_name = f"user-{group_count}"
            provider.set_user(user_name, ["radiologists", *(f"group-{index}" for index in range(1, group_count))])
            with service.run_server("web"), peers.create_http_client(service.http_port) as browser:
                credentials = {"username": user_name, "password": PROVIDER_PASSWORD}
                browser.post(urljoin(provider.issuer, "auth/"), json=credentials).raise_for_status()
                runner.compare_timings(f"group count {group_count}", {"kneemetry": partial(_time_sign_in, browser)})


def _time_sign_in(browser: httpx2.Client) -> float:
    """Sign in with the provider session of `browser`, and return the seconds of the requests to kneemetry."""
    start = browser.get(START_PATH)
    authorization = browser.get(f"{start.headers['Location']}&g_continue")
    callback = browser.get(authorization.headers["Location"]).raise_for_status()
    browser.get("/api/v1/session").raise_for_status()
    return (start.elapsed + callback.elapsed).total_seconds()
