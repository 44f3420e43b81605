"""`update` and `delete` by a filter, and with unknown ids."""

import datetime
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import bare, chunk, contents

import hashdb


@pytest.fixture
def store(store):
    store.ingest(chunk(rows=6, stock=[50, 0, 2, 0, 4, 5], title=["it's", *"bcdef"], year=None))
    return store


def column(store, name):
    return store.sql(f"SELECT {name} FROM hashdb_items ORDER BY id")[0].to_pylist()


def test_set_computes_each_value_from_the_row_as_it_was(store):
    day = datetime.date(2020, 1, 2)
    changes = {"stock": "stock + len(title) + ?", "title": "stock::VARCHAR", "sold": day, "history": list(range(9))}
    report = store.update(where="title = ? OR id = 2", parameters=["it's", 100], set=changes)
    assert (report.updated, report.round) == (2, None)
    assert column(store, "stock") == [154, 0, 103, 0, 4, 5]
    assert column(store, "title") == ["50", "b", "2", "d", "e", "f"]
    assert column(store, "sold") == [day, None, day, None, None, None]
    assert "gains the column 'sold'" in report.notes[0]
    assert store.update(where="id = $n", parameters={"n": 0}, set={"stock": None}).updated == 1
    assert (store.update(where="false", set={"stock": 1}).updated, column(store, "stock")[0]) == (0, None)


@pytest.mark.parametrize(("train", "rounds", "waiting"), [("always", 3, 0), ("later", 2, 2)])
def test_set_can_give_new_labels(store, train, rounds, waiting):
    store.update(where="id = 0", set={"labels": "list_append(labels, 'old')"}, train=train)
    store.update({"id": 1, "label": "fox"}, train=train)
    assert store.sql("FROM hashdb_labels WHERE id < 2 ORDER BY ALL")["label"].to_pylist() == ["ant", "old", "fox"]
    assert (store.info()["rounds"], store.info()["waiting"]) == (rounds, waiting)
    store.verify()


def test_no_decrement_is_lost_among_threads_and_processes(store, path):
    script = """import hashdb, sys
with hashdb.connect(sys.argv[1], hold=sys.argv[2] == "held") as store:
    for _ in range(10): store.update(where="id = 0", set={"stock": "stock - 1"})"""
    others = [subprocess.Popen([sys.executable, "-c", script, path, mode]) for mode in ("held", "held", "plain")]
    with hashdb.connect(path, hold=True) as held, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: held.update(where="id = 0", set={"stock": "stock - 1"}), range(20)))
    assert [other.wait() for other in others] == [0, 0, 0]
    assert column(store, "stock")[0] == 0


def test_delete_takes_a_filter(store):
    assert (store.delete(where="stock = ?", parameters=[0]), store.delete(where="stock < 0")) == (2, 0)
    assert column(store, "id") == [0, 2, 4, 5]


def test_unknown_ids_can_be_passed_over(store):
    report = store.update(
        [{"id": 9, "label": "fox", "stock": 7}, {"id": 1, "label": "yak", "stock": 8}], missing="skip"
    )
    assert (report.updated, report.skipped, report.new_classes, column(store, "stock")[1]) == (1, 1, ["yak"], 8)
    assert store.update({"id": [9], "stock": [1]}, missing="skip").skipped == 1
    assert store.delete([9, 2], missing="skip") == 1


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("delete", {}, "either ids or where"),
        ("delete", {"ids": [1], "where": "true"}, "not both"),
        ("delete", {"where": "stock"}, "gives BIGINT"),
        ("delete", {"where": "true) OR (true"}, "one boolean expression"),
        ("delete", {"where": "stock = ?"}, "Cannot filter"),
        ("delete", {"ids": [1], "parameters": [1]}, "go with where"),
        ("update", {"set": {"stock": "1"}}, "both where and set"),
        ("update", {"where": "true", "set": {}}, "must be a dict"),
        ("update", {"where": "true", "set": {"ID": "id + 1"}}, "cannot change an item's id"),
        ("update", {"where": "true", "set": {"title": "sold out"}}, "sold"),
        ("update", {"where": "true", "set": {"stock": "1; DROP TABLE x"}}, "one expression"),
        ("update", {"where": "true", "set": {"stock": "title"}}, "no type fits"),
        ("update", {"where": "true", "set": {"stock": "title::INTEGER"}}, "Could not convert"),
        ("update", {"changes": [{"id": 0, "stock": 1}, {"id": 1, "title": "x"}]}, "Row 0 has no 'title'"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(store, path, call, options, message):
    before = contents(path), bare(path, "FROM hashdb_commits")
    with pytest.raises(hashdb.InputError, match=message):
        getattr(store, call)(**options)
    assert (contents(path), bare(path, "FROM hashdb_commits")) == before


@pytest.mark.parametrize("value", ["2.5", 2.5])
def test_an_expression_widens_a_column_as_its_value_would(store, value):
    store.update(where="id = 0", set={"stock": value})
    store.update({"id": [1], "stock": [123456.789]})
    assert (store.info()["metadata"]["stock"], column(store, "stock")[:2]) == ("DOUBLE", [2.5, 123456.789])


def test_set_makes_no_metadata_of_the_label_column_or_a_modality():
    store = hashdb.connect(":memory:")
    store.ingest(chunk(rows=6).rename_columns({"label": "kind"}), label_column="kind")
    store.update(where="id = 1", set={"kind": "'fox'"})
    with pytest.raises(hashdb.InputError, match="cannot change the modality 'Image'"):
        store.update(where="id = 1", set={"Image": [2.0] * 12})
    assert (store.get(1)["labels"].to_pylist(), [*store.info()["metadata"]]) == ([["fox"]], ["year"])
