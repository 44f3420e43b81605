"""`add` and `train`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import CENTRES, bare, chunk, contents, matrix, saved

import hashdb
from hashdb.settings import METHODS
from hashdb.storage import versions


def row(number, **columns):
    return {"id": number, "label": "bee", "image": CENTRES[1] + number % 7 / 10} | columns


@pytest.fixture(params=[False, True], ids=["plain", "held"])
def store(request, path):
    with hashdb.connect(path, hold=request.param) as opened:
        opened.ingest(chunk())
        yield opened


def test_added_rows_share_a_round_and_are_found_at_once_by_every_reader(store, path):
    reader = hashdb.connect(path, read_only=True)
    for number in range(100, 105):
        report = store.add(row(number, year=number))
        assert (report.round, report.rows, report.ids, report.trained) == (2, 1, [number], False)
        for either in (store, reader):
            assert either.search("image", CENTRES[1], where="year >= 100 AND year < 200").num_rows == number - 99
    assert store.sql("SELECT round, rows FROM hashdb_rounds").to_pydict() == {"round": [1, 2], "rows": [40, 5]}
    assert store.info()["waiting"] == 5
    store.verify()


def test_add_neither_reads_nor_writes_the_learners_sums_and_leaves_no_file_behind(store, path, tmp_path, monkeypatch):
    before, load, read = bare(path, "FROM hashdb_state ORDER BY name"), versions.load_state, []
    monkeypatch.setattr(versions, "load_state", lambda *given: read.append(load(*given)) or read[-1])
    store.add([row(100), row(101, label="yak")])
    store.close()
    assert sum(array.nbytes for arrays in read for array in arrays.values()) < 1000
    assert bare(path, "FROM hashdb_state ORDER BY name") == before
    assert bare(path, "SELECT round FROM hashdb_functions") == [(1,)]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [path.name, f"{path.name}.index"]


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        ({"image": CENTRES[0]}, 1),
        ({"image": CENTRES[0].tolist(), "labels": ["ant", "bee"]}, 1),
        ({"image": CENTRES[0], "year": np.int64(3), "label": None}, 1),
        ({"image": CENTRES[:2]}, 2),
        ({"image": CENTRES[:1], "label": ["ant"]}, 1),
        ([{"image": CENTRES[0], "year": 1}, {"image": CENTRES[1].tolist(), "label": "bee"}], 2),
        (chunk(rows=3, id=None).to_pandas(), 3),
        ([], 0),
    ],
    ids=range(8),
)
def test_a_row_may_be_a_dict_and_gets_an_id_if_it_has_none(path, rows, count):
    with hashdb.connect(path, method="oh-els", hidden=0) as store:
        store.ingest(chunk())
        report = store.add(rows)
        assert (report.ids, store.info()["items"]) == (list(range(40, 40 + count)), 40 + count)
        assert bool(report.notes) == (count == 0)


def test_a_first_add_creates_the_store_and_later_ones_wait(path):
    with hashdb.connect(path, hold=True) as store:
        assert store.add(row(1)).round == 1
        store.add(chunk(100, rows=90))
        assert store.train().rows == 90
        assert store.search("image", CENTRES[2], columns="labels")["labels"].to_pylist() == [["cat"]] * 10
        store.verify()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(3), "already stored"),
        ([row(50), row(50)], "repeated"),
        (row(50, image=[1.0]), "12 were expected"),
        (row(50, year="x"), "'year'"),
    ],
)
def test_a_bad_row_is_refused_and_the_next_is_taken(store, bad, message):
    with pytest.raises(hashdb.InputError, match=message):
        store.add(bad)
    assert store.add(row(50)).ids == [50]
    assert store.add(row(3, year=1), on_conflict="replace").replaced == 1
    assert store.info()["items"] == 41
    store.verify()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("keep_features", [True, False])
def test_train_learns_each_waiting_row_once_and_changes_no_code(path, method, keep_features):
    with hashdb.connect(path, method=method, keep_features=keep_features) as store:
        store.ingest(chunk())
        assert store.add(chunk(100, rows=60, classes=5)).new_classes == ["dog", "eel"]
        store.ingest(chunk(200))
        store.add(chunk(300, rows=10))
        store.delete(300)
        codes = contents(path)["codes"]
        report = store.train()
        assert (report.round, report.rows, report.trained, store.info()["waiting"]) == (5, 69, True, 0)
        assert (store.train().round, store.add(row(400)).round) == (None, 6)
        store.verify()
    assert contents(path)["codes"][:-1] == codes
    assert len(contents(path)["features"]) == (150 if keep_features else 1)


def test_rows_added_one_by_one_get_the_codes_of_an_ingest_and_their_new_classes_are_found(path, tmp_path):
    later = chunk(100, rows=30, classes=5)
    with hashdb.connect(path, hold=True) as store, hashdb.connect(twin := tmp_path / "twin.duckdb") as other:
        store.ingest(chunk()), other.ingest(chunk())
        for one in later.to_pylist():
            store.add(one)
        other.ingest(later, train="never")
        store.train()
        for number, label in ((3, "dog"), (4, "eel")):
            assert store.search("image", CENTRES[number], k=6, columns="labels")["labels"].to_pylist() == [[label]] * 6
    assert contents(path)["codes"] == contents(twin)["codes"]


def test_threads_that_add_at_once_each_get_their_own_outcome(store):
    def add(number):
        try:
            report = store.add(row(3 if number == 130 else number, label="yak" if number == 150 else "bee"))
        except hashdb.InputError as error:
            return str(error)
        return report.ids, report.new_classes

    commits = len(store.sql("FROM hashdb_commits"))
    with ThreadPoolExecutor(16) as pool:
        outcomes = dict(zip(range(100, 228), pool.map(add, range(100, 228)), strict=True))
    assert "the id 3 is already stored" in outcomes.pop(130)
    assert outcomes == {number: ([number], ["yak"] * (number == 150)) for number in outcomes}
    assert store.info()["items"] == 40 + 127
    assert len(store.sql("FROM hashdb_commits")) - commits < 100
    store.verify()


def test_verify_finds_a_changed_code_among_added_rows(store):
    store.add([row(100), row(101)])
    store.sql("UPDATE hashdb_entries SET hashdb_word1 = xor(hashdb_word1, 1) WHERE id = 101")
    with pytest.raises(hashdb.StoreError, match="round 2: its codes"):
        store.verify()


def test_the_commands_add_train_set_and_delete(cli, tmp_path):
    cli("add", saved(chunk(), tmp_path / "first.parquet"), "--bits", 64)
    vector = matrix(chunk())[0].tolist()
    assert cli("add", f'{{"label": "yak", "year": 5, "image": {vector}}}').stdout == "Added 1 item (40).\n"
    assert cli("train").stdout.startswith("Round 3: 1 row from added rows")
    assert cli("update", "--where", "year < ?", "--parameters", 9, "--set", "year=year - 5").stdout.startswith(
        "Updated 1 "
    )
    assert cli("delete", "--where", "year = 0").stdout == "Deleted 1 item.\n"
    assert cli("compact").stdout.startswith("Compacted")
    assert cli("backup", "copy.duckdb").stdout == "Wrote and verified copy.duckdb.\n"
