"""The data promise: stores that released versions wrote keep opening, whole."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from samples import bare, chunk, contents, pairs

import hashdb
from hashdb.settings import METHODS
from hashdb.storage import migrate

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "answers", sorted(FIXTURES.glob("format-*/*.json")), ids=lambda path: f"{path.parent.name} {path.stem}"
)
def test_a_released_store_opens_answers_and_grows(path, answers):
    path.write_bytes(gzip.decompress(answers.with_suffix(".duckdb.gz").read_bytes()))
    expected = json.loads(answers.read_text())
    with hashdb.connect(path) as store:
        store.verify()
        assert json.loads(json.dumps(contents(path))) == expected["contents"]
        for search in expected["searches"]:
            hits = store.search(**search["options"])
            assert hits["id"].to_pylist() == search["ids"]
            assert hits["distance"].to_pylist() == pytest.approx(search["distances"])
        query = expected["searches"][0]["options"]["vectors"]
        assert bare(path, "FROM hashdb_search('image', ?)", query) == pairs(store.search("image", query))

        # The learner's saved state must still mean the same: new items of a class land beside its old ones.
        store.ingest(chunk(1000))
        neighbours = store.search(id=1001, k=5, where="id < 1000", columns="labels")
        assert neighbours["labels"].to_pylist() == [["bee"]] * 5
        store.verify()


def test_the_current_format_has_a_fixture_for_each_method():
    assert {path.stem for path in FIXTURES.glob(f"format-{len(migrate.scripts())}/*.json")} == set(METHODS)


def test_a_new_store_is_in_the_oldest_supported_duckdb_format(store, path):
    store.ingest(chunk())
    store.ingest(chunk(100))
    assert bare(path, "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL") == [("v1.4.0+",)]


@pytest.fixture
def later_release(store, tmp_path, monkeypatch):
    """Makes a store in today's format, then gives this release one more migration."""
    store.ingest(chunk())

    def add(script):
        (folder / f"{today + 1:04}_extra.sql").write_text(script)
        monkeypatch.setattr(migrate, "FOLDER", folder)

    today, folder = len(migrate.scripts()), shutil.copytree(migrate.FOLDER, tmp_path / "migrations")
    return add


EXTRA = "CREATE TABLE hashdb_extra AS SELECT count(*) AS n FROM hashdb_entries;"


@pytest.mark.parametrize("read_only", [False, True])
def test_an_older_store_is_migrated_once_on_opening(later_release, path, read_only):
    before = contents(path)
    later_release(EXTRA)
    for _ in range(2):
        assert hashdb.connect(path, read_only=read_only).info()["format"] == len(migrate.scripts())
    assert bare(path, "FROM hashdb_extra") == [(40,)]
    assert contents(path) == before


def test_a_migration_that_fails_half_way_leaves_the_old_format(later_release, path):
    before = contents(path), bare(path, "FROM hashdb_migrations")
    later_release(f"{EXTRA} DELETE FROM hashdb_entries; SELECT error('half way');")
    with pytest.raises(hashdb.StoreError, match=r"Upgrading .* failed.*half way"):
        hashdb.connect(path)
    assert (contents(path), bare(path, "FROM hashdb_migrations")) == before
    later_release(EXTRA)
    assert hashdb.connect(path).info()["items"] == 40


def test_a_newer_format_is_refused_by_name_and_untouched(store, path, cli):
    store.ingest(chunk())
    store.sql("INSERT INTO hashdb_migrations VALUES (99, '0099_future')")
    before = path.read_bytes()
    for call in (lambda: hashdb.connect(path), lambda: store.ingest(chunk(100)), lambda: store.delete(1), store.info):
        with pytest.raises(hashdb.StoreError, match=r"store\.duckdb is in format 99.*Upgrade hashdb"):
            call()
    assert "format 99" in cli("sql", "CREATE TABLE t (a INT)", ok=False).stderr
    assert path.read_bytes() == before
