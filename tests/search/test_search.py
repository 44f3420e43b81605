import datetime
import io

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, WIDTH, bare, chunk, matrix, pairs

import hashdb
from hashdb.index.index import Index
from hashdb.settings import METHODS

QUERY = CENTRES[0] * 0.6 + CENTRES[1] * 0.4


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Three rounds under the default method, and all of their rows."""
    path = tmp_path_factory.mktemp("shop") / "shop.duckdb"
    chunks = [chunk(0), chunk(100, classes=4), chunk(200, classes=5)]
    with hashdb.connect(path, rank="hamming") as store:
        for table in chunks:
            store.ingest(table)
    with hashdb.connect(path, read_only=True) as store:
        yield store, pa.concat_tables(chunks)


def ranked(store, **options):
    return pairs(store.search("image", QUERY, k=10**12, **options))


def query_codes(path, vector):
    """The query's code under each version, worked out from the weights in `hashdb_functions`."""
    columns = "normalize, center, root, unit, hidden_weights, hidden_bias, weights, bias"
    for normalize, center, root, unit, hidden, hidden_bias, weights, bias in bare(
        path, f"SELECT {columns} FROM hashdb_functions ORDER BY round"
    ):
        x = vector.astype(np.float32).astype(float)
        x = x / np.linalg.norm(x) if normalize else x
        x = (np.sign(x) * np.sqrt(np.abs(x)) if root else x) - center
        x = x / np.linalg.norm(x) if unit else x
        x = np.concatenate([x, np.maximum(np.array(hidden) @ x + hidden_bias, 0)]) if hidden else x
        yield sum(1 << bit for bit, value in enumerate(np.array(weights) @ x + bias) if value > 0)


def as_integer(words):
    return sum(word % 2**64 << 64 * place for place, word in enumerate(words))


@pytest.mark.parametrize(("method", "bits"), [("codebook", 128), ("cph", 64), ("oh-els", 9), ("oh-els", 200)])
def test_cli_python_and_sql_all_give_the_literal_sum_with_ties_by_arrival(path, cli, tmp_path, method, bits):
    arrived = []
    with hashdb.connect(path, method=method, bits=bits) as store:
        for first in (300, 0, 200, 100):
            table = chunk(first, classes=3 + first // 100).take(np.random.default_rng(first).permutation(40))
            arrived += table["id"].to_pylist()
            store.ingest(table)
        stored = {item: as_integer(code) for item, code in bare(path, "SELECT id, code FROM hashdb_codes")}
        versions = list(query_codes(path, QUERY))
        assert [
            as_integer(code) for _, code in bare(path, "FROM hashdb_encode('image', ?)", QUERY.tolist())
        ] == versions
        for last_k in (1, 2, 3, 50):
            distance = {item: sum((stored[item] ^ code).bit_count() for code in versions[-last_k:]) for item in arrived}
            expected = sorted(distance.items(), key=lambda pair: pair[1])[:30]
            assert len({far for _, far in expected}) < 30
            assert pairs(store.search("image", QUERY, k=30, last_k=last_k)) == expected
            assert (
                bare(path, "FROM hashdb_search('image', ?, k := 30, last_k := ?)", QUERY.tolist(), last_k) == expected
            )
        by_default = bare(path, "FROM hashdb_search('image', ?)", QUERY.tolist())
        assert pairs(store.search("image", QUERY, rank="hamming")) == by_default
    np.save(tmp_path / "q.npy", QUERY)
    rows = cli.rows("query", "--image", "q.npy", "-k", 30, "--last-k", 50)
    assert [(row["id"], row["distance"]) for row in rows] == expected
    assert list(rows[0]) == ["query", "id", "distance", "labels", "round", "year"]


def test_a_batch_is_its_queries_in_turn(shop):
    store, _ = shop
    hits = store.search("image", CENTRES[:3], k=4)
    assert hits["query"].to_pylist() == [0] * 4 + [1] * 4 + [2] * 4
    assert pairs(hits) == [pair for centre in CENTRES[:3] for pair in pairs(store.search("image", centre, k=4))]
    assert store.search("image", np.empty((0, WIDTH)), columns="*").num_rows == 0


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a.astype(">f8"),
        lambda a: a.astype(">f4"),
        read_only,
        np.ndarray.tolist,
        lambda a: pa.array(a.tolist()),
    ],
)
def test_a_query_array_may_be_laid_out_any_way(shop, form):
    store, _ = shop
    assert store.search("image", form(CENTRES)) == store.search("image", CENTRES)


def test_filters_apply_before_the_top_k(shop):
    store, rows = shop
    facts = {row["id"]: row for row in rows.to_pylist()}
    everything = ranked(store)
    assert len(everything) == 120

    def best(passes):
        return [pair for pair in everything if passes(facts[pair[0]], pair[1])][:5]

    def found(**options):
        return pairs(store.search("image", QUERY, k=5, **options))

    for _ in range(2):  # the second time, from the remembered filters
        assert found(where="year > 2017") == best(lambda row, _: row["year"] > 2017)
        assert found(where="round = 3 -- late ones") == best(lambda row, _: row["id"] >= 200)
        assert found(label="eel ") == best(lambda row, _: row["label"] == "eel")
        assert found(label=["eel", "dog"], where="id % 2 = 0") == best(
            lambda r, _: r["label"] in ("eel", "dog") and r["id"] % 2 == 0
        )
        assert found(radius=everything[2][1]) == best(lambda _, far: far <= everything[2][1])
        assert found(where="id IN (7, 8)") == best(lambda row, _: row["id"] in (7, 8))
        assert found(label="it's nothing") == found(where="false") == found(label=[]) == []


def test_as_of_gives_what_that_round_gave_less_what_was_deleted(store):
    store.ingest(chunk(0))
    then = ranked(store, rank="hamming")
    store.ingest(chunk(100, classes=6))
    store.delete(then[0][0])
    assert ranked(store, as_of=1, rank="hamming") == then[1:]


@pytest.mark.parametrize("where", ["id IN (FROM stock)", "stocked(id)"])
def test_a_filter_that_reads_another_table_follows_it(store, where):
    store.ingest(chunk())
    store.sql("CREATE TABLE stock AS SELECT 3 AS n; CREATE MACRO stocked(i) AS i IN (FROM stock)")
    assert store.search("image", QUERY, where=where)["id"].to_pylist() == [3]
    store.sql("UPDATE stock SET n = 4")
    assert store.search("image", QUERY, where=where)["id"].to_pylist() == [4]


@pytest.mark.parametrize(
    "where",
    ["live(until)", "nested(until)", "until > ago(INTERVAL 0 SECOND)", "until > current_timestamp", "abs(until)"],
)
def test_a_filter_that_reads_the_clock_is_never_remembered(store, monkeypatch, where):
    if "ago" in where and not duckdb.sql("FROM duckdb_functions() WHERE function_name = 'ago'").fetchall():
        pytest.skip("this DuckDB has no ago")
    store.ingest(chunk(rows=2, until=[datetime.datetime(year, 1, 1) for year in (2000, 2200)]))
    store.sql(
        "CREATE MACRO live(t) AS t > now(); CREATE MACRO nested(t) AS live(t); CREATE MACRO abs(t) AS t > today()"
    )
    assert times_evaluated(store, monkeypatch, where, [1]) == 3


@pytest.mark.parametrize(
    "where",
    [
        "age > 30",
        "lower(note) = 'from now'",
        "old(age)",
        "list_filter([age], lambda n: n > 30) <> []",
        "nullif(age, 20) > 0",
    ],
)
def test_a_filter_that_reads_only_the_row_is_evaluated_once(store, monkeypatch, where):
    store.ingest(chunk(rows=2, age=[20, 40], note=["then", "From Now"]))
    store.sql("CREATE MACRO old(years) AS years > 30")
    assert times_evaluated(store, monkeypatch, where, [1]) == 1


def times_evaluated(store, monkeypatch, where, expected):
    calls, restricted = [], Index.restricted
    monkeypatch.setattr(Index, "restricted", lambda *given: calls.append(1) or restricted(*given))
    assert [store.search("image", QUERY, where=where)["id"].to_pylist() for _ in range(3)] == [expected] * 3
    return len(calls)


@pytest.mark.parametrize("name", ["old", "even"])
def test_a_filter_follows_a_macro_that_is_replaced_or_hides_a_built_in(store, name):
    store.ingest(chunk(rows=2))
    store.sql("CREATE MACRO old(i) AS 2 * i")
    assert store.search("image", QUERY, where=f"{name}(id) = 2")["id"].to_pylist() == [1]
    store.sql(f"CREATE OR REPLACE MACRO {name}(i) AS i + 2")
    assert store.search("image", QUERY, where=f"{name}(id) = 2")["id"].to_pylist() == [0]


def test_a_deleted_items_values_cannot_fail_a_filter(store):
    store.ingest(chunk(rows=9, size=["big", *"12345678"]))
    store.search("image", QUERY)
    store.delete(0)
    assert store.search("image", QUERY, where="size::INTEGER = 3")["id"].to_pylist() == [3]


def test_a_wrong_column_in_a_filter_is_not_told_to_try_the_stores_own(shop):
    with pytest.raises(hashdb.InputError, match="labels") as refused:
        shop[0].search("image", QUERY, where="label = 'x'")
    assert "hashdb_" not in str(refused.value)


def test_extra_columns_belong_to_their_hits(shop):
    store, rows = shop
    facts = {row["id"]: row for row in rows.to_pylist()}
    for k in (3, 120):  # few hits and many are fetched in different ways
        hits = store.search("image", np.tile(CENTRES, (2, 1)), k=k, columns=["YEAR", "labels", "id"])
        assert hits.column_names == ["query", "id", "distance", "year", "labels"]
        assert all(
            (hit["year"], hit["labels"]) == (facts[hit["id"]]["year"], [facts[hit["id"]]["label"]])
            for hit in hits.to_pylist()
        )


def test_more_like_a_stored_item_leaves_the_item_out(shop):
    store, _ = shop
    codes = {row["id"]: as_integer(row["code"]) for row in store.sql("FROM hashdb_codes ORDER BY id").to_pylist()}
    others = [(item, (code ^ codes[101]).bit_count()) for item, code in codes.items() if item != 101]
    expected = sorted(others, key=lambda pair: pair[1])[:7]
    assert pairs(store.search(id=101, k=7)) == pairs(store.sql("FROM hashdb_similar(101, k := 7)")) == expected


def test_soft_ranking_finds_the_class_with_finer_distances(shop):
    store, _ = shop
    soft = store.search("image", CENTRES[2], k=20, rank="soft", columns="labels")
    assert soft["labels"].to_pylist() == [["cat"]] * 20
    assert len({far for _, far in ranked(store, rank="soft")}) > len({far for _, far in ranked(store)})


def test_rerank_orders_by_cosine_about_the_first_rounds_mean(shop):
    store, rows = shop
    vectors = matrix(rows).astype(float)
    centred, query = vectors - vectors[:40].mean(axis=0), QUERY.astype(np.float32) - vectors[:40].mean(axis=0)
    cosine = 1 - centred @ query / np.linalg.norm(centred, axis=1) / np.linalg.norm(query)
    hits = store.search("image", QUERY, k=5, rerank=120)
    assert hits["id"].to_pylist() == rows["id"].take(np.argsort(cosine)[:5]).to_pylist()
    assert hits["distance"].to_pylist() == pytest.approx(np.sort(cosine)[:5], abs=1e-3)
    assert len(store.search("image", QUERY, k=5, rerank=120, radius=np.sort(cosine)[1] + 1e-6)) == 2
    assert 0 not in store.search(id=0, rerank=120)["id"].to_pylist()


@pytest.mark.parametrize("copies", [1, 3])
def test_rerank_from_an_item_at_the_first_rounds_mean_compares_the_vectors_as_given(store, copies):
    store.ingest({"id": range(-copies, 0), "image": np.tile(QUERY, (copies, 1))})
    store.ingest(later := chunk())
    cosine = 1 - matrix(later) @ QUERY / np.linalg.norm(matrix(later), axis=1) / np.linalg.norm(QUERY)
    hits = store.search(id=-1, k=5, rerank=100, where="id >= 0")
    assert hits["id"].to_pylist() == np.argsort(cosine)[:5].tolist()
    assert hits["distance"].to_pylist() == pytest.approx(np.sort(cosine)[:5], abs=1e-3)


def test_rerank_finds_the_one_row_of_a_first_round_from_near_it(store):
    store.ingest({"id": [-1], "image": QUERY[None]})
    store.ingest(chunk())
    assert store.search("image", QUERY + 0.01, k=1, rerank=100)["id"].to_pylist() == [-1]


@pytest.mark.parametrize("method", METHODS)
def test_under_rerank_a_mislabelled_item_still_finds_itself_unless_filtered_out(path, method):
    table = chunk(rows=90, label=["bee", *chunk(rows=90)["label"].to_pylist()[1:]])
    with hashdb.connect(path, method=method) as store:
        store.ingest(table)
        hits = store.search("image", matrix(table), k=1, rerank=3)
        assert pairs(hits) == [(item, 0) for item in range(90)]
        assert 0 not in store.search("image", matrix(table)[0], rerank=3, where="id > 0")["id"].to_pylist()


def test_rerank_puts_items_without_that_modality_last(store):
    table = chunk(rows=12)
    store.ingest(
        table.append_column(
            "text", [[row if place < 4 else None for place, row in enumerate(table["image"].to_pylist())]]
        )
    )
    hits = pairs(store.search("text", CENTRES[0], k=12, rerank=12))
    assert {item for item, _ in hits[:4]} == {0, 1, 2, 3}
    assert [far for _, far in hits[4:]] == [3] * 8


def test_rerank_without_kept_features_says_so(path):
    with hashdb.connect(path, method="cph", keep_features=False) as store:
        store.ingest(chunk())
        assert store.sql("FROM hashdb_features").num_rows == 0
        with pytest.raises(hashdb.InputError, match="keep_features=False"):
            store.search("image", QUERY, rerank=5)


@pytest.mark.parametrize("method", ["codebook", "oh-els"])
def test_a_modality_that_comes_late_finds_earlier_items_of_another(path, method):
    def words(table):
        return pa.array(list(matrix(table)[:, ::-1][:, :9] * 3))

    with hashdb.connect(path, method=method) as store:
        store.ingest(chunk(0))
        store.ingest(chunk(100, image=None, sound=words(chunk(100))))
        query = CENTRES[1][::-1][:9] * 3
        hits = store.search("sound", query, where="round = 1", columns="labels")
        assert hits["labels"].to_pylist() == [["bee"]] * 10
        assert pairs(store.search("sound", query)) == bare(path, "FROM hashdb_search('sound', ?)", query.tolist())
        with pytest.raises(hashdb.InputError, match="not yet appeared in round 1"):
            store.search("sound", query, as_of=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modality": "sound"}, "no modality 'sound'. It has image"),
        ({"vectors": QUERY[:5]}, r"shape \(5,\).*\(12,\)"),
        ({"vectors": np.ones((2, 2, WIDTH))}, "shape"),
        ({"vectors": [QUERY, QUERY * np.nan]}, "row 1: value 0 is NaN"),
        ({"vectors": QUERY * 1e300}, "float32"),
        ({"vectors": [[1.0] * 12, [1.0] * 11]}, "12 values"),
        ({"vectors": "red shoes"}, "has no encoder"),
        ({"vectors": "absent.npy"}, "no file absent.npy"),
        ({"modality": QUERY, "vectors": "image"}, "first argument"),
        ({"k": 0}, "k must be 1 or more"),
        ({"k": 2.5}, "k must be a whole number"),
        ({"last_k": 1001}, "from 1 to 1000"),
        ({"as_of": 4}, "no round 4"),
        ({"radius": -1}, "radius"),
        ({"rank": "best"}, "hamming, soft"),
        ({"columns": ["price"]}, "no column 'price'"),
        ({"id": 1}, "exactly one"),
        ({"vectors": None, "id": 999}, "No item has the id 999"),
        ({"where": "price > 1"}, "price"),
        ({"where": "year"}, "gives BIGINT"),
        ({"where": "true; DROP TABLE hashdb_entries"}, "one boolean expression"),
        ({"where": "true) OR (true"}, "one boolean expression"),
        ({"where": "true, false"}, "one boolean expression"),
        ({"where": "true FROM hashdb_items"}, "one boolean expression"),
        ({"where": "year::VARCHAR::DATE > DATE '2000-01-01'"}, "Cannot filter"),
    ],
)
def test_a_wrong_search_is_named(shop, options, message):
    with pytest.raises(hashdb.InputError, match=message):
        shop[0].search(**{"modality": "image", "vectors": QUERY} | options)


def test_a_pickled_or_cut_npy_file_is_refused(shop, tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{"a": 1}]), allow_pickle=True)
    np.save(whole := io.BytesIO(), QUERY)
    (tmp_path / "cut.npy").write_bytes(whole.getvalue()[:-9])
    for name in ("pickled.npy", "cut.npy"):
        with pytest.raises(hashdb.InputError, match=f"{name}: cannot be read"):
            shop[0].search("image", tmp_path / name)
