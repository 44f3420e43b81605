"""Vectors at another scale do a new default store no harm, and any other store refuses them."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from samples import CENTRES, bare, chunk, matrix, pairs
from sklearn.datasets import load_digits

import hashdb

PIXELS, DIGITS = load_digits(return_X_y=True)
UNITS = PIXELS / np.linalg.norm(PIXELS, axis=1, keepdims=True)
FIRST = np.arange(1797)[:, None] == 0


def precision(stored, queries, **settings):
    store = hashdb.connect(":memory:", **settings)
    for rows in np.split(np.arange(800), 2):
        store.ingest({"id": rows, "label": DIGITS[rows], "image": stored[rows]})
    return np.mean(DIGITS[store.search("image", queries[1400:])["id"].to_numpy()] == DIGITS[1400:].repeat(10))


def warned(notes, words):
    return any(str(note).startswith("Warning") and words in str(note) for note in notes)


@pytest.fixture(scope="module")
def clean():
    return precision(PIXELS, PIXELS)


@pytest.mark.parametrize(
    ("stored", "queries"),
    [
        (PIXELS, UNITS),
        (np.vstack([PIXELS[:400], UNITS[400:]]), UNITS),
        (np.where(FIRST, 1e6 * PIXELS, PIXELS), PIXELS),
        (np.where(FIRST, -9999, UNITS), UNITS),
    ],
    ids=["unit queries", "unit from round 2", "one huge row", "a row of -9999"],
)
def test_a_slip_of_scale_costs_a_default_store_nothing(clean, stored, queries, caplog):
    assert precision(stored, queries) > 0.97 * clean > 0.85
    assert not warned(caplog.messages, "scale")
    with pytest.raises(hashdb.InputError, match=r"another scale|would drag the centre"):
        precision(stored, queries, normalize=False)


def test_without_normalize_classes_that_differ_only_in_length_are_told_apart():
    random, labels = np.random.default_rng(0), np.arange(400) % 2
    vectors = (1 + labels[:, None]) * (3 + random.normal(size=(400, 16)))
    right = {}
    for normalize in True, False:
        store = hashdb.connect(":memory:", normalize=normalize)
        store.ingest({"id": np.arange(300), "label": labels[:300], "image": vectors[:300]})
        right[normalize] = np.mean(labels[store.search("image", vectors[300:], 1)["id"].to_numpy()] == labels[300:])
    assert right[False] > 0.95 > 0.7 > right[True]


def test_sql_normalises_as_a_search_does(path):
    (store := hashdb.connect(path, rank="hamming")).ingest(chunk())
    for query in (1e-20 * CENTRES[1]).tolist(), (1e20 * CENTRES[1]).tolist(), [0.0] * 12:
        assert bare(path, "FROM hashdb_search('image', ?)", query) == pairs(store.search("image", query))
    assert pairs(store.search("image", 1e20 * CENTRES[1])) == pairs(store.search("image", CENTRES[1]))


@pytest.mark.parametrize("method", ["cph", "oh-els"])
def test_a_fixed_function_refuses_a_chunk_or_a_query_at_another_scale_but_not_an_outlier(method):
    store = hashdb.connect(":memory:", method=method, hidden=0, keep_features=False)
    store.ingest(chunk())
    store.ingest(chunk(100))
    assert len(store.search("image", [CENTRES[0], CENTRES[1] / 5])) == len(store.search("image", CENTRES[1] / 5, 20))
    for slip in (
        lambda: store.ingest(chunk(200, image=list(matrix(chunk()) / 20))),
        lambda: store.add({"id": 300, "image": 50 * CENTRES[0]}),
        lambda: store.search("image", CENTRES / 20),
    ):
        with pytest.raises(hashdb.InputError, match="another scale"):
            slip()
    with pytest.raises(hashdb.Error, match="another scale"):
        store.sql("FROM hashdb_search('image', ?)", [list(CENTRES[0] / 50)])


@pytest.mark.parametrize("method", ["cph", "oh-els"])
def test_a_store_of_unit_vectors_rescales_any_query(method):
    assert precision(UNITS, PIXELS, method=method, hidden=0) == precision(UNITS, UNITS, method=method, hidden=0) > 0.7


@pytest.mark.parametrize("read_only", [True, False])
def test_a_released_store_keeps_its_function_and_its_rebuild_normalises(path, tmp_path, read_only):
    path.write_bytes(gzip.decompress((Path(__file__).parents[1] / "fixtures/format-1/codebook.duckdb.gz").read_bytes()))
    store = hashdb.connect(path, read_only=read_only)
    assert store.search("image", CENTRES[0])["id"] == store.search("image", 100 * CENTRES[0])["id"]
    assert len(store.search("image", CENTRES[0], rank="hamming")) == 10 and store.info()["normalize"] is False
    with pytest.raises(hashdb.InputError, match="another scale"):
        store.search("image", 100 * CENTRES[0], rank="hamming")
    store.rebuild(tmp_path / "new.duckdb")
    assert hashdb.connect(tmp_path / "new.duckdb").info()["normalize"] is True


def test_constant_vectors_get_a_warning(store):
    assert store.ingest(chunk()).notes == []
    assert warned(store.ingest(chunk(100, image=[CENTRES[0]] * 40)).notes, "all 40 rows have the same image vector")
    assert warned(store.add({"id": 200, "image": [-9999.0] * 12}).notes, "in 1 row, the image vector is constant")


def test_a_round_whose_score_falls_to_chance_gets_a_warning():
    store = hashdb.connect(":memory:", method="cph", hidden=0)
    store.ingest(chunk(rows=300, classes=6))
    assert store.ingest(chunk(1000, rows=300, classes=6)).notes == []
    assert not warned(store.ingest(chunk(2000, rows=300, classes=1), train="never").notes, "chance")
    shuffled = list(np.random.default_rng(0).permutation(matrix(chunk(rows=300, classes=6))))
    assert warned(store.ingest(chunk(3000, rows=300, classes=6, image=shuffled)).notes, "no better than chance")
