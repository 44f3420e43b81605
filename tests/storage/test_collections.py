"""Several stores in one file. Each test has a store in `main`, where any name left unqualified would land."""

import json
import shutil

import duckdb
import pytest
from click.testing import CliRunner
from hashdb.cli import main
from samples import CENTRES, bare, chunk, contents, pairs, saved

import hashdb

QUERY = CENTRES[0].tolist()
LETTERS = {"rows": 6, "id": list("abcdef"), "year": None, "colour": ["red", "tan"] * 3}


@pytest.fixture(autouse=True)
def main_is_left_alone(file, store, path):
    before = contents(path), bare(path, "FROM hashdb_store")
    yield
    store.verify()
    assert (contents(path), bare(path, "FROM hashdb_store")) == before


def live_through(store, folder):
    """Every kind of call, and what it answered."""
    store.ingest(chunk(**LETTERS))
    store.ingest(chunk(7, rows=2, id=["a", "g"], classes=2, year=None, size=[1, 2]), on_conflict="replace")
    store.update({"id": ["b", "c"], "label": ["fox", "cat"], "size": [0.5, 3]})
    store.delete("d")
    store.verify()
    return [
        store.search("image", QUERY, columns="*", rerank=20),
        store.search(id="a", where="id IN (SELECT id FROM hashdb_labels WHERE label <> 'fox')"),
        store.sql("FROM hashdb_items ORDER BY id"),
        store.sql("FROM hashdb_search('image', ?)", [QUERY]),
        store.rounds()["rows"],
        store.thumbnails("a"),
        [store.info()[name] for name in ("items", "classes", "bits", "metadata")],
        [file.name for file in store.export(folder)],
    ]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return live_through(hashdb.connect(folder / "alone.duckdb", bits=64), folder / "export")


@pytest.mark.parametrize("name", ['it\'s a "$b".c', "store"])
def test_a_collection_answers_as_a_store_in_a_file_of_its_own_does(alone, path, tmp_path, name):
    assert live_through(hashdb.connect(path, collection=name, bits=64), tmp_path / "b") == alone
    assert hashdb.connect(path).info()["collections"] == sorted(["main", name])


def test_stock_sql_reaches_a_collections_macros_under_any_file_name(path, tmp_path):
    with hashdb.connect(path, collection="tickets") as tickets:
        tickets.ingest(chunk(**LETTERS))
        expected = pairs(tickets.search("image", QUERY, rank="hamming"))
    search, renamed = f"hashdb_search('image', {QUERY})", shutil.copy(path, tmp_path / "renamed.duckdb")
    assert bare(renamed, f"USE tickets; FROM {search}") == bare(renamed, f"FROM tickets.{search}") == expected
    assert bare(renamed, f"USE tickets; FROM main.{search}") == pairs(hashdb.connect(path).search("image", QUERY))
    with duckdb.connect() as connection:
        connection.execute(f"ATTACH '{renamed}' AS other (READ_ONLY); USE other.tickets")
        assert connection.execute(f"FROM {search}").fetchall() == expected


def test_an_open_connections_current_schema_is_its_default_collection(path):
    with duckdb.connect(path) as connection:
        connection.execute("CREATE SCHEMA other; USE other")
        assert hashdb.connect(connection).ingest(chunk(**LETTERS)).round == 1
    assert bare(path, "SELECT count(*) FROM other.hashdb_items") == [(6,)]


def test_a_named_collection_leaves_an_open_connection_where_it_was(path):
    with duckdb.connect(path) as connection:
        copies = hashdb.connect(connection, collection="copies")
        copies.ingest(sql="SELECT id, vector AS image FROM hashdb_features WHERE id < 5")
        assert len(copies.sql("FROM hashdb_items")) == 5
        assert len(connection.execute("FROM hashdb_items").fetchall()) == 40


def test_a_missing_collection_is_named_beside_those_that_exist(path):
    absent = hashdb.connect(path, collection="tikets")
    for call in (
        absent.info,
        lambda: absent.sql("FROM hashdb_items"),
        lambda: absent.search(id=1),
        lambda: absent.delete(1),
    ):
        with pytest.raises(hashdb.StoreError, match=r"no store in the collection 'tikets'.*It has main"):
            call()


def test_a_name_that_no_schema_can_have_is_refused(path):
    for name in ("", " ", "a\0b", "information_schema", 3):
        with pytest.raises(hashdb.InputError, match="collection must be"):
            hashdb.connect(path, collection=name)


def test_info_lists_the_collections_of_a_file_with_nothing_in_main(tmp_path):
    file = tmp_path / "two.duckdb"

    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "--db", str(file)])
        assert result.exit_code == 0, result.output
        return result.stdout

    for name in ("tickets", "Photos"):
        run("ingest", saved(chunk(), tmp_path / "c.parquet"), "--collection", name)
    assert json.loads(run("info", "--format", "json"))[0]["collections"] == ["Photos", "tickets"]
    run("rebuild", tmp_path / "new.duckdb", "--collection", "photos")
    assert hashdb.connect(tmp_path / "new.duckdb", collection="PHOTOS").info()["items"] == 40
