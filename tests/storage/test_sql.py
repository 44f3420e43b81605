"""The views and macros, from a connection that knows nothing of hashdb."""

import shutil

import duckdb
import numpy as np
import pytest
from samples import CENTRES, bare, chunk, pairs

import hashdb

QUERY = CENTRES[0].tolist()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "hashdb.duckdb"
    with hashdb.connect(path, bits=256) as store:
        store.ingest(chunk(0))
        store.ingest(chunk(100, rows=2, label=[["ant", "bee"], []], **{'it"s': ["a", "b'; --"]}))
    return path


def test_the_views_show_what_was_ingested(file):
    year = chunk(100, rows=2)["year"][1].as_py()
    assert bare(file, "FROM hashdb_items WHERE id = 101") == [(101, 2, year, "b'; --")]
    assert bare(file, "FROM hashdb_labels WHERE id >= 100 ORDER BY ALL") == [(100, "ant"), (100, "bee")]
    assert bare(file, "SELECT DISTINCT typeof(code), len(code) FROM hashdb_codes") == [("BIGINT[]", 4)]
    assert bare(file, "FROM hashdb_features WHERE id = 3") == [(3, "image", chunk()["image"][3].as_py())]
    assert bare(file, "SELECT round, modality, len(weights) FROM hashdb_functions ORDER BY 1") == [
        (1, "image", 256),
        (2, "image", 256),
    ]
    assert bare(file, "SELECT round, rows, new_classes, trained FROM hashdb_rounds ORDER BY 1") == [
        (1, 40, 3, True),
        (2, 2, 0, True),
    ]


def test_hamming_counts_past_127_and_the_sign_bit(file):
    assert bare(file, "SELECT hashdb_hamming([-1, -1, -1, 5], [0, 0, 0, 4]) AS d, typeof(d)") == [(193, "INTEGER")]
    with pytest.raises(duckdb.Error, match="differ in length"):
        bare(file, "SELECT hashdb_hamming([1, 2], [1])")


def test_distances_join_and_filter_before_the_limit(file):
    query = """SELECT id, distance FROM hashdb_distances('image', ?) JOIN hashdb_items USING (id)
               WHERE year > 2012 ORDER BY distance, arrival LIMIT 5"""
    hits = hashdb.connect(file).search("image", QUERY, 5, where="year > 2012", rank="hamming")
    assert bare(file, query, QUERY) == pairs(hits)


@pytest.mark.parametrize(
    "name", ["x", "name", "vector", "weights", "center", "round", "value", "pair", "id", "modality"]
)
def test_a_callers_column_is_not_captured(file, name):
    for alias in ("c", "e"):
        query = f"""SELECT d.id, d.distance FROM (SELECT ?::DOUBLE[] AS {name}) {alias},
                    hashdb_distances('image', {alias}.{name}) d ORDER BY d.distance, d.arrival LIMIT 10"""
        assert bare(file, query, QUERY) == bare(file, "FROM hashdb_search('image', ?)", QUERY)


def test_a_query_can_be_a_stored_vector(file):
    nested = "FROM hashdb_search('image', (SELECT vector FROM hashdb_features WHERE id = 4))"
    assert bare(file, nested) == bare(file, "FROM hashdb_search('image', ?)", chunk()["image"][4].as_py())


def test_it_works_in_an_attached_file(file):
    with duckdb.connect() as connection:
        connection.execute(f"ATTACH '{file}' AS other (READ_ONLY); USE other")
        found = connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()
    assert found == bare(file, "FROM hashdb_search('image', ?)", QUERY)


@pytest.mark.parametrize("macro", ["hashdb_search", "hashdb_distances", "hashdb_encode"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"'sound', {QUERY}", "no modality sound"),
        (f"NULL, {QUERY}", "no modality NULL"),
        ("'image', NULL", "12 values, not NULL"),
        (f"'image', {QUERY[1:]}", "12 values, not 11"),
        (f"'image', list_append({QUERY[1:]}, 'nan'::DOUBLE)", "a NaN"),
        (f"'image', list_append({QUERY[1:]}, NULL)", "a NULL"),
        (f"'image', list_append({QUERY[1:]}::DOUBLE[], 1e300)", "float32"),
    ],
    ids=range(7),
)
def test_a_bad_query_is_an_error_not_a_result(file, macro, arguments, message):
    with pytest.raises(duckdb.Error, match=message):
        bare(file, f"FROM {macro}({arguments})")


def test_a_bad_last_k_or_id_is_an_error(file):
    with pytest.raises(duckdb.Error, match="last_k must be"):
        bare(file, "FROM hashdb_search('image', ?, last_k := 0)", QUERY)
    for wanted in ("999", "'x'", "NULL", "1.4"):
        with pytest.raises(duckdb.Error, match="no item has the id"):
            bare(file, f"FROM hashdb_similar({wanted})")


def test_codes_cannot_be_changed_through_the_views(file):
    with pytest.raises(hashdb.InputError, match="failed"):
        hashdb.connect(file).sql("UPDATE hashdb_codes SET code = [0]")


def test_a_read_only_store_runs_queries_but_no_writes(file):
    store = hashdb.connect(file, read_only=True)
    assert store.sql("SELECT count(*) AS n FROM hashdb_items WHERE round = ?", [2]).to_pylist() == [{"n": 2}]
    with pytest.raises(hashdb.StoreError, match="read_only"):
        store.sql("COMMIT; CREATE TABLE t (a INT)")


def test_a_projection_of_zero_gives_a_zero_bit_everywhere(store, path):
    store.ingest(chunk())
    store.sql(
        "UPDATE hashdb_weights SET bias = 0, weights = list_transform(weights, lambda w: 0) WHERE layer = 'projection'"
    )
    assert bare(path, "SELECT code FROM hashdb_encode('image', ?)", QUERY) == [([0, 0],)]
    ones = {
        item: sum((word % 2**64).bit_count() for word in code)
        for item, code in bare(path, "SELECT id, code FROM hashdb_codes")
    }
    shutil.rmtree(f"{path}.index")
    assert dict(pairs(hashdb.connect(path).search("image", QUERY, k=40, rank="hamming"))) == ones


def test_weights_of_many_planes_match_python(path):
    with hashdb.connect(path, method="cph", bits=16) as store:
        for number in range(18):
            store.ingest(chunk(100 * number, rows=15))
        for last_k in (10, 15, 17):
            query = np.mean(CENTRES[:2], axis=0).tolist()
            expected = pairs(store.search("image", query, k=300, last_k=last_k))
            assert bare(path, "FROM hashdb_search('image', ?, k := 300, last_k := ?)", query, last_k) == expected


def test_a_transaction_left_open_is_an_error_not_a_silent_loss(made, path):
    store = hashdb.connect(shutil.copy(made, path))
    with pytest.raises(hashdb.InputError, match="left open"):
        store.sql("BEGIN; CREATE TABLE t AS SELECT 1 AS a")
    assert store.sql("BEGIN; CREATE TABLE t AS SELECT 2 AS a; COMMIT; FROM t").to_pylist() == [{"a": 2}]


@pytest.mark.parametrize("macro", ["search", "distances", "encode", "nearest"])
def test_an_attached_stores_macro_never_answers_from_the_current_store(file, tmp_path, macro):
    hashdb.connect(other := tmp_path / "other.duckdb", bits=hashdb.connect(file).info()["bits"]).ingest(chunk(500))
    call = f"hashdb_{macro}('image', {QUERY})"
    for current in other, shutil.copy(file, tmp_path / "copy.duckdb"):
        with duckdb.connect(current) as connection:
            hashdb.register(connection)
            connection.execute(f"ATTACH '{file}' AS shop (READ_ONLY)")
            assert connection.sql(f"FROM {call}").fetchall()
            with pytest.raises(duckdb.Error, match="First run USE"):
                connection.execute(f"FROM shop.{call}").fetchall()
            if macro != "nearest":
                assert connection.execute(f"USE shop; FROM shop.{call}").fetchall() == bare(file, f"FROM {call}")
