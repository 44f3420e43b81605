"""The routes of a live application."""

import time

import pytest
from samples import CENTRES, chunk
from test_server import answer, as_hits, refusal, search, serving

import hashdb

VECTOR = CENTRES[4].astype("f4").tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("live") / "desk.duckdb"
    hashdb.connect(path).ingest(chunk())
    return path


@pytest.fixture(scope="module")
def client(path):
    with serving(path, "--writable") as opened:
        yield opened


def post(client, route, **fields):
    return answer(client.post(route, json=fields))


def test_a_ticket_is_added_labelled_later_and_trained_on_without_being_asked(client, path):
    [own] = post(client, "/add", items=[{"vectors": {"image": VECTOR}, "metadata": {"year": 1999}}])["ids"]
    assert search(client, modality="image", vectors=[VECTOR], rank="cosine")[0]["id"] == own
    updated = post(client, "/update", items=[{"id": own, "labels": ["eel"]}])
    assert (updated["updated"], updated["new_classes"]) == (1, ["eel"])
    assert post(client, "/get", ids=[own], columns=["labels", "year", "image"])["items"] == [
        {"id": own, "labels": ["eel"], "metadata": {"year": 1999}, "vectors": {"image": VECTOR}}
    ]
    deadline = time.monotonic() + 120
    while answer(client.get("/info"))["waiting"]:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert answer(client.get("/rounds"))[-1]["trained"]
    assert post(client, "/train")["round"] is None


def test_labels_are_counted_and_listed_as_they_were_in_a_round(client):
    post(client, "/update", items=[{"id": 3, "labels": ["fox"]}])
    then = answer(client.get("/labels", params={"as_of": 1}))
    assert [(row["label"], row["items"]) for row in then] == [("ant", 14), ("bee", 13), ("cat", 13)]
    assert {"label": "fox", "items": 1, "example": "3"} in answer(client.get("/labels"))
    for as_of, ids in ((1, ["0", "3"]), (None, ["0", "6"])):
        assert [item["id"] for item in post(client, "/ui/browse", k=2, labels=["ant"], as_of=as_of)["items"]] == ids
    assert refusal(client.get("/labels", params={"as_of": 0})).startswith("as_of: ")


def test_an_update_leaves_alone_what_it_does_not_name(client):
    post(client, "/update", items=[{"id": 1, "metadata": {"year": None}}, {"id": "2", "metadata": {"year": 7}}])
    items = post(client, "/get", ids=[2, 1])["items"]
    assert [(item["labels"], item["metadata"]["year"]) for item in items] == [(["cat"], 7), (["bee"], None)]
    mixed = [{"id": 1, "labels": ["ant"]}, {"id": 2, "metadata": {"year": 8}}]
    assert "items.1 sets other fields" in refusal(client.post("/update", json={"items": mixed}))


def test_unknown_ids_are_refused_or_passed_over(client):
    changes = [{"id": own, "metadata": {"year": 1}} for own in (5, 999)]
    assert '"missing": "skip"' in refusal(client.post("/update", json={"items": changes}))
    assert "999" in refusal(client.post("/get", json={"ids": [5, 999]}))
    assert post(client, "/update", items=changes, missing="skip")["skipped"] == 1
    assert [item["id"] for item in post(client, "/get", ids=[999, 5], missing="skip")["items"]] == ["5"]
    assert post(client, "/delete", ids=[5, 999], missing="skip") == {"deleted": 1}
    taken = [{"id": 6, "vectors": {"image": VECTOR}}]
    assert "already stored" in refusal(client.post("/add", json={"items": taken}))
    assert post(client, "/add", items=taken, on_conflict="skip")["ids"] == []


def test_a_search_takes_several_ids_and_an_offset(client, path):
    with hashdb.connect(path, read_only=True) as store:
        assert search(client, id=[7, "8"], k=3, offset=2) == as_hits(store.search(id=[7, 8], k=3, offset=2))
        [hit] = search(client, id=7, k=1, columns=["image"])
        assert hit["vectors"] == {"image": store.get(hit["id"], columns="image")["image"][0].as_py()}
    assert "10,000" in refusal(client.post("/search", json={"id": 7, "offset": 10_000}))


def test_compact_erases_what_was_deleted(client, path):
    post(client, "/delete", ids=[9])
    assert client.post("/compact").status_code == 204
    with hashdb.connect(path, read_only=True) as store:
        assert not store.sql("FROM hashdb_deleted WHERE arrival = 9")
    assert len(search(client, id=7)) == 10
