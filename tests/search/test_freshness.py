"""A search sees every write that has returned, in any process, and a commit has one answer."""

import gc
import shutil
import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pytest
from samples import CENTRES, bare, chunk, pairs

import hashdb
from hashdb.index.folder import Folder
from hashdb.storage.locks import Held
from hashdb.write import tail

RANKS = ["hamming", "soft", "cosine", "blend"]
#: Runs each line that it is sent, and answers with what that printed.
OBEY = """import duckdb, hashdb, os, sys
path = sys.argv[1]
for line in sys.stdin:
    exec(line)
    print(flush=True)"""


@contextmanager
def process(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OBEY, path], **pipes) as child:

        def run(line):
            print(line, file=child.stdin, flush=True)
            return child.stdout.readline()

        yield run
        child.stdin.close()


def ids(store, rank="hamming"):
    return sorted(store.search("image", CENTRES[0], 1000, rank=rank)["id"].to_pylist())


def row(item, label="ant"):
    return {"id": item, "label": label, "image": (CENTRES[item % 6] + item / 999).tolist()}


@pytest.fixture
def warm(store, path):
    store.ingest(chunk())
    with hashdb.connect(path, read_only=True, timeout=1) as reader:
        assert ids(reader) == [*range(40)]
        yield reader


@pytest.mark.parametrize("hold", [True, False])
def test_a_warm_reader_sees_a_write_though_a_shell_has_had_the_file_ever_since(warm, path, hold):
    with process(path) as other:
        other(f"s = hashdb.connect(path, hold={hold}); s.delete(3); s.add({row(40)}); s.add({row(41)}); s.close()")
        other("shell = duckdb.connect(path); shell.execute('CREATE TABLE notes AS SELECT 1')")
        for rank in RANKS:
            assert ids(warm, rank) == [0, 1, 2, *range(4, 42)]
        assert warm.get([41, 3], missing="skip")["id"].to_pylist() == [41]


def test_searches_follow_a_holder_without_asking_for_the_file(warm, path):
    with process(path) as other:
        other("from hashdb.storage import connection; connection.IDLE_SECONDS = 600")
        other("s = hashdb.connect(path, hold=True)")
        for item in range(40, 80):
            other(f"s.add({row(item)}); s.delete({item - 40})")
            assert ids(warm, RANKS[item % 4]) == [*range(item - 39, item + 1)]
            assert Path(f"{path}.wal").exists(), "the holder was made to let go"
        assert ids(hashdb.connect(path, read_only=True)) == [*range(40, 80)]
        assert Path(f"{path}.wal").exists()


def test_a_reader_waits_for_the_file_rather_than_miss_a_write_that_could_not_be_published(warm, path):
    with process(path) as other:
        other("from hashdb.index.folder import Folder; Folder.write_tail = lambda *_: os.write(-1, b'')")
        other("hashdb.connect(path).delete(3); shell = duckdb.connect(path)")
        with pytest.raises(hashdb.BusyError):
            ids(warm)
    assert 3 not in ids(warm)


def test_a_crash_between_a_commit_and_its_publication_is_seen(warm, path):
    with process(path) as other:
        other("from hashdb.index.folder import Folder; Folder.write_tail = lambda *_: os.kill(os.getpid(), 9)")
        assert other("hashdb.connect(path, hold=True).delete(3)") == ""
    assert 3 not in ids(warm)
    assert warm.info()["index"]["state"] == "current"


def test_a_search_during_a_write_has_the_state_before_it(warm, store, monkeypatch):
    seen, write_tail = [], Folder.write_tail
    monkeypatch.setattr(Folder, "write_tail", lambda *given: (seen.append(ids(warm)), write_tail(*given)))
    store.delete(3)
    assert seen[0] == [*range(40)]
    assert 3 not in ids(warm)


def test_a_transaction_that_a_write_has_overtaken_does_not_take_the_folder_back(path):
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk())
        store.delete(1)
        indexer = store._indexer
        with indexer.database.stamped() as (db, stamp):
            stored = indexer.database.catalog(db)
            store.delete(2)
            with pytest.raises(Held):
                indexer.current(db, stored, stamp)
        assert ids(store) == [0, *range(3, 40)]


@pytest.mark.parametrize("method", ["codebook", "cph"])
def test_an_unlabelled_item_has_one_blend_distance_at_a_commit_however_the_index_came_to_be(path, method):
    """Few labels, so that each one that comes or goes changes the guesses."""

    def distances(store):
        return dict(
            pairs(store.search("image", CENTRES[:3].sum(axis=0), 1000, rank="blend", label_weight=0.1, exact=True))
        )

    labels = ["ant", "bee", "cat"] * 2 + [None] * 294
    with hashdb.connect(path, method=method, hold=True) as store:
        store.ingest(chunk(0, 300, label=labels))
        warm, seen = hashdb.connect(path, read_only=True), []
        for write in (
            *(lambda item=item: store.add(row(item, "ant")) for item in (301, 307, 313)),
            lambda: store.add(row(314, None)),
            lambda: store.delete([0, 3]),
            lambda: store.delete([1, 4]),
        ):
            distances(warm)
            write()
            seen.append(distances(warm))
            assert distances(store) == seen[-1]
            shutil.rmtree(f"{path}.index")
            assert distances(hashdb.connect(path, read_only=True)) == pytest.approx(seen[-1], abs=2e-3)
    assert np.abs(np.subtract(*([found[item] for item in range(6, 300)] for found in (seen[0], seen[-1])))).max() > 0.01


def test_a_small_write_changes_only_the_tail_until_it_is_folded(store, path):
    def files():
        return {file.name for file in Path(f"{path}.index", "main").iterdir()}

    store.ingest(chunk(0, 400))
    store.add(row(400))
    with hashdb.connect(path, hold=True) as held:
        before = files()
        held.update({"id": [7], "year": [1]})
        held.delete(8)
        for item in range(401, 400 + tail.TAIL_ROWS):
            held.add(row(item))
        assert (files(), held.search(id=0, explain=True)["tail_rows"]) == (before, tail.TAIL_ROWS)
        held.add(row(999))
        assert (files() != before, held.search(id=0, explain=True)["tail_rows"]) == (True, 0)
        held.verify()
    assert ids(store, "cosine") == [item for (item,) in bare(path, "SELECT id FROM hashdb_items ORDER BY id")]


def test_the_tail_has_each_value_as_the_file_stores_it(path):
    """A writer fills the tail from the rows in hand, unless DuckDB may have changed them."""
    values = [1.5, float("nan"), None, -0.0, 2, np.float32(0.1), float("inf")]
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk(price=[0.5] * 40, note=["a"] * 40, tags=[["x"]] * 40))
        for item, value in enumerate([0.0, 0.0, *values], 40):
            store.add(row(item) | {"price": value, "note": "é\0" * (item % 2), "tags": [None, "y"][: item % 3]})
            assert str(store.get(item).to_pylist()[0]["price"]) == str(
                store.sql("SELECT price FROM hashdb_items WHERE id = ?", [item])[0][0].as_py()
            )
        store.verify()


def test_a_held_add_or_delete_reads_nothing_back(path, monkeypatch):
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk())
        for item in (40, 41):
            store.add(row(item))
        monkeypatch.setattr(tail.TailRows, "read", None)
        store.add(row(42) | {"year": 2020})
        store.delete(1)
        assert ids(store, "blend") == [0, *range(2, 43)]


def test_a_transaction_has_the_commit_of_the_stamp_that_it_comes_with(path):
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk())
        store.delete(1)
        with store._indexer.database.stamped() as (db, stamp):
            store.delete(2)
            assert stamp and db.one(f"SELECT count(*) FROM {db}.hashdb_entries") == 39


def test_the_first_search_by_keywords_changes_no_distance(store):
    store.ingest(chunk(0, 300, title=["old words"] * 300))
    for item in range(300, 305):
        store.add(row(item) | {"title": "new words"})
    before = pairs(store.search("image", CENTRES[0], 400, rank="cosine"))
    assert len(store.search(keywords="new")) == 5
    assert pairs(store.search("image", CENTRES[0], 400, rank="cosine")) == before


def test_a_closed_store_keeps_no_part_of_its_index_mapped(path):
    with hashdb.connect(path) as other:  # which keeps the process's record of the file alive
        with hashdb.connect(path, hold=True) as store:
            store.ingest(chunk())
            store.add(row(40))
            indexer = weakref.ref(store._indexer)
        gc.collect()
        assert indexer() is None
        assert other.info()["index"]["state"] == "current"


def test_a_write_that_is_refused_leaves_the_folder_current(path):
    with duckdb.connect(path) as connection, hashdb.connect(connection) as store:
        store.ingest(chunk(big=[2**62 + 1] * 40))
        with pytest.raises(hashdb.InputError, match="without loss"):
            store.ingest(chunk(40, big=[0.5] * 40))
        assert store.info()["index"]["state"] == "current"


@pytest.mark.parametrize("width", [12, 20])
def test_small_writes_before_and_after_a_reembed_are_indexed_as_from_the_file_alone(path, width):
    def distances():
        return [
            dict(pairs(store.search("image", vectors[0], 60, **asked))) for asked in ({"rank": "l2"}, {"rerank": 60})
        ]

    vectors = np.random.default_rng(0).normal(5, size=(50, width))
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk(0, 10))
        store.add(chunk(10, 1))
        store.add(chunk(11, 1))
        store.reembed("image", {"id": range(12), "image": vectors[:12]})
        for item in range(12, 50):
            store.add({"id": item, "image": vectors[item]})
        store.update({"id": [3, 20], "year": [1, 2]})
        found = distances()
    assert found[0] == pytest.approx(dict(enumerate(np.linalg.norm(vectors - vectors[0], axis=1))), abs=0.02)
    shutil.rmtree(f"{path}.index")
    with hashdb.connect(path) as store:
        assert distances()[1] == pytest.approx(found[1], abs=0.005)
