"""Shaping a query in a real browser, on a store of pictures with a second modality. No model is needed."""

import re
import shutil

import numpy as np
import pytest
from in_browser import click, enter, everywhere, ids, in_firefox_too, items, searching, tool
from PIL import Image
from playwright.sync_api import expect
from samples import CLASSES, chunk
from test_changing_routes import by_colour
from test_server import answer, search, serving

import hashdb

ROWS = 160
ITEM = re.compile("item=")
NOTES = ["Red Pump", "", None, "blue\n" * 100]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It is the papers' case, and so ranks by its codes. In round 2, doc-1 went from bee to fox."""
    folder, random = tmp_path_factory.mktemp("queries"), np.random.default_rng(0)
    files = [str(folder / f"{row}.png") for row in range(ROWS)]
    for file in files:
        Image.new("RGB", (300, 200), tuple(random.integers(0, 256, 3))).save(file)
    rows = {
        "id": [f"doc-{row}" for row in range(ROWS)],
        "label": [CLASSES[row % 3] for row in range(ROWS)],
        "file": files,
        "sound": random.normal(size=(ROWS, 3)),
        "note": NOTES * (ROWS // 4),
        "shelf": [row % 7 for row in range(ROWS)],
    }
    with hashdb.connect(folder / "s.duckdb") as store:
        store.ingest(rows, modality={"image": "file", "sound": "sound"}, encoder={"image": by_colour})
        store.update({"id": ["doc-1"], "label": ["fox"]})
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(shutil.copy(folder / "s.duckdb", folder / "served.duckdb"), "--writable") as opened:
        yield opened


def nearest(client, **fields):
    return [hit["id"] for hit in search(client, k=30, **fields)]


def choose(page, label, option):
    with searching(page):
        page.get_by_label(label).select_option(option)


@in_firefox_too
def test_the_stores_rank_is_used_and_the_modality_is_shown_and_chosen(visit, client):
    page = visit(client)
    enter(page, "doc-2")
    assert ids(page) == nearest(client, id="doc-2", rank="hamming")
    expect(page.locator("#rank :checked, #modality :checked")).to_have_text(
        ["all, by its learned code", "learned codes (default)"]
    )
    choose(page, "Search in", "sound")
    assert ids(page) == nearest(client, id="doc-2", modality="sound", rank="blend")
    choose(page, "Rank by", "cosine")
    enter(page, "[1, 2, 3]")
    for modality in ("sound", "image"):
        expect(page.get_by_label("Search in")).to_have_value(modality)
        assert ids(page) == nearest(client, modality=modality, vectors=[[1, 2, 3]], rank="cosine")
        if modality == "sound":
            choose(page, "Search in", "image")


@everywhere
def test_hits_steer_the_query_and_are_grouped_and_the_query_is_cleared(visit, client):
    page, asked = visit(client, f"{client.base_url}/#like=doc-2&rank=cosine"), {"modality": "image", "rank": "cosine"}
    with searching(page):
        tool(page, more := ids(page)[5], "More like this").click()
    with searching(page):
        tool(page, less := ids(page)[0], "Less like this").click()
    assert ids(page) == nearest(client, like=["doc-2", more], unlike=[less], **asked)
    with searching(page):
        page.get_by_role("button", name=f"more like {more}").click()
    choose(page, "Group by", "shelf")
    assert ids(page) == nearest(client, like=["doc-2"], unlike=[less], group_by="shelf", **asked)
    assert sorted(page.locator(".facts .cut").all_inner_texts()) == [f"shelf: {shelf}" for shelf in range(7)]
    click(page, "Clear")
    expect(page.get_by_text("Find what is similar")).to_be_visible()


@everywhere
def test_details_open_at_their_top_and_show_the_original_while_it_is_unchanged(visit, client, folder):
    page = visit(client, f"{client.base_url}/#q=oc-15")
    dialog = page.locator("#details")
    for row in (151, 155):
        tool(page, f"doc-{row}", "Details").click()
        expect(dialog.locator(".path")).to_have_text(str(folder / f"{row}.png"))
        assert dialog.evaluate("own => [own.scrollTop, own.scrollHeight > own.clientHeight]") == [0, True]
        if row == 155:
            shutil.copy(folder / "0.png", folder / "155.png")
        click(dialog, "Show original")
        if row == 155:
            expect(dialog.get_by_role("alert")).to_contain_text("moved or changed")
        else:
            expect(dialog.locator(".original")).to_have_js_property("naturalWidth", 300)
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(ITEM)


def test_typed_names_narrow_with_the_label_menu_and_one_that_matches_nothing_says_so(visit, client):
    page = visit(client)
    enter(page, "oc-14")
    assert ids(page) == [f"doc-{row}" for row in (14, *range(140, 150))]
    enter(page, "cat")
    with searching(page):
        page.locator("#label").select_option("ant")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    enter(page, "cat.png")
    expect(page.get_by_role("alert")).to_contain_text("No item has a file called “cat.png”.")
    click(page, "Close")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_filters_go_by_what_a_person_means(visit, client):
    for test, value, passing in (("is", "", (1, 2)), ("is not", "Red Pump", (1, 2, 3)), ("contains", "pUMP", (0,))):
        page = visit(client)
        click(page, "Add a filter")
        page.get_by_label("Column").select_option("note")
        page.get_by_label("Test").select_option(label=test)
        enter(page, value, "Value")
        assert {int(id[4:]) % 4 for id in ids(page)} == {*passing}


def test_an_earlier_round_shows_its_own_labels_everywhere(visit, client):
    page = visit(client, f"{client.base_url}/#q=bee&round=1")
    expect(page.locator(".card[data-id='doc-1'] .chip")).to_have_text(["bee"])
    expect(page.locator("#summary")).to_contain_text("as of round 1 · 3 labels")
    with searching(page):
        items(page).first.click()
    click(page.locator("#asked"), "Details")
    expect(page.locator("dialog dd")).to_contain_text(["doc-1", "bee"])
    expect(page.locator("#details-edit:visible, .tick, #likely .chip")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(ITEM)
    enter(page, "fox")
    expect(page.get_by_role("alert")).to_contain_text("No item or label is called")


def test_deleting_the_query_does_not_make_a_longer_id_the_query(visit, client):
    answer(client.post("/delete", json={"ids": [f"doc-{row}" for row in range(131, 140)]}))
    page = visit(client)
    enter(page, "doc-13")
    answer(client.post("/delete", json={"ids": ["doc-13"]}))
    expect(page.get_by_role("alert")).to_contain_text("The item doc-13 is no longer in the store.")
    enter(page, "doc-13")
    expect(page.locator("#asked-title")).to_have_text("With “doc-13” in the id")


def test_a_table_keeps_its_sideways_scroll_and_a_stopped_server_is_noticed(visit, path):
    hashdb.connect(path).ingest(chunk(**{name: ["word " * 30] * 40 for name in ("one", "two", "three", "four")}))
    with serving(path) as client:
        page = visit(client, f"{client.base_url}/#like=0")
        page.locator("#results .scroll").evaluate("own => own.scrollTo(200, 0)")
        with searching(page):
            click(page, "Show more")
        assert (len(ids(page)), page.locator("#results .scroll").evaluate("own => own.scrollLeft")) == (39, 200)
        expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("The server has stopped answering")
