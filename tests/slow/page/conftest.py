import shutil

import pytest
from in_browser import PATIENCE_MS
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SIZES = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 320, "height": 640}}


def found(*names):
    paths = [path for path in map(shutil.which, names) if path]
    assert paths, f"These tests need {names[0]} on the PATH."
    return paths[0]


@pytest.fixture(scope="module")
def driver():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def chromium(driver):
    return driver.chromium.launch(executable_path=found("chromium", "chromium-browser"), args=FLAGS)


@pytest.fixture(scope="module")
def firefox(driver):
    """This channel drives the system's own Firefox, by WebDriver BiDi."""
    return driver.firefox.launch(channel="moz-firefox", executable_path=found("firefox", "firefox-esr"))


@pytest.fixture
def visit(request):
    """Opens a server's page, which must raise no error, ask nothing of any other origin, and end within its width."""
    where = getattr(request, "param", "desktop")
    faults, size = [], SIZES.get(where, SIZES["desktop"])
    browser = request.getfixturevalue("firefox" if where == "firefox" else "chromium")
    with browser.new_context(viewport=size) as context:
        context.set_default_timeout(PATIENCE_MS)

        def opened(client, address=None):
            page, home = context.new_page(), str(client.base_url)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith((home, "data:")) or faults.append(sent.url))
            page.goto(address or home)
            expect(
                page.locator("#results[aria-busy=false], #question[aria-busy=false], #unlock:visible")
            ).to_be_visible()
            return page

        yield opened
        assert 0 < max(page.evaluate("document.documentElement.scrollWidth") for page in context.pages) <= size["width"]
    assert faults == []
