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


@pytest.mark.parametrize("column", ["id", "label"])
def test_an_id_or_label_past_its_limit_is_refused_briefly(store, column):
    longest = "é" * 32_768
    with pytest.raises(hashdb.InputError, match=rf"'{column}', row 1 .*65,537 bytes.*65,536") as refusal:
        store.ingest(chunk(rows=2, **{column: [longest, longest + "x"]}))
    assert len(str(refusal.value)) < 300
    assert store.ingest(chunk(rows=2, **{column: [longest, "x"]})).rows == 2


def test_a_store_that_already_holds_longer_ones_keeps_working(store, tmp_path):
    long = "x" * 70_000
    store.ingest(chunk(rows=3, id=list("abc")))
    store.sql(f"""UPDATE hashdb_entries SET id = id || '{long}', labels = ['{long}'] WHERE labels = ['ant'];
                  UPDATE hashdb_classes SET label = '{long}' WHERE label = 'ant'""")
    assert len(store.search(id="a" + long)) == 2
    assert store.update({"id": ["a" + long], "year": [1066]}).updated == 1
    assert store.rebuild(tmp_path / "new.duckdb").rows == 3
    assert hashdb.connect(":memory:", method="cph").ingest(*store.export(tmp_path / "export")).rows == 3
    assert store.delete("a" + long) == 1


def test_stating_roles_as_the_server_does_is_no_way_past_the_limit(store):
    role = {"hashdb": '{"role": "id"}'}
    table = chunk(rows=1, id=None).append_column(pa.field("id", pa.string(), metadata=role), [["x" * 70_000]])
    with pytest.raises(hashdb.InputError, match="70,000 bytes"):
        store.ingest(table)
