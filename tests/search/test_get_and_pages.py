"""`get`, several ids, `offset`, `parameters`, vectors among the columns, and the past of relabelled items."""

import numpy as np
import pytest
from samples import CENTRES, chunk, matrix, pairs

import hashdb

ROWS = chunk(rows=60)
RANKS = [{}, {"rerank": 60}, {"rank": "cosine"}, {"rank": "blend"}, {"rank": "cosine", "exact": True}]


@pytest.fixture(params=["folder", "memory"])
def store(request, path):
    with hashdb.connect(path if request.param == "folder" else ":memory:") as opened:
        opened.ingest(ROWS)
        yield opened


def test_get_gives_items_in_the_order_asked(store):
    rows = ROWS.to_pylist()
    expected = [{"id": n, "labels": [rows[n]["label"]], "round": 1, "year": rows[n]["year"]} for n in (7, 2, 7)]
    assert store.get([7, "2", np.int64(7)]).to_pylist() == expected
    assert store.get(2, columns=["IMAGE", "year"]).to_pylist() == [{n: rows[2][n] for n in ("id", "image", "year")}]
    assert store.get([]).schema == store.get(1).schema and not store.get([])
    assert store.get(range(59, -1, -1), columns="year")["year"].to_pylist() == ROWS["year"].to_pylist()[::-1]

    store.delete(2)
    with pytest.raises(hashdb.InputError, match=r"No item has the id 2\b"):
        store.get([7, 2])
    assert store.get([2, 7, "seven"], missing="skip")["id"].to_pylist() == [7]
    with pytest.raises(hashdb.InputError, match=r"no column 'colour'.*year, image"):
        store.get(7, columns="colour")


def test_a_modality_among_the_columns_gives_vectors_and_null_where_an_item_has_none(store):
    store.ingest({"id": [100], "label": ["ant"], "sound": [np.arange(8.0)]})
    hits = store.search("image", CENTRES[:2], 61, columns=["sound", "image"], rank="hamming").to_pylist()
    vectors = dict(zip(range(60), ROWS["image"].to_pylist(), strict=True))
    assert len(hits) == 122 and all(hit["image"] == vectors.get(hit["id"]) for hit in hits)
    assert [hit["sound"] for hit in hits if hit["sound"]] == [list(range(8))] * 2


def test_vectors_cannot_be_asked_of_a_store_that_keeps_none(path):
    with hashdb.connect(path, keep_features=False) as store:
        store.ingest(ROWS)
        with pytest.raises(hashdb.InputError, match="needs kept features"):
            store.get(1, columns="image")


def test_several_ids_are_a_batch_and_offsets_are_pages_of_each_query(store):
    for options in RANKS:
        each = [pairs(store.search(id=own, k=12, **options)) for own in (5, 9, 5)]
        batch = store.search(id=[5, 9, 5], k=12, **options)
        assert pairs(batch) == [*each[0], *each[1], *each[2]]
        assert batch["query"].to_pylist() == [0] * 12 + [1] * 12 + [2] * 12
        assert pairs(store.search(id=[5, 9], k=4, offset=8, **options)) == each[0][8:] + each[1][8:]
        assert store.search(id=[], **options).schema == batch.schema
        whole = pairs(store.search("image", CENTRES[0], 60, **options))
        assert pairs(store.search("image", CENTRES[0], 10, offset=55, **options)) == whole[55:]
    with pytest.raises(hashdb.InputError, match="offset must be 0 or more"):
        store.search(id=5, offset=-1)


def test_parameters_are_values_and_each_has_its_own_answer(store):
    store.update({"id": [3, 4], "title": ["x' OR '1'='1", "plain"]})

    def found(where, parameters):
        return sorted(store.search("image", CENTRES[0], 60, where=where, parameters=parameters)["id"].to_pylist())

    for most in (3, 5, 3):
        assert found("id < ?", [most]) == found("id < $most", {"most": np.int64(most)}) == list(range(most))
    assert found("title = ?", ["x' OR '1'='1"]) == [3]
    assert found("id IN (SELECT id FROM hashdb_labels WHERE label = ?) AND id < ?", ["bee", 5]) == [1, 4]
    for where, parameters in (("id < ?", None), ("id < ?", [1, 2]), ("id < ?", "3"), (None, [3])):
        with pytest.raises(hashdb.InputError, match=r"(?i)parameter"):
            found(where, parameters)


@pytest.mark.parametrize("train", ["always", "later"])
def test_a_relabelled_item_stays_in_the_rounds_when_it_was_there(store, path, train):
    def in_round(number, either=store):
        asked = [{"rank": "soft"}, {"label": "ant"}, {"where": "id < 9"}, *RANKS]
        return [either.search("image", matrix(ROWS)[0], 9, as_of=number, columns=["*", "image"], **a) for a in asked]

    def check(found, expected):
        for a, b in zip(found, expected, strict=True):
            assert a.drop_columns("distance") == b.drop_columns("distance")
            assert a["distance"].to_pylist() == pytest.approx(b["distance"].to_pylist(), abs=1e-3)

    first = in_round(1)
    store.update({"id": [0, 3], "label": ["cat", "bee"]}, train=train)
    store.train()
    second = in_round(2)
    store.update({"id": [0], "label": ["bee"]}, train=train)
    store.compact()
    for either in (store, hashdb.connect(path, read_only=True) if path.exists() else store):
        check(in_round(1, either), first)
        check(in_round(2, either), second)
    assert store.get(0)["labels"].to_pylist() == [["bee"]]
    assert store.search(id=0, k=99, as_of=1).num_rows == 59

    store.delete(0)
    assert 0 not in store.search("image", CENTRES[0], 99, as_of=1)["id"].to_pylist()


def test_the_commands_get_and_page(cli, path):
    with hashdb.connect(path) as store:
        store.ingest(ROWS)
        options = {"offset": 2, "where": "year > ?", "parameters": [2005], "columns": "year"}
        expected = store.search(id=[1, 2], k=3, **options).to_pylist()
    flags = "--offset", 2, "--where", "year > ?", "--parameters", 2005, "--columns", "year"
    assert cli.rows("query", "--id", 1, "--id", 2, "-k", 3, *flags) == expected
    assert (
        cli.rows("get", 4, 99, "--missing", "skip", "--columns", "image")
        == ROWS.select(["id", "image"])[4:5].to_pylist()
    )
    assert "No item has the id '99'" in cli("get", 4, 99, ok=False).stderr


def test_items_that_were_relabelled_out_of_order_keep_their_own_labels_and_vectors_in_an_earlier_round(tmp_path):
    def first_round():
        asked = {"rank": "cosine", "exact": True, "as_of": 1, "columns": ["labels", "image"]}
        return store.search("image", CENTRES[0], 60, **asked).to_pylist()

    with hashdb.connect(tmp_path / "shuffled.duckdb") as store:
        store.ingest(chunk(0, 60, note=["text changes the plan of a join"] * 60))
        expected = first_round()
        store.update({"id": np.random.default_rng(1).permutation(60)[:10], "label": ["dog"] * 10})
        assert first_round() == expected
