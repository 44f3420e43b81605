"""The loadable extension, as `make extension` builds it, in Python's DuckDB. `make sanitize` runs these too."""

import fcntl
import gzip
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import duckdb
import numpy as np
import pytest
import test_nearest
from samples import chunk, pairs
from test_nearest import QUERIES, QUERY, RANKS, copied, folder, large, nearest, originals, row, small, spoil

import hashdb

__all__ = ["large", "originals", "small"]  # fixtures

EXTENSION = Path(__file__).parents[2] / os.environ.get("HASHDB_EXTENSION", "build/hashdb.duckdb_extension")


def loaded(path=":memory:", **options):
    connection = duckdb.connect(path, config={"allow_unsigned_extensions": True}, **options)
    return connection.execute(f"LOAD '{EXTENSION}'")


class TestLoaded(test_nearest.TestNearest):
    @pytest.fixture
    def connect(self):
        return loaded


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_maps_the_folder_until_the_database_closes(large):
    with loaded(large, read_only=True) as connection:
        nearest(connection)
        assert str(folder(large)) in Path("/proc/self/maps").read_text()
    assert str(folder(large)) not in Path("/proc/self/maps").read_text()


def test_a_prepared_statement_sees_later_writes(small):
    with loaded(small) as connection:
        nearest(connection)
        connection.execute(f"PREPARE early AS FROM hashdb_nearest('image', {QUERY}, 1, 'cosine')")
        hashdb.connect(connection).add(row(-1, "ant", QUERIES[0]))
        assert connection.execute("EXECUTE early").fetchall() == [(-1, 0)]


def test_a_lateral_join_reads_the_commits_once_and_not_for_each_row(small):
    def most_rows(step):
        own = step.get("intermediate_rows") or step.get("operator_cardinality") or 0
        return max([own, *map(most_rows, step.get("children", step.get("operator", [])))])

    with loaded(small) as connection:
        hashdb.connect(connection).update({"id": [5], "year": [1]})
        join = "SELECT n.id FROM hashdb_features f, hashdb_nearest('image', f.vector, 1) n"
        [(_, plan)] = connection.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {join}").fetchall()
        assert most_rows(json.loads(plan)) == 300


def test_a_transaction_keeps_its_answer_while_others_search_later_commits(small):
    with loaded(small) as connection:
        before = nearest(connection.execute("BEGIN"))
        hashdb.connect(connection.cursor()).ingest(chunk(1000, image=[QUERY] * 40))
        assert nearest(connection.cursor(), rank="cosine")[0] == (1000, 0)
        assert nearest(connection) == before


def test_a_statement_waits_for_the_writer_that_is_publishing_its_commit(small):
    tail = folder(small) / "tail"
    earlier = tail.read_bytes()
    hashdb.connect(small).add(row(-1, "ant", QUERIES[0]))
    published, descriptor = tail.read_bytes(), os.open(folder(small), os.O_RDONLY)
    with loaded(small) as connection, ThreadPoolExecutor() as pool:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        tail.write_bytes(earlier)
        found = pool.submit(nearest, connection, k=1, rank="cosine")
        for content in (published[: len(published) // 2], published):
            assert wait([found], timeout=0.2).not_done
            tail.write_bytes(content)
        os.close(descriptor)
        assert found.result() == [(-1, 0)]


def test_another_file_attached_under_the_same_name_is_not_mistaken_for_it(originals, path):
    with loaded() as connection:
        for name, items in (("large", 8597), ("small", 300), ("large", 8597)):
            connection.execute(f"ATTACH '{copied(originals / f'{name}.duckdb', path)}' AS shop (READ_ONLY); USE shop")
            assert [len(nearest(connection, k=20_000)) for _ in range(2)] == [items] * 2
            connection.execute("USE memory; DETACH shop")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "missing"),
        ("out of date", "out of date"),
        ("foreign", "another store's"),
        ("cut short", "damaged"),
        ("another part", "damaged"),
        ("half zeroed", "damaged"),
    ],
)
def test_a_folder_that_cannot_be_used_is_an_error_with_a_cure_that_works(large, fault, cause):
    spoil(large, fault)
    with loaded(large) as connection:
        expected = connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()
        with pytest.raises(duckdb.Error, match=f"{cause}.* `hashdb upgrade`. hashdb_search needs no folder"):
            nearest(connection)
    hashdb.connect(large).upgrade()
    with loaded(large) as connection:
        assert nearest(connection) == expected


def test_a_store_in_an_older_format_is_told_to_upgrade(path):
    path.write_bytes(gzip.decompress((Path(__file__).parents[1] / "fixtures/format-2/cph.duckdb.gz").read_bytes()))
    with loaded(path) as connection, pytest.raises(duckdb.Error, match=r"not in format .* `hashdb upgrade`"):
        nearest(connection)
    hashdb.connect(path).upgrade()
    with loaded(path) as connection:
        assert nearest(connection) == connection.execute("FROM hashdb_search('image', ?)", [QUERY]).fetchall()


def test_it_needs_a_file_and_external_access(small):
    with loaded() as connection, hashdb.connect(connection, **test_nearest.QUICK) as store:
        store.ingest(chunk())
        with pytest.raises(duckdb.Error, match=r"not in a file.* hashdb_search needs no folder"):
            nearest(connection)
    with loaded(small) as connection:
        nearest(connection)
        with pytest.raises(duckdb.Error, match=r"enable_external_access is off.* hashdb_search needs no folder"):
            nearest(connection.execute("SET enable_external_access = false"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_another_owner_is_not_read(small):
    shutil.chown(folder(small), 12345)
    with loaded(small) as connection, pytest.raises(duckdb.Error, match="does not have the store's owner"):
        nearest(connection)


def test_parts_that_are_cut_short_while_in_use_are_an_error_and_no_crash(large):
    with loaded(large, read_only=True) as connection:
        nearest(connection)
        for part in folder(large).glob("codes-*"):
            os.truncate(part, 100)
        with pytest.raises(duckdb.Error, match="damaged"):
            nearest(connection)


@pytest.mark.parametrize(
    "kind", ["keys", "codes", "sketches", "sets", "removed", "features", "function", "manifest", "tail"]
)
def test_damage_in_a_part_gives_an_error_or_the_same_hits(large, kind):
    def outcomes():
        with loaded(large, read_only=True) as connection:
            for rank in RANKS:
                for among in (None, list(range(0, 20_300, 97))):
                    try:
                        yield nearest(connection, copy, k=50, rank=rank, among=among)
                    except duckdb.Error as error:
                        assert "is damaged" in str(error)
                        yield None

    copy = chunk(0, 8300)["image"][97].as_py()
    part = max(folder(large).glob(f"{kind}*"), key=lambda part: part.stat().st_size)
    content, expected, seen = part.read_bytes(), list(outcomes()), []
    for piece in np.array_split(np.arange(len(content)), min(len(content) // 1024, 6)):
        garbled = np.frombuffer(content, np.uint8).copy()
        garbled[piece[64::50]] ^= 1
        part.write_bytes(garbled.tobytes())
        seen += outcomes()
    assert None in seen and None not in expected
    assert all(found in (None, expected[place % len(expected)]) for place, found in enumerate(seen))


def test_the_internal_functions_refuse_what_the_macro_would_not_give_them(small):
    calls = [f"state({some}, 'a', 1)" for some in ("NULL, 'main', ''", "'a', 'main', NULL", f"'a', NULL, '{small}'")]
    rest = f"'image', {QUERY}, 1, 'soft', false, NULL, NULL, false, NULL, NULL"
    calls += [f"hits_BIGINT({state}, {rest})" for state in ("NULL", "''", "'9 a'")]
    with loaded(small) as connection:
        for call in calls:
            with pytest.raises(duckdb.Error, match="hashdb_nearest: "):
                connection.execute(f"SELECT hashdb_internal_{call}").fetchall()


def test_it_reads_no_folder_but_that_of_an_open_database_whose_token_the_statement_knows(small):
    with duckdb.connect(small, read_only=True) as connection:
        [(token,)] = connection.execute("SELECT arg_max(token, change)::VARCHAR FROM hashdb_commits").fetchall()
    with loaded() as connection:

        def state(token):
            return connection.execute("SELECT hashdb_internal_state('a', 'main', ?, ?, 9)", [str(small), token])

        with pytest.raises(duckdb.Error, match="not in a file"):
            state(token).fetchall()
        connection.execute(f"ATTACH '{small}' (READ_ONLY)")
        with pytest.raises(duckdb.Error, match="another store's"):
            state("a guess").fetchall()
        assert state(token).fetchall() == [(f"{token} a",)]


@pytest.mark.parametrize("register_first", [True, False])
def test_it_goes_with_register_in_either_order(small, register_first):
    expected = pairs(hashdb.connect(small).search("image", QUERY))
    with duckdb.connect(small, config={"allow_unsigned_extensions": True}) as connection:
        if register_first:
            hashdb.register(connection)
        connection.execute(f"LOAD '{EXTENSION}'")
        hashdb.register(connection)
        assert nearest(connection) == expected
