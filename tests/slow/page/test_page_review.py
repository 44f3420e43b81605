"""The review screen in a real Chromium, on a writable server."""

import re
from contextlib import contextmanager

import pyarrow as pa
import pytest
from playwright.sync_api import expect
from samples import CLASSES, chunk
from test_server import answer, serving

import hashdb

#: An ant that is labelled as a bee, and a later copy of each of two items.
WRONG, COPIES = "3", {"10": "200", "11": "201"}


@pytest.fixture
def client(path):
    """Items from 100 to 129 have no label."""
    labels = [CLASSES[row % 3] for row in range(90)]
    labels[int(WRONG)] = "bee"
    first = chunk(0, 90, label=labels)
    with hashdb.connect(path) as store:
        store.ingest(first)
        store.ingest(chunk(100, 30, label=pa.nulls(30, pa.string())))
        store.ingest(first[10:12].set_column(0, "id", [[200, 201]]))
    with serving(path, "--writable") as opened:
        yield opened


def opened(visit, client, review):
    page = visit(client)
    page.get_by_role("button", name="Review").click()
    with answering(page):
        page.get_by_role("button", name=review).click()
    return page


@contextmanager
def answering(page):
    yield
    expect(page.locator("#question")).to_have_attribute("aria-busy", "false")


def press(page, key):
    with answering(page):
        page.keyboard.press(key)


def shown(page):
    return page.locator("#question dd:first-of-type").all_inner_texts()


def labels(client, id):
    return [item["labels"] for item in answer(client.post("/get", json={"ids": [id], "missing": "skip"}))["items"]]


def test_items_are_labelled_by_keyboard_with_undo_and_training_gives_a_score(visit, client):
    page = opened(visit, client, "Label next")
    first, second, third, *_ = answer(client.post("/suggest", json={"modality": "image", "k": 20}))["items"]
    assert shown(page) == [first["id"]]
    expect(page.locator("#question h2")).to_contain_text(f"Is this {first['suggested']}")
    press(page, "a")
    assert (labels(client, first["id"]), shown(page)) == ([[first["suggested"]]], [second["id"]])

    press(page, "c")
    page.keyboard.type("sugar ant ")
    press(page, "Enter")
    assert (labels(client, second["id"]), shown(page)) == ([["sugar ant"]], [third["id"]])
    press(page, "s")
    assert labels(client, third["id"]) == [[]] and shown(page) != [third["id"]]
    for item in (third, second):
        press(page, "u")
        assert (labels(client, item["id"]), shown(page)) == ([[]], [item["id"]])

    press(page, "a")
    press(page, "t")
    expect(page.locator("#waiting")).to_have_text("0 items wait for training.")
    last = answer(client.get("/rounds"))[-1]
    assert last["trained"] and last["round"] > 3
    expect(page.locator("#score")).to_contain_text(f"Score {last['score']:.2f} in round {last['round']}, after ")


def test_a_wrong_label_is_corrected_or_removed_and_put_back(visit, client):
    page = opened(visit, client, "Wrong labels")
    expect(page.locator("#question h2")).to_have_text(re.compile(r"This is labelled bee\. Should it be ant \(.+%\)\?"))
    assert shown(page) == [WRONG]
    for keys, expected in (("a", ["ant"]), ("u", ["bee"]), ("c Enter", []), ("u", ["bee"])):
        for key in keys.split():
            press(page, key)
        assert labels(client, WRONG) == [expected]


def test_a_question_that_someone_else_has_answered_is_passed_over(visit, client):
    page = opened(visit, client, "Wrong labels")
    answer(client.post("/update", json={"items": [{"id": WRONG, "labels": ["ant"]}]}))
    expect(page.get_by_text("No other label looks wrong.")).to_be_visible()


def test_duplicates_are_only_marked_until_they_are_deleted_together(visit, client):
    page = opened(visit, client, "Duplicates")
    [one, other] = shown(page)
    assert COPIES[one] == other
    for key in "auc":
        press(page, key)
    [kept, copy] = shown(page)
    press(page, "a")
    assert answer(client.get("/info"))["items"] == 122
    with answering(page):
        page.get_by_role("button", name="Delete 2 marked items").click()
    assert [len(labels(client, id)) for id in (one, other, kept, copy)] == [0, 1, 1, 0]
    expect(page.locator("#summary")).to_contain_text("120 items")


def test_a_marked_duplicate_is_spared_if_its_copy_has_gone(visit, client):
    page = opened(visit, client, "Duplicates")
    [kept, copy] = shown(page)
    press(page, "a")
    answer(client.post("/delete", json={"ids": [kept]}))
    with answering(page):
        page.get_by_role("button", name="Delete 1 marked item").click()
    assert len(labels(client, copy)) == 1


def test_a_copy_without_labels_inherits_those_of_the_deleted_one(visit, client):
    page = opened(visit, client, "Duplicates")
    [kept, copy] = shown(page)
    expected = labels(client, copy)
    answer(client.post("/update", json={"items": [{"id": kept, "labels": []}]}))
    press(page, "a")
    page.get_by_role("button", name="Delete 1 marked item").click()
    expect(page.get_by_text("Deleted 1 item.")).to_be_visible()
    assert labels(client, kept) == expected != [[]]


def test_a_key_does_nothing_until_its_question_is_shown(visit, client):
    page, held = opened(visit, client, "Label next"), []
    [earlier] = shown(page)
    page.route("**/audit", lambda route: held.append(route), times=1)
    with page.expect_request("**/audit"):
        page.get_by_role("button", name="Wrong labels").click()
    page.keyboard.press("a")
    with answering(page):
        expect(page.get_by_text("Looking…")).to_be_visible()
        held[0].continue_()
    assert (shown(page), labels(client, earlier), labels(client, WRONG)) == ([WRONG], [[]], [["bee"]])


def test_a_label_typed_during_a_save_is_not_taken_for_commands(visit, client):
    page, held = opened(visit, client, "Label next"), []
    page.route("**/update", lambda route: held.append(route), times=1)
    with page.expect_request("**/update"):
        page.keyboard.press("a")
    page.keyboard.type("cca")
    with answering(page):
        held[0].continue_()
    [second] = shown(page)
    page.keyboard.type("ssava")
    press(page, "Enter")
    assert labels(client, second) == [["cassava"]]
    expect(page.get_by_text("2 answered")).to_be_visible()


def test_undo_keeps_the_labels_that_someone_else_has_given_since(visit, client):
    page = opened(visit, client, "Wrong labels")
    press(page, "a")
    answer(client.post("/update", json={"items": [{"id": WRONG, "labels": ["ant", "small"]}]}))
    press(page, "u")
    assert sorted(*labels(client, WRONG)) == ["bee", "small"]


def test_an_answer_that_is_not_saved_says_so_and_is_asked_again(visit, client):
    page = opened(visit, client, "Wrong labels")
    page.route("**/update", lambda route: route.abort(), times=1)
    press(page, "a")
    expect(page.get_by_role("alert")).to_contain_text("That was not saved")
    assert (shown(page), labels(client, WRONG)) == ([WRONG], [["bee"]])
