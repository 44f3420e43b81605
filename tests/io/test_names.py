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
