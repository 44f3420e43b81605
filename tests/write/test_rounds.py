import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from samples import CENTRES, bare, chunk, contents, saved

import hashdb
from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.settings import METHODS
from hashdb.storage import catalog, versions
from hashdb.storage.transaction import Transaction


@pytest.mark.parametrize("method", METHODS)
def test_a_process_a_round_gives_the_same_store_and_old_codes_never_change(path, tmp_path, cli, method):
    files = [saved(chunk(100 * number, classes=3 + number), tmp_path / f"{number}.parquet") for number in range(3)]
    together, earlier = tmp_path / "together.duckdb", []
    with hashdb.connect(together, method=method, seed=5) as store:
        for file in files:
            store.ingest(file)
            now = [bare(together, f"FROM {view} ORDER BY round, 1") for view in ("hashdb_codes", "hashdb_functions")]
            assert all(new[: len(old)] == old for old, new in zip(earlier, now, strict=False))
            earlier = now
            cli("ingest", file, "--method", method, "--seed", 5)
    assert contents(path) == contents(together)


def bytes_written():
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes by /proc")
def test_saving_a_version_writes_no_more_for_all_the_versions_before_it(store, path):
    store.ingest(chunk())
    weights = np.random.default_rng(0).normal(size=(512, 1500))  # 3 MB, so that a few stand for hundreds of rounds
    version, written = {"image": HashFunction(FeatureMap(np.zeros(1500)), Layer(weights, np.zeros(512)))}, []
    with duckdb.connect(path) as connection:
        for number in range(2, 24):
            before = bytes_written()
            versions.Functions().save(Transaction(connection, path.stem, "main"), number, version, {})
            connection.execute("CHECKPOINT")
            written.append(bytes_written() - before)
    assert max(written[11:]) < 1.2 * max(written[:11])


def test_a_round_saves_no_hidden_weights_for_the_detail_bits_which_read_none(store, path):
    store.ingest(chunk())
    [(saved,)] = bare(path, "SELECT sum(len(weights)) FROM hashdb_weights WHERE layer = 'projection'")
    [(weights,)] = bare(path, "SELECT weights FROM hashdb_functions")
    assert np.shape(weights) == (128, 12 + 1024) and saved < 0.52 * np.size(weights)


def test_the_report_counts_rows_and_names_new_classes(store):
    store.ingest(chunk())
    report = store.ingest(chunk(100, rows=30, classes=5))
    assert (report.round, report.rows, report.new_classes, report.trained) == (2, 30, ["dog", "eel"], True)
    assert [row["score"] for row in store.rounds().to_pylist()] == [None, report.score]
    assert 0 < report.score <= 1


def test_train_never_writes_a_version_only_in_a_modalitys_first_round(path):
    with hashdb.connect(path) as store:
        assert store.ingest(chunk(), train="never").trained
        report = store.ingest(chunk(100, classes=4), train="never")
        assert not report.trained
        assert report.notes
        assert bare(path, "SELECT round FROM hashdb_functions") == [(1,)]


def test_settings_are_saved_and_a_different_value_names_both(path):
    hashdb.connect(path, method="cph", bits=32, alpha=2).ingest(chunk())
    assert hashdb.connect(path, alpha="2").info()["bits"] == 32
    for settings, message in (
        ({"bits": 64}, "bits=32, not 64"),
        ({"method": "oh-els"}, "cph, not oh-els"),
        ({"alpha": 3}, "2.0, not 3"),
    ):
        with pytest.raises(hashdb.InputError, match=message):
            hashdb.connect(path, **settings)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_at_the_last_step_of_a_round_leaves_no_trace(store, path, tmp_path, monkeypatch, failure):
    def fail(*arguments):
        raise failure

    def failing(table):
        with monkeypatch.context() as patch, pytest.raises(failure):
            patch.setattr(catalog, "add_round", fail)
            store.ingest(table, on_conflict="replace")

    failing(chunk())
    assert list(tmp_path.iterdir()) == []
    store.ingest(chunk())
    before = contents(path)
    failing(chunk(20, classes=6, colour=["red"] * 40))
    assert contents(path) == before

    store.ingest(chunk(100, classes=5))
    with hashdb.connect(tmp_path / "clean.duckdb") as clean:
        clean.ingest(chunk())
        clean.ingest(chunk(100, classes=5))
    assert contents(path) == contents(tmp_path / "clean.duckdb")


def test_a_store_lives_beside_the_users_own_tables(path):
    with duckdb.connect(path) as connection:
        connection.from_arrow(chunk()).create("products")
    with pytest.raises(hashdb.InputError, match="NaN"):
        hashdb.connect(path, bits=16).ingest(sql="SELECT id, list_append(image, 'nan'::FLOAT) AS image FROM products")
    assert bare(path, "SHOW TABLES") == [("products",)]
    with hashdb.connect(path, bits=32) as store:
        assert store.ingest(sql="FROM products WHERE id < 30").rows == 30
        found = store.sql(
            "SELECT DISTINCT label FROM hashdb_search('image', ?) JOIN products USING (id)", [CENTRES[1].tolist()]
        )
    assert found.to_pylist() == [{"label": "bee"}]


def test_an_open_connection_is_used_and_left_open(path):
    connection = duckdb.connect()
    connection.execute(f"ATTACH '{path}' AS shop; USE shop")
    connection.register("scratch", chunk())
    with hashdb.connect(connection) as store:
        store.ingest(sql="FROM scratch WHERE id < 20")
        assert len(store.search("image", CENTRES[0], k=99)) == 20
        hashdb.connect(connection).ingest(connection.sql("FROM scratch WHERE id >= 20"))
        assert len(store.search("image", CENTRES[0], k=99)) == 40
    assert connection.execute("SELECT count(*) FROM shop.hashdb_codes").fetchall() == [(40,)]
    with pytest.raises(hashdb.StoreError, match="closed"):
        store.info()


def test_a_path_works_while_the_application_has_the_file_open(store, path):
    store.ingest(chunk())
    with duckdb.connect(path) as connection:
        store.ingest(connection.sql("SELECT id + 100 AS id, vector AS image FROM hashdb_features"))
        assert len(store.search("image", CENTRES[0], k=99)) == 80


def test_only_ingest_creates_a_store(path, tmp_path):
    store = hashdb.connect(path)
    calls = [store.info, store.rounds, store.verify, lambda: store.sql("SELECT 1"), lambda: store.delete(1)]
    calls += [
        lambda: store.search("image", CENTRES[0]),
        lambda: store.update(chunk()),
        lambda: store.export(tmp_path / "out"),
    ]
    for call in [*calls, lambda: hashdb.connect(path, read_only=True)]:
        with pytest.raises(hashdb.StoreError, match="no store in"):
            call()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["notes.txt", "chunk.parquet", "folder"])
def test_a_file_that_is_no_database_is_left_alone(tmp_path, name):
    (tmp_path / "notes.txt").write_text("hello" * 1000)
    saved(chunk(), tmp_path / "chunk.parquet")
    (tmp_path / "folder").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(hashdb.StoreError, match=f"Cannot read .*{name}"):
        hashdb.connect(tmp_path / name).ingest(chunk())
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
