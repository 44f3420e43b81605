"""The data promise: stores that released versions wrote keep opening, whole."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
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
            assert hits["distance"].to_pylist() == pytest.approx(search["distances"], abs=1e-3)
        query = expected["searches"][0]["options"]["vectors"]
        assert bare(path, "FROM hashdb_search('image', ?)", query) == pairs(store.search("image", query))

        # The learner's saved state must still mean the same: new items of a class land beside its old ones.
        store.ingest(chunk(1000))
        neighbours = store.search(id=1001, k=5, where="id < 1000", columns="labels")
        assert neighbours["labels"].to_pylist() == [["bee"]] * 5
        store.verify()


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-2/*.gz")), ids=lambda path: path.name)
def test_an_upgraded_learner_finds_every_array_of_its_state(path, fixture):
    path.write_bytes(gzip.decompress(fixture.read_bytes()))
    before = bare(path, "SELECT md5(npy) FROM hashdb_state ORDER BY 1")
    with hashdb.connect(path) as store:
        store.delete(1)
    names = bare(path, "SELECT name FROM hashdb_state ORDER BY 1")
    assert bare(path, "SELECT md5(npy) FROM hashdb_state ORDER BY 1") == before
    with hashdb.connect(path) as store:
        store.ingest(chunk(1000))
    assert bare(path, "SELECT name FROM hashdb_state ORDER BY 1") == names


def test_the_current_format_has_a_fixture_for_each_method():
    assert {path.stem for path in FIXTURES.glob(f"format-{len(migrate.scripts())}/*.json")} == set(METHODS)


def test_a_new_store_is_in_the_oldest_supported_duckdb_format(store, path):
    store.ingest(chunk())
    store.ingest(chunk(100))
    assert bare(path, "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL") == [("v1.4.0+",)]


@pytest.fixture(params=METHODS)
def old(request, path):
    """What a real format-1 store at `path` holds."""
    path.write_bytes(gzip.decompress((FIXTURES / "format-1" / f"{request.param}.duckdb.gz").read_bytes()))
    return contents(path)


def schema(path):
    """Each table's and view's columns, in no order, and the text of each macro."""
    columns = "SELECT table_name, column_name, data_type, is_nullable FROM duckdb_columns() WHERE NOT internal"
    macros = "SELECT function_name, macro_definition FROM duckdb_functions() WHERE NOT internal"
    return {*bare(path, columns), *bare(path, macros)}


def test_an_upgraded_store_has_the_schema_of_a_new_one_and_the_same_contents(old, path, tmp_path):
    info = hashdb.connect(path).info()
    assert (info["format"], list(info["metadata"])) == (3, ["year", "colour"])
    assert contents(path) == old
    hashdb.connect(new := tmp_path / "new.duckdb", bits=info["bits"]).ingest(chunk(colour=["red"] * 40))
    assert schema(path) == schema(new)
    assert bare(path, "FROM hashdb_migrations") == bare(new, "FROM hashdb_migrations")


def test_a_read_only_open_does_not_upgrade(old, path):
    before = path.read_bytes()
    with hashdb.connect(path, read_only=True) as store:
        assert (store.info()["format"], len(store.search(id=1, where="year > 0", columns="*", rerank=20))) == (1, 10)
        store.verify()
    assert path.read_bytes() == before


@pytest.mark.parametrize("read_only", [True, False])
def test_a_format_1_store_is_searched_by_cosine_and_by_the_blend(old, path, read_only):
    truth = "SELECT id, list_cosine_distance(vector::DOUBLE[], ?) FROM hashdb_features WHERE modality = 'image'"
    expected = sorted(bare(path, truth, query := [1.0] * 12), key=lambda pair: pair[1])
    with hashdb.connect(path, read_only=read_only) as store:
        assert dict(pairs(store.search("image", query, 5, rank="cosine"))) == pytest.approx(
            dict(expected[:5]), abs=1e-3
        )
        blended = dict(pairs(store.search("image", query, 1000, rank="blend")))
    added = [blended[item] - distance for item, distance in expected]
    assert min(added) > -1e-3 and max(added) > 0.1


def test_a_store_that_was_busy_on_opening_is_upgraded_by_its_first_write(old, path):
    with duckdb.connect(path, read_only=True):
        store = hashdb.connect(path)
    assert store.info()["format"] == 1
    store.delete(1)
    assert (store.info()["format"], store.info()["items"]) == (3, len(old["items"]) - 1)
    store.verify()


def test_a_kill_in_the_middle_of_an_upgrade_leaves_the_old_format(old, path):
    before = schema(path)
    script = """import hashdb, os, sys
from hashdb.storage import interface
interface.install = lambda *_: os.kill(os.getpid(), 9)
hashdb.connect(sys.argv[1])"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert (schema(path), contents(path)) == (before, old)
    assert hashdb.connect(path).info()["format"] == 3
    assert contents(path) == old


def test_a_later_migration_may_add_columns_anywhere_and_run_python(store, path, tmp_path, monkeypatch):
    store.ingest(chunk())
    folder = shutil.copytree(migrate.scripts()[0].parent, tmp_path / "later_migrations")
    tables = [name for (name,) in bare(path, "SELECT table_name FROM duckdb_tables()")]
    (folder / "0004_extra.sql").write_text("".join(f"ALTER TABLE ${{db}}.{name} ADD hashdb_x INT;" for name in tables))
    step = 'db.run(f"CREATE TABLE {db}.seen AS SELECT count(hashdb_word1) FROM {db}.hashdb_entries")'
    (folder / "0004_extra.py").write_text(f"def upgrade(db, settings, id_type): {step}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(migrate, "PACKAGE", folder.name)
    for file, rows in ((path, 40), (tmp_path / "new.duckdb", 0)):
        with hashdb.connect(file) as later:
            later.ingest(chunk(100))
            later.update({"id": [100], "label": ["fox"]})
            later.verify()
            assert (later.info()["format"], list(later.info()["metadata"])) == (4, ["year"])
            assert later.search(id=101, columns="*").column_names[3:] == ["labels", "round", "year"]
        assert bare(file, "FROM seen") == [(rows,)]


def test_a_store_has_its_own_uuid_and_every_commit_its_own_token(store, path, tmp_path):
    store.ingest(chunk())
    copy = shutil.copy(path, tmp_path / "copy.duckdb")
    store.rebuild(new := tmp_path / "new.duckdb")
    for file in (path, copy):
        hashdb.connect(file).delete(1)
    ours, copied, other = (bare(file, "SELECT uuid FROM hashdb_store") for file in (path, copy, new))
    assert ours == copied != other
    ours, copied = (dict(bare(file, "SELECT change, token FROM hashdb_commits")) for file in (path, copy))
    assert [ours[change] == copied[change] for change in sorted(ours)] == [True, True, False]


def test_a_newer_format_is_refused_by_name_and_untouched(store, path, cli):
    store.ingest(chunk())
    store.sql("INSERT INTO hashdb_migrations VALUES (99, '0099_future')")
    before = path.read_bytes()
    for call in (lambda: hashdb.connect(path), lambda: store.ingest(chunk(100)), lambda: store.delete(1), store.info):
        with pytest.raises(hashdb.StoreError, match=r"store\.duckdb is in format 99.*Upgrade hashdb"):
            call()
    assert "format 99" in cli("sql", "CREATE TABLE t (a INT)", ok=False).stderr
    assert path.read_bytes() == before
