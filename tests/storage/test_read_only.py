"""`read_only=True` on a connection that could write."""

import duckdb
import pytest
from samples import chunk

import hashdb


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    rows = tmp_path_factory.mktemp("read_only") / "rows.csv"
    rows.write_text("a\n2\n")
    with duckdb.connect() as connection:
        hashdb.connect(connection, method="cph", bits=16).ingest(chunk())
        connection.execute("CREATE TABLE t AS SELECT 1 AS a; CREATE SEQUENCE s; CREATE TEMP TABLE mine AS FROM t")
        yield connection, rows


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize(
    "query",
    [
        "COPY t FROM '{rows}'",
        "EXPLAIN ANALYZE DELETE FROM t",
        "EXPLAIN (ANALYZE) CREATE OR REPLACE TABLE t AS SELECT 5",
        "WITH gone AS (DELETE FROM t RETURNING a) FROM gone",
        "SELECT nextval('s')",
    ],
)
def test_no_statement_writes(application, query, in_transaction):
    connection, rows = application
    store = hashdb.connect(connection, read_only=True)
    if in_transaction:
        connection.begin()
    try:
        with pytest.raises(hashdb.Error):
            store.sql(query.format(rows=rows))
        assert connection.execute("FROM t").fetchall() == [(1,)]
    finally:
        if in_transaction:
            connection.rollback()


def test_queries_see_the_applications_own_tables_and_leave_its_transaction_open(application, tmp_path):
    connection, _ = application
    store = hashdb.connect(connection, read_only=True)
    store.sql(f"COPY mine TO '{tmp_path}/out.csv'")
    assert (tmp_path / "out.csv").read_text() == "a\n1\n"
    connection.execute("BEGIN; INSERT INTO mine VALUES (7)")
    assert store.sql("SELECT max(a) FROM mine WHERE 'delete' <> ''")[0].to_pylist() == [7]
    connection.rollback()
