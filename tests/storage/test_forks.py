"""A child that is forked while its parent is at work."""

import gc
import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pytest
from samples import CENTRES, chunk

import hashdb
from hashdb import forks
from hashdb.storage import entries, locks
from hashdb.write import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@contextmanager
def forked(call):
    """Gives a function that has the child make the call, and returns what came of it."""
    (wait, go), (hear, say) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os.read(wait, 1)
            os.write(say, repr(call()).encode())
        except BaseException as error:
            os.write(say, repr(error).encode())
        finally:
            os._exit(0)
    os.close(say)
    try:
        yield lambda: (os.write(go, b"."), os.read(hear, 9999).decode())[1]
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        for descriptor in (wait, go, hear):
            os.close(descriptor)


@contextmanager
def stopped_in(owner, name, call):
    """Runs `call` in a thread that stops in the function `name`, and gives a function that lets it finish."""
    function, arrived, free = getattr(owner, name), threading.Event(), threading.Event()

    def stopping(*arguments, **options):
        if threading.current_thread() is thread:
            arrived.set()
            free.wait()
        return function(*arguments, **options)

    def finish():
        free.set()
        thread.join()

    thread = threading.Thread(target=call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, stopping)
        thread.start()
        try:
            assert arrived.wait(60)
            yield finish
        finally:
            finish()


def test_a_child_forked_as_the_file_is_opened_does_not_hang(file):
    store = hashdb.connect(file, timeout=1)
    with stopped_in(duckdb, "connect", store.info) as finish:
        threading.Timer(0.1, finish).start()
        with forked(lambda: store.info()["items"]) as outcome:
            assert (said := outcome()) == "40" or "was forked" in said


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_child_forked_during_a_commit_is_told_so_and_keeps_no_lock(file, borrowed, monkeypatch):
    monkeypatch.setattr(forks, "WAIT_SECONDS", 0)
    store = hashdb.connect(duckdb.connect(file) if borrowed else file, timeout=0)
    with stopped_in(entries, "delete", lambda: store.delete(1)) as finish, forked(lambda: store.delete(2)) as outcome:
        finish()
        assert store.delete(3) == 1
        assert "was forked" in outcome()


def test_a_child_forked_while_a_round_is_prepared_keeps_no_lock_and_takes_its_turn(file):
    store = hashdb.connect(file, timeout=0)
    with stopped_in(pipeline, "fit", lambda: store.ingest(chunk(100))) as finish:
        staging = os.stat(f"{file}.staging/owner")  # noqa: PTH116
        # If the child kept a descriptor of it, the lock would outlive a parent that was killed.
        with forked(lambda: (locks.descriptors_of(staging), store.delete(100))) as outcome:
            finish()
            assert outcome() == "(set(), 1)"
        assert store.info()["items"] == 79


def test_a_child_does_not_collect_its_parents_garbage_which_may_hold_a_database(file):
    """Closing it there would checkpoint the parent's file, and crash in joining the parent's threads."""
    gc.disable()
    try:
        garbage = [duckdb.connect(file, config={"threads": 4}).execute("CREATE TABLE mine AS SELECT 1")]
        garbage.append(garbage)
        del garbage
        with forked(lambda: gc.collect() >= 0) as outcome:
            assert (outcome(), Path(f"{file}.wal").exists()) == ("True", True)
    finally:
        gc.enable()


def test_a_child_may_close_a_store_that_has_the_only_reference_to_its_connection(file):
    store = hashdb.connect(duckdb.connect(file, config={"threads": 4}))
    store.delete(1)
    with forked(lambda: (store.close(), gc.collect(), gc.isenabled())[2]) as outcome:
        assert (outcome(), Path(f"{file}.wal").exists(), gc.isenabled()) == ("True", True, True)


def test_a_child_keeps_no_lock_on_a_folder(tmp_path):
    with locks.try_lock(tmp_path):
        with pytest.raises(locks.Held), locks.try_lock(tmp_path):
            pass
        with forked(lambda: (locks.is_locked(tmp_path), locks.descriptors_of(tmp_path.stat()))) as outcome:
            assert outcome() == "(True, set())"
    assert not locks.is_locked(tmp_path)


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_child_does_not_write_through_its_parents_connection(file, borrowed):
    with duckdb.connect(file) as connection:
        store = hashdb.connect(connection if borrowed else file)
        with forked(lambda: store.delete(1)) as outcome:
            assert "was forked" in outcome()


def test_a_child_forked_after_a_filtered_search_can_filter_too(file):
    store = hashdb.connect(file)

    def search(year):
        return store.search("image", CENTRES[0], where=f"year > {year}")["id"].to_pylist()

    search(2000), search(2001)
    with forked(lambda: search(2010)) as child:
        assert child() == repr(search(2010))
