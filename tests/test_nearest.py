"""`hashdb_nearest` gives what `store.search` gives. `slow/test_extension.py` asks the same of the extension."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, WIDTH, chunk, matrix, pairs

import hashdb

RANKS = ("hamming", "soft", "cosine", "blend", "l2", "dot")
QUERIES = (CENTRES[[0, 1, 3]] + CENTRES[[1, 2, 3]]).astype(np.float32)
QUERY = QUERIES[0].tolist()
QUICK = {"method": "oh-els", "hidden": 32}


def nearest(connection, query=QUERY, modality="image", **options):
    named = "".join(f", {name} := ${name}" for name in options)
    given = {"modality": modality, "query": list(map(float, query)), **options}
    return connection.execute(f"FROM hashdb_nearest($modality, $query{named})", given).fetchall()


def answers(store, modality="image", **options):
    return [pairs(store.search(modality, query, 20, rank=rank, **options)) for rank in RANKS for query in QUERIES]


def assert_answers(connection, expected, **options):
    assert [nearest(connection, query, k=20, rank=rank, **options) for rank in RANKS for query in QUERIES] == expected


def row(number, label, vector):
    return {"id": number, "label": label, "image": vector.tolist()}


def folder(path):
    return Path(f"{path}.index", "main")


def copied(original, path):
    shutil.copytree(f"{original}.index", f"{path}.index", dirs_exist_ok=True)
    return shutil.copy(original, path)


def spoil(path, fault):
    first, second = sorted(folder(path).glob("codes-*"), key=lambda part: -part.stat().st_size)
    content = first.read_bytes()
    if fault == "missing":
        shutil.rmtree(folder(path).parent)
    elif fault in ("out of date", "foreign"):
        hashdb.connect(other := copied(path, path.with_name("other.duckdb"))).add(row(-7, "ant", QUERIES[0]))
        if fault == "foreign":
            hashdb.connect(path).delete(7)
        shutil.copy(*((other, path) if fault == "out of date" else (folder(other) / "tail", folder(path))))
    elif fault == "half zeroed":
        first.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    else:
        first.write_bytes(content[:-64] if fault == "cut short" else second.read_bytes())


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """The large store has two segments, one with partitions, and a tail. Rows have gone from both."""
    made = tmp_path_factory.mktemp("originals")
    with hashdb.connect(made / "large.duckdb", hold=True) as store:
        store.ingest(chunk(0, 8300))
        store.delete(pairs(store.search("image", QUERY, 1, rank="cosine"))[0][0])
        store.ingest(chunk(20_000, 300, 4, label=["ant", None, "cat", "dog"] * 75))
        store.update({"id": [5, 6], "year": [1, 2]})
        store.delete([20_002, pairs(store.search("image", QUERY, 1, rank="cosine"))[0][0]])
    hashdb.connect(made / "small.duckdb").ingest(chunk(0, 300))
    return made


@pytest.fixture
def small(originals, path):
    return copied(originals / "small.duckdb", path)


@pytest.fixture
def large(originals, path):
    return copied(originals / "large.duckdb", path)


def registered(path=":memory:", **options):
    hashdb.register(connection := duckdb.connect(path, **options))
    return connection


class TestNearest:
    @pytest.fixture
    def connect(self):
        return registered

    def test_every_rank_gives_the_rows_of_a_search(self, connect, large):
        expected = answers(hashdb.connect(large))
        with connect(large, read_only=True) as connection:
            assert_answers(connection, expected)
            assert nearest(connection) == connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()

    @pytest.mark.parametrize(
        ("method", "labels"),
        [
            ("codebook", [["ant"], ["bee", "ant"], ["cat", "dog"], []]),
            ("codebook", [None] * 4),
            ("cph", ["ant", "bee", None, "dog"]),
            ("oh-els", [["ant"], ["bee", "ant"], ["cat", "dog"], ["dog"]]),
        ],
    )
    def test_every_method_and_modality_does_too(self, connect, path, method, labels):
        with hashdb.connect(path, method=method, hold=True) as store:
            for first in (0, 1000, 2000):
                rows = chunk(first, 100, 4, label=labels * 25)
                store.ingest(rows.append_column("text", rows["image"][::-1]) if first and method != "cph" else rows)
            store.add(chunk(3000, 4, 4, label=labels))
            store.delete([1, 1002])
            expected = {name: answers(store, name) for name in store.info()["modalities"]}
        with connect(path, read_only=True) as connection:
            for name, hits in expected.items():
                assert_answers(connection, hits, modality=name)

    @pytest.mark.parametrize("rank", ["l2", "dot"])
    def test_a_store_pinned_to_l2_or_dot_does_too_with_exact_and_a_radius(self, connect, small, rank):
        with hashdb.connect(small) as store:
            store.alter(rank=rank)
            (_, fifth), (_, sixth) = pairs(store.search("image", QUERY, exact=True))[4:6]
            asked = [{"exact": exact, "radius": (fifth + sixth) / 2} for exact in (False, True)]
            expected = [pairs(store.search("image", QUERY, **options)) for options in asked]
        assert len(expected[1]) == 5
        with connect(small, read_only=True) as connection:
            for options, hits in zip(asked, expected, strict=True):
                assert np.allclose(nearest(connection, **options), hits, rtol=1e-12)

    def test_exact_is_refused_where_the_store_ranks_by_its_codes(self, connect, small):
        with connect(small, read_only=True) as connection, pytest.raises(duckdb.Error, match="rank := 'hamming'"):
            nearest(connection, exact=True)

    def test_many_classes_do_too(self, connect, path):
        with hashdb.connect(path) as store:
            store.ingest(chunk(0, 900, 4, label=[str(row % 300) for row in range(900)]))
            expected = answers(store)
        with connect(path, read_only=True) as connection:
            assert_answers(connection, expected)

    def test_each_write_through_the_same_database_is_seen_by_the_next_statement(self, connect, small):
        with connect(small) as connection, hashdb.connect(connection) as store:
            (first, _), (second, _) = nearest(connection, k=2, rank="cosine")
            for write in (
                lambda: store.add([row(-1, "ant", QUERIES[0]), row(-2, None, QUERIES[1]), row(-3, "gnu", QUERIES[2])]),
                lambda: store.delete([first, -2]),
                lambda: store.update({"id": [second], "label": ["dog"]}, train="later"),
                lambda: store.add(row(5, "bee", QUERIES[1] - 0.1), on_conflict="replace"),
                lambda: store.ingest(chunk(1000, 40, 6)),
            ):
                write()
                assert_answers(connection, answers(store))
            assert nearest(connection, k=1, rank="cosine") == [(-1, 0)]
            store.delete(where="true")
            assert [nearest(connection, rank=rank) for rank in RANKS] == [[]] * len(RANKS)

    def test_among_filters_before_the_top_k(self, connect, large):
        with hashdb.connect(large) as store:
            expected = answers(store, where="year = 2003")
            ids = store.sql("SELECT id FROM hashdb_items WHERE year = 2003")["id"].to_pylist()
        chosen = "FROM hashdb_nearest('image', ?, 20, among := (SELECT list(id) FROM hashdb_items WHERE year = ?))"
        with connect(large, read_only=True) as connection:
            assert_answers(connection, expected, among=[*ids, -5, None, ids[0]])
            assert connection.execute(chosen, [QUERY, 2003]).fetchall() == expected[0]
            assert connection.execute(chosen, [QUERY, 1066]).fetchall() == nearest(connection, among=[]) == []
            assert {item for item, _ in nearest(connection, among=[5, 6, 7], rank="blend")} == {5, 6, 7}
            assert nearest(connection, among=None) == nearest(connection)

    def test_a_collection_with_text_ids_in_an_attached_file(self, connect, small):
        with hashdb.connect(small, collection="Tick'et.s é", **QUICK, hold=True) as store:
            store.ingest(chunk(7, 300, id=[f"né {number}" * (1 + number % 3) for number in range(300)]))
            store.add(row("late", "ant", QUERIES[0]))
            expected, few = answers(store), answers(store, where="id IN ('late', 'né 3', 'né 6')")
        main = pairs(hashdb.connect(small).search("image", QUERY))
        with connect() as connection:
            connection.execute(f"""ATTACH '{small}' AS "my ""shop" (READ_ONLY); USE "my ""shop" """)
            assert nearest(connection) == main
            qualified = """FROM "Tick'et.s é".hashdb_nearest('image', ?, 20)"""
            assert connection.execute(qualified, [QUERY]).fetchall() == expected[0]
            connection.execute("""USE "my ""shop"."Tick'et.s é" """)
            assert_answers(connection, expected)
            assert_answers(connection, few, among=["né 6", "late", "né 3", "Né 9", ""])

    @pytest.mark.parametrize("rank", ["hamming", "blend"])
    def test_a_lateral_join_gives_each_rows_hits(self, connect, small, rank):
        queries = chunk(50_000, 2100).select(["id", "image"]).rename_columns(["id", "vector"])
        hits = hashdb.connect(small).search("image", matrix(queries, "vector"), 3, rank=rank)
        with connect(small, read_only=True) as connection:
            connection.register("queries", queries)
            found = connection.execute(
                "SELECT q.id - 50000, n.id, n.distance FROM queries q, hashdb_nearest('image', vector, 3, ?) n", [rank]
            ).fetchall()
        assert sorted(found) == sorted(zip(*hits.to_pydict().values(), strict=True))

    def test_every_argument_can_come_from_a_column(self, connect, small):
        rows = [(1, "soft", [1, 2, 3]), (2, "soft", [4, 5, 6]), (2, "soft", []), (3, "cosine", [4, 5, 6, 7])]
        with connect(small) as connection:
            connection.execute("CREATE TEMP TABLE g (k INT, rank TEXT, among INT[], modality TEXT, vector FLOAT[12])")
            connection.executemany("INSERT INTO g VALUES (?, ?, ?, 'image', ?)", [(*row, QUERY) for row in rows])
            found = connection.execute(
                "SELECT g.rowid, s.* FROM g, hashdb_nearest(modality, g.vector, k := k, rank := rank, among := among) s"
            ).fetchall()
            each = [nearest(connection, k=k, rank=rank, among=among) for k, rank, among in rows]
        assert sorted(found) == sorted((number, *hit) for number, hits in enumerate(each) for hit in hits)
        assert list(map(len, each)) == [1, 2, 0, 3]

    def test_the_callers_settings_change_nothing(self, connect, small):
        expected = answers(hashdb.connect(small), where="id < 100")
        with connect(small, read_only=True) as connection:
            connection.execute("""SET default_order = 'DESC'; SET default_collation = 'nocase'; SET threads = 1;
                SET preserve_insertion_order = false; SET integer_division = true; SET arrow_large_buffer_size = true;
                SET arrow_output_version = '1.4'; SET arrow_output_list_view = true""")
            assert_answers(connection, expected, among=list(range(100)))

    def test_a_transaction_does_not_see_a_later_write(self, connect, small):
        with connect(small) as connection:
            connection.execute("BEGIN")
            before = nearest(connection, rank="cosine")
            hashdb.connect(connection.cursor()).add(row(-1, "ant", QUERIES[0]))
            assert nearest(connection, rank="cosine") == before
            connection.execute("COMMIT")
            assert nearest(connection, rank="cosine")[0] == (-1, 0)

    def test_a_transaction_that_is_older_than_the_index_is_told_to_end(self, connect, small):
        with connect(small) as connection:
            connection.execute("BEGIN; FROM hashdb_rounds").fetchall()
            hashdb.connect(connection.cursor()).delete(1)
            with pytest.raises(duckdb.Error, match="End the transaction"):
                nearest(connection)

    def test_threads_share_it(self, connect, large):
        expected = pairs(hashdb.connect(large).search("image", QUERY, rank="blend"))
        with connect(large, read_only=True) as connection, ThreadPoolExecutor(4) as pool:
            cursors = [connection.cursor() for _ in range(8)]
            assert list(pool.map(lambda cursor: nearest(cursor, rank="blend"), cursors)) == [expected] * 8

    def test_a_null_vector_gives_no_rows_so_that_a_left_join_keeps_its_row(self, connect, small):
        joined = f"""SELECT n, count(h.id) FROM (VALUES (1, NULL), (2, {[1.0] * WIDTH})) q(n, vector)
            LEFT JOIN LATERAL (FROM hashdb_nearest('image', q.vector, 3)) h ON true GROUP BY n ORDER BY n"""
        with connect(small, read_only=True) as connection:
            assert connection.sql(joined).fetchall() == [(1, 0), (2, 3)]

    def test_bad_arguments_are_errors_that_name_the_cause(self, connect, small):
        some = [1.0] * (WIDTH - 1)
        with connect(small, read_only=True) as connection:
            for arguments, cause in [
                ("'image', [1, 2]", "12"),
                ("'image', []", "12"),
                (f"'image', {some} || [NULL]", "NULL"),
                (f"'image', {some} || ['nan'::FLOAT]", "NaN"),
                (f"'image', {some} || [1e39]", "float32"),
                ("'image', 'a cat'", "a cat|only vectors"),
                (f"'Image', {QUERY}", "no modality 'Image'. It has image"),
                (f"repeat('é', 3000), {QUERY}", "no modality"),
                (f"NULL, {QUERY}", "NULL"),
                *((f"'image', {QUERY}, k := {k}", r"\bk ") for k in ("0", "-1", "2.5", "NULL", "'nan'", "'inf'")),
                *((f"'image', {QUERY}, rank := {rank}", "rank") for rank in ("'manhattan'", "''")),
                (f"'image', {QUERY}, among := ['a']", "convert"),
            ]:
                with pytest.raises(duckdb.Error, match=cause):
                    connection.execute(f"FROM hashdb_nearest({arguments})").fetchall()
            with pytest.raises(duckdb.Error, match=r"12|width"):
                connection.execute(f"FROM (VALUES ({QUERY}), ([1])) q(v), hashdb_nearest('image', v)").fetchall()
            assert len(nearest(connection, k=10**15)) == 300
            assert nearest(connection, [0] * WIDTH, k=2, rank="cosine") == [(0, 1), (1, 1)]

    def test_cosine_needs_kept_features(self, connect, store, path):
        hashdb.connect(path, keep_features=False, **QUICK).ingest(chunk())
        expected = pairs(store.search("image", QUERY, rank="soft"))
        with connect(path) as connection:
            assert nearest(connection, rank="soft") == expected
            with pytest.raises(duckdb.Error, match="needs kept features"):
                nearest(connection, rank="cosine")

    def test_closing_the_connection_lets_go_of_the_file(self, connect, large):
        other = [sys.executable, "-c", "import duckdb, sys; duckdb.connect(sys.argv[1])", large]
        with connect(large) as connection:
            nearest(connection, rank="blend")
            assert subprocess.run(other, capture_output=True).returncode  # it has not lost the lock
        subprocess.run(other, check=True)
        nearest(connect(large))  # which is dropped, and not closed
        subprocess.run(other, check=True)


@pytest.mark.parametrize("fault", ["missing", "out of date", "foreign", "cut short", "another part"])
def test_register_mends_a_folder_that_cannot_be_used(large, fault):
    spoil(large, fault)
    with registered(large, read_only=True) as connection:
        assert nearest(connection) == connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()


def test_without_external_access_register_leaves_the_folder_alone(small):
    with registered(small, read_only=True) as connection:
        connection.execute("SET enable_external_access = false")
        assert nearest(connection) == connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()
        assert sys.platform != "linux" or str(folder(small)) not in Path("/proc/self/maps").read_text()


def test_register_serves_a_database_in_memory():
    with registered() as connection, hashdb.connect(connection, **QUICK) as store:
        store.ingest(chunk())
        assert len(nearest(connection)) == 10
        store.add(row(-1, "ant", QUERIES[0]))
        assert nearest(connection, k=1, rank="cosine") == [(-1, 0)]


def test_without_either_binding_the_error_names_both(small):
    with (
        duckdb.connect(small) as connection,
        pytest.raises(duckdb.Error, match=r"(?i)load .* or call hashdb\.register"),
    ):
        nearest(connection)


@pytest.mark.parametrize("options", [{}, {"read_only": True}, {"hold": True}])
def test_a_stores_own_sql_has_it(small, options):
    with hashdb.connect(small, **options) as store:
        for rank in RANKS:
            found = store.sql("FROM hashdb_nearest('image', ?, rank := ?)", [QUERY, rank])
            assert pairs(found) == pairs(store.search("image", QUERY, rank=rank))
        assert found.schema.types == [pa.int64(), pa.float64()]
    hashdb.connect(small, timeout=0).delete(1)


def test_the_command_line_has_it(small, cli):
    found = cli.rows("sql", f"FROM hashdb_nearest('image', {json.dumps(QUERY)}::DOUBLE[], 3)")
    assert [(hit["id"], hit["distance"]) for hit in found] == pairs(hashdb.connect(small).search("image", QUERY, 3))


def test_registering_twice_or_in_a_transaction_loses_nothing(small):
    with duckdb.connect(small) as connection:
        connection.execute("BEGIN; CREATE TABLE mine AS SELECT 1")
        hashdb.register(connection)
        hashdb.register(connection)
        assert len(nearest(connection)) == 10
        assert connection.execute("COMMIT; FROM mine").fetchall() == [(1,)]
    with pytest.raises(hashdb.InputError, match="takes a DuckDB connection"):
        hashdb.register(small)
