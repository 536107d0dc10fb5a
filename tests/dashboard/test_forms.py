"""Browser tests of the shared form handling: dialogs, conflicts, validation messages and expired sessions."""

import pytest
from playwright.sync_api import expect

from dashboard.conftest import PASSWORD
from factories import build_radiograph

pytestmark = pytest.mark.needs("chromium")

READ_DIALOG_STATE_SCRIPT = """(dialog) =>
    [...dialog.querySelectorAll("input, select, textarea, fieldset, [role=alert]")]
    .map((element) => [element.value, element.checked, element.hidden, element.disabled])"""
EDIT_DIALOG_SCRIPT = """(dialog) => {
    for (const field of dialog.querySelectorAll("input:not([type=hidden], [type=file]), select, textarea")) {
        if (field.matches("select")) field.selectedIndex = (field.selectedIndex + 1) % field.length;
        else if (field.matches("[type=checkbox], [type=radio]")) field.checked = !field.checked;
        else field.value = "7";
        field.dispatchEvent(new Event("change", { bubbles: true }));
    }
    dialog.querySelector("[role=alert]").hidden = false;
}"""


@pytest.fixture
def harness(make_harness):
    harness = make_harness(api_token_role="admin")
    harness.create_client("viewer", "ann")
    return harness


def get_ann(harness) -> dict:
    return harness.http.get("/api/v1/users").json()["users"][0]


def open_dialog(page, button_name: str):
    page.get_by_role("button", name=button_name).click()
    return page.locator("dialog[open]")


def save_dialog(dialog) -> dict:
    """Click Save, wait until the page has reloaded, and return the request body."""
    with dialog.page.expect_navigation(), dialog.page.expect_request("**/api/v1/users/ann") as request:
        dialog.get_by_role("button", name="Save").click()
    return request.value.post_data_json


def test_cancelled_role_is_not_saved_and_only_changes_are_sent(harness, signed_in_page_factory):
    page = signed_in_page_factory("/admin/users")
    dialog = open_dialog(page, "Change: ann")
    dialog.get_by_label("Role").select_option("admin")
    dialog.get_by_role("button", name="Cancel").click()
    open_dialog(page, "Change: ann").get_by_label("Full name").fill("Ann")
    assert save_dialog(dialog) == {"full_name": "Ann", "version": 1}
    open_dialog(page, "Change: ann").get_by_label("Full name").clear()
    assert save_dialog(dialog) == {"full_name": "", "version": 2}
    assert get_ann(harness)["role"] == "viewer"


def test_every_dialog_discards_cancelled_edits(harness, signed_in_page_factory):
    harness.process_images([build_radiograph()])
    page = signed_in_page_factory("/")
    for path in (
        "/jobs",
        "/jobs/1",
        "/jobs/1/viewer",
        "/models",
        "/admin/destinations",
        "/admin/senders",
        "/admin/users",
    ):
        page.goto(path)
        dialogs = page.locator("dialog:has(form [role=alert])").all()
        assert dialogs, path
        for dialog in dialogs:
            dialog.evaluate("(dialog) => dialog.showModal()")
            initial_state = dialog.evaluate(READ_DIALOG_STATE_SCRIPT)
            dialog.evaluate(EDIT_DIALOG_SCRIPT)
            assert dialog.evaluate(READ_DIALOG_STATE_SCRIPT) != initial_state
            page.keyboard.press("Escape")
            expect(dialog.locator("[role=alert]")).to_have_attribute("hidden", "")
            assert dialog.evaluate(READ_DIALOG_STATE_SCRIPT) == initial_state, (path, dialog.get_attribute("id"))


def test_stale_page_cannot_restore_demoted_administrator(harness, signed_in_page_factory):
    harness.http.patch("/api/v1/users/ann", json={"role": "admin"})
    page, stale_page = (signed_in_page_factory("/admin/users", name) for name in ("yan", "zoe"))
    dialog = open_dialog(page, "Change: ann")
    dialog.get_by_label("Role").select_option("viewer")
    save_dialog(dialog)

    stale_page.get_by_role("button", name="Disable: ann").click()
    expect(stale_page.locator("#toast")).to_contain_text("Not saved: disabled.")
    stale_page.get_by_role("button", name="Dismiss").click()
    dialog = open_dialog(stale_page, "Change: ann")
    dialog.get_by_label("New password").fill(PASSWORD)
    dialog.get_by_role("button", name="Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text(
        "role viewer, no full name, enabled. Not saved: a new password."
    )
    expect(dialog.get_by_label("New password")).to_have_value(PASSWORD)
    assert not get_ann(harness)["can_sign_in"]
    with stale_page.expect_navigation():
        dialog.get_by_role("button", name="Reload the page").click()
    open_dialog(stale_page, "Change: ann").get_by_label("New password").fill(PASSWORD)
    save_dialog(dialog)
    assert (get_ann(harness)["role"], get_ann(harness)["can_sign_in"]) == ("viewer", True)


def test_save_after_lost_response_changes_user_once(harness, signed_in_page_factory):
    page = signed_in_page_factory("/admin/users")
    page.route("**/api/v1/users/ann", lambda route: route.fetch() and route.abort(), times=1)
    dialog = open_dialog(page, "Change: ann")
    dialog.get_by_label("New password").fill(PASSWORD)
    dialog.get_by_role("button", name="Save").click()
    expect(dialog.get_by_role("alert")).to_have_text("The service cannot be reached.")
    assert get_ann(harness)["version"] == 2
    save_dialog(dialog)
    assert get_ann(harness)["version"] == 2


def test_validation_message_names_field_by_label(signed_in_page_factory):
    dialog = open_dialog(signed_in_page_factory("/admin/destinations"), "Add a destination")
    dialog.get_by_label("Name", exact=True).fill("archive")
    dialog.locator("[name=address]:enabled").fill("A@127.0.0.1:1")
    for checkbox in dialog.locator("[name=outputs]").all():
        checkbox.uncheck()
    dialog.get_by_role("button", name="Add", exact=True).click()
    expect(dialog.get_by_role("alert")).to_have_text("What: choose at least one.")


def test_download_after_session_expiry_shows_sign_in_page_and_returns(harness, signed_in_page_factory):
    harness.process_images([build_radiograph()])
    page = signed_in_page_factory("/")
    for path, button_name, download_name in (
        ("/jobs?state=done", "Export as CSV", "Download"),
        ("/jobs/1", "Download", "Results only"),
    ):
        page.goto(path)
        download_control = open_dialog(page, button_name).locator("a, button").get_by_text(download_name)
        harness.advance_clock(3601)
        download_control.click()
        page.get_by_label("User name").fill("zoe ")  # A phone's keyboard appends a space to a suggested word.
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        open_dialog(page, button_name)
        assert page.url.endswith(path)
        with page.expect_download() as download:
            download_control.click()
        assert download.value.suggested_filename.endswith((".csv", ".zip"))


def remove_render_blocking(route):
    """Fulfil `route` with the page as Firefox reads it. Firefox ignores the `blocking` attribute."""
    html = route.fetch().text()
    assert ' blocking="render"' in html
    route.fulfill(body=html.replace(' blocking="render"', ""), content_type="text/html")


@pytest.mark.parametrize(
    ("path", "button_name", "script_name"),
    [
        ("/jobs/1", "Download", "forms"),
        ("/jobs/1", "Resend", "bulk-actions"),
        ("/jobs/1/viewer", "Keys", "viewer/keyboard"),
    ],
)
def test_first_click_works_if_script_loads_slowly(harness, signed_in_page_factory, path, button_name, script_name):
    def delay_request(route):
        page.wait_for_timeout(1000)
        route.continue_()

    harness.process_images([build_radiograph()])
    page = signed_in_page_factory("/account")
    page.route(f"**/static/{script_name}.js", delay_request)
    page.route(f"**{path}", remove_render_blocking)
    page.goto(path, wait_until="commit")
    expect(open_dialog(page, button_name)).to_be_visible()


def test_links_work_if_script_fails_to_load(signed_in_page_factory):
    page = signed_in_page_factory("/account")
    page.route("**/static/site.js", lambda route: route.abort())
    page.goto("/jobs")
    page.get_by_role("link", name="Worklist").click()
    expect(page).to_have_url("/worklist")
