"""Locks, crashes and full disks, with real processes."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, chunk, contents, pairs, read_only, saved

import hashdb
from hashdb.io.spool import Spool
from hashdb.write import pipeline

HASHDB = [sys.executable, "-m", "hashdb.cli"]


@contextmanager
def holding(script, path):
    """Runs a script that prints a line once it holds what it should, and then waits for its input to close."""
    command = [sys.executable, "-c", f"import sys; path = sys.argv[1]\n{script}", str(path)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout.readline()
            yield process
            process.stdin.close()
            process.wait(120)
        finally:
            process.kill()


SHELL = "import duckdb; held = duckdb.connect(path); print(flush=True); sys.stdin.read()"
#: An ingest that stops while reading its chunk, and one that stops with its whole round written but not committed.
STAGING = """
import hashdb, pyarrow, samples
def batches():
    print(flush=True); sys.stdin.read()
    yield from samples.chunk(500).to_batches()
hashdb.connect(path).ingest(pyarrow.RecordBatchReader.from_batches(samples.chunk().schema, batches()))
"""
COMMITTING = """
import hashdb, samples, signal
from hashdb.storage import catalog
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
add_round = catalog.add_round
catalog.add_round = lambda *given: (add_round(*given), print(flush=True), sys.stdin.read())
hashdb.connect(path).ingest(samples.chunk(500))
"""


def count(store):
    return len(store.search("image", CENTRES[0], k=10**12))


def test_a_reader_does_not_block_an_ingest_and_sees_it_on_its_next_search(file, store, path, tmp_path, cli):
    reader = hashdb.connect(path, read_only=True, timeout=0)
    assert count(reader) == 40
    cli("ingest", saved(chunk(100), tmp_path / "c.parquet"), "--timeout", 0)
    assert count(reader) == 80
    cli("delete", 3, 104)
    assert pairs(reader.search("image", CENTRES[0], k=99)) == pairs(
        hashdb.connect(path).search("image", CENTRES[0], k=99)
    )
    assert count(reader) == 78


def test_a_reader_notices_that_its_file_was_replaced(file, store, path, tmp_path):
    reader = hashdb.connect(path, read_only=True)
    assert count(reader) == 40
    with hashdb.connect(tmp_path / "other.duckdb", method="cph", bits=16) as other:
        other.ingest(chunk(rows=3, id=list("abc")))
        other.ingest(chunk(rows=3, id=list("def")))
    (tmp_path / "other.duckdb").replace(path)
    assert sorted(reader.search("image", CENTRES[0])["id"].to_pylist()) == list("abcdef")


def test_a_round_is_not_committed_to_a_file_that_replaced_the_one_it_read(file, store, path, tmp_path):
    hashdb.connect(other := tmp_path / "other.duckdb").ingest(chunk(500))
    before = contents(other)

    def fit_and_replace(*arguments):
        other.replace(path)
        return fit(*arguments)

    fit = pipeline.fit
    with pytest.MonkeyPatch.context() as patch, pytest.raises(hashdb.StoreError, match="was replaced"):
        patch.setattr(pipeline, "fit", fit_and_replace)
        store.ingest(chunk(20), on_conflict="replace")
    assert contents(path) == before


def test_everything_can_be_read_while_a_round_is_staged(file, store, path):
    with holding(STAGING, path) as writer:
        assert len(hashdb.connect(path, timeout=0).search("image", CENTRES[0], where="year > 0", columns="*")) == 10
        with pytest.raises(hashdb.BusyError, match=f"PID {writer.pid}"):
            hashdb.connect(path, timeout=0).delete(1)
    assert count(store) == 80


def test_a_warm_search_never_waits_for_a_commit(file, store, path):
    reader = hashdb.connect(path, read_only=True, timeout=0)
    assert count(reader) == 40
    with holding(COMMITTING, path) as writer:
        path.touch()
        assert count(reader) == 40
        assert len(reader.search(id=1, where="year > 0", columns="*")) == 10
        with pytest.raises(hashdb.BusyError, match=f"PID {writer.pid}"):
            reader.search("image", CENTRES[0], where="id IN (FROM hashdb_items SELECT id)")
    assert count(reader) == 80


def test_a_command_says_who_it_waits_for_and_gives_up_or_goes_on(file, store, path, cli):
    with holding(SHELL, path) as shell:
        waiting, gave_up = cli("info", "--timeout", 1, ok=False).stderr.splitlines()
        assert waiting.startswith("Waiting up to 1 s")
        assert "Gave up after 1 s" in gave_up
        assert f"PID {shell.pid}" in waiting
        patient = subprocess.Popen([*HASHDB, "delete", "1", "--db", path], stderr=subprocess.PIPE)
        assert b"Waiting" in patient.stderr.readline()
    patient.communicate()
    assert count(store) == 39


def test_ingests_at_once_all_land_as_rounds(store, path, tmp_path):
    files = [saved(chunk(100 * number), tmp_path / f"{number}.parquet") for number in range(3)]
    writers = [subprocess.Popen([*HASHDB, "ingest", file, "--db", path, "--method", "cph"]) for file in files]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert store.rounds()["rows"].to_pylist() == [40, 40, 40]
    store.verify()


def test_threads_sharing_a_store_see_each_round_whole(file, store):

    def read(options):
        seen = [40]
        while not all(write.done() for write in writes):
            seen.append(len(store.search("image", CENTRES[0], k=999, **options)))
            time.sleep(0.002)
        return seen

    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(store.ingest, chunk(100 * number)) for number in range(1, 5)]
        readers = list(pool.map(read, [{}, {}, {"where": "year > 0"}, {"columns": "*"}]))
    assert sorted(write.result().round for write in writes) == [2, 3, 4, 5]
    for seen in readers:
        assert set(seen) <= {40, 80, 120, 160, 200}
        assert seen == sorted(seen)
    assert count(store) == 200


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_writer_stopped_in_its_commit_leaves_the_previous_round(made, store, path, tmp_path, first, signal_number):
    if not first:
        shutil.copy(made, path)
    before = path.exists() and contents(path)
    with holding(COMMITTING, path) as writer:
        writer.send_signal(signal_number)
        writer.wait()
    assert (path.exists() and contents(path)) == before
    assert store.ingest(chunk(500)).round == 2 - first
    assert set(tmp_path.iterdir()) == {path, Path(f"{path}.index")}


@pytest.mark.parametrize("seed", range(2))
def test_a_kill_at_a_random_moment_leaves_a_whole_round_or_none(file, store, path, tmp_path, seed):
    rows = saved(chunk(100, rows=3000), tmp_path / "c.parquet")
    with subprocess.Popen([*HASHDB, "ingest", rows, "--db", path]) as writer:
        while writer.poll() is None and not Path(f"{path}.staging", "gate").exists():
            time.sleep(0.001)
        time.sleep(random.Random(seed).uniform(0, 0.15))
        writer.kill()
    store.verify()
    assert count(store) in (40, 3040)
    store.ingest(rows, on_conflict="skip")
    assert store.rounds()["rows"].to_pylist() == [40, 3000]


def test_a_full_disk_is_named_and_leaves_the_previous_round(store, path, tmp_path):
    """The smaller limit stops the staging of the round, and the larger its commit."""
    store.ingest(chunk(rows=9000))
    before = contents(path)
    wide = pa.array(list(np.random.default_rng(0).random((40, 900), np.float32)))
    file = saved(chunk(10_000, sound=wide), tmp_path / "c.parquet")
    for room in (20_000, 1_500_000):
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
        result = subprocess.run(
            [*HASHDB, "ingest", file, "--db", path], preexec_fn=limit, capture_output=True, text=True
        )
        assert result.returncode == 1
        assert result.stderr.startswith("Error: Cannot write")
        assert "File too large" in result.stderr
        assert contents(path) == before
    assert store.ingest(file).round == 2


def test_a_read_only_folder_can_be_searched_but_not_written(file, path, tmp_path):
    rows = saved(chunk(100), tmp_path / "c.parquet")
    with read_only(tmp_path) as plain_user:
        search, ingest = (
            subprocess.run([*plain_user, *HASHDB, *command, "--db", path], capture_output=True, text=True)
            for command in (["query", "--id", "1"], ["ingest", rows])
        )
    assert search.returncode == 0
    assert ingest.stderr == f"Error: Cannot write {path}: Permission denied.\n"


@pytest.mark.parametrize("target", ["path", "duckdb.connect(path)"])
@pytest.mark.parametrize("start", ["", "CREATE TABLE sums AS"])
def test_ctrl_c_inside_duckdb_is_a_keyboard_interrupt(file, store, path, target, start):
    """The sum is one endless task. Whether the main thread or a worker holds it is DuckDB's choice."""
    script = f"""
import duckdb, hashdb, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
store = hashdb.connect({target})
try:
    threading.Timer(0.5, print, kwargs=dict(flush=True)).start()
    store.sql("{start} SELECT sum(hash(range)) FROM range(1000000000000)")
except KeyboardInterrupt: sys.exit(7)
"""
    with holding(script, path) as process:
        process.send_signal(signal.SIGINT)
    assert process.returncode == 7


def test_ctrl_c_while_duckdb_reads_a_chunk_is_a_keyboard_interrupt(store, monkeypatch):
    def interrupted(self, columns=None):
        yield from batches(self, columns)
        if "hashdb_word0" in (columns or ()):  # only the commit reads the codes
            raise KeyboardInterrupt

    batches = Spool.batches
    monkeypatch.setattr(Spool, "batches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.ingest(chunk())
