"""The names of columns, and the length of ids and labels."""

import pyarrow as pa
import pytest
from samples import chunk, saved

import hashdb


@pytest.fixture
def store():
    return hashdb.connect(":memory:", method="cph", bits=16)


def test_a_column_matches_whatever_the_case_of_letters_past_ascii(store):
    store.ingest(chunk(rows=2, Größe_Ä=[1, 2]))
    store.ingest(chunk(2, rows=2, größe_ä=[3.5, 4]))
    store.update({"id": [0], "gRÖße_ä": [9]})
    assert store.sql("FROM hashdb_items ORDER BY id")["Größe_Ä"].to_pylist() == [9, 2, 3.5, 4]


def test_parquet_field_ids_do_not_make_the_stores_own_column_a_modality(store, tmp_path):
    table = chunk(hashdb_code=[list(range(16))] * 40)
    fields = [field.with_metadata({"PARQUET:field_id": str(place)}) for place, field in enumerate(table.schema)]
    report = store.ingest(saved(table.cast(pa.schema(fields)), tmp_path / "c.parquet"))
    assert "hashdb_code" not in report.roles
