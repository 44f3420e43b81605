"""The page in a real Chromium, on stores of pictures, with the real models."""

import base64
import io
import shutil

import numpy as np
import pytest
from in_browser import enter, ids, items, on_a_phone_too, paste, searching
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from test_server import answer, refusal, search, serving

import hashdb

COLOURS = ["red", "green", "blue", "orange"]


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
def folder(tmp_path_factory):
    """Of photos, which words can search. Each label has a file called red.png."""
    root = tmp_path_factory.mktemp("folder")
    for shape in ("circle", "triangle"):
        (inner := root / "photos" / "two-dimensional-geometry" / shape).mkdir(parents=True)
        for colour in COLOURS:
            (inner / f"{colour}{'' if colour == 'red' else f'-{shape}'}.png").write_bytes(drawn(shape, colour))
    hashdb.connect(root / "s.duckdb").ingest(root / "photos", encoder={"image": "google/siglip-base-patch16-224"})
    with serving(root / "s.duckdb") as client:
        yield client


def names(page):
    return page.locator(".card .name").all_inner_texts()


def choose(page, name, content):
    with searching(page):
        page.locator("#file").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})


@on_a_phone_too
def test_words_give_a_grid_with_thumbnail_distance_labels_and_round(visit, pictures):
    page = visit(pictures)
    expect(page.get_by_text("drop a picture anywhere")).to_be_visible()
    enter(page, "triangles")
    hits = search(pictures, modality="text", texts=["triangles"], k=30, columns=["*"])
    assert [" ".join(text.split()) for text in page.locator(".card").all_inner_texts()] == [
        f"a {hit['id']} {hit['labels'][0]} distance {hit['distance']:.3f} round {hit['round']}" for hit in hits
    ]
    assert set(names(page)[:4]) == {f"a {colour} triangle" for colour in COLOURS}
    widths = "all => Promise.all(all.map(picture => picture.decode().then(() => picture.naturalWidth)))"
    assert page.locator(".card img").evaluate_all(widths) == [96] * 12
    with searching(page):
        page.get_by_label("Rank by").select_option("hamming")
    assert ids(page) == [
        hit["id"] for hit in search(pictures, modality="text", texts=["triangles"], k=30, rank="hamming")
    ]


def test_a_folder_is_searched_by_words_or_a_files_name_and_its_cards_show_that_name(visit, folder):
    page, inner = visit(folder), "two-dimensional-geometry"
    enter(page, "a blue triangle")
    assert names(page)[0] == "blue-triangle.png"
    enter(page, "Green-Circle.png")
    expect(page.locator("#asked-title")).to_have_text("More like green-circle.png")
    enter(page, "purple.png")
    expect(page.get_by_role("alert")).to_contain_text("No item has a file called “purple.png”.")
    enter(page, "red.png")
    assert ids(page) == [f"{inner}/circle/red.png", f"{inner}/triangle/red.png"]
    page.get_by_label("Search by").select_option("id")
    enter(page, "triangle")
    assert names(page) == ["blue-triangle.png", "green-triangle.png", "orange-triangle.png", "red.png"]
    page.locator("#results").get_by_role("button", name="Details").first.click()
    expect(page.locator("dialog dd").first).to_have_text(f"{inner}/triangle/blue-triangle.png")
    expect(page.locator("dialog img")).to_be_visible()


def test_a_chosen_or_dropped_picture_finds_itself_also_after_a_reload(visit, pictures):
    page = visit(pictures)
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
    with searching(page):
        page.reload()
    with searching(page):
        page.go_back()
    assert names(page)[0] == "a blue square"
    expect(visit(pictures, page.url).get_by_role("alert")).to_contain_text("Choose mine.png to search by it again")


def test_a_picture_past_the_servers_limit_is_shrunk_in_the_browser(visit, pictures):
    large, png = np.array(Image.open(io.BytesIO(drawn("circle", "green"))).resize((3200, 3200))), io.BytesIO()
    Image.fromarray(large ^ np.random.default_rng(0).integers(0, 4, large.shape, np.uint8)).save(
        png, "PNG", compress_level=0
    )
    assert png.tell() > 27e6
    choose(page := visit(pictures), "large.png", png.getvalue())
    assert names(page)[0] == "a green circle"


def test_pasted_text_wins_over_a_picture_of_it_but_not_over_the_file_that_it_names(visit, pictures):
    page, picture = visit(pictures), drawn("square", "red")
    assert paste(page, "cells of a spreadsheet", "image.png", picture)
    with searching(page):
        assert not paste(page, "mine.png", "mine.png", picture)
    assert names(page)[0] == "a red square"
    items(page).first.focus()
    paste(page, "more cells", "image.png", picture)
    expect(page.get_by_label("Query")).to_have_value("more cells")


def test_the_keyboard_alone_finds_more_like_a_result_and_back_returns(visit, pictures):
    page = visit(pictures)
    expect(page.get_by_label("Query")).to_be_focused()
    enter(page, "circle")
    first = ids(page)
    for _ in range(20):
        if not page.locator(".card:focus").count():
            page.keyboard.press("Tab")
    with searching(page):
        page.keyboard.press("Enter")
    assert ids(page) == [hit["id"] for hit in search(pictures, id=first[0], modality="image", k=30)]
    with searching(page):
        page.go_back()
    assert ids(page) == first
    page.keyboard.press("Tab")
    expect(items(page).nth(1)).to_be_focused()


def test_the_label_and_the_round_narrow_the_results(visit, pictures):
    page = visit(pictures)
    enter(page, "circle")
    with searching(page):
        page.locator("#label").select_option("triangle")
    assert sorted(names(page)) == sorted(shapes("triangle")["text"])
    with searching(page):
        page.locator("#round").press("ArrowLeft")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    with searching(page):
        page.locator("#label").select_option("")
    assert sorted(names(page)) == sorted(shapes("circle", "square")["text"])


def test_a_file_that_is_no_picture_is_an_error_that_the_next_search_clears(visit, pictures):
    choose(page := visit(pictures), "notes.png", b"words")
    expect(page.get_by_role("alert")).to_contain_text("corrupt")
    enter(page, "square")
    expect(page.get_by_role("alert")).to_have_count(0)
    choose(page, "mine.png", drawn("square", "red"))
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_text("Find what is similar")).to_be_visible()


def test_no_string_in_a_request_is_read_as_the_path_of_a_picture(writer, tmp_path):
    (file := tmp_path / "private.png").write_bytes(drawn("circle", "purple"))
    assert "not text" in refusal(writer.post("/search", json={"modality": "image", "texts": [str(file)]}))
    assert "not text" in refusal(writer.post("/ingest", json={"items": [{"id": "x", "texts": {"image": str(file)}}]}))
    item = {"id": "x", "texts": {"text": "words"}, "metadata": {"image": str(file), "photo": str(file)}}
    answer(writer.post("/ingest", json={"items": [item], "train": "never"}))
    [hit] = search(
        writer,
        id="red circle",
        rank="hamming",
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
    assert (
        answer(writer.post("/get", json={"ids": ["new"], "thumbnails": True}))["items"][0]["thumbnail"]
        == hit["thumbnail"]
    )
    assert (hit["id"], by_words["id"]) == ("new", "new")
    centre = Image.open(io.BytesIO(base64.b64decode(hit["thumbnail"]))).getpixel((48, 48))
    assert centre == pytest.approx((128, 0, 128), abs=8)
    with hashdb.connect(picture_store.with_name("copy.duckdb")) as store:
        later = store.ingest({"id": ["later"], "photo": [drawn("circle", "black")]}, train="never")
    assert later.roles["photo"] == "modality image, encoded"
