"""A file ingested with train="never" and no kept features is coded as it is read. The store must not show it."""

import json

import numpy as np
import pyarrow as pa
import pytest
from samples import CLASSES, bare, chunk, contents, saved

import hashdb
from hashdb.io.batches import BATCH_ROWS
from hashdb.settings import METHODS
from hashdb.write.change import LocalExecutor

ROWS = BATCH_ROWS + 500


def labelled(table, several):
    names = table["label"].to_pylist()
    return table.set_column(1, "label", pa.array([name and [name, "bee"] for name in names])) if several else table


def bulk(last_label="ant", **columns):
    labels = [None if row % 5 == 0 else CLASSES[row % 3] for row in range(ROWS - 1)]
    return chunk(1000, ROWS, label=[*labels, last_label], **columns)


def loaded(path, first, given, method):
    with hashdb.connect(path, method=method, keep_features=False) as store:
        store.ingest(first)
        report = store.ingest(given, train="never")
        store.verify()
    state = bare(path, "FROM hashdb_state ORDER BY name")
    return contents(path), state, report.score, report.notes


@pytest.mark.parametrize(("method", "several"), [*((method, False) for method in METHODS), ("codebook", True)])
def test_one_pass_gives_the_usual_store(tmp_path, monkeypatch, method, several):
    first, rows = labelled(chunk(rows=300), several), labelled(bulk(), several)
    usual = loaded(tmp_path / "usual.duckdb", first, rows, method)

    encode, spooled = LocalExecutor.encode, []
    monkeypatch.setattr(
        LocalExecutor, "encode", lambda this, coder: spooled.append(this.spool.rows) or encode(this, coder)
    )
    assert loaded(tmp_path / "once.duckdb", first, saved(rows, tmp_path / "bulk.parquet"), method) == usual
    assert spooled == [len(first)]


@pytest.mark.parametrize("late", ["class", "modality"])
def test_something_new_in_the_last_row_is_not_missed(tmp_path, late):
    text = pa.array([*[None] * (ROWS - 1), [1.0, 2.0]], pa.list_(pa.float32()))
    rows = bulk("fox") if late == "class" else bulk(text=text)
    file = saved(rows, tmp_path / "bulk.parquet")
    stores = [loaded(tmp_path / f"{n}.duckdb", chunk(), given, "codebook") for n, given in enumerate([rows, file])]
    assert stores[0] == stores[1]
    assert stores[1][0]["rounds"][1] == ((2, ROWS, 1, False) if late == "class" else (2, ROWS, 0, True))


@pytest.mark.parametrize(("fault", "message"), [("id", "already stored"), ("image", "NaN")])
def test_a_bad_last_row_leaves_the_store_as_it_was(path, tmp_path, fault, message):
    rows = bulk().to_pylist()
    rows[-1][fault] = 0 if fault == "id" else [np.nan] * len(rows[0]["image"])
    with hashdb.connect(path, keep_features=False) as store:
        store.ingest(chunk())
        before = contents(path)
        with pytest.raises(hashdb.InputError, match=f"row {ROWS - 1}.*{message}"):
            store.ingest(saved(pa.Table.from_pylist(rows), tmp_path / "bulk.parquet"), train="never")
    assert contents(path) == before


def test_the_thumbnails_of_an_export_are_kept(path, tmp_path):
    def exported(first_id):
        role = {"hashdb": json.dumps({"role": "thumbnail", "modality": "image"})}
        column = pa.field("hashdb_thumbnail_image", pa.binary(), metadata=role)
        rows = chunk(first_id).append_column(column, [[b"jpeg %d" % (first_id + row) for row in range(40)]])
        return saved(rows, tmp_path / f"{first_id}.parquet")

    with hashdb.connect(path, keep_features=False) as store:
        store.ingest(exported(0))
        store.ingest(exported(40), train="never")
    assert bare(path, "SELECT jpeg FROM hashdb_thumbnails ORDER BY arrival") == [(b"jpeg %d" % n,) for n in range(80)]
