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
