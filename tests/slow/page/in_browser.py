"""What a person does on the page, and what they see there."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

#: The first search of each kind loads a model.
PATIENCE_MS = 300_000
MARKUP = "<img src=x onerror=alert(1)>"

#: A test runs in Chromium at a desktop's size, unless it has one of these marks.
on_a_phone_too = pytest.mark.parametrize("visit", ["desktop", "phone"], indirect=True)
in_firefox_too = pytest.mark.parametrize("visit", ["desktop", "firefox"], indirect=True)
everywhere = pytest.mark.parametrize("visit", ["desktop", "phone", "firefox"], indirect=True)


def settled(page):
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


@contextmanager
def searching(page):
    """Waits until the answer to the search that the block sets off is shown."""
    with page.expect_response(re.compile("/(search|browse)$")):
        yield
    settled(page)


def enter(page, text, box="Query"):
    page.get_by_label(box, exact=True).fill(text)
    page.keyboard.press("Enter")
    settled(page)


def click(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def tool(page, id, name):
    """One of the small buttons beside a hit."""
    return page.locator(f"#results :is(li, tr):has([data-id='{id}'])").get_by_role("button", name=name, exact=True)


def items(page):
    return page.locator("#results [data-id]")


def ids(page):
    return items(page).evaluate_all("all => all.map(item => item.dataset.id)")


def cells(page):
    """Without the first, which is the id."""
    rows = page.locator("#results tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].slice(1).map(cell => cell.textContent))")


def paste(page, text, name, content):
    """Says whether the browser was left to paste the text itself."""
    script = """([text, name, bytes]) => {
        const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", text);
        clipboardData.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
        const event = new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true });
        return document.activeElement.dispatchEvent(event);
    }"""
    return page.evaluate(script, [text, name, list(content)])
