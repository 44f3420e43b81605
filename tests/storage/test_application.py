"""A store whose file the application has open too."""

import os
import subprocess
import sys
from contextlib import nullcontext

import duckdb
import pytest
from samples import CENTRES

import hashdb


def is_free(file, mode="EX"):
    """Whether another process could take DuckDB's lock: EX to write, or SH to read."""
    script = f"import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_{mode} | fcntl.LOCK_NB)"
    return subprocess.run([sys.executable, "-S", "-c", script, file], capture_output=True).returncode == 0


@pytest.mark.parametrize("options", ["", "(READ_ONLY)"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_an_attached_file_is_refused_and_keeps_its_lock(file, tmp_path, options, link):
    store, name = hashdb.connect(file), tmp_path / "link.duckdb" if link else file
    if link:
        link(file, name)
    with duckdb.connect() as application:
        application.execute(f"ATTACH '{name}' AS shop {options}; USE shop")
        for call in (lambda: hashdb.connect(file), lambda: store.delete(1)):
            with pytest.raises(hashdb.StoreError, match=r"hashdb\.connect\(connection\)"):
                call()
        assert not is_free(file)
        assert is_free(file, "SH") == bool(options)
        assert hashdb.connect(application).info()["items"] == 40
    assert is_free(file)


@pytest.mark.parametrize("how", ["attached", "connected", "opened"])
def test_another_processs_read_lock_is_told_from_the_applications(file, how):
    """The kernel names only the reader that came first."""
    script = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1]), fcntl.LOCK_SH); print(flush=True); input()"
    command = [sys.executable, "-S", "-c", script, file]
    opening = {
        "attached": lambda: duckdb.connect().execute(f"ATTACH '{file}' (READ_ONLY)"),
        "connected": lambda: duckdb.connect(file, read_only=True),
        "opened": lambda: file.open("rb"),
    }
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        with opening[how]():
            with pytest.raises(hashdb.StoreError, match="by ATTACH") if how == "attached" else nullcontext():
                assert hashdb.connect(file).info()["items"] == 40
            reader.communicate(b"\n")
            assert is_free(file) == (how == "opened")


def test_an_attached_file_stays_locked_while_duckdb_is_asked_about_it(file, monkeypatch):
    def watched(*arguments, **options):
        try:
            return connect(*arguments, **options)
        finally:
            free.append(is_free(file, "SH"))

    connect, free = duckdb.connect, []
    with duckdb.connect() as application:
        application.execute(f"ATTACH '{file}'")
        monkeypatch.setattr(duckdb, "connect", watched)
        with pytest.raises(hashdb.StoreError):
            hashdb.connect(file)
    assert not any(free)


def test_the_applications_instance_is_shared_with_its_lock_and_threads_kept(file):
    with duckdb.connect(file) as application:
        application.execute("SET threads = 3")
        assert hashdb.connect(file, threads=1).delete(1) == 1
        seen = application.execute("SELECT count(*), current_setting('threads') FROM hashdb_items").fetchall()
        assert seen == [(39, 3)]
        assert not is_free(file, "SH")
    assert hashdb.connect(file, threads=1).sql("SELECT current_setting('threads')")[0].to_pylist() == [1]


def test_a_write_waits_for_the_applications_read_only_connection(file):
    with duckdb.connect(file, read_only=True):
        store = hashdb.connect(file, timeout=0)
        assert len(store.search("image", CENTRES[0])) == 10
        with pytest.raises(hashdb.BusyError, match="in this process"):
            store.delete(1)
        assert not is_free(file)


def test_a_plain_descriptor_of_the_file_is_no_obstacle(file):
    with file.open("rb"):
        assert hashdb.connect(file).delete(1) == 1


@pytest.mark.parametrize("read_only", [False, True])
def test_an_instance_with_its_own_config_is_named_with_the_cure(file, read_only):
    with duckdb.connect(file, read_only=read_only, config={"threads": 1}):
        with pytest.raises(hashdb.StoreError, match=r"config=.*hashdb\.connect\(connection\)"):
            hashdb.connect(file, timeout=0)
        assert not is_free(file)
