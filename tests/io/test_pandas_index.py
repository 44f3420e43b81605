"""pandas saves evenly spaced ids as a range in the schema, which stays as it was when Arrow moves the rows."""

import pandas as pd
import pyarrow as pa
import pytest
from samples import chunk, saved

import hashdb


@pytest.fixture
def frame():
    return chunk(id=None).to_pandas().set_axis(pd.RangeIndex(100, 140, name="id"))


def test_an_arrow_tables_range_is_refused_and_the_cure_works(frame):
    store = hashdb.connect(":memory:", method="cph", bits=16)
    table = pa.Table.from_pandas(frame).sort_by("year")
    for given in (table, table.to_reader(), table.to_batches()[0]):
        with pytest.raises(hashdb.InputError, match="preserve_index=True"):
            store.ingest(given)
    store.ingest(pa.Table.from_pandas(frame, preserve_index=True).sort_by("year"))
    assert {row["id"]: row["year"] for row in store.sql("FROM hashdb_items").to_pylist()} == dict(frame["year"])


def test_a_files_range_is_taken_with_a_note(frame, tmp_path):
    file = saved(pa.Table.from_pandas(frame), tmp_path / "c.parquet")
    [note] = hashdb.connect(":memory:", method="cph", bits=16).ingest(file).notes
    assert "'id'" in note
    assert "sorted" in note
