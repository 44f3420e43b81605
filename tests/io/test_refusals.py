"""Bad input is named, by file, column and row, and leaves the store's bytes as they were."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import WIDTH, chunk, matrix, saved

import hashdb
from hashdb import limits
from hashdb.io import source

ROWS = matrix(chunk(rows=8)).tolist()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "store.duckdb"
    hashdb.connect(path).ingest(chunk(big=[2**53 + 1] * 40))
    return path


@pytest.fixture
def refused(original, path, monkeypatch):
    monkeypatch.setattr(source, "READ_ROWS", 3)
    shutil.copytree(original.parent, path.parent, dirs_exist_ok=True)

    def check(given, message, **options):
        before = set(path.parent.iterdir())
        with pytest.raises(hashdb.InputError, match=message):
            hashdb.connect(path).ingest(given, **options)
        assert path.read_bytes() == original.read_bytes()
        assert set(path.parent.iterdir()) == before

    return check


def row_five(vector):
    return {"image": [*ROWS[:5], vector, *ROWS[6:]]}


def id_five(value, kind=None):
    return {"id": pa.array([*range(100, 105), value, 106, 107], kind)}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (row_five([1, np.nan, *ROWS[0][2:]]), r"'image', row 5 \(id 105.*value 1 of the vector is NaN"),
        (row_five([-np.inf] * WIDTH), "'image', row 5 .*-inf"),
        (row_five([None] * WIDTH), "'image', row 5 .*null"),
        (row_five([1e39] * WIDTH), r"'image', row 5 .*1e\+39, not a finite float32"),
        ({"image": [*ROWS[:4], ROWS[4][1:], [*ROWS[5], 0], *ROWS[6:]]}, "'image', row 4 .*11 values, where 12"),
        ({"image": [row[:3] for row in ROWS]}, "'image', row 0 .*3 values, where 12"),
        (row_five([]), "'image', row 5 .*0 values, where 12"),
        (row_five(None), "'image', row 5 .*no modality at all"),
        ({"image": None}, "no column holds a modality"),
        ({"image": [[row, row] for row in ROWS]}, "'image', row 0 .*expected a list of numbers"),
        ({"sound": [[0.0] * (limits.MAX_WIDTH + 1)] * 8}, "'sound', row 0 .*limit is 1 to 8192"),
        ({f"sound{name}": ROWS for name in "abcdefghijklmnop"}, "up to 16 modalities"),
        (id_five(101), "'id', row 5 .*101 is repeated in the chunk.*on_conflict"),
        (id_five(39), "'id', row 5 .*39 is already stored.*on_conflict"),
        (id_five(None), "'id', row 5 .*missing"),
        (id_five(2**63, pa.uint64()), "'id', row 5 .*9223372036854775808 is past the signed 64-bit range"),
        (id_five(0.5), "'id', row 5 .*not a whole number"),
        (id_five(2.0**60), "'id', row 5 .*too large for a float"),
        ({"id": list("abcdefgh")}, "'id', row 0 .*this store's ids are integers"),
        ({"labels": ["a"] * 8}, "both 'label' and 'labels'"),
        ({"label": [{"a": 1}] * 8}, "'label', row 0 .*a string, a number or a list"),
        ({"label": [["a"]] * 7 + [list(map(str, range(1001)))]}, "'label', row 7 .*limit is 1000"),
        ({"YEAR": [1] * 8}, "'year' and 'YEAR' have the same name"),
        ({"year": ["soon"] * 8}, "'year': it holds VARCHAR and the store holds BIGINT"),
        ({"seen": pa.array([1] * 8, pa.timestamp("ns", "UTC"))}, "'seen'.*would lose data"),
        ({"big": [0.5] * 8}, "'big'.*without loss"),
    ],
)
def test_a_bad_chunk_is_refused(refused, tmp_path, columns, message):
    refused(saved(chunk(100, rows=8, **columns), tmp_path / "bad.parquet"), f"bad.parquet.*{message}")


HEADER = ",".join(["id", *(f"image_{place}" for place in range(WIDTH))])
LINE = ",".join(["0.5"] * WIDTH)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"{HEADER}\n100,{LINE}\n101,oops,{LINE[4:]}", "row 1 .*value 0 of the vector is 'oops'"),
        ("a.csv", f"{HEADER}\n100,{LINE}\n101,,{LINE[4:]}", "row 1 .*value 0 of the vector is null"),
        ("a.csv", f"{HEADER}\n100,{LINE}\n101,{LINE[4:]}", "Expected 13 columns, got 12"),
        ("a.csv", f"{HEADER}\n100,{LINE}\n007,{LINE}", "row 1 .*'007', but this store's ids are integers"),
        ("a.csv", f"{HEADER.replace('_5', '_12')}\n100,{LINE}", "skip number 5"),
        ("a.csv", f"100,ant,{LINE}\n101,bee,{LINE}", "there is no header"),
        ("a.csv", f'id,image\n100,"[{LINE}]"\n101,"[1, ... 2{LINE[11:]}]"', r"row 1 .*'\.\.\.'"),
        ("a.csv", f"{HEADER}\n100,{LINE}\n".encode() + b"x" * (limits.MAX_LINE_BYTES + 1), "the limit"),
        ("a.jsonl", f'{{"id": 100, "image": [{LINE}]}}\n{{"id": 101, "ima', "cannot be read as JSON Lines"),
        ("a.jsonl", f'{{"id": 100, "image": [{LINE}]}}\n{{"id": 101, "image": ["x", {LINE[4:]}]}}', "row 1 .*x"),
        ("a.jsonl", f'{{"id": {2**64 + 1}, "image": [{LINE}]}}', "'id', row 0 .*store's ids are integers"),
        ("a.npz", "not a zip", "cannot be read as NumPy arrays"),
        ("a.feather", "not arrow", "cannot be read as Feather"),
        ("a.pkl", "", "must end in one of .parquet"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused(refused, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    refused(tmp_path / name, f"{name}.*{message}")


def test_a_truncated_missing_or_pickled_file_is_refused(refused, tmp_path):
    file = saved(chunk(100), tmp_path / "cut.parquet")
    file.write_bytes(file.read_bytes()[:-100])
    refused(file, "cut.parquet: cannot be read as Parquet")
    refused(tmp_path / "absent.parquet", "no file .*absent.parquet")
    np.savez(tmp_path / "pickled.npz", image=np.array([{}]))
    refused(tmp_path / "pickled.npz", "pickled.npz.*allow_pickle")


def test_bad_options_and_objects_are_refused(refused):
    refused(chunk(id=None), "no id column, so on_conflict=.skip", on_conflict="skip")
    refused(chunk(100), "no column 'sku'", id_column="sku")
    refused(chunk(100), "train must be one of", train="often")
    refused(chunk(100), "nothing to encode", encoder={"photo": "some/model"})
    refused(chunk(100, image=["a.png"] * 40), "ready-made, so it cannot take pictures")
    refused(chunk(100, label=[[2, 0]] * 40), "row 0 .*only 0 and 1", multi_hot=True)
    refused(chunk(100, rows=3, label=[[0], [1], [1, 0]]), "row 0 .*multi-hot row of 1 values", multi_hot=True)
    refused(pl.from_arrow(chunk(100, rows=1)).with_columns(o=pl.Series([object()])), "'o' holds Python objects")
    refused(pl.scan_parquet("absent.parquet"), "LazyFrame.*cannot be read")
    refused(pl.Series([1]), "Cannot read a Series")
    refused(chunk(100).to_pandas().assign(month=pd.Period("2020-12")), "'month'.*timestamps or strings")
    refused(chunk(100), "no column '0'", id_column=0)
    refused(np.ones((3, WIDTH)), "Cannot read a ndarray")
    refused({"id": [1, 2], "image": np.ones((3, WIDTH))}, "'id' has 2, 'image' has 3")
    refused({"id": [2**70], "image": np.ones((1, WIDTH))}, "column 'id'")
    refused(None, "one SELECT", sql="DROP VIEW hashdb_items")
    refused(None, "absent", sql="FROM absent")


def test_too_many_classes_are_refused_before_the_chunk_ends(store):
    def endless():
        for first in range(0, 10**9, 2000):
            assert first < 2 * limits.MAX_CLASSES
            yield from chunk(first, rows=2000, label=np.arange(first, first + 2000)).to_batches()

    with pytest.raises(hashdb.InputError, match="more than 20,000 classes"):
        store.ingest(pa.RecordBatchReader.from_batches(chunk(label=np.arange(40)).schema, endless()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "from 8 to 512, not 7"),
        ({"bits": 513}, "from 8 to 512"),
        ({"bits": 64.5}, "whole number"),
        ({"detail_bits": 200}, "from 0 to bits"),
        ({"method": "cph", "detail_bits": 8}, "no detail bits"),
        ({"method": "lsh"}, "no method 'lsh'"),
        ({"method": "cph", "gamma": 1}, "no setting 'gamma'.*alpha"),
        ({"method": "cph", "alpha": "lots"}, "finite number"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_setting_is_refused_on_connecting(path, settings, message):
    with pytest.raises(hashdb.InputError, match=message):
        hashdb.connect(path, **settings)
