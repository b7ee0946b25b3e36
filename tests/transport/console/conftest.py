import os
import shutil
from datetime import datetime, timezone

import pytest

WITHOUT_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def zone_far_from_midnight():
    """The page reviews "today", and puts a date before the times of any other day."""
    return "UTC" if 1 <= datetime.now(timezone.utc).hour < 23 else "Asia/Tokyo"


# Not for the session: Playwright holds this thread's event loop, which async tests need.
@pytest.fixture(scope="module")
def browser():
    # The shell is the same engine without the window's own pages, which cost a second a test.
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=WITHOUT_NETWORK)


@pytest.fixture
def page(browser):
    """Fails the test on an error in a script, a dialog, or anything that the CSP had to stop."""
    faults = []
    # A request must fit in the window, also where the workspace's long path wraps once more.
    viewport = {"width": 1280, "height": 820}
    with browser.new_context(viewport=viewport, timezone_id=zone_far_from_midnight()) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
