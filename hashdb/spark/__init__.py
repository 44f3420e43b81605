"""Ingest, encode and search where the rows are. It needs the `spark` extra, on the driver and on every executor."""

from hashdb.errors import missing_extra

try:
    import pandas  # type: ignore[import-untyped, unused-ignore]  # noqa: F401 - Spark's Arrow functions need it
    import pyspark  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra("spark", "hashdb.spark", error) from error

from hashdb.spark.code_column import encode, search
from hashdb.spark.new_round import ingest

__all__ = ["encode", "ingest", "search"]
