"""The page's search in a real browser, on stores of plain vectors."""

import re
import shutil
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from in_browser import MARKUP, cells, enter, everywhere, ids, in_firefox_too, items, on_a_phone_too, searching, settled
from playwright.sync_api import expect
from samples import CENTRES, CLASSES, WIDTH, chunk, matrix, saved
from test_server import FIRST, TOKEN, answer, search, serving

import hashdb

ROWS = 120
VECTOR = matrix(chunk(7, 1))[0]
#: Each item's id and label.
EVERY = [(str(FIRST + row), CLASSES[row % 60 % (3 if row < 60 else 4)]) for row in range(ROWS)]


def rows(first, classes):
    more = {
        "price": pa.array([19.99, 5.5, 120] * 20, pa.float32()),
        "serial": [2**60 + 1] * 60,
        "title": [f"Pump AB-{first - FIRST + row}" for row in range(60)],
        MARKUP: [MARKUP] * 60,
    }
    return chunk(first, 60, classes, year=None, **more)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Three classes, and then a round with a fourth."""
    path = tmp_path_factory.mktemp("vectors") / "rows.duckdb"
    with hashdb.connect(path) as store:
        store.ingest(rows(FIRST, 3))
        store.ingest(rows(FIRST + 60, 4))
    return path


@pytest.fixture(scope="module")
def client(original):
    with serving(original) as opened:
        yield opened


def nearest(client, **fields):
    return [hit["id"] for hit in search(client, **{"k": 30} | fields)]


def labelled(label):
    return [id for id, own in EVERY if own == label]


def choose(page, label):
    with searching(page):
        page.locator("#label").select_option(label)


def show_more(page):
    with searching(page):
        page.get_by_role("button", name="Show more").click()


@everywhere
def test_a_store_without_pictures_is_a_table_of_exact_ids_and_plain_text(visit, client):
    page = visit(client)
    page.get_by_label("Search by").select_option("Vector")
    enter(page, str(VECTOR.tolist()))
    hits = search(client, modality="image", vectors=[VECTOR.tolist()], k=30, rank="blend", columns=["*"])
    assert ids(page) == [hit["id"] for hit in hits]
    prices = ["19.99", "5.5", "120"]
    assert cells(page) == [
        [
            *(hit["metadata"]["title"], f"{hit['distance']:.3f}", *hit["labels"], str(hit["round"])),
            *(prices[(int(hit["id"]) - FIRST) % 3], str(2**60 + 1), MARKUP),
        ]
        for hit in hits
    ]
    expect(page.locator("#status")).to_have_text("The nearest 30 items")
    expect(page.locator("#results img")).to_have_count(0)
    for name in ("Choose a picture", "Review"):
        expect(page.get_by_role("button", name=name)).to_be_hidden()


@in_firefox_too
def test_a_search_survives_a_reload_and_its_link_shows_the_same(visit, client):
    page = visit(client)
    enter(page, str(FIRST))
    choose(page, "bee")
    show_more(page)
    expected = nearest(client, id=FIRST, labels=["bee"], k=60)
    with searching(page):
        page.reload()
    for shown in (page, visit(client, page.url)):
        assert ids(shown) == expected
        expect(shown.get_by_label("Query")).to_have_value(str(FIRST))
        expect(shown.locator("#label")).to_have_value("bee")
        expect(shown.locator("#status")).to_have_text("35 items in all")


def test_back_reaches_the_searches_from_before_a_reload(visit, client):
    page = visit(client)
    for row in range(3):
        enter(page, str(FIRST + row))
    with searching(page):
        page.reload()
    enter(page, str(FIRST + 3))
    for row in (2, 1, 0):
        with searching(page):
            page.go_back()
        assert ids(page) == nearest(client, id=FIRST + row)
        expect(page.get_by_label("Query")).to_have_value(str(FIRST + row))


@on_a_phone_too
def test_back_from_an_item_gives_the_box_label_count_place_and_focus_as_they_were(visit, client):
    page = visit(client)
    enter(page, str(FIRST))
    choose(page, "ant")
    show_more(page)
    before, opened = ids(page), items(page).nth(31)
    opened.scroll_into_view_if_needed()
    page.wait_for_function("new Promise(requestAnimationFrame)")
    top = page.evaluate("scrollY")
    with searching(page):
        opened.click()
    assert page.evaluate("scrollY") == 0 < top
    choose(page, "cat")
    page.get_by_label("Query").fill("other text")
    for _ in range(2):
        with searching(page):
            page.go_back()
    assert (ids(page), page.evaluate("scrollY")) == (before, top)
    expect(page.get_by_label("Query")).to_have_value(str(FIRST))
    expect(page.locator("#label")).to_have_value("ant")
    page.keyboard.press("Tab")
    expect(items(page).nth(32)).to_be_focused()


def test_tab_after_show_more_reaches_the_first_new_item(visit, client):
    page = visit(client)
    enter(page, str(FIRST))
    with searching(page):
        page.get_by_role("button", name="Show more").press("Enter")
    page.keyboard.press("Tab")
    expect(items(page).nth(30)).to_be_focused()


def test_a_double_click_is_one_search(visit, client):
    page, asked = visit(client), []
    enter(page, str(FIRST))
    chosen = ids(page)[20]
    page.on("request", lambda sent: sent.url.endswith("/search") and asked.append(sent.post_data_json["id"]))
    with searching(page):
        items(page).nth(20).click()
    items(page).nth(3).hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    settled(page)
    assert asked == [chosen]


def test_an_open_page_follows_the_command_line(visit, original, path, cli, tmp_path):
    with serving(shutil.copy(original, path)) as client:
        page = visit(client)
        enter(page, str(FIRST))
        page.get_by_label("Query").fill("half typed")
        twin = rows(FIRST, 3)[:1].set_column(0, "id", [[7]])
        cli("ingest", saved(twin, tmp_path / "twin.parquet"))
        expect(items(page).first).to_have_attribute("data-id", "7")
        expect(page.locator("#round-shown")).to_have_text("3 of 3")
        expect(page.locator("#summary")).to_contain_text("121 items")
        cli("update", "--where", "id = 7", "--set", "title='Changed'")
        expect(page.locator("#results tbody tr").first).to_contain_text("Changed")
        cli("delete", 7)
        expect(page.locator("[data-id='7']")).to_have_count(0)
        expect(page.get_by_label("Query")).to_have_value("half typed")
        with searching(page):
            items(page).first.click()
        cli("delete", *re.findall(r"like=(\d+)", page.url))
        expect(page.get_by_role("alert")).to_contain_text("is no longer in the store")


def test_a_label_lists_its_items_and_its_count_follows_the_round(visit, client):
    page = visit(client)
    choose(page, "dog")
    assert ids(page) == labelled("dog")
    with searching(page):
        page.locator("#round").press("ArrowLeft")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    expect(page.locator("#label option")).to_have_text(["Any", "ant (20)", "bee (20)", "cat (20)", "dog (0)"])
    page.get_by_role("link", name="hashdb").click()
    with searching(page):
        page.get_by_role("button", name="bee", exact=True).click()
    assert ids(page) == labelled("bee")[:30]
    expect(page.locator("#status")).to_have_text("The first 30 of 35 items")
    enter(page, " Bee ")
    assert ids(page) == labelled("bee")[:30]


def test_a_vector_is_read_as_programs_print_it(visit, client):
    page, vector = visit(client), np.float32([1.5, -2, 1e-5, *range(WIDTH - 3)])
    expected, values = nearest(client, modality="image", vectors=[vector.tolist()]), list(map(str, vector))
    for text in (
        repr(vector),
        str(vector),
        repr(vector[None]),
        str(list(vector)),
        f"tensor([{', '.join(values)}], device='cuda:0')",
        "\t".join(values),
    ):
        enter(page, text)
        assert ids(page) == expected, text
    for text, problem in (
        ("array([1, 2, ..., 9], shape=(12,))", "printed as"),
        ("[1, 2]", "This needs 12 numbers, and there are 2."),
        ("[1, two]", "“two” is not a number."),
        ("zebra", "No item or label is called “zebra”."),
    ):
        enter(page, text)
        expect(page.get_by_role("alert")).to_contain_text(problem)


def test_the_slider_runs_from_cosine_to_the_likeliest_class(visit, client):
    page, between = visit(client), (CENTRES[:2].T @ [0.55, 0.45]).tolist()
    enter(page, str(between))
    shown = {}
    for key, options in (("End", {"rank": "blend", "label_weight": 1}), ("Home", {"rank": "cosine"})):
        with searching(page):
            page.get_by_label("From most alike to same kind").press(key)
        shown[key] = {row[2] for row in cells(page)}
        assert ids(page) == nearest(client, modality="image", vectors=[between], **options)
    assert len(shown["End"]) == 1 < len(shown["Home"])


@on_a_phone_too
def test_keywords_and_filters_narrow_a_search_or_stand_alone(visit, client):
    page = visit(client)
    enter(page, "ab17", "Keywords")
    assert ids(page) == [str(FIRST + 17)]
    enter(page, "", "Keywords")
    page.get_by_role("button", name="Add a filter").click()
    page.get_by_label("Column").select_option("price")
    enter(page, "19.99", "Value")
    assert ids(page) == [id for id, _ in EVERY[:90:3]]
    page.get_by_label("Query").fill(str(FIRST + 1))
    enter(page, "ab18", "Keywords")
    assert str(FIRST + 18) in ids(page)[:2] and {row[4] for row in cells(page)} == {"19.99"}
    with searching(page):
        page.get_by_role("button", name="Remove the filter price is 19.99").click()
    assert ids(page) == nearest(client, id=FIRST + 1, keywords="ab18")


@on_a_phone_too
def test_the_likeliest_labels_are_shown_with_a_word_when_none_fits(visit, client):
    page = visit(client)
    likely = page.get_by_role("group", name="Likeliest labels")
    enter(page, str(CENTRES[2].tolist()))
    expect(likely).to_contain_text(re.compile(r"^Probablycat>?9\d%"))
    enter(page, str((-CENTRES[:4].sum(axis=0)).tolist()))
    expect(likely).to_contain_text("may fit none of the labels")


@on_a_phone_too
def test_long_names_are_cut_with_a_mark_and_shown_whole_on_request(visit, path):
    label, names = "L" * 120, [f"{'folder/' * 30}{row}" for row in range(40)]
    hashdb.connect(path).ingest(chunk(id=names, label=[label, "bee"] * 20, note=["word " * 200] * 40))
    is_marked = "own => own.scrollWidth > own.clientWidth && getComputedStyle(own).textOverflow === 'ellipsis'"
    with serving(path) as client:
        page = visit(client)
        chip = page.locator("#results").get_by_title(label)
        expect(page.locator("#results .notice")).to_be_in_viewport(ratio=0.3)
        assert chip.evaluate(is_marked) and page.evaluate("document.body.scrollWidth <= innerWidth")
        with searching(page):
            chip.click()
        assert items(page).first.locator(".cut").evaluate(is_marked)
        items(page).first.press("i")
        expect(page.locator("dialog dd")).to_have_text([names[0], label, "1", re.compile(r"\d+"), "word " * 200])
        assert page.locator("dialog").evaluate("own => own.scrollWidth <= own.clientWidth")
        page.keyboard.press("Escape")
        page.wait_for_url(lambda url: "item=" not in url)
        expect(items(page).first).to_be_focused()
        page.get_by_role("button", name="Details").first.click()
        expect(page.locator("dialog")).to_be_visible()
        page.go_back()
        expect(page.locator("dialog")).to_be_hidden()
        assert ids(page) == names[::2]


def test_choosing_a_label_or_a_filter_searches_what_was_typed(visit, path):
    hashdb.connect(path).ingest(chunk(year=None, price=pa.array([Decimal("99.50")] * 40)))
    with serving(path) as client:
        page = visit(client)
        page.get_by_label("Query").fill("0")
        choose(page, "bee")
        page.get_by_role("button", name="Add a filter").click()
        page.get_by_label("Test").select_option("<")
        enter(page, "100", "Value")
        assert ids(page) == nearest(client, id=0, labels=["bee"])


def test_a_search_shows_that_it_is_loading_and_can_be_tried_again(visit, client):
    page, held = visit(client), []
    page.route("**/search", lambda route: held.append(route), times=1)
    page.get_by_label("Query").fill(str(FIRST))
    page.keyboard.press("Enter")
    expect(page.locator(".placeholder").first).to_be_visible()
    expect(page.get_by_text("Still searching")).to_be_visible()
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    with searching(page):
        page.get_by_role("button", name="Try again").click()
    assert len(ids(page)) == 30


def test_a_failed_show_more_keeps_the_results_and_the_servers_words_are_folded_away(visit, client):
    page = visit(client)
    enter(page, str(FIRST))
    before = ids(page)
    page.route("**/search", lambda route: route.fulfill(status=500, json={"detail": "IO Error: 5"}), times=1)
    show_more(page)
    expect(page.get_by_role("alert")).to_contain_text("could not use the store")
    expect(page.get_by_text("IO Error")).to_be_hidden()
    assert ids(page) == before
    with searching(page):
        page.get_by_role("button", name="Try again").click()
    assert ids(page) == nearest(client, id=FIRST, k=60)
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.fixture(scope="module")
def long_lived(tmp_path_factory):
    """Forty rounds, and no features."""
    path = tmp_path_factory.mktemp("long") / "long.duckdb"
    with hashdb.connect(path, method="cph", bits=16, hidden=16, keep_features=False) as store:
        for first in range(0, 1200, 30):
            store.ingest(chunk(first, 30))
    with serving(path) as opened:
        yield opened


def test_show_more_says_where_it_stops_and_a_store_without_features_ranks_by_its_codes(visit, long_lived):
    page = visit(long_lived, f"{long_lived.base_url}/#like=0&k=990")
    show_more(page)
    assert ids(page) == [hit["id"] for hit in search(long_lived, id=0, k=1000)]
    expect(page.get_by_text("1,000 items at most")).to_be_visible()
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    expect(page.get_by_label("From most alike")).to_be_hidden()


def test_the_rounds_are_told_in_plain_words_the_newest_first(visit, long_lived):
    rounds, score = visit(long_lived).locator("#rounds tr"), answer(long_lived.get("/rounds"))[-1]["score"]
    expect(rounds.first).to_have_text(
        re.compile(rf"^4030 items added or changed\w+ \d+, 20\d\d.*>?{min(round(100 * score), 99)}%$")
    )
    expect(rounds.last).to_have_text(re.compile(r"^130 items added or changed, 3 new labels.*not tested$"))


@on_a_phone_too
def test_the_page_asks_for_the_token_and_when_locked_shows_nothing_of_the_store(visit, original):
    with serving(original, "--token", TOKEN) as client:
        page = visit(client, f"{client.base_url}/#like={FIRST}")
        for token, shown in (("wröng", "That token was refused."), (f"{TOKEN} ", "The nearest 30 items")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        with searching(page):
            page.reload()
        page.evaluate("sessionStorage.setItem('hashdb-token', 'no longer the one')")
        expect(page.get_by_label("Token")).to_be_visible()
        assert not re.search(r"rows\.duckdb|120 items|Pump|bee|price", page.content())
