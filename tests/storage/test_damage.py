"""Files that are damaged, mismatched or oddly named."""

import resource
import shutil

import duckdb
import numpy as np
import pytest
from samples import chunk

import hashdb

MARK = b"a run of bytes to find in the file"


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO hashdb_state VALUES ('more', $1)",
        "INSERT INTO hashdb_thumbnails VALUES (0, 'image', $1, NULL, NULL)",
        "UPDATE hashdb_entries SET note = decode($1) WHERE id = 0",
    ],
    ids=["state", "thumbnails", "metadata"],
)
def test_verify_finds_a_damaged_block(file, tmp_path, change):
    np.save(tmp_path / "value.npy", np.frombuffer(MARK * 20_000, np.uint8))
    hashdb.connect(file).update({"id": [0], "note": ["short"]})
    with duckdb.connect(file) as connection:
        connection.execute("SET force_compression = 'uncompressed'")
        connection.execute(change, [(tmp_path / "value.npy").read_bytes() if "state" in change else MARK * 20_000])
    shutil.rmtree(f"{file}.index")
    hashdb.connect(file).verify()
    content = bytearray(file.read_bytes())
    content[content.index(MARK, content.index(MARK) + 300_000)] ^= 1
    file.write_bytes(content)
    with pytest.raises(hashdb.StoreError, match=r"is damaged: hashdb_\w+ cannot be read"):
        hashdb.connect(file).verify()


@pytest.mark.parametrize("change", ["DROP TABLE hashdb_thumbnails", "UPDATE hashdb_state SET npy = 'x'"])
def test_verify_finds_what_the_next_ingest_would_miss(file, change):
    store = hashdb.connect(file)
    store.sql(change)
    with pytest.raises(hashdb.StoreError, match="is damaged"):
        store.verify()


def test_a_backup_restored_beside_a_crashs_wal_names_the_cure(made, file):
    for _ in range(3):
        hashdb.connect(file).sql("CREATE OR REPLACE TABLE t AS SELECT 1")
    with duckdb.connect(file) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; DROP TABLE t")
    shutil.copy(made, file)
    with pytest.raises(hashdb.StoreError, match=r"store\.duckdb\.wal .* move that \.wal away"):
        hashdb.connect(file)
    file.with_suffix(".duckdb.wal").unlink()
    hashdb.connect(file).verify()


def test_a_file_of_no_bytes_is_not_silently_taken_for_no_store(path, caplog):
    path.touch()
    with pytest.raises(hashdb.StoreError, match=r"0 bytes.*backup"):
        hashdb.connect(path, read_only=True)
    (wal := path.with_suffix(".duckdb.wal")).write_bytes(b"a round")
    with pytest.raises(hashdb.StoreError, match=r"0 bytes.*\.wal"):
        hashdb.connect(path).ingest(chunk())
    wal.unlink()
    assert hashdb.connect(path, method="cph", bits=16).ingest(chunk()).round == 1  # as after mkstemp
    assert "0 bytes" in caplog.text


def test_a_question_mark_may_be_in_the_files_name_but_not_in_its_folders(tmp_path):
    file = tmp_path / "what?.duckdb"
    store = hashdb.connect(file, method="cph", bits=16)
    store.ingest(chunk())
    assert len(store.search("image", np.ones(12), k=99)) == 40
    with duckdb.connect(file) as connection:  # its change stays in the log, which DuckDB names in its own way
        hashdb.connect(connection).delete(1)
        assert len(store.search("image", np.ones(12), k=99)) == 39
    (tmp_path / "why?").mkdir()
    with pytest.raises(hashdb.StoreError, match="Rename the folder"):
        hashdb.connect(tmp_path / "why?" / "store.duckdb").ingest(chunk())


@pytest.mark.parametrize("checkpoint_at", ["16MB", "1KB"])
def test_a_change_that_only_the_wal_has_room_for_lands_with_a_warning(file, monkeypatch, checkpoint_at):
    """DuckDB moves a large log into the file as it commits, and a small one as it closes."""

    def checkpointing(*arguments, **options):
        return connect(*arguments, **options).execute(f"SET wal_autocheckpoint = '{checkpoint_at}'")

    if checkpoint_at == "1KB" and duckdb.__version__.startswith("1."):
        pytest.skip("it skips the log, so the commit fails")
    store, connect, limits = hashdb.connect(file), duckdb.connect, resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(duckdb, "connect", checkpointing)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        report = store.update({"id": [1], "year": [1066]})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [note] = report.notes
    assert "store.duckdb.wal" in note
    assert "File too large" in note
    assert store.sql("SELECT year FROM hashdb_items WHERE id = 1")[0].to_pylist() == [1066]
    assert store.update({"id": [2], "year": [1067]}).notes == []
    assert not file.with_suffix(".duckdb.wal").exists()


def test_verify_finds_a_column_that_sql_has_dropped_and_a_write_mends_the_views(file):
    with duckdb.connect(file) as connection:
        connection.execute("ALTER TABLE hashdb_entries DROP year")
    store = hashdb.connect(file)
    with pytest.raises(hashdb.StoreError, match="views no longer fit"):
        store.verify()
    store.delete(1)
    store.verify()
    assert (
        store.sql("FROM hashdb_items").column_names
        == store.get(0).drop_columns("labels").column_names
        == ["id", "round"]
    )
