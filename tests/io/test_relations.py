"""DuckDB's own types, which reach a store through Arrow."""

import duckdb
import pytest

import hashdb

ROW = "SELECT 1 AS id, 'ant' AS label, range(8) AS image"


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as opened:
        yield opened


@pytest.mark.parametrize(
    "value",
    [
        "1::VARIANT",
        "'0101'::BIT",
        "1::BIGNUM",
        "'POINT(1 2)'::GEOMETRY",
        "'12:00:00+02'::TIMETZ",
        "340282366920938463463374607431768211455::UHUGEINT",
        "[170141183460469231731687303715884105727]",
        "{'a': [MAP {1: '01'::BIT}]}",
        "to_hours(1000000000)",
    ],
)
def test_a_value_that_arrow_would_change_is_refused_with_the_cure(connection, value):
    try:
        relation = connection.sql(query := f"{ROW}, {value} AS odd")
    except duckdb.CatalogException:
        pytest.skip("this DuckDB has no such type")
    store = hashdb.connect(connection, method="cph", bits=16)
    for source in ({"sql": query}, {"chunk": relation}):
        with pytest.raises(hashdb.InputError, match=r"column 'odd'.*\"odd\"::VARCHAR"):
            store.ingest(**source)


@pytest.mark.parametrize("lossless", [False, True])
def test_other_values_arrive_as_they_were(lossless):
    values = """5::HUGEINT AS sum, [7::UHUGEINT] AS sums, {'BIT': true, 'HUGEINT': 'x'} AS named, false AS sold,
        ['00000000-0000-0000-0000-000000000001'::UUID] AS keys, 'a'::ENUM('a', 'BIT') AS kind, '{}'::JSON AS json,
        INTERVAL 3 DAY + INTERVAL 9000 HOUR AS took, 1.5 AS price, NULL AS nothing"""
    with duckdb.connect(config={"arrow_lossless_conversion": lossless}) as connection:
        hashdb.connect(connection, method="cph", bits=16).ingest(sql=f"{ROW}, {values}")
        stored = connection.execute("SELECT COLUMNS(* EXCLUDE (id, round))::VARCHAR FROM hashdb_items").fetchall()
        assert stored == connection.execute(f"SELECT COLUMNS(*)::VARCHAR FROM (SELECT {values})").fetchall()


def test_an_arrow_table_with_a_type_that_only_duckdb_knows_is_refused(connection):
    table = connection.sql(f"{ROW}, [1::BIGNUM] AS odd").to_arrow_table()
    with pytest.raises(hashdb.InputError, match=r"column 'odd'.*cast it"):
        hashdb.connect(connection).ingest(table)
