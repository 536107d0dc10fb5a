"""Playwright helpers for user actions in the viewer."""

from playwright.sync_api import expect


def wait_for_render(page) -> None:
    """Wait until the image is completely rendered and the displayed values match the landmarks."""
    expect(page.locator("#values")).to_have_attribute("aria-busy", "false")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(page.locator("#image")).to_have_attribute("aria-busy", "false")


def get_landmark_position(page, landmark: str) -> tuple[float, float]:
    wait_for_render(page)
    script = """name => {
        const { e, f } = document.querySelector(`#image [data-mark="${name}"]`).getScreenCTM();
        return [e, f];
    }"""
    return tuple(page.evaluate(script, landmark))


def drag_landmark(page, landmark: str, dx: float, dy: float) -> None:
    x, y = get_landmark_position(page, landmark)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + dx, y + dy, steps=3)
    page.mouse.up()


def select_landmark(page, landmark: str) -> None:
    wait_for_render(page)
    page.locator(f"[data-landmark={landmark}]").click()


def get_displayed_value(page, key: str) -> str:
    wait_for_render(page)
    return page.locator(f"[data-key={key}] td b").inner_text()


def approve_report(page) -> None:
    """Approve the report, and confirm the loss of any values."""
    wait_for_render(page)
    page.keyboard.press("a")
    expect(page.locator("#approve")).to_be_visible()
    expect(page.locator("#values")).to_have_attribute("aria-busy", "false")
    if (checkbox := page.get_by_label("Replace the current result anyway")).is_visible():
        checkbox.check()
    with page.expect_navigation():
        page.keyboard.press("Enter")
