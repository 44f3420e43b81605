"""`rank="cosine"` and `rank="blend"` through a store, against brute force in float64."""

import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, chunk, matrix, pairs

import hashdb
from hashdb.index import native
from hashdb.settings import METHODS
from hashdb.storage import features

QUERIES = (CENTRES[:5] + CENTRES[1:] / 2).astype(np.float32)
RANKS = ["cosine", "blend"]


def unit(vectors):
    lengths = np.linalg.norm(vectors := np.asarray(vectors, np.float64), axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def brute_force(rows, query, keep=True):
    distances, ids = 1 - unit(matrix(rows)) @ unit(np.float32(query)), rows["id"].to_numpy()
    return [(ids[row], distances[row]) for row in np.argsort(distances, kind="stable") if keep is True or keep[row]]


def assert_near(hits, expected, k=10, within=1e-3):
    """The distances are the k least, and each is its own item's."""
    assert hits["distance"].to_pylist() == pytest.approx([far for _, far in expected[:k]], abs=within)
    true = dict(expected)
    assert dict(pairs(hits)) == pytest.approx({item: true[item] for item, _ in pairs(hits)}, abs=within)
    assert len(dict(pairs(hits))) == len(hits)


def half_labelled(first_id, rows):
    labels = chunk(first_id, rows)["label"].to_pylist()
    return chunk(first_id, rows, label=[label if row % 2 else None for row, label in enumerate(labels)])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder of two segments, with deleted rows and a row that both have. Also the live rows."""
    path = tmp_path_factory.mktemp("cosine") / "original.duckdb"
    rounds = [chunk(0, 300), half_labelled(1000, 11_000), chunk(20_000, 200)]
    with hashdb.connect(path) as store:
        for number, rows in enumerate(rounds):
            store.ingest(rows, train="never" if number else "always")
        rows = pa.concat_tables(rounds)
        gone, moved = (
            [int(item) for item, _ in brute_force(rows, QUERIES[0])[some]] for some in (slice(3), slice(3, 4))
        )
        store.delete(gone)
        store.update({"id": moved, "note": ["moved"]})
    return path, rows.filter(~np.isin(rows["id"], gone))


@pytest.fixture
def rows(original, path):
    """Of a copy at `path`, whose manifest has seen the copy."""
    shutil.copytree(f"{original[0]}.index", f"{path}.index")
    hashdb.connect(shutil.copy(original[0], path)).search(id=1)
    return original[1]


@pytest.mark.parametrize("kernel", native.KERNELS)
def test_cosine_finds_the_nearest_vectors_that_pass_the_filters(rows, store, kernel, monkeypatch):
    monkeypatch.setenv("HASHDB_KERNEL", kernel)
    ids, query = rows["id"].to_numpy(), QUERIES[0]
    for options, keep in (
        ({}, True),
        ({"where": "year > 2015"}, rows["year"].to_numpy() > 2015),
        ({"where": "id < 4"}, ids < 4),
        ({"label": "cat"}, np.array(rows["label"].to_pylist()) == "cat"),
        ({"as_of": 1}, ids < 300),
    ):
        expected = brute_force(rows, query, keep)
        assert_near(store.search("image", query, rank="cosine", **options), expected)
        assert_near(store.search("image", query, rank="cosine", exact=True, **options), expected, within=1e-12)
    radius = (expected := brute_force(rows, query))[20][1] + 1e-9
    assert len(store.search("image", query, 100, rank="cosine", radius=radius, exact=True)) == 21
    assert max(store.search("image", query, 100, rank="cosine", radius=radius)["distance"].to_pylist()) <= radius


@pytest.mark.parametrize("rank", ["l2", "dot"])
def test_l2_and_dot_rank_by_the_vectors_and_their_lengths(rows, store, rank):
    ids, vectors, query = rows["id"].to_numpy(), matrix(rows).astype(np.float64), QUERIES[0]
    distances = np.linalg.norm(vectors - query, axis=1) if rank == "l2" else -vectors @ query
    for where, keep in ("id < 300", ids < 300), (None, ids >= 0):
        expected = [(ids[row], distances[row]) for row in np.argsort(distances) if keep[row]]
        assert_near(store.search("image", query, rank=rank, where=where), expected, within=0.01)
        assert_near(store.search("image", query, rank=rank, where=where, exact=True), expected, within=1e-12)
    radius = expected[20][1] + 1e-9
    assert len(store.search("image", query, 100, rank=rank, radius=radius, exact=True)) == 21
    assert max(store.search("image", query, 100, rank=rank, radius=radius)["distance"].to_pylist()) <= radius


@pytest.mark.parametrize(
    ("rank", "expected"), [("l2", [(2, 1), (1, 2), (0, 5), (3, 45)]), ("dot", [(3, -250), (2, -21), (1, -19), (0, 0)])]
)
def test_a_store_may_be_pinned_to_l2_or_dot(path, rank, expected):
    hashdb.connect(path, rank=rank).add({"id": range(4), "image": [[0, 0], [1, 4], [3, 3], [30, 40]]})
    with hashdb.connect(path) as store:
        assert pairs(store.search("image", [3, 4], exact=True)) == expected
        assert np.allclose(pairs(store.search("image", [3, 4])), expected, rtol=1e-3)
        assert pairs(store.search("image", [3, 4], radius=expected[1][1], exact=True)) == expected[:2]
        assert store.search(id=1, k=1)["id"].to_pylist() == [expected[0][0]]


@pytest.mark.parametrize("exact", [False, True])
def test_radius_zero_finds_a_scaled_copy_of_the_query(rows, store, exact):
    hits = store.search("image", matrix(rows[::500]) * np.float32(0.37), rank="cosine", radius=0, exact=exact)
    assert pairs(hits) == [(item, 0) for item in rows["id"].to_pylist()[::500]]


def test_a_search_by_id_uses_the_items_vector_and_leaves_it_out(rows, store):
    vector = matrix(rows[7:8])[0]
    assert_near(store.search(id=7, rank="cosine"), brute_force(rows, vector)[1:])
    assert pairs(store.search(id=7, rank="blend")) == pairs(
        store.search("image", vector, rank="blend", where="id <> 7")
    )


@pytest.mark.parametrize("options", [{"rank": "cosine"}, {"rank": "blend"}, {"rank": "blend", "exact": True}], ids=str)
def test_a_batch_on_threads_gives_what_each_query_does(rows, path, options):
    store, queries = hashdb.connect(path, threads=3), matrix(chunk(5, 13))
    hits = store.search("image", queries, 4, **options)
    assert hits["query"].to_pylist() == np.repeat(range(13), 4).tolist()
    assert pairs(hits) == [pair for query in queries for pair in pairs(store.search("image", query, 4, **options))]
    assert store.search("image", queries[:0], **options).schema == hits.schema


def test_a_filter_changes_no_blended_distance_and_the_weight_scales_the_penalty(rows, store):
    query, cosine = QUERIES[0], dict(brute_force(rows, QUERIES[0]))
    every = pairs(store.search("image", query, len(rows), rank="blend", exact=True))
    assert_near(store.search("image", query, rank="blend"), every)
    assert_near(store.search("image", query, rank="blend", where="id % 50 = 0"), [p for p in every if p[0] % 50 == 0])
    weight = 3 * store.info()["label_weight"]["image"]
    tripled = dict(pairs(store.search("image", query, len(rows), rank="blend", label_weight=weight, exact=True)))
    assert tripled == pytest.approx({item: 3 * far - 2 * cosine[item] for item, far in every}, abs=1e-5)
    assert store.search("image", query, rank="blend", label_weight=0) == store.search("image", query, rank="cosine")


@pytest.mark.parametrize("method", METHODS)
def test_the_blend_finds_the_class_where_cosine_cannot(path, method):
    vectors = np.random.default_rng(0).normal(size=(700, 32))
    labels = np.where(vectors[:, 0] > 0, "a", "b")
    with hashdb.connect(path, method=method) as store:
        store.ingest({"image": vectors[:600], "label": labels[:600]})
        found = (store.search("image", vectors[600:], rank=rank, columns="labels")["labels"] for rank in RANKS)
        cosine, blend = (np.mean(np.ravel(own.to_pylist()) == labels[600:].repeat(10)) for own in found)
    assert blend > cosine + 0.1


@pytest.mark.parametrize("labels", [["ant", "bee", "cat"], [["ant", "bee"], ["bee", "cat"], ["dog"]]], ids=str)
def test_the_core_blends_as_its_twin_does_whether_or_not_the_query_is_a_stored_copy(labels, monkeypatch):
    with hashdb.connect(":memory:") as store:
        store.ingest(rows := chunk(0, 300, label=labels * 100))
        queries = np.vstack([matrix(rows)[:3], QUERIES])
        found = store.search("image", queries, 300, rank="blend", exact=True)
        assert found["id"].to_pylist()[:900:300] == [0, 1, 2]
        monkeypatch.setenv("HASHDB_KERNEL", "numpy")
        twin = store.search("image", queries, 300, rank="blend", exact=True)
    assert found["distance"].to_numpy() == pytest.approx(twin["distance"].to_numpy(), abs=1e-4)


def test_while_labels_do_not_help_the_blend_is_cosine(store):
    for rows in chunk(label=None), chunk(100):
        store.ingest(rows)
        assert store.search("image", QUERIES, 99, rank="blend") == store.search("image", QUERIES, 99, rank="cosine")
    assert store.search("image", QUERIES, 99, label_weight=1) != store.search("image", QUERIES, 99, rank="cosine")


@pytest.mark.parametrize("exact", [False, True])
def test_any_length_and_zero_vectors_and_copies(store, exact):
    vectors = matrix(chunk()) * 10 ** np.linspace(-30, 30, 40, dtype=np.float32)[:, None]
    vectors[[3, 9]], vectors[[20, 30]] = 0, vectors[5]
    store.ingest(chunk(100))
    store.ingest(added := chunk(image=vectors.tolist()), train="never")
    rows, options = pa.concat_tables([chunk(100), added], promote_options="permissive"), {"exact": exact}
    for query in (vectors[0], vectors[39], np.zeros(12)):
        assert_near(store.search("image", query, 99, rank="cosine", **options), brute_force(rows, query), 99)
        assert np.isfinite(store.search("image", query, 99, rank="blend", **options)["distance"]).all()
    assert pairs(store.search("image", vectors[5], rank="cosine", radius=0, **options)) == [(5, 0), (20, 0), (30, 0)]
    assert pairs(store.search(id=3, k=2, rank="cosine", **options)) == [(100, 1), (101, 1)]


@pytest.mark.parametrize("rank", RANKS)
def test_items_without_the_modality_are_left_out(store, rank):
    store.ingest(chunk(100))
    store.ingest(chunk(text=[row if place % 4 == 0 else None for place, row in enumerate(matrix(chunk()).tolist())]))
    store.search(id=0)
    store.delete([1, 4])
    assert sorted(store.search("text", QUERIES[0], 99, rank=rank, where="id < 20")["id"].to_pylist()) == [0, 8, 12, 16]
    with pytest.raises(hashdb.InputError, match="no vector of the modality 'text'"):
        store.search("text", id=2, rank=rank)
    store.delete([0, *range(8, 40, 4)])
    assert not len(store.search("text", QUERIES[0], rank=rank))
    assert store.search("text", QUERIES[0], 2, rerank=5)["distance"].to_pylist() == [3, 3]


def test_rerank_reads_the_true_vectors_if_one_lies_too_near_the_centre_for_its_sketch(store):
    store.ingest(first := chunk())
    assert not store.search("image", QUERIES, rerank=40, explain=True)["needs_file"]
    centre = matrix(first).mean(axis=0, dtype=np.float64)
    store.add({"id": 40, "image": centre + 1e-5 * QUERIES[0]})
    assert store.search("image", QUERIES, rerank=40, explain=True)["from_file"] == ["vectors"]
    vectors = matrix(store.get(range(41), columns="image")).astype(np.float64)
    centred = unit(vectors - centre)
    hits = store.search("image", vectors[3], 41, rerank=41)
    assert_near(hits, sorted(enumerate(1 - centred @ centred[3]), key=lambda pair: pair[1]), 41, within=1e-3)


def test_a_new_process_answers_from_the_folder_alone_and_hamming_imports_nothing_heavy(rows, store, path):
    every = [{}, {"rank": "cosine"}, {"rank": "blend"}, {"rerank": 50}]
    script = f"""import hashdb, sys
for options in {every}:
    print(hashdb.connect(sys.argv[1], read_only=True).search("image", {QUERIES[0].tolist()}, **options).to_pylist())
    assert options or not {{"scipy", "pyarrow.compute", "threadpoolctl"}} & sys.modules.keys()"""
    expected = [str(store.search("image", QUERIES[0], **options).to_pylist()) for options in every]
    with duckdb.connect(path):  # which keeps every other process out
        assert subprocess.check_output([sys.executable, "-c", script, path], text=True).splitlines() == expected


def test_a_small_write_reads_no_other_vector(rows, store, monkeypatch):
    store.search("image", QUERIES[0], rank="blend")
    sizes, batches = [], features.batches
    monkeypatch.setattr(features, "batches", lambda *given: sizes.append(len(given[-1])) or batches(*given))
    for number, label in enumerate(["yak", None, "bee"]):
        store.ingest({"id": [-1 - number], "label": [label], "image": -QUERIES[[number]]}, train="never")
        store.delete(10 + number)
        assert (
            store.search("image", -QUERIES[number], 1, rank="blend", label_weight=0.01)["id"][0].as_py() == -1 - number
        )
    assert 0 < max(sizes) < 300


@pytest.mark.parametrize("kind", ["sketches", "sets"])
def test_a_damaged_part_is_made_again_or_found_by_verify(rows, path, kind):
    def largest():
        return max(Path(f"{path}.index", "main").glob(f"{kind}-*"), key=lambda file: file.stat().st_size)

    expected = pairs(hashdb.connect(path).search("image", QUERIES[0], 99, rank="blend"))
    largest().write_bytes(largest().read_bytes()[:-1])
    assert_near(hashdb.connect(path).search("image", QUERIES[0], rank="blend"), expected)
    data = bytearray(largest().read_bytes())
    data[len(data) // 2] ^= 1
    largest().write_bytes(data)
    with pytest.raises(hashdb.StoreError, match="checksum"):
        hashdb.connect(path).verify()
    assert_near(hashdb.connect(path).search("image", QUERIES[0], rank="blend"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": "cosine"}, 'rank="cosine" needs kept features'),
        ({"rank": "blend"}, 'rank="blend" needs kept features'),
        ({"rank": "cosine", "last_k": 2}, 'last_k does not apply to rank="cosine"'),
        ({"rank": "blend", "rerank": 20}, "rerank does not apply"),
        ({"rank": "cosine", "label_weight": 1}, 'It goes with rank="blend"'),
        ({"effort": 2}, "effort does not apply"),
        ({"rank": "soft", "exact": True}, "exact does not apply"),
        ({"rank": "cosine", "exact": "no"}, "exact must be"),
        *(({"rank": "cosine", "effort": wrong}, "effort must be") for wrong in (0, np.nan, np.inf, "2", None, True)),
        *(({"rank": "blend", "label_weight": wrong}, "label_weight must be") for wrong in (-1, np.nan, 1e9, "1")),
    ],
)
def test_a_wrong_option_is_named(featureless, options, message):
    with pytest.raises(hashdb.InputError, match=message):
        featureless.search("image", QUERIES, **options)


@pytest.fixture(scope="module")
def featureless():
    with hashdb.connect(":memory:", keep_features=False) as store:
        store.ingest(chunk())
        yield store
