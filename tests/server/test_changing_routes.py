"""The routes that keep a store in step with its data, and those that must not overwrite another's labels."""

import base64
import datetime
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from samples import by_words, chunk, sentences
from test_server import answer, in_process, refusal, search

import hashdb

ROWS = 12
#: Counts what Arrow allocates. It must outlive all of that.
POOL = pa.proxy_memory_pool(pa.default_memory_pool())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("changing") / "shop.duckdb"
    more = {"price": [Decimal("1.50")] * ROWS, "day": [datetime.date(2020, 1, 1)] * ROWS, "tags": [["a"]] * ROWS}
    hashdb.connect(path).ingest(chunk(0, ROWS, year=range(2000, 2000 + ROWS), note=["", None, "x"] * 4, **more))
    return path


@pytest.fixture
def client(original, path):
    with in_process(shutil.copy(original, path), writable=True, hold=True) as opened:
        yield opened


def post(client, route, **fields):
    return answer(client.post(route, json=fields))


def refused(client, route, status=400, **fields):
    return refusal(client.post(route, json=fields), status)


def stored(client, *ids):
    return post(client, "/get", ids=ids or [*range(100)], missing="skip")["items"]


def counts(client):
    return {row["label"]: row["items"] for row in answer(client.get("/labels"))}


def where(column, operator, value):
    return [{"column": column, "operator": operator, "value": value}]


def test_sync_adds_updates_and_deletes_within_its_scope_and_keeps_what_it_lacks(client):
    rows = [{"id": row["id"], "vectors": {"image": row["image"]}} for row in chunk(0, ROWS).to_pylist()]
    items = [row | {"metadata": {"year": 2000 + row["id"]}} for row in rows[:3]]
    items[1]["metadata"]["year"] = 1999
    body = {"items": [*items, items[0] | {"id": 50}], "filters": where("id", "<", 4)}
    before, tried = stored(client), post(client, "/sync", **body, dry_run=True)
    assert (tried["examples"], stored(client)) == ({"added": ["50"], "updated": ["1"], "deleted": ["3"]}, before)
    report = post(client, "/sync", **body)
    assert [report[name] for name in ("rows", "updated", "deleted", "unchanged")] == [1, 1, 1, 2]
    [changed] = stored(client, 1, 3)
    assert (changed["labels"], changed["metadata"]["year"], changed["metadata"]["price"]) == (["bee"], 1999, "1.50")
    assert post(client, "/sync", **body)["unchanged"] == 4

    assert '"force": true' in refused(client, "/sync", items=items)
    assert '"force": true' in refused(client, "/sync", items=[])
    assert "id" in refused(client, "/sync", items=[{"vectors": rows[0]["vectors"]}])
    assert "sql: Extra" in refused(client, "/sync", items=[], sql="FROM hashdb_items")
    assert post(client, "/sync", items=[], labels=["cat"], force=True)["deleted"] == 4
    assert counts(client) == {"ant": 3, "bee": 4}


def test_sync_leaves_the_labels_of_an_item_that_names_none_or_refuses_it(client):
    rows = [{"id": row["id"], "vectors": {"image": row["image"]}} for row in chunk(0, ROWS).to_pylist()]
    assert "items.1 has no labels" in refused(client, "/sync", items=[rows[0] | {"labels": ["fox"]}, *rows[1:]])
    assert post(client, "/sync", items=[{"id": row["id"], "metadata": {"year": 1}} for row in rows])["updated"] == ROWS
    assert counts(client) == {"ant": 4, "bee": 4, "cat": 4}
    assert len(search(client, id=0, k=100)) == ROWS - 1


def test_a_label_is_renamed_merged_and_retired_and_then_never_offered(client):
    assert post(client, "/rename-label", old="ant", new=1)["updated"] == 4
    assert "'bee' is now 4" in refused(client, "/rename-label", 409, old="1", new="bee", expected_items={"bee": 0})
    post(client, "/rename-label", old="1.0", new="bee", expected_items={"1": 4, "bee": 4})
    post(client, "/update", items=[{"id": 0, "labels": ["fox"]}])
    post(client, "/rename-label", old="cat", new=None)
    assert counts(client) == {"bee": 7, "fox": 1}
    assert {item["suggested"] for item in post(client, "/suggest", modality="image")["items"]} <= {"bee", "fox"}
    assert "No item has the label" in refused(client, "/rename-label", old="cat", new="dog")
    assert "cannot be a label" in refused(client, "/rename-label", old="bee", new="nan")


def test_alter_changes_columns_modalities_and_the_rank(client):
    changes = {"rename": {"year": "made", "image": "photo"}, "drop": ["note"], "types": {"price": "DOUBLE"}}
    assert post(client, "/alter", **changes, rank="cosine")["rank"] == "cosine"
    info = answer(client.get("/info"))
    assert (info["rank"], [*info["modalities"]]) == ("cosine", ["photo"])
    assert stored(client, 1)[0]["metadata"] == {"made": 2001, "price": 1.5, "day": "2020-01-01", "tags": ["a"]}
    assert "would change" in refused(client, "/alter", types={"price": "BIGINT"})
    assert "not one of DuckDB's types" in refused(client, "/alter", types={"made": "DOUBLE FROM hashdb_items"})


def test_reembed_takes_a_vector_of_another_width_for_every_item(client):
    items = [{"id": row, "vector": [np.cos(row / 4), np.sin(row / 4), 0]} for row in range(ROWS)]
    assert "have no vector" in refused(client, "/reembed", modality="image", items=items[1:])
    assert "3" in refused(client, "/reembed", modality="image", items=[*items[1:], {"id": 0, "vector": [1, 2]}])
    post(client, "/reembed", modality="image", items=items)
    hits = search(client, modality="image", vectors=[[1, 0, 0]], rank="cosine", k=3)
    assert [hit["id"] for hit in hits] == ["0", "1", "2"]


def test_update_and_delete_take_filters_and_their_strings_are_values(client):
    assert post(client, "/update", filters=where("note", "is", None), set={"note": "year + 1"})["updated"] == 8
    assert [item["metadata"]["note"] for item in stored(client, 0, 1, 2)] == ["year + 1", "year + 1", "x"]
    post(
        client, "/update", where=where("year", ">", 2005), labels=["ant"], set={"labels": ["fox"], "day": "2021-02-03"}
    )
    assert (stored(client, 6)[0]["metadata"]["day"], counts(client)["fox"]) == ("2021-02-03", 2)
    assert answer(client.get("/info"))["metadata"]["day"] == "DATE"
    post(client, "/update", labels=["bee"], set={"labels": [], "note": None})
    assert (stored(client, 1)[0]["metadata"]["note"], counts(client)) == (None, {"ant": 2, "cat": 4, "fox": 2})
    assert post(client, "/delete", filters=where("year", "<", 2006), labels=["cat"]) == {"deleted": 2}
    assert post(client, "/delete", labels=["nan"]) == {"deleted": 0}
    assert "give either" in refused(client, "/delete", filters=[]) + refused(client, "/update", set={"year": 1})
    assert "no column" in refused(client, "/delete", filters=where("true OR id", "=", 1))
    assert len(stored(client)) == 10


def test_both_forms_of_update_read_a_string_alike_and_cut_none_short(client):
    post(client, "/update", items=[{"id": 0, "metadata": {"price": "2.25"}}])
    post(client, "/update", filters=where("id", "=", 1), set={"price": "2.5"})
    assert [item["metadata"]["price"] for item in stored(client, 0, 1, 2)] == ["2.25", "2.50", "1.50"]
    for cells in ({"day": "2020-05-05T23:00:00"}, {"price": "1.504"}):
        assert "cannot be read" in refused(client, "/update", items=[{"id": 0, "metadata": cells}])
        assert "cannot be read" in refused(client, "/update", labels=["ant"], set=cells)


def test_an_integer_names_one_string_id_and_metadata_takes_no_column_of_the_stores_files(path):
    rows = chunk(0, 4, id=["5", "05", "5.4", "a"]).rename_columns(["sku", "kind", "emb", "year"])
    hashdb.connect(path).ingest(rows, id_column="sku", label_column="kind", modality={"image": "emb"})
    with in_process(path, writable=True) as client:
        for name in ("sku", "kind", "emb", "image"):
            post(client, "/update", items=[{"id": 5, "metadata": {name: "x"}}])
        assert post(client, "/delete", filters=where("id", "=", 5)) == {"deleted": 1}
        assert [item["id"] for item in stored(client, "5", "05", "5.4")] == ["05", "5.4"]
    later = hashdb.connect(path).ingest(chunk(9, 2, id=["b", "c"]).rename_columns(rows.column_names))
    assert later.roles == {"sku": "id", "kind": "labels", "emb": "modality image", "year": "metadata"}


def test_of_writers_who_saw_the_same_labels_one_wins_and_the_others_are_told(client):
    def relabel(label):
        items = [{"id": own, "labels": [label], "expected_labels": [old]} for own, old in ((0, "ant"), ("1", "bee "))]
        return client.post("/update", json={"items": items})

    with ThreadPoolExecutor() as pool:
        answers = dict(zip("wxyz", pool.map(relabel, "wxyz"), strict=True))
    [winner] = [label for label, own in answers.items() if own.status_code == 200]
    assert all(f"is now labelled '{winner}'" in refusal(own, 409) for label, own in answers.items() if label != winner)
    assert [item["labels"] for item in stored(client, 0, 1)] == [[winner]] * 2
    assert post(client, "/ui/delete", id=0, expected_labels=[]) == 0
    assert post(client, "/ui/delete", id=0, expected_labels=[winner]) == 1


def test_an_edit_reads_text_as_each_columns_own_type(client):
    types, seen = answer(client.get("/info"))["metadata"], {"id": "0", "expected_labels": ["ant"], "labels": []}
    assert "soon" in refused(client, "/ui/edit", **seen, cells={"day": "soon"})
    cells = {"year": str(2**60 + 1), "price": "2.25", "day": "2021-02-03", "tags": '["it\'s", "b, c"]', "note": None}
    assert post(client, "/ui/edit", **seen, cells=cells) == 1
    [item] = stored(client, 0)
    assert (item["labels"], item["metadata"]) == ([], cells | {"year": 2**60 + 1, "tags": ["it's", "b, c"]})
    assert answer(client.get("/info"))["metadata"] == types
    assert "now has no label" in refused(client, "/ui/edit", 409, **seen, cells={})


def test_a_typed_label_is_spelled_as_in_a_file_and_set_beside_those_in_use(original):
    with in_process(original) as client:
        found = [
            tuple(post(client, "/ui/spelling", text=text).values())
            for text in ["1.0", "nan", "bee", "Bee", "bees", "cta"]
        ]
    assert found[:3] == [("1", 0, None), (None, 0, None), ("bee", 4, None)]
    assert [near for *_, near in found[3:]] == ["bee", "bee", "cat"]


def test_words_are_words_though_they_name_a_file_and_new_ones_are_embedded(path, tmp_path):
    np.save(file := str(tmp_path / "query.npy"), by_words(sentences(1)["text"]))
    hashdb.connect(path).ingest(sentences(ROWS), encoder={"text": by_words})
    with in_process(path, writable=True, encoder={"text": by_words}) as client:
        post(client, "/update", items=[{"id": 4, "texts": {"text": file}}])
        post(client, "/update", filters=where("id", "=", 5), set={"text": "set"})
        post(client, "/ui/edit", id=6, expected_labels=["card"], labels=["card"], cells={"text": "edited"})
        post(client, "/sync", items=[{"id": 7, "texts": {"text": "synced"}}], filters=where("id", "=", 7))
        hits = search(client, modality="text", texts=[file, "set", "edited", "synced"], k=1, rank="cosine")
    assert [(hit["id"], round(hit["distance"], 3)) for hit in hits] == [("4", 0), ("5", 0), ("6", 0), ("7", 0)]


def by_colour(pictures):
    return [np.asarray(picture.convert("RGB")).mean(axis=(0, 1)) + 1 for picture in pictures]


def test_only_a_file_that_was_ingested_is_ever_read(path, tmp_path):
    red, blue, other = files = [tmp_path / f"{colour}.png" for colour in ("red", "blue", "green")]
    for file in files:
        Image.new("RGB", (8, 8), file.stem).save(file)
    own = {"encoder": {"image": by_colour}}
    hashdb.connect(path).ingest({"id": [0, 1], "file": [str(red), str(blue)]}, modality={"image": "file"}, **own)
    with in_process(path, writable=True, **own) as client:
        for route, body in (
            ("/update", {"items": [{"id": 0, "metadata": {"File": str(other)}}]}),
            ("/update", {"filters": where("id", "=", 0), "set": {"file": str(other)}}),
            ("/sync", {"items": [{"id": 0, "metadata": {"file": str(other)}}]}),
            ("/add", {"items": [{"id": 2, "vectors": {"image": [1, 2, 3]}, "metadata": {"file": str(other)}}]}),
            ("/ingest", {"items": [{"id": 2, "vectors": {"image": [1, 2, 3]}, "metadata": {"file": str(other)}}]}),
            ("/ui/edit", {"id": 0, "labels": [], "expected_labels": [], "cells": {"file": str(other)}}),
        ):
            assert "names files" in refused(client, route, **body)
        sent = post(client, "/ui/original", id=0, picture=True)
        assert (sent["path"], base64.b64decode(sent["picture"])) == (str(red), red.read_bytes())
        assert post(client, "/ui/original", id=str(other), picture=True) == {"path": None, "picture": None}
        picture = base64.b64encode(other.read_bytes()).decode()
        post(client, "/update", items=[{"id": 0, "pictures": {"image": picture}}])
        assert search(client, modality="image", pictures=[picture], k=1)[0]["id"] == "0"
        assert post(client, "/ui/original", id=0)["path"] is None
        other.replace(blue)
        assert "moved or changed" in refused(client, "/ui/original", id=1, picture=True)
        assert "limit is 64 MiB" in refused(client, "/get", ids=[0] * 5000, thumbnails=True)


def test_an_answer_past_the_limit_is_refused_before_it_is_built(path):
    ids = [f"{row:03}" + "i" * 60_000 * (row < 40) for row in range(41)]
    vectors = np.tile(np.random.default_rng(0).normal(size=512).astype("f4"), (41, 1))
    hashdb.connect(path).ingest({"id": ids, "image": vectors, "note": ["n" * 100_000] * 41}, metadata="note")
    with in_process(path) as client:
        assert len(post(client, "/get", ids=["040"] * 100)["items"]) == 100
        tracemalloc.start()
        usual = pa.default_memory_pool()
        pa.set_memory_pool(POOL)
        try:
            assert "limit is 64 MiB" in refused(client, "/get", ids=["040"] * 5000)
            assert "limit is 64 MiB" in refused(client, "/get", ids=["040"] * 10_000, columns=["image"])
            assert "limit is 64 MiB" in refused(client, "/search", id=["040"] * 100, k=40, rank="hamming")
            assert "limit is 64 MiB" in refused(client, "/search", id=["040"] * 100, k=10, columns=["note"])
            assert "More than 559 pairs" in refused(client, "/duplicates", modality="image")
            assert POOL.max_memory() + tracemalloc.get_traced_memory()[1] < 2**26
        finally:
            pa.set_memory_pool(usual)
            tracemalloc.stop()
