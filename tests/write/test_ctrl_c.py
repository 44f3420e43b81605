"""Ctrl-C that comes too late to stop a change."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from hashdb.cli import main
from samples import bare, chunk, saved

import hashdb
from hashdb.storage.database import Database
from hashdb.storage.transaction import Transaction


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    file = tmp_path_factory.mktemp("ctrl_c") / "store.duckdb"
    hashdb.connect(file, method="cph", bits=16).ingest(chunk())
    return file


@pytest.fixture
def file(made, path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield shutil.copy(made, path)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press_at_commit(monkeypatch):
    def pressing(self, query, *parameters):
        rows = run(self, query, *parameters)
        if query == "COMMIT" and self.catalog != "new":
            signal.raise_signal(signal.SIGINT)
        return rows

    run, replace = Transaction.run, Path.replace
    monkeypatch.setattr(Transaction, "run", pressing)
    # A new file lands when it is moved into place.
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))


def press_twice_as_the_lock_is_given_up(monkeypatch):
    @contextmanager
    def pressing(*arguments, **options):
        with write_lock(*arguments, **options) as folder:
            yield folder
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            raise AssertionError("the second Ctrl-C did not stop the tidying up")

    write_lock = Database.write_lock
    monkeypatch.setattr(Database, "write_lock", pressing)


@pytest.mark.parametrize("press", [press_at_commit, press_twice_as_the_lock_is_given_up])
def test_a_call_whose_change_landed_returns_as_usual(file, tmp_path, monkeypatch, caplog, press):
    store = hashdb.connect(file)
    press(monkeypatch)
    try:
        report = store.ingest(chunk(100))
        assert store.update({"id": [1], "year": [1066]}).updated == 1
        assert store.delete(2) == 1
        assert store.rebuild(tmp_path / "new.duckdb").rows == 79
    except KeyboardInterrupt:
        pytest.fail("it looked like a failure")
    assert report.round == 2
    assert "Ctrl-C" in report.notes[-1]
    assert caplog.text.count("Ctrl-C") == 4
    assert bare(tmp_path / "new.duckdb", "SELECT count(*), min(year) FROM hashdb_items") == [(79, 1066)]


def test_an_ingest_of_several_files_stops_and_says_which_landed(file, tmp_path, monkeypatch):
    first, second = (str(saved(chunk(start), tmp_path / f"{start}.parquet")) for start in (100, 200))
    press_at_commit(monkeypatch)
    result = CliRunner().invoke(main, ["ingest", first, second, "--db", str(file)])
    assert result.exit_code == 1
    assert f"Ingested: {first}. Not ingested: {second}." in result.output
    result = CliRunner().invoke(main, ["ingest", second, "--db", str(file)])
    assert result.exit_code == 0
    assert "Round 3" in result.output


def test_a_command_exits_with_0_if_ctrl_c_comes_as_it_ends(file):
    script = """
import atexit, signal, click
from hashdb.cli import run
signal.signal(signal.SIGINT, signal.default_int_handler)
echo = click.echo
click.echo = lambda *given, **options: (signal.raise_signal(signal.SIGINT), echo(*given, **options))
atexit.register(signal.raise_signal, signal.SIGINT)
run()
"""
    result = subprocess.run([sys.executable, "-c", script, "delete", "1", "--db", file], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "Deleted 1 item.\n", "")
