"""The data promise: stores that released versions wrote keep opening, whole."""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from samples import bare, chunk, contents, pairs, read_only

import hashdb
from hashdb.settings import METHODS
from hashdb.storage import copies, entries, migrate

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
            hits = store.search(**{"rank": "hamming"} | search["options"])
            assert hits["id"].to_pylist() == search["ids"]
            assert hits["distance"].to_pylist() == pytest.approx(search["distances"], abs=1e-3)
        query = expected["searches"][0]["options"]["vectors"]
        assert bare(path, "FROM hashdb_search('image', ?)", query) == pairs(
            store.search("image", query, rank="hamming")
        )

        # The learner's saved state must still mean the same: new items of a class land beside its old ones.
        # Some fixtures give the bee of id 4 a wrong label.
        store.ingest(chunk(1000))
        neighbours = store.search(id=1001, k=5, where="id < 1000 AND id <> 4", columns="labels")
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
    assert bare(path, "SELECT name FROM hashdb_state WHERE name NOT LIKE 'rows.place.%' ORDER BY 1") == names


@pytest.mark.parametrize("number", range(1, len(migrate.scripts()) + 1))
def test_each_format_has_a_fixture_for_each_method(number):
    assert {path.stem for path in FIXTURES.glob(f"format-{number}/*.json")} == set(METHODS)


def test_a_new_store_is_in_the_oldest_supported_duckdb_format(file, store, path):
    store.ingest(chunk(100))
    assert bare(path, "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL") == [("v1.4.0+",)]


def unpacked(format, path, method="cph"):
    path.write_bytes(gzip.decompress((FIXTURES / f"format-{format}" / f"{method}.duckdb.gz").read_bytes()))
    return contents(path)


@pytest.fixture(params=[1, 2])
def format(request):
    return request.param


@pytest.fixture
def old(format, path, scratch):
    """What a real store of an earlier format at `path` holds."""
    return unpacked(format, path)


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder, of this process and of those that it starts."""
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def format_of(path):
    return bare(path, "SELECT max(format) FROM hashdb_migrations")[0][0]


def schema(path):
    """Each table's and view's columns, in no order, and the text of each macro."""
    columns = "SELECT table_name, column_name, data_type, is_nullable FROM duckdb_columns() WHERE NOT internal"
    macros = """SELECT function_name, regexp_replace(macro_definition, '[0-9a-f-]{36}', 'the uuid', 'g')
        FROM duckdb_functions() WHERE NOT internal"""
    return {*bare(path, columns), *bare(path, macros)}


@pytest.mark.parametrize(("method", "rank"), [("codebook", "blend"), ("cph", "hamming")])
def test_an_upgraded_store_gets_the_rank_that_a_new_one_would(format, path, method, rank):
    unpacked(format, path, method)
    assert hashdb.connect(path).info()["rank"] == hashdb.connect(path).add(chunk(1000, 1)).rank == rank


def test_an_upgraded_store_has_the_schema_of_a_new_one_and_the_same_contents(old, path, tmp_path):
    store = hashdb.connect(path)
    store.info()
    assert (store.upgrade(), store.upgrade()) == (True, False)
    info = store.info()
    assert (info["format"], list(info["metadata"])) == (3, ["year", "colour"])
    assert contents(path) == old
    hashdb.connect(new := tmp_path / "new.duckdb", bits=info["bits"]).ingest(chunk(colour=["red"] * 40))
    assert schema(path) == schema(new)
    assert bare(path, "FROM hashdb_migrations") == bare(new, "FROM hashdb_migrations")


@pytest.mark.parametrize(("format", "borrowed"), [(1, False), (2, True)])
def test_reading_an_old_store_changes_nothing_and_leaves_nothing(
    old, format, path, tmp_path_factory, scratch, borrowed
):
    before, out = path.read_bytes(), tmp_path_factory.mktemp("out")
    with duckdb.connect(path) if borrowed else nullcontext(path) as database, hashdb.connect(database) as store:
        assert (store.info()["format"], len(store.search(id=1, where="year > 0", columns="*", rerank=20))) == (
            format,
            10,
        )
        assert store.sql("SELECT count(*) FROM hashdb_items")[0].to_pylist() == [len(old["items"])]
        store.verify()
        assert sum(pq.read_metadata(file).num_rows for file in store.export(out / "rows")) == len(old["items"])
        assert store.rebuild(out / "new.duckdb").rows == len(old["items"])
        copy = store.backup(out / "copy.duckdb")
        assert list(scratch.iterdir()) == []
    assert (format_of(copy), contents(copy)) == (format, old)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_an_old_store_is_searched_by_one_who_may_not_write_it(old, path):
    path.chmod(0o444)
    with read_only(path.parent) as plain_user:
        command = [
            *plain_user,
            sys.executable,
            "-m",
            "hashdb.cli",
            "query",
            "--id",
            "1",
            "--format",
            "json",
            "--db",
            path,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    assert [(hit["id"], hit["distance"]) for hit in json.loads(result.stdout)] == bare(path, "FROM hashdb_similar(1)")


@pytest.mark.parametrize("borrowed", [False, True])
def test_the_copy_is_made_once_for_each_state_of_the_file_with_one_note(path, monkeypatch, caplog, borrowed):
    items, copied, copy = len(unpacked(2, path)["items"]), [], copies.copy_database
    monkeypatch.setattr(copies, "LARGE_BYTES", path.stat().st_size)
    monkeypatch.setattr(copies, "copy_database", lambda *given: copied.append(copy(*given)))
    store = hashdb.connect(duckdb.connect(path) if borrowed else path)
    assert copied == []
    assert (store.info()["items"], store.info()["items"], len(copied)) == (items, items, 1)
    with duckdb.connect(path) as earlier_hashdb:
        earlier_hashdb.execute("DELETE FROM hashdb_entries WHERE id = 1")
    assert (store.info()["items"], len(copied), caplog.text.count("hashdb upgrade")) == (items - 1, 2, 1)


def test_a_kill_while_the_copy_is_made_leaves_nothing(path, scratch):
    unpacked(1, path)
    script = """import hashdb, os, sys, tempfile
from hashdb.storage import interface
interface.install = lambda *_: (print(*os.listdir(tempfile.gettempdir()), flush=True), os.killpg(0, 9))
hashdb.connect(sys.argv[1]).info()"""
    # The output ends only once every process that the script started has.
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, start_new_session=True)
    assert (result.returncode, result.stdout[:7], list(scratch.iterdir())) == (-9, b"hashdb-", [])


def test_a_copy_that_cannot_be_made_names_the_cure(path):
    unpacked(2, path)
    store = hashdb.connect(duckdb.connect(path, config={"enable_external_access": False}))
    with pytest.raises(hashdb.StoreError, match=r"format 2.*hashdb upgrade"):
        store.info()
    assert (store.upgrade(), store.info()["format"]) == (True, 3)


def test_an_old_store_is_searched_by_cosine_and_by_the_blend(old, path):
    truth = "SELECT id, list_cosine_distance(vector::DOUBLE[], ?) FROM hashdb_features WHERE modality = 'image'"
    expected = sorted(bare(path, truth, query := [1.0] * 12), key=lambda pair: pair[1])
    with hashdb.connect(path) as store:
        assert dict(pairs(store.search("image", query, 5, rank="cosine"))) == pytest.approx(
            dict(expected[:5]), abs=1e-3
        )
        blended = dict(pairs(store.search("image", query, 1000, rank="blend")))
    added = [blended[item] - distance for item, distance in expected]
    assert min(added) > -1e-3 and max(added) > 0.1


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.delete(1),
        lambda store: store.add({"label": "ant", "image": [1.0] * 12}),
        lambda store: store.update({"id": [1], "label": ["fox"], "size": [3]}),
        lambda store: store.compact(),
    ],
    ids=["delete", "add", "update", "compact"],
)
def test_the_first_write_upgrades(old, path, write):
    with hashdb.connect(path, hold=True) as store:
        write(store)
        assert store.info()["format"] == 3
        store.verify()
    assert format_of(path) == 3


def test_a_write_that_is_refused_or_fails_leaves_the_old_format(old, format, path, monkeypatch):
    def failing(*_):
        raise OSError("the disk has gone")

    store = hashdb.connect(path)
    monkeypatch.setattr(entries, "delete", failing)
    for call in (lambda: store.delete(-5), lambda: store.delete(1), hashdb.connect(path, read_only=True).upgrade):
        with pytest.raises(hashdb.Error):
            call()
    assert (format_of(path), contents(path), store.info()["format"]) == (format, old, format)


def test_a_kill_in_the_middle_of_an_upgrade_leaves_the_old_format(path, cli):
    old, before = unpacked(1, path), schema(path)
    script = """import hashdb, os, sys
from hashdb.storage import interface
interface.install = lambda *_: os.kill(os.getpid(), 9)
hashdb.connect(sys.argv[1]).upgrade()"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert (schema(path), contents(path)) == (before, old)
    assert cli("upgrade").stdout == "Upgraded the store. Its index is current.\n"
    assert (format_of(path), contents(path)) == (3, old)


def test_a_later_migration_may_add_columns_anywhere_and_run_python(file, path, tmp_path, monkeypatch):
    folder = shutil.copytree(migrate.scripts()[0].parent, tmp_path / "later_migrations")
    tables = [name for (name,) in bare(path, "SELECT table_name FROM duckdb_tables()")]
    (folder / "0004_extra.sql").write_text("".join(f"ALTER TABLE ${{db}}.{name} ADD hashdb_x INT;" for name in tables))
    step = 'db.run(f"CREATE TABLE {db}.seen AS SELECT count(hashdb_word0) FROM {db}.hashdb_entries")'
    (folder / "0004_extra.py").write_text(f"def upgrade(db, settings, id_type): {step}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(migrate, "PACKAGE", folder.name)
    monkeypatch.setattr(migrate, "scripts", migrate.scripts.__wrapped__)
    for each, rows in ((path, 40), (tmp_path / "new.duckdb", 0)):
        with hashdb.connect(each, method="cph", bits=16) as later:
            later.ingest(chunk(100))
            later.update({"id": [100], "label": ["fox"]})
            later.verify()
            assert (later.info()["format"], list(later.info()["metadata"])) == (4, ["year"])
            assert later.search(id=101, columns="*").column_names[3:] == ["labels", "round", "year"]
        assert bare(each, "FROM seen") == [(rows,)]


def test_a_store_has_its_own_uuid_and_every_commit_its_own_token(file, store, path, tmp_path):
    copy = shutil.copy(path, tmp_path / "copy.duckdb")
    store.rebuild(new := tmp_path / "new.duckdb")
    for file in (path, copy):
        hashdb.connect(file).delete(1)
    ours, copied, other = (bare(file, "SELECT uuid FROM hashdb_store") for file in (path, copy, new))
    assert ours == copied != other
    ours, copied = (dict(bare(file, "SELECT change, token FROM hashdb_commits")) for file in (path, copy))
    assert [ours[change] == copied[change] for change in sorted(ours)] == [True, True, False]


def test_a_newer_format_is_refused_by_name_and_untouched(file, store, path, cli):
    store.sql("INSERT INTO hashdb_migrations VALUES (99, '0099_future')")
    before = path.read_bytes()
    for call in (lambda: hashdb.connect(path), lambda: store.ingest(chunk(100)), lambda: store.delete(1), store.info):
        with pytest.raises(hashdb.StoreError, match=r"store\.duckdb is in format 99.*Upgrade hashdb"):
            call()
    assert "format 99" in cli("sql", "CREATE TABLE t (a INT)", ok=False).stderr
    assert path.read_bytes() == before
