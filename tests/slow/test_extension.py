"""The loadable extension, as `make extension` builds it, in Python's DuckDB. `make sanitize` runs these too."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pytest
import test_nearest
from samples import chunk, pairs
from test_nearest import QUERIES, QUERY, RANKS, answers, assert_answers, folder, large, nearest, originals, row, small

import hashdb
from hashdb.arrays import to_lists

__all__ = ["large", "originals", "small"]  # fixtures

EXTENSION = Path(__file__).parents[2] / os.environ.get("HASHDB_EXTENSION", "build/hashdb.duckdb_extension")
#: After a write, the extension plans its long query for a second.
QUIET_SECONDS = 1.1


def loaded(path=":memory:", **options):
    connection = duckdb.connect(path, config={"allow_unsigned_extensions": True}, **options)
    return connection.execute(f"LOAD '{EXTENSION}'")


def reads_the_tables(connection):
    [(_, plan)] = connection.execute(f"EXPLAIN (FORMAT JSON) FROM hashdb_nearest('image', {QUERY})").fetchall()
    return "hashdb_store" in plan


class TestLoaded(test_nearest.TestNearest):
    @pytest.fixture
    def connect(self):
        return loaded


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_maps_the_folder_until_the_database_closes(originals, large):
    with loaded(large, read_only=True) as connection:
        nearest(connection)
        assert str(folder(large)) in Path("/proc/self/maps").read_text()
    assert str(folder(large)) not in Path("/proc/self/maps").read_text()


def test_the_short_query_is_used_only_while_the_file_stays_as_it_is(large):
    expected = answers(hashdb.connect(large))
    with loaded(large) as connection:
        time.sleep(QUIET_SECONDS)
        nearest(connection)
        assert not reads_the_tables(connection)
        assert_answers(connection, expected, slack=0)
        connection.execute(f"PREPARE early AS FROM hashdb_nearest('image', {QUERY}, 1, 'cosine')")

        hashdb.connect(connection).add(row(-1, "ant", QUERIES[0]))
        assert reads_the_tables(connection)
        assert connection.execute("EXECUTE early").fetchall() == [(-1, 0)]
        assert nearest(connection, k=1, rank="cosine") == [(-1, 0)]


def test_a_lateral_join_reads_the_stores_tables_once_and_not_for_each_row(small):
    def most_rows(step):
        own = step.get("intermediate_rows") or step.get("operator_cardinality") or 0
        return max([own, *map(most_rows, step.get("children", step.get("operator", [])))])

    with loaded(small) as connection:
        join = "SELECT n.id FROM hashdb_features f, hashdb_nearest('image', f.vector, 1) n"
        [(_, plan)] = connection.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {join}").fetchall()
        assert most_rows(json.loads(plan)) == connection.execute("SELECT count(*) FROM hashdb_weights").fetchall()[0][0]


def test_a_transaction_that_is_older_than_the_folder_gets_its_own_answer(large):
    expected = pairs(hashdb.connect(large).search("image", QUERY))
    with loaded(large) as connection:
        connection.execute("BEGIN; FROM hashdb_rounds").fetchall()
        hashdb.connect(connection.cursor()).delete(expected[0][0])
        time.sleep(QUIET_SECONDS)
        assert nearest(connection.cursor(), k=9) == expected[1:]
        assert nearest(connection) == expected


def test_another_file_attached_under_the_same_name_is_not_mistaken_for_it(originals):
    with loaded() as connection:
        time.sleep(QUIET_SECONDS)
        for name, items in (("small", 300), ("large", 10_598), ("small", 300)):
            connection.execute(f"ATTACH '{originals / name}.duckdb' AS shop (READ_ONLY); USE shop")
            assert [len(nearest(connection, k=20_000)) for _ in range(2)] == [items] * 2
            connection.execute("USE memory; DETACH shop")


def test_parts_that_are_cut_short_while_in_use_are_let_go(large):
    with loaded(large, read_only=True) as connection:
        before = nearest(connection)
        for part in folder(large).iterdir():
            os.truncate(part, 100)
        assert nearest(connection) == before


@pytest.mark.parametrize("kind", ["keys", "codes", "labels", "sketches", "removed", "function", "manifest"])
def test_garbage_in_a_part_gives_hits_or_an_error(large, kind):
    """Large arrays are not checked against their checksums, so the hits may be wrong until `verify` runs."""
    random, sound = np.random.default_rng(0), {part: part.read_bytes() for part in folder(large).glob(f"{kind}*")}
    assert sound
    for most in (2, 256):
        for part, content in sound.items():
            garbled = np.frombuffer(content, np.uint8).copy()
            header = 24 + 48 * int(garbled[12:16].view(np.uint32)[0]) + 128  # with the part's name
            places = random.integers(min(header, len(garbled) - 8), len(garbled), len(garbled) // 200 + 1)
            garbled[places] = random.integers(0, most, len(places))
            part.write_bytes(garbled.tobytes())
        with loaded(large, read_only=True) as connection:
            for rank in RANKS:
                for among in (None, list(range(0, 20_300, 7))):
                    try:
                        assert len(nearest(connection, k=50, rank=rank, among=among)) <= 50
                    except duckdb.Error as error:
                        assert "hashdb verify" in str(error)


def test_the_internal_functions_refuse_what_the_macro_would_not_give_them(small, large, tmp_path):
    settings, version = "[(8, 0, true)]", "[('m', 1, 1, 0, false, false, false, [0.5])]"
    weights = "[('m', 1, 'projection', n, 0, [1]) FOR n IN range(8)]"
    items, classes, vectors = "[(0, 7, NULL, [1], ['a'])]", "[('a', 0)]", "[(0, 'm', 0, [2])]"
    sound = [settings, version, weights, items, classes, vectors, "NULL"]
    wrong = [
        (0, ["NULL", "[(9999, 0, true)]", "[(8, 9, true)]", "[(NULL, 0, true)]", "[NULL]"]),
        (1, ["[('m', 2, 1, 0, false, false, false, [1])]", "[('m', 1, 1, 0, true, true, true, [])]", "[NULL]"]),
        (2, ["NULL", weights.replace("n, 0", "n + 1, 0"), weights.replace("[1]", "[1, 2]"), "[NULL]"]),
        (
            3,
            [items.replace("(0", "(-1"), items.replace("[1]", "[]"), items.replace("7", "NULL"), f"{items} || {items}"],
        ),
        (4, ["[('a', -1)]", "[('a', 99999)]", "[(NULL, 0)]"]),
        (5, ["[(0, 'm', 0, [2, 3])]", "[(0, 'm', 0, ['nan'::FLOAT])]", "[(0, 'm', 0, [NULL])]"]),
    ]
    with loaded(large, read_only=True) as connection:
        nearest(connection)

        def search(token, lists):
            state = f"hashdb_internal_load(0, '{token}', 1, '', {', '.join(lists)})"
            return connection.execute(
                f"SELECT hashdb_internal_hits_BIGINT({state}, 'm', [1], 1, 'cosine', false, NULL)"
            )

        assert search("sound", sound).fetchall()[0][0][0]["id"] == 7
        calls = [
            f"base({some}, 0)" for some in ("5, 1, '', ['a']", "0, -1, '', ['a']", "0, 1, '', [NULL]", "0, 1, '', []")
        ]
        calls += [
            f"hits_BIGINT({state}, 'image', {QUERY}, 1, 'soft', false, NULL)" for state in ("NULL", "''", "'9 a'")
        ]
        for call in calls:
            with pytest.raises(duckdb.Error, match="hashdb_nearest: "):
                connection.execute(f"SELECT hashdb_internal_{call}").fetchall()
        for place, others in wrong:
            for other in others:
                with pytest.raises(duckdb.Error, match="hashdb_nearest: "):
                    search("wrong", [*sound[:place], other, *sound[place + 1 :]]).fetchall()


def test_it_reads_no_folder_but_that_of_an_open_database_whose_token_the_statement_knows(originals, small):
    other = originals / "large.duckdb"
    with duckdb.connect(other, read_only=True) as connection:
        [(token,)] = connection.execute("SELECT arg_max(token, change)::VARCHAR FROM hashdb_commits").fetchall()
    with loaded(small) as connection:
        nearest(connection)

        def base(*history):
            call = "SELECT hashdb_internal_base(0, 1, ?, ?, 0).token"
            return connection.execute(call, [str(other), history]).fetchall()

        assert base("first", token) == [("",)]
        connection.execute(f"ATTACH '{other}' (READ_ONLY)")
        assert (base("second", "a guess"), base("third", token)) == ([("",)], [(token,)])


def test_too_many_rows_without_a_folder_get_a_cure_that_works(path, cli):
    vectors = np.random.default_rng(0).normal(size=(2**20 + 1, 2)).astype(np.float32)
    with hashdb.connect(path, method="cph", bits=8, keep_features=False) as store:
        store.ingest({"image": vectors[:100], "label": np.arange(100) % 2})
        store.ingest({"image": to_lists(vectors[100:])}, train="never")
        expected = pairs(store.search("image", vectors[0]))
    shutil.rmtree(folder(path).parent)
    with loaded(path) as connection, pytest.raises(duckdb.Error, match=r"too many .* once with `hashdb query`"):
        nearest(connection, vectors[0])
    cli("query", "--id", 0)
    with loaded(path) as connection:
        assert nearest(connection, vectors[0]) == expected


@pytest.mark.parametrize("register_first", [True, False])
def test_it_goes_with_register_in_either_order(register_first):
    with duckdb.connect(config={"allow_unsigned_extensions": True}) as connection, hashdb.connect(connection) as store:
        store.ingest(chunk())
        if register_first:
            hashdb.register(connection)
        connection.execute(f"LOAD '{EXTENSION}'")
        hashdb.register(connection)
        assert nearest(connection) == pairs(store.search("image", QUERY))
