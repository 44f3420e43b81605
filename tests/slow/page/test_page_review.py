"""Labelling in a real browser: the review, the editor, several hits at once, and the list of labels."""

import re
from contextlib import contextmanager

import pytest
from in_browser import click, enter, everywhere, ids, in_firefox_too, on_a_phone_too, tool
from playwright.sync_api import expect
from samples import CLASSES, chunk
from test_server import answer, serving

import hashdb

#: An ant that is labelled as a bee, and a later copy of each of two items.
WRONG, COPIES = "3", {"10": "200", "11": "201"}
#: Items from 100 to 129 have no label.
ROWS = [
    {"id": row["id"], "labels": [row["label"]] * (row["id"] < 100), "vectors": {"image": row["image"]}}
    | {"metadata": {"year": row["year"], "title": "Pump"}}
    for row in (*chunk(0, 90).to_pylist(), *chunk(100, 30).to_pylist())
]
ROWS[int(WRONG)]["labels"] = ["bee"]
ROWS += [ROWS[int(own)] | {"id": int(copy)} for own, copy in COPIES.items()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("review") / "desk.duckdb"
    hashdb.connect(path).ingest(chunk(0, 90, title=["Pump"] * 90))
    with serving(path, "--writable") as opened:
        yield opened


@pytest.fixture
def client(server):
    answer(server.post("/sync", json={"items": ROWS, "force": True}))
    return server


def opened(visit, client, review):
    page = visit(client)
    click(page, "Review")
    with answering(page):
        click(page, review)
    page.locator("#question").focus()
    return page


@contextmanager
def answering(page):
    yield
    expect(page.locator("#question")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        with answering(page):
            page.keyboard.press(key)


def give(page, label):
    page.keyboard.type(label)
    press(page, "Enter")


def shown(page):
    return page.locator("#question dd:first-of-type").all_inner_texts()


def guess(page):
    return page.locator("#question h2 .chip").all_inner_texts()[-1:]


def stored(client, *ids):
    return answer(client.post("/get", json={"ids": ids, "missing": "skip"}))["items"]


def labels(client, *ids):
    return [item["labels"] for item in stored(client, *ids)]


def relabel(client, id, *given):
    answer(client.post("/update", json={"items": [{"id": id, "labels": given}]}))


def follows(page, label_count):
    """Waits until the page has seen a change that was made elsewhere."""
    with answering(page):
        expect(page.locator("#summary")).to_contain_text(f"{label_count} labels")


@everywhere
def test_items_are_labelled_by_keyboard_with_undo_and_no_letter_is_a_command(visit, client):
    page = opened(visit, client, "Label next")
    [first], suggested = shown(page), guess(page)
    assert suggested == [CLASSES[(int(first) - 100) % 3]]
    press(page, "Enter")
    [second] = shown(page)
    give(page, "sugar ant 12 ")
    [third] = shown(page)
    press(page, "ArrowRight")
    assert labels(client, first, second, third) == [suggested, ["sugar ant 12"], []]
    expect(page.locator("#answered")).to_have_text("3 answered")
    for id in (third, second):
        press(page, "ArrowLeft")
        assert (labels(client, id), shown(page)) == ([[]], [id])
    with answering(page):
        click(page, "Train now")
    expect(page.locator("#waiting")).to_have_text("0 items wait for training.")
    expect(page.locator("#score")).to_contain_text(re.compile(r"Score .*% in round \d+"))


def test_a_wrong_label_is_corrected_or_removed_and_put_back(visit, client):
    page = opened(visit, client, "Wrong labels")
    expect(page.locator("#question h2")).to_have_text(re.compile(r"This is labelled bee\. Should it be ant \(.+%\)\?"))
    assert shown(page) == [WRONG]
    for name, expected in (("Accept", ["ant"]), ("Undo", ["bee"]), ("Remove the label", []), ("Undo", ["bee"])):
        with answering(page):
            page.get_by_role("button", name=name).click()
        assert labels(client, WRONG) == [expected]


@in_firefox_too
def test_with_two_tabs_the_item_stays_the_clash_is_shown_and_undo_leaves_the_others_label(visit, client):
    other, page = (opened(visit, client, "Label next") for _ in range(2))
    [id] = shown(page)
    assert shown(other) == [id]
    other.bring_to_front()
    give(other, "fox")
    page.bring_to_front()
    follows(page, 4)
    assert shown(page) == [id]
    give(page, "fox")
    expect(page.get_by_role("alert")).to_contain_text(f"the item '{id}' is now labelled 'fox'")
    press(page, "ArrowLeft")
    assert labels(client, id) == [["fox"]]
    click(page.get_by_role("alert"), "Details")
    expect(page.locator("dialog .chip")).to_have_text(["fox"])


def test_undo_takes_back_only_its_own_change(visit, client):
    page = opened(visit, client, "Wrong labels")
    press(page, "Enter")
    relabel(client, WRONG, "ant", "small")
    press(page, "ArrowLeft")
    assert labels(client, WRONG) == [["small", "bee"]]
    press(page, "Enter")
    assert labels(client, WRONG) == [["small", "ant"]]
    relabel(client, WRONG, "cat")
    press(page, "ArrowLeft")
    expect(page.get_by_role("alert")).to_contain_text("Someone else has changed")
    assert labels(client, WRONG) == [["cat"]]


@in_firefox_too
def test_answers_given_while_a_save_waits_each_go_to_the_item_that_was_shown(visit, client):
    page, held, expected = opened(visit, client, "Label next"), [], {}
    page.route("**/update", lambda route: held.append(route), times=1)
    with page.expect_request("**/update"):
        for label in ("", "cat", "", "bee", "ant"):
            expected[shown(page)[0]] = [label] if label else guess(page)
            page.keyboard.type(label)
            page.keyboard.press("Enter")
    page.keyboard.press("ArrowLeft")
    expected[shown(page)[0]] = []
    expect(page.locator("#answered")).to_have_text("4 answered, saving…")
    assert labels(client, *expected) == [[]] * 5
    with answering(page):
        held[0].continue_()
    assert labels(client, *expected) == [*expected.values()]


def test_a_key_does_nothing_until_its_question_is_shown(visit, client):
    page, held = opened(visit, client, "Label next"), []
    [earlier] = shown(page)
    page.route("**/audit", lambda route: held.append(route), times=1)
    with page.expect_request("**/audit"):
        click(page, "Wrong labels")
    page.keyboard.press("Enter")
    with answering(page):
        expect(page.get_by_text("Looking…")).to_be_visible()
        held[0].continue_()
    assert (shown(page), labels(client, earlier, WRONG)) == ([WRONG], [[], ["bee"]])


def test_a_save_is_said_to_have_failed_only_if_it_did_and_is_then_asked_again(visit, client):
    page = opened(visit, client, "Wrong labels")
    page.route("**/update", lambda route: route.fulfill(status=503, json={"detail": "In use."}), times=1)
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text(f"The change to {WRONG} was not saved")
    assert (shown(page), labels(client, WRONG)) == ([WRONG], [["bee"]])
    click(page, "Close")
    page.route("**/update", lambda route: (route.fetch(), route.abort()), times=1)
    with answering(page):
        page.get_by_role("button", name="Accept").click()
    assert (page.get_by_role("alert").count(), labels(client, WRONG)) == (0, [["ant"]])


@in_firefox_too
def test_a_typed_label_means_what_it_does_in_a_file_and_a_near_miss_asks_first(visit, client):
    page, answered = opened(visit, client, "Label next"), []
    for text, choice in (("1.0", None), ("Bee", "Use “bee”"), ("bees", "Make “bees”")):
        answered += shown(page)
        page.keyboard.type(text)
        with answering(page):
            page.keyboard.press("Enter")
            if choice:
                click(page, choice)
    assert labels(client, *answered) == [["1"], ["bee"], ["bees"]]
    before = shown(page)
    give(page, "nan")
    expect(page.get_by_role("alert")).to_contain_text("“nan” cannot be a label")
    assert shown(page) == before
    press(page, "Escape", "ArrowLeft", "ArrowLeft", "ArrowLeft")
    assert labels(client, *answered) == [[]] * 3
    follows(page, 3)
    assert page.locator("#known-labels option").evaluate_all("all => all.map(own => own.value)") == CLASSES[:3]


def test_a_retired_label_is_not_suggested_even_for_the_item_on_the_screen(visit, client):
    page = opened(visit, client, "Label next")
    before, [retired] = shown(page), guess(page)
    answer(client.post("/rename-label", json={"old": retired, "new": None}))
    follows(page, 2)
    press(page, "Enter")
    assert (shown(page), guess(page)) == (before, [])
    for _ in range(8):
        press(page, "ArrowRight")
        assert guess(page) in [[own] for own in CLASSES if own != retired]


def test_a_store_without_labels_has_guesses_after_the_first_few(visit, client):
    answer(
        client.post(
            "/update", json={"filters": [{"column": "id", "operator": ">=", "value": 0}], "set": {"labels": []}}
        )
    )
    page, given = opened(visit, client, "Label next"), set()
    while len(given) < 2:
        assert guess(page) == []
        label = CLASSES[int(shown(page)[0]) % 100 % 3]
        if label in given:
            press(page, "ArrowRight")
        else:
            give(page, label)
        given.add(label)
    follows(page, 2)
    press(page, "ArrowRight")
    assert guess(page) in [[label] for label in given]


@on_a_phone_too
def test_duplicates_are_only_marked_until_they_are_deleted_together(visit, client):
    page = opened(visit, client, "Duplicates")
    [one, other] = shown(page)
    assert {one, other} in [{*pair} for pair in COPIES.items()]
    press(page, "1", "ArrowLeft", "2")
    [kept, copy] = shown(page)
    expected = labels(client, copy)
    relabel(client, kept)
    press(page, "1")
    assert answer(client.get("/info"))["items"] == 122
    with answering(page):
        page.get_by_role("button", name="Delete 2 marked items").click()
    assert [item["id"] for item in stored(client, one, other, kept, copy)] == [other, kept]
    assert labels(client, kept) == expected != [[]]
    expect(page.locator("#summary")).to_contain_text("120 items")


def test_a_marked_duplicate_is_spared_if_its_copy_has_gone_or_it_has_been_relabelled(visit, client):
    page = opened(visit, client, "Duplicates")
    [kept, copy] = shown(page)
    press(page, "1")
    [_, other] = shown(page)
    press(page, "1")
    answer(client.post("/delete", json={"ids": [kept]}))
    relabel(client, other, "fox")
    page.get_by_role("button", name="Delete 2 marked items").click()
    expect(page.get_by_text("Deleted 0 items. Spared 2")).to_be_visible()
    assert len(stored(client, copy, other)) == 2


def test_a_marked_duplicate_is_spared_if_it_is_no_longer_a_copy(visit, client):
    page = opened(visit, client, "Duplicates")
    [_, copy] = shown(page)
    press(page, "1", "1")
    answer(client.post("/update", json={"items": [{"id": copy, "vectors": ROWS[0]["vectors"]}]}))
    page.get_by_role("button", name="Delete 2 marked items").click()
    expect(page.get_by_text("Deleted 1 item. Spared 1")).to_be_visible()
    assert len(stored(client, copy)) == 1


def test_a_review_outlasts_its_modalitys_name_and_says_when_its_item_was_deleted(visit, client):
    page = opened(visit, client, "Label next")
    press(page, "ArrowRight")
    [id] = shown(page)
    answer(client.post("/alter", json={"rename": {"image": "photo"}}))
    try:
        expect(page.locator("#review-modality")).to_have_value("photo")
        assert (shown(page), page.locator("#answered").inner_text()) == ([id], "1 answered")
    finally:
        answer(client.post("/alter", json={"rename": {"photo": "image"}}))
    answer(client.post("/delete", json={"ids": [id]}))
    give(page, "ant")
    expect(page.locator("#review-trouble")).to_contain_text("Someone else has deleted")


def test_a_grouping_and_keywords_can_be_cleared_after_their_column_is_dropped(visit, client):
    answer(client.post("/alter", json={"drop": ["title"]}))
    page = visit(client, f"{client.base_url}/#like=2&group=title&keywords=pump")
    expect(page.get_by_label("Group by")).to_have_value("title")
    page.get_by_label("Group by").select_option("")
    enter(page, "", "Keywords")
    expect(page.locator("#results [data-id]")).to_have_count(30)


@everywhere
def test_a_hits_labels_and_metadata_are_edited_and_a_clash_loses_neither_change(visit, client):
    page = visit(client)
    enter(page, "0")
    id, dialog = ids(page)[0], page.locator("#details")
    tool(page, id, "Details").click()
    click(dialog, "Edit")
    dialog.get_by_label("title").fill("Two\nlines")
    dialog.get_by_label("year").fill("")
    relabel(client, id, "fox")
    expect(page.locator("#summary")).to_contain_text("4 labels")
    click(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("is now labelled 'fox'")
    for label in ("cat", "2.0"):
        dialog.get_by_label("A label").last.fill(label)
    click(dialog, "Save")
    expect(dialog.locator(".chip")).to_have_text(["fox", "cat", "2"])
    [item] = stored(client, id)
    assert (item["labels"], item["metadata"]) == (["fox", "cat", "2"], {"year": None, "title": "Two\nlines"})


@everywhere
def test_several_hits_are_labelled_at_once_or_not_at_all(visit, client):
    page = visit(client, f"{client.base_url}/#like=2&rank=cosine")
    chosen, bar = [id for id in ids(page) if int(id) < 100][:3], page.locator("#selection")
    for step, expected in (("Add it", ["cat", "fox"]), ("Remove it", ["cat"]), ("Make it their only one", ["fox"])):
        for id in chosen[:2]:
            page.locator(f".tick[value='{id}']").check()
        page.locator(f"[data-id='{chosen[2]}']").press("x")
        bar.get_by_label("Their label").fill("fox")
        if step == "Make it their only one":
            relabel(client, chosen[1], "cat", "small")
            click(bar, step)
            expect(page.get_by_role("alert")).to_contain_text("is now labelled 'cat', 'small'")
            assert labels(client, *chosen) == [["cat"], ["cat", "small"], ["cat"]]
        click(bar, step)
        expect(bar).to_be_hidden()
        assert labels(client, *chosen) == [expected] * 3
        expect(page.locator("#results .chip").filter(has_text="fox")).to_have_count(3 * ("fox" in expected))


@everywhere
def test_labels_are_listed_renamed_merged_and_retired(visit, client):
    page = visit(client)
    click(page, "Labels")

    def change(label, action, name=None, *choices):
        click(page.locator("#label-rows tr").filter(has_text=label), action)
        if name:
            page.get_by_label("New name").fill(name)
        for choice in (action, *choices):
            click(page.locator("dialog[open]"), choice)

    def listed(*rows):
        expect(page.locator("#label-rows tr")).to_have_text([f"{row}RenameRetire" for row in rows])

    listed("ant29", "bee32", "cat31")
    change("ant", "Rename", "ants")
    listed("ants29", "bee32", "cat31")
    change("cat", "Rename", "bees", "Use “bee”", "Merge")
    listed("ants29", "bee63")
    change("ants", "Retire")
    listed("bee63")
    assert labels(client, 0, 2) == [[], ["bee"]]
    click(page, "bee")
    expect(page.locator("#status")).to_have_text("The first 30 of 63 items")
