"""The page in a real Chromium, on a real server, with the real models."""

import base64
import io
import re
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright
from samples import chunk, matrix
from test_server import FIRST, TOKEN, answer, refusal, search, serving

import hashdb

COLOURS = ["red", "green", "blue", "orange"]
MARKUP = "<img src=x onerror=alert(1)>"
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
#: The first search of each kind loads a model.
PATIENCE_MS = 300_000


def drawn(shape, colour):
    picture, png = Image.new("RGB", (96, 96), "white"), io.BytesIO()
    pen = ImageDraw.Draw(picture)
    if shape == "triangle":
        pen.polygon([(48, 12), (84, 84), (12, 84)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((16, 16, 80, 80), colour)
    picture.save(png, "PNG")
    return png.getvalue()


def shapes(*names):
    both = [(shape, colour) for shape in names for colour in COLOURS]
    return {
        "id": [f"{colour} {shape}" for shape, colour in both],
        "label": [shape for shape, _ in both],
        "photo": [drawn(*one) for one in both],
        "text": [f"a {colour} {shape}" for shape, colour in both],
    }


@pytest.fixture(scope="module")
def picture_store(tmp_path_factory):
    """Circles and squares, and then a round of triangles."""
    path = tmp_path_factory.mktemp("pictures") / "shapes.duckdb"
    with hashdb.connect(path) as store:
        store.ingest(shapes("circle", "square"), modality={"image": "photo"})
        store.ingest(shapes("triangle"))
    return path


@pytest.fixture(scope="module")
def pictures(picture_store):
    with serving(picture_store) as client:
        yield client


@pytest.fixture(scope="module")
def writer(picture_store):
    with serving(shutil.copy(picture_store, picture_store.with_name("copy.duckdb")), "--writable") as client:
        yield client


@pytest.fixture(scope="module")
def vector_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "rows.duckdb"
    with hashdb.connect(path) as store:
        store.ingest(chunk(FIRST, label=[MARKUP, "bee"] * 20, serial=[2**60 + 1] * 40, **{MARKUP: [MARKUP] * 40}))
    return path


@pytest.fixture(scope="module")
def vectors(vector_store):
    with serving(vector_store) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need chromium on the PATH."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must raise no error and ask nothing of any other origin."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)

        def opened(client):
            page, home = context.new_page(), str(client.base_url)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith((home, "data:")) or faults.append(sent.url))
            page.goto(home)
            return page

        yield opened
    assert faults == []


@contextmanager
def searching(page):
    """Waits until the answer to the search that the block sets off is shown."""
    with page.expect_response("**/search"):
        yield
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


def enter(page, text):
    page.get_by_label("Query").fill(text)
    with searching(page):
        page.keyboard.press("Enter")


def names(page):
    return page.locator(".card .name").all_inner_texts()


def cells(page):
    return page.locator("#results tbody tr").evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")


def test_words_give_a_grid_with_thumbnail_distance_labels_and_round(visit, pictures):
    page = visit(pictures)
    expect(page.get_by_text("drop a picture anywhere")).to_be_visible()
    enter(page, "triangles")
    hits = search(pictures, modality="text", texts=["triangles"], k=30, columns=["*"])
    assert [" ".join(text.split()) for text in page.locator(".card").all_inner_texts()] == [
        f"a {hit['id']} {hit['labels'][0]} distance {hit['distance']} round {hit['round']}" for hit in hits
    ]
    assert set(names(page)[:4]) == {f"a {colour} triangle" for colour in COLOURS}
    widths = "all => Promise.all(all.map(picture => picture.decode().then(() => picture.naturalWidth)))"
    assert page.locator(".card img").evaluate_all(widths) == [96] * 12


def test_words_find_pictures_that_have_no_labels_or_captions(visit, path):
    rows = shapes("circle", "triangle")
    encoder = {"image": "google/siglip-base-patch16-224"}
    hashdb.connect(path).ingest({"id": rows["id"], "image": rows["photo"]}, encoder=encoder)
    with serving(path) as client:
        page = visit(client)
        page.get_by_label("Re-rank").check()
        enter(page, "a blue triangle")
        assert names(page)[0] == "blue triangle"


def test_a_chosen_or_dropped_picture_finds_itself(visit, pictures):
    page = visit(pictures)
    page.get_by_label("Re-rank").check()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a picture").click()
    with searching(page):
        chooser.value.set_files({"name": "mine.png", "mimeType": "image/png", "buffer": drawn("square", "blue")})
    assert names(page)[0] == "a blue square"

    carry = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'other.png')); return d }"
    dragged = {"dataTransfer": page.evaluate_handle(carry, list(drawn("circle", "green")))}
    page.dispatch_event("body", "dragover", dragged)
    expect(page.get_by_text("Drop the picture")).to_be_visible()
    with searching(page):
        page.dispatch_event("#drop", "drop", dragged)
    assert names(page)[0] == "a green circle"
    expect(page.get_by_text("Drop the picture")).to_be_hidden()


def test_the_keyboard_alone_finds_more_like_a_result_and_back_returns(visit, pictures):
    page = visit(pictures)
    expect(page.get_by_label("Query")).to_be_focused()
    enter(page, "circle")
    first = names(page)
    for _ in range(10):
        if not page.locator(".card:focus").count():
            page.keyboard.press("Tab")
    with searching(page):
        page.keyboard.press("Enter")
    assert names(page) == [f"a {hit['id']}" for hit in search(pictures, id=first[0].removeprefix("a "), k=30)]
    page.keyboard.press("Tab")
    expect(page.locator(".card").first).to_be_focused()
    with searching(page):
        page.go_back()
    assert names(page) == first


def test_the_label_and_the_round_narrow_the_results(visit, pictures):
    page = visit(pictures)
    enter(page, "circle")
    with searching(page):
        page.get_by_role("slider").press("ArrowLeft")
    assert sorted(names(page)) == sorted(shapes("circle", "square")["text"])
    with searching(page):
        page.locator("#label").select_option("triangle")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    with searching(page):
        page.get_by_role("slider").press("ArrowRight")
    assert sorted(names(page)) == sorted(shapes("triangle")["text"])


def test_rounds_show_their_score_and_new_classes(visit, pictures):
    score = answer(pictures.get("/rounds"))[1]["score"]
    expect(visit(pictures).locator("#rounds tr")).to_have_text([re.compile(r"^1\D8\+2$"), f"2{score:.2f}4+1"])


def test_a_file_that_is_no_picture_is_an_error_that_the_next_search_clears(visit, pictures):
    page = visit(pictures)
    expect(page.get_by_label("Query")).to_be_visible()
    with searching(page):
        page.locator("#file").set_input_files({"name": "notes.png", "mimeType": "image/png", "buffer": b"words"})
    expect(page.get_by_role("alert")).to_contain_text("corrupt")
    enter(page, "square")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_nothing_overflows_a_phone(visit, pictures, vectors):
    for client, query in ((pictures, "a square, " * 20), (vectors, str(FIRST))):
        page = visit(client)
        page.set_viewport_size({"width": 320, "height": 640})
        enter(page, query)
        expect(page.get_by_role("status").filter(has_text="results")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_store_without_pictures_is_a_table_of_exact_ids_and_plain_text(visit, vectors):
    page, vector = visit(vectors), matrix(chunk(7, 1))[0].tolist()
    page.get_by_label("Search by").select_option("Vector: image")
    enter(page, str(vector))
    expected = search(vectors, modality="image", vectors=[vector], k=40, columns=["*"])
    assert len(cells(page)) == 30
    with searching(page):
        page.get_by_role("button", name="Show more").click()
    assert cells(page) == [
        [hit["id"], str(hit["distance"]), *hit["labels"], "1", str(hit["metadata"]["year"]), str(2**60 + 1), MARKUP]
        for hit in expected
    ]
    expect(page.locator("#results img")).to_have_count(0)
    expect(page.get_by_role("button", name="Choose a picture")).to_be_hidden()
    with searching(page):
        page.get_by_role("button", name=str(FIRST + 2)).click()
    assert [row[0] for row in cells(page)] == [hit["id"] for hit in search(vectors, id=FIRST + 2, k=30)]


def test_a_search_shows_that_it_is_loading_and_can_be_tried_again(visit, vectors):
    page, held = visit(vectors), []
    page.route("**/search", lambda route: held.append(route), times=1)
    with page.expect_request("**/search"):
        page.get_by_role("button", name="bee").click()
    expect(page.locator(".placeholder").first).to_be_visible()
    expect(page.get_by_text("Still searching")).to_be_visible()
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    with searching(page):
        page.get_by_role("button", name="Try again").click()
    assert len(cells(page)) == 30


def test_the_page_asks_for_the_token_and_keeps_it(visit, vector_store):
    with serving(vector_store, "--token", TOKEN) as client:
        page = visit(client)
        for token, shown in (("wrong", "That token was refused."), (TOKEN, "Find what is similar")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        page.reload()
        enter(page, str(FIRST))
        assert len(cells(page)) == 30


def test_no_string_in_a_request_is_read_as_the_path_of_a_picture(writer, tmp_path):
    (file := tmp_path / "private.png").write_bytes(drawn("circle", "purple"))
    assert "not text" in refusal(writer.post("/search", json={"modality": "image", "texts": [str(file)]}))
    assert "not text" in refusal(writer.post("/ingest", json={"items": [{"id": "x", "texts": {"image": str(file)}}]}))
    item = {"id": "x", "texts": {"text": "words"}, "metadata": {"image": str(file), "photo": str(file)}}
    answer(writer.post("/ingest", json={"items": [item], "train": "never"}))
    [hit] = search(
        writer,
        id="red circle",
        filters=[{"column": "id", "operator": "=", "value": "x"}],
        columns=["*"],
        thumbnails=True,
    )
    assert (hit["thumbnail"], hit["metadata"]) == (None, item["metadata"] | item["texts"])


def test_an_ingested_picture_is_found_by_its_pixels_and_its_words(writer, picture_store):
    picture = base64.b64encode(drawn("square", "purple")).decode()
    item = {"id": "new", "labels": ["square"], "pictures": {"image": picture}, "texts": {"text": "a violet box"}}
    answer(writer.post("/ingest", json={"items": [item], "train": "never"}))
    [by_words] = search(writer, modality="text", texts=["a violet box"], k=1, rerank=20)
    [hit] = search(writer, modality="image", pictures=[picture], k=1, rerank=20, thumbnails=True)
    assert (hit["id"], by_words["id"]) == ("new", "new")
    centre = Image.open(io.BytesIO(base64.b64decode(hit["thumbnail"]))).getpixel((48, 48))
    assert centre == pytest.approx((128, 0, 128), abs=8)
    with hashdb.connect(picture_store.with_name("copy.duckdb")) as store:
        later = store.ingest({"id": ["later"], "photo": [drawn("circle", "black")]}, train="never")
    assert later.roles["photo"] == "modality image, encoded"
