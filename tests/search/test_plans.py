"""A search's plan is chosen before it runs, and says truly whether it needs the file."""

import duckdb
import pytest
from samples import CENTRES, chunk

import hashdb
from hashdb.storage.backends import File

QUERY = {"modality": "image", "vectors": CENTRES[0]}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    with hashdb.connect(path := tmp_path_factory.mktemp("plans") / "store.duckdb", rank="hamming") as store:
        store.ingest(chunk(title=["red fox", "blue jay"] * 20))
        store.ingest(chunk(100))
        store.update({"id": [1], "label": ["cat"]})
        store.search(keywords="fox")
        store.delete(0)
    return path


@pytest.mark.parametrize(
    ("options", "plan", "from_index", "from_file"),
    [
        (QUERY, "codes", ["codes"], []),
        ({"id": 2, "columns": "year"}, "codes", ["codes", "columns"], []),
        (QUERY | {"rank": "soft", "where": "year > 2010", "label": "ant"}, "codes", ["codes"], []),
        (QUERY | {"rerank": 20}, "rerank", ["codes", "sketches"], []),
        (QUERY | {"rank": "cosine"}, "sketches", ["sketches"], []),
        (QUERY | {"rank": "blend", "label_weight": 1}, "sketches", ["sketches", "classes"], []),
        ({"keywords": "fox"}, "keywords", ["terms"], []),
        ({"keywords": "fox", "rank": "blend", "as_of": 3}, "keywords", ["terms"], []),
        (QUERY | {"keywords": "fox"}, "codes+keywords", ["codes", "terms"], []),
        (QUERY | {"rank": "cosine", "exact": True}, "exact", ["sketches"], ["vectors"]),
        ({"id": 2, "rank": "cosine"}, "sketches", ["sketches"], ["vectors"]),
        (QUERY | {"columns": "image"}, "codes", ["codes", "columns"], ["vectors"]),
        (QUERY | {"last_k": 3}, "codes", ["codes"], ["hash functions"]),
        (QUERY | {"where": "year IN (SELECT 2010)"}, "codes", ["codes"], ["filter"]),
        (QUERY | {"as_of": 1}, "codes", ["codes"], ["history", "filter", "hash functions"]),
    ],
    ids=str,
)
def test_the_file_is_opened_once_if_the_plan_says_so_and_otherwise_not_at_all(
    file, monkeypatch, options, plan, from_index, from_file
):
    opened, connected = [], File._connected
    monkeypatch.setattr(File, "_connected", lambda *given: opened.append(1) or connected(*given))
    found = hashdb.connect(file, read_only=True).search(**options, explain=True)
    assert (found["plan"], found["from_index"], found["from_file"]) == (plan, from_index, from_file)
    assert len(opened) == found["needs_file"] == bool(from_file)


@pytest.mark.parametrize(
    "options", [{"last_k": 3}, {"as_of": 1, "rank": "blend"}, {"where": "abs(year) > 2010"}], ids=str
)
def test_what_one_search_has_read_from_the_file_serves_the_next(file, options):
    store = hashdb.connect(file, read_only=True)
    assert [store.search(**QUERY, **options, explain=True)["needs_file"] for _ in range(2)] == [True, False]


def test_explain_counts_the_items_that_pass_and_the_hits(file):
    with duckdb.connect(file, read_only=True) as connection:
        [(passing,)] = connection.sql("SELECT count(*) FROM hashdb_items WHERE year > 2010").fetchall()
    found = hashdb.connect(file, read_only=True).search(**QUERY, k=3, where="year > 2010", explain=True)
    assert (found["candidates"], found["hits"]) == (passing, 3)
