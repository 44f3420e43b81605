"""`compact` and `backup`."""

import os
import threading
from pathlib import Path

import duckdb
import numpy as np
import pytest
from samples import CENTRES, bare, chunk, contents, pairs

import hashdb


def holders(folder, secret):
    return [file.name for file in folder.rglob("*") if file.is_file() and secret in file.read_bytes()]


def test_compact_gives_space_back_erases_and_changes_nothing_else(path, tmp_path):
    rows, random = 20_000, np.random.default_rng(0)
    vectors, notes = random.normal(size=(rows, 128)).astype(np.float32), [random.bytes(20) for _ in range(rows)]
    with hashdb.connect(path, method="oh-els", hidden=0, hold=True) as store:
        store.ingest(chunk(0, rows, image=list(vectors), note=notes))
        store.add({"id": -1, "image": vectors[1], "note": notes[1]})
        store.sql("CREATE TABLE mine AS SELECT 7 AS n; CREATE MACRO twice(x) AS 2 * x")
        hashdb.connect(path, collection="other", method="oh-els", hidden=0).ingest(chunk())
        path.chmod(0o640)
        store.delete(where="id % 10 <> 0")
        warm, size = hashdb.connect(path, read_only=True), path.stat().st_size
        hits, secrets = warm.search("image", vectors[:3], columns="*"), (notes[1], vectors[1].tobytes())
        store.close()
        before = contents(path)
        assert all(path.name in holders(tmp_path, secret) for secret in secrets[1:])

    with hashdb.connect(path, hold=True) as store:
        store.compact()
        store.verify()
        assert warm.search("image", vectors[:3], columns="*") == hits
        assert store.sql("SELECT twice(n) AS n FROM mine").to_pylist() == [{"n": 14}]
    assert [holders(tmp_path, secret) for secret in secrets] == [[], []]
    assert path.stat().st_size < size / 2
    assert (contents(path), path.stat().st_mode & 0o777) == (before, 0o640)
    assert bare(path, "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL") == [("v1.4.0+",)]
    assert bare(path, "FROM other.hashdb_search('image', ?)", CENTRES[0].tolist()) == pairs(
        hashdb.connect(path, collection="other").search("image", CENTRES[0])
    )
    assert hashdb.connect(path).add({"image": vectors[0]}).ids == [rows]
    hashdb.connect(path).verify()


def test_compact_does_not_paper_over_damage(store, path):
    store.ingest(chunk())
    store.delete(1)
    store.sql("UPDATE hashdb_entries SET hashdb_word0 = 0 WHERE id = 2")
    with pytest.raises(hashdb.StoreError, match="round 1: its codes"):
        store.compact()


def test_compact_never_replaces_a_file_that_the_application_has_open(store, path):
    store.ingest(chunk())
    with duckdb.connect(path) as connection:
        for opened in (store, hashdb.connect(connection)):
            with pytest.raises(hashdb.Error, match="compact replaces"):
                opened.compact()
        connection.execute("CREATE TABLE mine AS SELECT 1")
    assert bare(path, "FROM mine") == [(1,)]


def test_a_backup_taken_during_adds_has_every_row_up_to_one_moment(path, tmp_path):
    with hashdb.connect(path, hold=True) as store:
        store.ingest(chunk())
        added, stop = store.add({"image": CENTRES[0]}).ids, threading.Event()

        def keep_adding():
            while not stop.is_set():
                added.extend(store.add({"image": CENTRES[0]}).ids)

        (adder := threading.Thread(target=keep_adding)).start()
        try:
            earlier = len(added)
            copy = store.backup(tmp_path / "copy.duckdb")
        finally:
            stop.set()
            adder.join()
    ids = [item for item, *_ in contents(copy)["items"]]
    assert ids == list(range(len(ids)))
    assert 40 + earlier <= len(ids) <= 40 + len(added)
    assert set(tmp_path.iterdir()) == {path, Path(f"{path}.index"), copy}


@pytest.mark.parametrize("kind", ["read-only", "connection", "memory"])
def test_any_store_can_be_backed_up(store, path, tmp_path, kind):
    store.ingest(chunk())
    before = contents(path)
    source = hashdb.connect(
        {"read-only": path, "memory": ":memory:"}.get(kind) or duckdb.connect(path), read_only=kind == "read-only"
    )
    if kind == "memory":
        source.ingest(chunk())
    assert contents(source.backup(tmp_path / "it's a copy.duckdb")) == before


def test_a_backup_that_is_damaged_or_would_overwrite_is_refused(store, path, tmp_path):
    store.ingest(chunk())
    for target, message in ((path, "already there"), (tmp_path / "absent" / "copy.duckdb", "Cannot write")):
        with pytest.raises(hashdb.Error, match=message):
            store.backup(target)
    store.sql("DELETE FROM hashdb_entries WHERE id = 2")
    with pytest.raises(hashdb.StoreError, match="is damaged"):
        store.backup(Path(tmp_path, "copy.duckdb"))
    assert set(tmp_path.iterdir()) == {path, Path(f"{path}.index")}


@pytest.mark.parametrize("call", ["ingest", "compact", "backup", "export"])
def test_a_file_is_synced_then_renamed_and_then_its_folder_is_synced(path, tmp_path, monkeypatch, call):
    store, steps, fsync, replace = hashdb.connect(path, method="cph", bits=16), [], os.fsync, Path.replace
    if call != "ingest":
        store.ingest(chunk())
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), steps.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(Path, "replace", lambda draft, target: (replace(draft, target), steps.append(target)))
    given = {"ingest": [chunk()], "compact": [], "backup": [tmp_path / "copy.duckdb"], "export": [tmp_path / "rows"]}
    getattr(store, call)(*given[call])
    target = {"backup": tmp_path / "copy.duckdb", "export": tmp_path / "rows" / "round-000001.parquet"}.get(call, path)
    place = steps.index(target)
    assert steps[place - 1 : place + 2] == [target.stat().st_ino, target, target.parent.stat().st_ino]
    assert tmp_path.stat().st_ino in steps  # which has the export's new folder


def test_a_table_with_a_foreign_key_to_itself_is_compacted_and_backed_up(store, path, tmp_path):
    store.ingest(chunk())
    store.sql("CREATE TABLE tree (id INT PRIMARY KEY, parent INT REFERENCES tree (id))")
    for row in "3, NULL", "2, 3", "1, 2":
        store.sql(f"INSERT INTO tree VALUES ({row})")
    store.compact()
    for file in path, store.backup(tmp_path / "copy.duckdb"):
        assert bare(file, "FROM tree ORDER BY id") == [(1, 2), (2, 3), (3, None)]
        with pytest.raises(hashdb.Error, match="foreign key"):
            hashdb.connect(file).sql("INSERT INTO tree VALUES (9, 8)")
