"""What an export holds besides the items' plain values."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import chunk

import hashdb


def test_times_are_written_as_spark_reads_them_and_come_back_as_they_were(tmp_path, caplog):
    def rows(first, nanoseconds):
        return chunk(
            first,
            rows=2,
            whole=pa.array([1000, None], pa.timestamp("ns")),
            fine=pa.array([1000, nanoseconds], pa.timestamp("ns")),
            nested=pa.array([[1000], []], pa.list_(pa.timestamp("ns"))),
            opens=pa.array([1, 2], pa.time64("us")),
            took=pa.array([1, 2], pa.duration("s")),
        )

    store, restored = (hashdb.connect(":memory:", method="cph", bits=16) for _ in range(2))
    store.ingest(rows(0, 2000))
    store.ingest(rows(2, 2001))
    for file in store.export(tmp_path / "export"):
        kinds = [str(column.logical_type) for column in pq.ParquetFile(file).schema]
        assert not [kind for kind in kinds if "nanoseconds" in kind or kind.startswith("Time(")]
        assert pq.read_schema(file).field("whole").type == pa.timestamp("us")
        assert pq.read_schema(file).field("fine").type == pa.string()
        restored.ingest(file)
    assert "fine, opens, took" in caplog.text
    assert restored.sql("FROM hashdb_items ORDER BY id") == store.sql("FROM hashdb_items ORDER BY id")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    store = hashdb.connect(":memory:", method="cph", bits=16, seed=5)
    store.ingest(own_names(0), id_column="sku", label_column="kind")
    return store.export(tmp_path_factory.mktemp("export"))[0]


def own_names(first):
    return chunk(first).rename_columns({"id": "sku", "label": "kind"})


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, ("cph", 16, 5)), ({"bits": 24}, ("cph", 24, 5)), ({"detail_bits": 8}, ("codebook", 128, 0))],
)
def test_a_new_store_takes_an_exports_settings_unless_others_are_given(exported, given, expected):
    store = hashdb.connect(":memory:", **given)
    store.ingest(exported)
    assert tuple(map(store.info().get, ("method", "bits", "seed"))) == expected
    assert store.ingest(own_names(100)).roles.items() >= {"sku": "id", "kind": "labels"}.items()


def test_an_existing_store_keeps_its_own_settings_and_columns(exported):
    store = hashdb.connect(":memory:", method="cph", bits=32)
    store.ingest(chunk(100))
    store.ingest(exported)
    assert (store.info()["bits"], store.info()["seed"]) == (32, 0)
    assert store.ingest(own_names(200)).roles["sku"] == "metadata"
