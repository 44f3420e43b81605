"""A search that names no rank gets the store's, which is right for the store."""

from pathlib import Path

import duckdb
import numpy as np
import pytest
from samples import CENTRES, blobs, by_words, chunk, matrix, pairs, saved, sentences

import hashdb

QUERY = CENTRES[0] + CENTRES[1] / 2


def memory(*chunks, **settings):
    store = hashdb.connect(":memory:", **settings)
    store.reports = [store.ingest(one) for one in chunks]
    return store


def labelled(rows, classes):
    return chunk(0, rows, label=[f"c{row % classes}" for row in range(rows)])


@pytest.mark.parametrize(
    ("rank", "first", "settings"),
    [
        ("hamming", chunk(0, 100), {}),
        ("blend", chunk(0, 99), {}),
        ("blend", chunk(0, 200, label=None), {}),
        ("hamming", chunk(0, 200, label=["ant", "bee", None, None] * 50), {}),
        ("blend", chunk(0, 201, label=["ant", "bee", None, None] * 50 + [None]), {}),
        ("blend", labelled(300, 257), {}),
        ("hamming", chunk(0, 10), {"method": "cph"}),
        ("hamming", chunk(0, 10, label=None), {"keep_features": False}),
        ("cosine", chunk(0, 100), {"rank": "cosine"}),
    ],
)
def test_a_new_store_ranks_by_its_codes_only_in_the_papers_case(rank, first, settings):
    store = memory(first, **settings)
    assert store.info()["rank"] == store.reports[0].rank == rank
    expected = pairs(store.search("image", QUERY, rank=rank))
    assert pairs(store.search("image", QUERY)) == expected
    assert pairs(store.sql("FROM hashdb_nearest('image', ?)", [QUERY.tolist()])) == expected
    assert store.search("image", QUERY, exact=True)["id"].to_pylist() == [item for item, _ in expected]
    assert pairs(store.search(id=1)) == pairs(store.search(id=1, rank=rank))


def test_a_round_moves_an_unpinned_store_to_the_blend_and_nothing_moves_it_back():
    store = memory(chunk(0, 100))
    assert store.add(chunk(100, 150, label=None)).rank == "hamming"
    moved = store.train()
    assert moved.rank == "blend" and "now rank by blend" in moved.notes[-1]
    assert store.ingest(chunk(300, 400)).rank == "blend"
    assert store.alter(rank="hamming").rank == store.ingest(chunk(1000, 900, label=None)).rank == "hamming"


def test_a_rank_given_to_connect_serves_at_once_and_the_next_write_pins_it(store, path, tmp_path, cli):
    store.ingest(chunk(0, 100))
    other = hashdb.connect(path, rank="cosine")
    assert pairs(other.search("image", QUERY)) == pairs(store.search("image", QUERY, rank="cosine"))
    assert store.info()["rank"] == "hamming"
    other.add(chunk(100, 1))
    assert store.search("image", QUERY, explain=True)["plan"] == "sketches"
    cli("ingest", saved(chunk(200), tmp_path / "more.parquet"), "--rank", "soft")
    assert (store.info()["rank"], store.info()["rank_pinned"]) == ("soft", True)
    with pytest.raises(hashdb.InputError, match="needs kept features"):
        hashdb.connect(":memory:", rank="cosine", keep_features=False)


def test_the_options_of_the_codes_mean_hamming_and_a_radius_of_theirs_is_refused():
    store = memory(chunk())
    for options in {"last_k": 1}, {"rerank": 20}:
        assert pairs(store.search("image", QUERY, **options)) == pairs(
            store.search("image", QUERY, rank="hamming", **options)
        )
    with pytest.raises(hashdb.InputError, match=r'radius 20 is no distance of blend.*rank="hamming"'):
        store.search("image", QUERY, radius=20)
    with pytest.raises(hashdb.InputError, match='rank="cosine"'):
        memory(chunk(0, 100)).search("image", QUERY, radius=0.2)


def test_a_modality_that_many_items_lack_is_searched_by_the_codes_so_that_they_are_found():
    both = chunk(0, 40, text=list(-matrix(chunk(0, 40))))
    store = memory(both, chunk(40, 2))
    assert store.search("text", -QUERY, explain=True)["plan"] == "sketches"
    store.add(chunk(50, 20))
    assert (
        len(store.search("text", -QUERY, 100))
        == len(store.sql("FROM hashdb_nearest('text', ?, 100)", [list(-QUERY)]))
        == 62
    )
    assert store.search("image", QUERY, explain=True)["plan"] == "sketches"
    store.delete(range(50, 70))
    assert store.search("text", -QUERY, explain=True)["plan"] == "sketches"


@pytest.mark.parametrize("method", ["codebook", "oh-els"])
def test_the_codes_of_a_store_begun_by_one_row_find_neighbours(method):
    vectors, labels = blobs(700, spread=0.5)
    store, vectors = hashdb.connect(":memory:", method=method), vectors + 1
    for rows in np.split(np.arange(600), [1, 10]):
        store.add({"id": rows, "image": vectors[rows]})

    def precision(rank):
        return np.mean(labels[store.search("image", vectors[600:], rank=rank)["id"]] == labels[600:].repeat(10))

    before = precision("hamming")
    store.train()
    assert min(before, precision("hamming")) > (0.8 if method == "codebook" else 0.65) * precision("cosine")


def test_words_are_words_even_if_they_name_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = hashdb.connect(":memory:")
    store.ingest({"id": [1, 2], "text": ["notes.npy", "other words"]}, encoder={"text": by_words})
    np.save("notes.npy", by_words(["other words"])[0])
    assert pairs(store.search("text", "notes.npy", 1)) == [(1, 0)]
    assert pairs(store.search("text", Path("notes.npy"), 1)) == [(2, 0)]


@pytest.mark.parametrize("exact", [False, True])
def test_a_radius_of_zero_finds_a_scaled_copy(exact):
    store, vectors = memory(chunk()), matrix(chunk())
    hits = store.search("image", vectors * np.float32(3.7), radius=0, exact=exact)
    assert pairs(hits) == [(item, 0) for item in range(40)]


def test_an_applications_time_zone_changes_nothing_that_where_matches():
    rows = duckdb.sql(
        "SELECT TIMESTAMPTZ '2024-01-01 00:30' + INTERVAL (range) HOUR AS seen FROM range(40)"
    ).to_arrow_table()
    with duckdb.connect() as connection:
        store = hashdb.connect(connection)
        store.ingest(chunk(seen=rows["seen"]))
        connection.execute("SET GLOBAL TimeZone = 'Pacific/Kiritimati'; SET GLOBAL Calendar = 'japanese'")
        assert len(store.search(id=39, k=40, where="seen < '2024-01-02' AND year(seen) = 2024")) == 24
        assert store.delete(where="seen::DATE = '2024-01-01'") == 24


def test_sql_takes_a_radius_exactness_words_and_keywords():
    store = hashdb.connect(":memory:")
    store.ingest(sentences(60), encoder={"text": by_words})
    vector = by_words(["card chip"])[0].tolist()

    def found(arguments):
        return pairs(store.sql(f"FROM hashdb_nearest('text', {arguments})"))

    assert found(f"{vector}, radius := 0.2") == pairs(store.search("text", vector, radius=0.2)) != found(vector)
    for options in {"rank": "cosine"}, {"radius": 0.2}:
        spelled = ", ".join(f"{name} := {value!r}" for name, value in options.items())
        expected = pairs(store.search("text", vector, exact=True, **options))
        assert found(f"{vector}::DOUBLE[], exact := true, {spelled}") == [
            (item, pytest.approx(far, abs=1e-12)) for item, far in expected
        ]
    assert found("'card chip'") == pairs(store.search("text", "card chip"))
    assert found("'card chip', keywords := 'n7'") == pairs(store.search("text", "card chip", keywords="n7"))
    assert found("'card chip', keywords := ''") == pairs(store.search("text", "card chip", keywords=""))
    assert found("NULL, keywords := 'n7'") == pairs(store.search(keywords="n7"))
    joined = """SELECT f.id, count(*), min(n.distance)
        FROM hashdb_features f, hashdb_nearest('text', f.vector, 3, exact := true) n"""
    assert [[*row.values()] for row in store.sql(f"{joined} GROUP BY 1 ORDER BY 1").to_pylist()] == [
        [item, 3, 0] for item in range(60)
    ]


def test_sql_takes_text_for_words_unless_it_is_a_vector_of_the_right_width():
    def counts(texts):
        return np.array([[text.count(mark) for mark in "[]12abcd"] for text in texts], np.float32)

    notes = ["a b", "[1]", "c d", "[1, 2]", "[]"]
    store = hashdb.connect(":memory:", encoder={"text": counts})
    store.ingest({"id": range(5), "text": notes})
    join = "SELECT n.id FROM unnest(?) WITH ORDINALITY q(note, place), hashdb_nearest('text', note, 1) n ORDER BY place"
    assert store.sql(join, [[*notes, "[0, 0, 0, 0, 0, 0, 1, 1]"]])["id"].to_pylist() == [0, 1, 2, 3, 4, 2]
