"""`hold=True`, beside other processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pytest
from samples import CENTRES, bare, chunk, contents

import hashdb
from hashdb.storage import connection as connections
from hashdb.storage import locks
from hashdb.storage.backends import File
from hashdb.storage.database import Access

ROW = {"label": "ant", "image": CENTRES[0]}
#: Answers each line with what the expression in it gives.
ANSWERING = f"""import duckdb, hashdb, sys
path, query = sys.argv[1], {CENTRES[0].tolist()}
store = hashdb.connect(path)
for line in sys.stdin:
    try: print(eval(line), flush=True)
    except duckdb.IOException: print("locked", flush=True)"""


@pytest.fixture
def held(file, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1000)
    with hashdb.connect(file, hold=True) as store:
        yield store


@pytest.fixture
def other(held, path):
    command = [sys.executable, "-c", ANSWERING, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert ask("1") == "1"
        yield ask
        process.stdin.close()


STOCK_SQL = "duckdb.connect(path, read_only=True).execute('SELECT count(*) FROM hashdb_items').fetchall()[0][0]"


def test_a_held_file_is_let_go_when_idle_and_on_closing(held, other, monkeypatch, tmp_path, path):
    held.add(ROW)
    assert other(STOCK_SQL) == "locked"
    with monkeypatch.context() as patch:
        patch.setattr(connections, "IDLE_SECONDS", 0)
        while Path(f"{path}.held").exists():
            time.sleep(0.01)
    assert other(STOCK_SQL) == "41"
    held.add(ROW)
    held.close()
    assert (other(STOCK_SQL), set(tmp_path.iterdir())) == ("42", {path, Path(f"{path}.index")})


@pytest.mark.parametrize("rows", [0, 1000])
def test_the_next_search_in_another_process_finds_each_write(held, other, rows):
    held.ingest(chunk(100, rows), train="never")
    for count in range(1, 4):
        [new] = held.add(ROW | {"year": -count}).ids
        assert other("len(store.search('image', query, where='year < 0'))") == str(count)
    held.delete(new)
    assert other("len(store.search('image', query, where='year < 0'))") == "2"


def test_another_process_writes_between_a_holders_calls(held, other):
    for count in range(41, 47, 2):
        held.add(ROW)
        assert other("store.add({'image': query}).ids") == f"[{count}]"
        assert held.info()["items"] == count + 1
    held.verify()


def test_a_holder_keeps_its_turn_between_writes_but_no_rows_in_the_making(held, path):
    held.add(chunk(100, 2000))
    assert [(file.name, locks.is_locked(file)) for file in Path(f"{path}.staging").iterdir()] == [("owner", True)]


def test_a_read_only_holder_lets_a_writer_in(held, other, path):
    held.close()
    with hashdb.connect(path, read_only=True, hold=True) as reader:
        assert reader.info()["items"] == 40
        assert (other(STOCK_SQL), other("duckdb.connect(path)")) == ("40", "locked")
        assert (other("store.delete(1)"), reader.info()["items"]) == ("1", 39)


def test_stores_of_one_process_share_the_held_file(held, path):
    with hashdb.connect(path, collection="other", hold=True) as second:
        second.ingest(chunk(rows=5))
        for store, count in ((held, 41), (second, 6)):
            store.add(ROW)
            assert hashdb.connect(path, collection=store.info()["collection"], read_only=True).info()["items"] == count
        hashdb.connect(path).ingest(chunk(100))
        assert (held.info()["items"], second.info()["items"]) == (81, 6)


def test_a_held_file_that_is_replaced_takes_no_more_writes(held, path, tmp_path):
    hashdb.connect(new := tmp_path / "new.duckdb", bits=64).ingest(chunk(rows=5))
    held.add(ROW)
    new.replace(path)
    assert held.add(ROW).ids == [5]
    held.close()
    assert len(contents(path)["items"]) == 6


def test_a_killed_holder_loses_no_write_that_returned(file, path):
    script = f"""import hashdb, os, sys
store = hashdb.connect(sys.argv[1], hold=True)
for _ in range(5): store.add({{"image": {CENTRES[0].tolist()}}})
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert bare(path, "SELECT count(*) FROM hashdb_items") == [(45,)]
    with hashdb.connect(path, timeout=0) as store:
        assert store.add(ROW).ids == [45]
        store.verify()


def test_a_forked_child_of_a_holder_can_write(held):
    held.add(ROW)
    if not (child := os.fork()):
        try:
            held.add(ROW)
            held.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert held.add(ROW).ids == [42]


def test_hold_leaves_an_applications_connection_alone(held, path):
    held.close()
    with duckdb.connect(path) as connection:
        with hashdb.connect(path, hold=True) as store:
            store.add(ROW)
        assert connection.execute("SELECT count(*) FROM hashdb_items").fetchall() == [(41,)]


def test_a_holders_warm_search_does_not_wait_for_a_program_that_cannot_be_asked(held, other, caplog):
    expected = held.search("image", CENTRES[0])
    assert other("len(store.sql('CREATE TABLE mine (a INT)'))") == "0"
    assert other("bool(shell := duckdb.connect(path).execute('INSERT INTO mine VALUES (1)'))") == "True"
    assert held.search("image", CENTRES[0]) == expected
    assert "Waiting" not in caplog.text


@pytest.mark.parametrize("hold", [False, True])
def test_a_writer_is_told_how_closing_changed_the_stamp(held, path, hold):
    held.close()
    database, told = File(path, None, Access(hold=hold)), []
    with database.write_lock(small=True, open_once=True, closed=lambda *stamps: told.append(stamps)):
        with database.commit(read := database.to_write()) as this:
            pass
        written = database.stamp()
    assert (this.catalog.commit.change, len(told)) == (read.commit.change + 1, 0 if hold else 1)
    database.release()
    status = path.stat()
    assert told == [(written, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, 0, 0, 0, 0))]


def test_no_thread_that_could_free_the_connection_outlives_the_exit_handlers(file):
    program = """import atexit, sys, threading
atexit.register(lambda: print(threading.active_count()))
import hashdb.storage.connection
hashdb.storage.connection.POLL_SECONDS = 0.5
hashdb.connect(sys.argv[1], hold=True).info()"""
    assert subprocess.check_output([sys.executable, "-c", program, file], text=True) == "1\n"
