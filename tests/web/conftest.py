from contextlib import closing

import pytest
from playwright.sync_api import expect

from support.browser import CHROMIUM, BrowsedController, chromium

expect.set_options(timeout=30_000)


@pytest.fixture
def served(tmp_path):
    with closing(BrowsedController(tmp_path)) as controller:
        yield controller


# Not for the session: Playwright keeps an event loop running in this thread, which other tests need.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, served):
    """Fails the test if the page raises, breaks its own policy, or asks anything of another server."""
    faults = []
    with closing(browser.new_context(viewport={"width": 1280, "height": 900})) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(served.address) or faults.append(sent.url))
        yield page
    assert faults == []
