"""Rows to stdout, as a table, JSON or CSV."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import pyarrow as pa

#: A table's cells are cut to this many characters. JSON and CSV are never cut.
CELL = 100
UNCUT = ("id", "value", "code")


def show(table: "pa.Table", form: str) -> None:
    from hashdb.arrays import to_python

    if table.num_columns:
        show_rows(table.column_names, list(zip(*map(to_python, table.columns), strict=True)), form)


def show_rows(names: Sequence[str], rows: Sequence[Sequence[Any]], form: str) -> None:
    if form == "json":
        # A join may return two columns of one name, and an object cannot.
        keys = [
            f"{name}_{names[:place].count(name)}" if name in names[:place] else name for place, name in enumerate(names)
        ]
        objects = (json.dumps(_plain(dict(zip(keys, row, strict=True))), ensure_ascii=False) for row in rows)
        click.echo("[" + ",\n ".join(objects) + "]")
    elif form == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([_csv_cell(value) for value in row] for row in (names, *rows))
        click.echo(text.getvalue(), nl=False, color=True)  # or click would strip escape codes from the data
    else:
        from tabulate import tabulate

        numeric = [all(isinstance(row[place], int | float | None) for row in rows) for place in range(len(names))]
        cells = [
            [_table_cell(value, name not in UNCUT) for name, value in zip(names, row, strict=True)] for row in rows
        ]
        sides = ["right" if number else "left" for number in numeric] if rows else None
        click.echo(tabulate(cells, [_table_cell(name) for name in names], disable_numparse=True, colalign=sides))


def show_record(record: dict[str, Any], form: str) -> None:
    """One row with many columns, which reads better downwards."""
    if form == "table":
        show_rows(["name", "value"], list(_flattened(record)), form)
    else:
        show_rows(list(record), [list(record.values())], form)


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _text(value)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, Decimal):
        is_exact = Decimal(repr(float(value))) == value  # or else a double would lose some of its digits
        return int(value) if value == value.to_integral_value() else float(value) if is_exact else format(value, "f")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _text(value: Any) -> str:
    value = repr(value) if value in (math.inf, -math.inf) else _plain(value)  # only JSON has to make those null
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets a leading apostrophe."""
    formula = isinstance(value, str) and re.match(r"[-=+@\t\r]", value) and not re.fullmatch(r"[-+]?[\d.]+", value)
    return "'" * bool(formula) + _text(value)


def _table_cell(value: Any, cut: bool = True) -> str:
    if isinstance(value, list) and all(isinstance(inner, str) for inner in value):
        value = ", ".join(value)
    text = f"{value:.6g}" if isinstance(value, float) and abs(value) < 1000 else _text(value)
    # Control characters are spelled out, so that stored text cannot drive the terminal.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    return text[: CELL - 3] + "..." if cut and len(text) > CELL else text
