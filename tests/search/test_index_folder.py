"""The index folder is a cache. Whatever happens to it, a search gives what SQL gives from the store alone."""

import datetime
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, bare, chunk

import hashdb
from hashdb.index.folder import Folder
from hashdb.index.index import Index
from hashdb.storage.locks import try_lock

QUERY = (CENTRES[0] + CENTRES[1]).tolist()
SEARCH = f"""import hashdb, json, sys
store = hashdb.connect(sys.argv[1], read_only=True)
def answer():
    hits = store.search("image", {QUERY}, 30, where="year > 2003", columns="title", rank="hamming")
    print(json.dumps(hits.to_pylist()), flush=True)
"""


def titled(first_id, rows):
    return chunk(first_id, rows, title=[f"item {first_id + row}" for row in range(rows)])


def by_sql(path):
    query = """SELECT 0, id, distance, title FROM hashdb_distances('image', ?) JOIN hashdb_items USING (id)
        WHERE year > 2003 ORDER BY distance, arrival LIMIT 30"""
    return [dict(zip(("query", "id", "distance", "title"), row, strict=True)) for row in bare(path, query, QUERY)]


def found(store):
    return store.search("image", QUERY, 30, where="year > 2003", columns="title", rank="hamming").to_pylist()


def in_a_process(path, *before, **options):
    result = subprocess.run([*before, sys.executable, "-c", f"{SEARCH}answer()", path], capture_output=True, **options)
    assert (result.returncode, result.stderr) == (0, b"")
    return json.loads(result.stdout)


def folder(path):
    return Path(f"{path}.index", "main")


def names(path):
    return {file.name for file in folder(path).iterdir()}


def state(path):
    return hashdb.connect(path, read_only=True).info()["index"]["state"]


def copied(source, path):
    shutil.rmtree(f"{path}.index", ignore_errors=True)
    Path(f"{path}.wal").unlink(missing_ok=True)
    shutil.copytree(f"{source}.index", f"{path}.index")
    return shutil.copy(source, path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two segments, the first of them sorted and missing the three best hits."""
    path = tmp_path_factory.mktemp("indexed") / "original.duckdb"
    with hashdb.connect(path, keep_features=False) as store:
        store.ingest(titled(0, 300))
        store.ingest(titled(1000, 33_000), train="never")
        store.ingest(titled(50_000, 500), train="never")
        store.delete([hit["id"] for hit in found(store)[:3]])
        store.ingest(titled(51_000, 1), train="never")  # which folds those deletions
        store.delete(51_000)
    return path


@pytest.fixture
def indexed(original, path):
    """A copy at `path`, whose manifest has seen the copy. Gives the right answer."""
    expected = by_sql(copied(original, path))
    assert found(hashdb.connect(path)) == expected
    return expected


def test_a_store_has_a_folder_from_its_first_write(store, path):
    store.add(titled(0, 3))
    assert store.info()["index"] == {"state": "current", "bytes": sum(f.stat().st_size for f in folder(path).iterdir())}
    assert found(store) == by_sql(path)


def test_a_new_process_searches_without_opening_the_file(indexed, path):
    with duckdb.connect(path):  # which keeps every other process out
        assert in_a_process(path) == indexed


def test_a_small_write_leaves_the_large_segment_in_place(indexed, path):
    large = {file.name for file in folder(path).iterdir() if file.stat().st_size > 300_000}
    with hashdb.connect(path) as store:
        for write in (
            lambda: store.ingest(titled(60_000, 300), train="never"),
            lambda: store.update({"id": [indexed[0]["id"]], "title": ["renamed"], "colour": ["red"]}),
            lambda: store.update({"id": [indexed[1]["id"]], "year": [1999]}),
            lambda: store.delete(indexed[2]["id"]),
        ):
            write()
            assert large <= names(path)
            assert found(store) == found(hashdb.connect(path)) == by_sql(path)
        hits = store.search(id=indexed[3]["id"], k=10**6, columns="colour").to_pylist()
        assert [hit["id"] for hit in hits if hit["colour"]] == [indexed[0]["id"]]
        store.verify()


def test_a_column_whose_type_widens_is_right_for_old_items_too(indexed, path):
    with hashdb.connect(path) as store:
        store.update({"id": [0], "year": [2003.5]})
        assert store.search(id=1, where="year > 2003 AND year < 2004", columns="year")["year"].to_pylist() == [2003.5]
        assert found(store) == by_sql(path)


def test_string_ids_and_rows_that_an_update_moved_are_found(store, path):
    ids = [f"é{number}" for number in np.random.default_rng(0).permutation(1000)]
    store.ingest(chunk(0, 1000, id=ids, title=ids, tags=[["a"]] * 1000))
    store.update({"id": ids[::7], "tags": [["b", "c"]] * len(ids[::7])})
    shutil.rmtree(folder(path))
    assert found(hashdb.connect(path)) == by_sql(path)
    for item in ids[:3]:
        assert store.search(id=item).drop_columns("query") == store.sql("FROM hashdb_similar(?)", [item])


def test_a_zoned_time_comes_in_the_readers_zone(store, path):
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
    store.ingest(chunk(0, 1000, at=pa.repeat(noon, 1000)))
    script = f"{SEARCH}print(store.search(id=0, k=1, columns='at', where='hour(\"at\") = 21')['at'][0])"
    result = subprocess.run(
        [sys.executable, "-c", script, path], env=os.environ | {"TZ": "Asia/Tokyo"}, capture_output=True
    )
    assert result.stdout == b"2020-01-01 21:00:00+09:00\n"


def test_a_deleted_folder_is_made_again_and_a_warm_reader_goes_on(indexed, path):
    warm = hashdb.connect(path, read_only=True)
    assert found(warm) == indexed
    shutil.rmtree(folder(path).parent)
    assert (state(path), found(warm)) == ("missing", indexed)
    assert (in_a_process(path), state(path)) == (indexed, "current")


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 16]) + data[place:][1:]


@pytest.mark.parametrize("kind", ["manifest", "tail", "keys", "codes", "columns", "removed", "function", "features"])
def test_a_file_that_is_missing_cut_short_or_wrong_in_its_header_changes_no_answer(original, indexed, path, kind):
    other = max(folder(original).glob("codes-*" if kind != "codes" else "keys-*")).read_bytes()
    damages = [
        None,
        lambda data: b"",
        lambda data: data[:-1],
        lambda _: other,
        flipped(67 if kind == "tail" else 3),
        flipped(-2),
    ]
    for damage in damages:
        file = max(folder(copied(original, path)).glob(f"{kind}*"), key=lambda file: file.stat().st_size)
        file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
        assert found(hashdb.connect(path, read_only=True)) == indexed
        assert state(path) == "current"


@pytest.mark.parametrize("kind", ["keys", "codes", "columns", "removed", "function", "features", "tail"])
def test_a_file_with_its_middle_or_its_second_half_zeroed_changes_no_answer(original, indexed, path, kind):
    for end in (0.8, 1):
        file = max(folder(copied(original, path)).glob(f"{kind}*"), key=lambda file: file.stat().st_size)
        data = bytearray(file.read_bytes())
        spoiled = slice(len(data) // 2 if end == 1 else min(len(data) // 50, 64), int(len(data) * end))
        data[spoiled] = bytes(len(data[spoiled]))
        file.write_bytes(data)
        assert found(hashdb.connect(path, read_only=True)) == indexed
        assert not file.exists() or file.read_bytes() != data
        hashdb.connect(path).verify()


def test_a_fault_of_another_kind_is_not_taken_for_damage(indexed, path, monkeypatch):
    before = names(path)
    monkeypatch.setattr(Index, "locate", lambda *_: [][0])
    with pytest.raises(IndexError):
        found(hashdb.connect(path))
    assert names(path) == before


def test_damage_deep_in_the_columns_changes_no_answer(indexed, path):
    file = max(folder(path).glob("columns-*"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes().replace(indexed[0]["title"].encode(), b"x" * len(indexed[0]["title"])))
    assert in_a_process(path) == indexed
    assert not file.exists()


@pytest.mark.parametrize("kind", ["keys", "codes", "columns"])
def test_verify_reads_every_byte_and_removes_a_damaged_index(indexed, path, kind):
    file = max(folder(path).glob(f"{kind}-*"), key=lambda file: file.stat().st_size)
    file.write_bytes(flipped(file.stat().st_size // 3)(file.read_bytes()))
    with hashdb.connect(path, read_only=True) as store:
        with pytest.raises(hashdb.StoreError, match=r"store is sound, but its index .* checksums. It has been removed"):
            store.verify()
        assert found(store) == indexed
        store.verify()


def test_verify_finds_an_index_that_the_tables_were_edited_behind(indexed, path):
    with hashdb.connect(path) as store:
        store.sql("UPDATE hashdb_entries SET title = 'by hand' WHERE id = 7")
        with pytest.raises(hashdb.StoreError, match="its items are not the store's"):
            store.verify()


def test_an_index_that_is_behind_catches_up(original, indexed, path):
    hashdb.connect(path).delete(indexed[0]["id"])
    shutil.rmtree(folder(path))
    shutil.copytree(folder(original), folder(path))
    assert state(path) == "behind"
    assert in_a_process(path) == by_sql(path) != indexed
    assert set(folder(original).glob("codes-*")) == {folder(original) / f.name for f in folder(path).glob("codes-*")}


def test_the_index_of_a_backup_with_another_history_is_not_used(original, indexed, path, tmp_path):
    warm, backup = hashdb.connect(path, read_only=True), shutil.copy(original, tmp_path / "backup.duckdb")
    hashdb.connect(path).delete(indexed[0]["id"])
    hashdb.connect(backup).delete(indexed[1]["id"])
    assert found(warm) == by_sql(path)
    shutil.copy2(backup, path)
    assert state(path) == "out of date"
    assert found(warm) == in_a_process(path) == by_sql(backup)


@pytest.mark.parametrize("rows", [40, 1000])
def test_the_index_of_another_store_is_not_used_or_kept(indexed, path, tmp_path, rows):
    before = names(path) - {"manifest", "tail"}
    hashdb.connect(other := tmp_path / "other.duckdb", bits=64).ingest(titled(7, rows))
    other.replace(path)
    assert found(hashdb.connect(path, read_only=True)) == by_sql(path)
    assert not before & names(path)


def test_a_kill_at_any_step_of_updating_the_index_loses_nothing(original, path):
    """A child dies just before the nth call that changes the folder. The write has landed by then."""
    script = """import hashdb, os, sys
from hashdb.write import delete
left = int(sys.argv[2])
def hook(event, given):
    global left
    writes = event in ("os.rename", "os.remove") or (event == "open" and given[2] & os.O_CREAT)
    if writes and ".index" in str(given[0]) and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
hashdb.connect(sys.argv[1]).delete([*range(1000, 1100), *range(50_000, 50_300)])"""
    for step in range(100):
        found(hashdb.connect(copied(original, path)))  # so that the folder has seen the copy
        code = subprocess.run([sys.executable, "-c", script, path, str(step)]).returncode
        with hashdb.connect(path) as store:
            assert (store.info()["items"], found(store)) == (33_397, by_sql(path))
            assert not any(name.startswith("draft") for name in names(path))
            assert sum(name.startswith("codes") for name in names(path)) == 2
        if code == 0:
            break
    assert 4 < step < 99


@pytest.mark.parametrize("index", ["behind", "missing"])
def test_in_a_read_only_folder_the_index_is_made_in_memory(original, indexed, path, tmp_path, index):
    hashdb.connect(path).delete(indexed[0]["id"])
    shutil.rmtree(folder(path).parent)
    if index == "behind":
        shutil.copytree(folder(original), folder(path))
    # Root ignores permissions until it gives up the right to.
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        assert (in_a_process(path, *plain_user), state(path)) == (by_sql(path), index)
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def test_on_a_full_disk_the_index_is_made_in_memory_and_leaves_nothing(indexed, path):
    shutil.rmtree(folder(path))
    assert in_a_process(path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000,) * 2)) == indexed
    assert names(path) == set()


def test_a_write_lands_and_says_so_if_the_index_cannot_be_written(indexed, path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Folder, "write_tail", full)
    with hashdb.connect(path) as store:
        assert store.delete(indexed[0]["id"]) == 1
        assert "The write has landed, but the index" in caplog.text
        assert not (folder(path) / "tail").exists()
        assert found(store) == by_sql(path) != indexed


def test_a_merge_does_not_disturb_a_process_that_has_the_old_files_mapped(indexed, path):
    script = f"{SEARCH}answer()\nfor line in sys.stdin: answer()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:

        def asked():
            reader.stdin.write(b"\n")
            reader.stdin.flush()
            return json.loads(reader.stdout.readline())

        assert json.loads(reader.stdout.readline()) == indexed
        old = {name for name in names(path) if name.startswith("codes")}
        with hashdb.connect(path) as store:
            store.ingest(titled(100_000, 20_000), train="never")
        assert not old & names(path)
        assert "(deleted)" in Path(f"/proc/{reader.pid}/maps").read_text()
        assert asked() == by_sql(path) != indexed
        reader.stdin.close()


def test_while_another_process_makes_the_folder_a_cold_search_and_a_write_wait(indexed, path):
    warm = hashdb.connect(path, read_only=True, timeout=0)
    assert found(warm) == indexed
    (folder(path) / "manifest").unlink()
    with try_lock(folder(path)):
        assert found(warm) == indexed
        for call in (found, lambda store: store.delete(indexed[0]["id"])):
            with pytest.raises(hashdb.BusyError, match="updating its index"):
                call(hashdb.connect(path, timeout=0))
    assert found(hashdb.connect(path)) == by_sql(path) == indexed


def test_the_folder_is_as_private_as_the_store(indexed, path):
    owner = (12345, 12345) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    shutil.rmtree(folder(path).parent)
    os.chown(path, *owner)
    for mode, of_folders in ((0o640, 0o750), (0o600, 0o700)):
        path.chmod(mode)
        assert found(hashdb.connect(path, read_only=True)) == indexed
        for entry in (folder(path).parent, *folder(path).parent.rglob("*")):
            status = entry.stat()
            assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (
                *owner,
                of_folders if entry.is_dir() else mode,
            )


def test_collections_and_an_open_connection_use_the_folder_too(indexed, path):
    with duckdb.connect(path) as connection:
        with hashdb.connect(connection, collection="../Other") as other:
            other.ingest(titled(7, 1000))
            assert other.info()["index"]["state"] == "current"
        assert found(hashdb.connect(connection)) == indexed
    assert sorted(entry.name for entry in folder(path).parent.iterdir()) == ["%2E%2E%2Fother", "main"]


def test_an_encrypted_store_has_no_folder_and_no_backup_in_the_clear(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # so that a temporary file fails the call
    with duckdb.connect() as connection:
        with suppress(duckdb.CatalogException):  # later releases want this to write without OpenSSL
            connection.execute("SET force_mbedtls_unsafe = true")
        try:
            connection.execute(f"ATTACH '{path}' AS secret (ENCRYPTION_KEY 'key'); USE secret")
        except duckdb.Error:
            assert duckdb.__version__.startswith("1.4")
            pytest.skip("this DuckDB writes an encrypted file only with its httpfs extension")
        with hashdb.connect(connection) as store:
            assert store.ingest(titled(0, 5000), dry_run=True).rows == store.ingest(titled(0, 5000)).rows == 5000
            assert store.search(keywords="17")["id"].to_pylist() == [17]
            assert store.info()["index"]["state"] == "in memory"
            with pytest.raises(hashdb.StoreError, match="is encrypted"):
                store.backup(tmp_path / "backup.duckdb")
    assert list(tmp_path.iterdir()) == [path]
