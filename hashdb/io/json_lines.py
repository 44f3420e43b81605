"""JSON Lines. DuckDB reads them, but its guesses at what a string means are not taken: "1-2-3" is no date."""

import glob
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa

from hashdb.io.delimited import KINDS
from hashdb.io.source import READ_ROWS, Verbatim, normalize_name

_GUESSED = re.compile(r"""(?<!")\b(DATE|UUID|TIME(STAMP)?(_\w+| WITH TIME ZONE)?)\b(?!")""")
#: A column of strings takes one of these types by the same rule as a CSV column.
_MOMENTS = {"date": "DATE", "moment": "TIMESTAMP", "zoned moment": "TIMESTAMPTZ"}


def read(path: Path, verbatim: Verbatim) -> Iterator[pa.RecordBatch]:
    if not path.stat().st_size:
        return
    as_written = {verbatim.id, *verbatim.text}
    with duckdb.connect() as connection:
        rows = partial(
            connection.read_json,
            glob.escape(str(path.resolve())),
            format="newline_delimited",
            records="true",
            hive_partitioning=False,
        )
        guess, types = rows(sample_size=-1, map_inference_threshold=-1), {}
        for name, kind in zip(guess.columns, map(str, guess.types), strict=True):
            types[name] = _GUESSED.sub("VARCHAR", kind)
            # Mixed types are read as JSON text, and so are left to the same rules as a CSV cell.
            if "JSON" in kind or (normalize_name(name) in verbatim.text and kind == "DOUBLE"):
                types[name] = "VARCHAR"
            elif (
                kind.startswith(("DATE", "TIMESTAMP"))
                and types[name] == "VARCHAR"
                and normalize_name(name) not in as_written
            ):
                types[name] = _moment(rows(columns={name: "VARCHAR"}))
        yield from rows(columns=types).arrow(READ_ROWS)


def _moment(strings: duckdb.DuckDBPyRelation) -> str:
    tests = ", ".join(f"bool_and(regexp_matches(#1, '{KINDS[kind][0]}'))" for kind in _MOMENTS)
    [holds] = strings.aggregate(tests).fetchall()
    return next((kind for kind, fits in zip(_MOMENTS.values(), holds, strict=True) if fits), "VARCHAR")
