import shutil

import pytest
from in_browser import PATIENCE_MS
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SIZES = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 320, "height": 640}}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need chromium on the PATH."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(params=SIZES)
def visit(browser, request):
    """Opens a server's page, which must raise no error, ask nothing of any other origin, and end within its width."""
    faults, size = [], SIZES[request.param]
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
        assert {page.evaluate("document.documentElement.scrollWidth") for page in context.pages} == {size["width"]}
    assert faults == []
