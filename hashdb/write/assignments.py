"""`update(where=..., set=...)` as a source of changes. It is read under the write lock, and so is atomic."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, Option
from hashdb.io import frames, relations
from hashdb.io.source import READ_ROWS, ROLE, Source, normalize_name
from hashdb.storage import filters
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import quoted
from hashdb.write.state import StoreState

NAME = "set"


@dataclass(frozen=True)
class Assignments:
    which: Filter
    #: Column -> a SQL expression, or a value that is not a string.
    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.values, Mapping) and self.values and all(isinstance(n, str) for n in self.values)):
            raise InputError(Option("set"), f" must be a dict from columns to SQL expressions, not {self.values!r}.")
        if fixed := {"id", "round"} & set(map(normalize_name, self.values)):
            raise InputError(Option("set"), f" cannot change an item's {min(fixed)}.")

    @contextmanager
    def opened(self, state: StoreState) -> Iterator[Source]:
        stored = state.require_store()
        computed = {name: value for name, value in self.values.items() if isinstance(value, str)}
        held, labels = {*map(normalize_name, stored.metadata)}, state.context.remembered.label_column or "label"
        of_labels = {"labels", "label", normalize_name(labels)} - held
        new = [name for name in self.values if normalize_name(name) not in held | of_labels]
        # A column of that name would take the modality's place in every later chunk.
        if taken := [name for name in new if normalize_name(name) in map(normalize_name, stored.modalities)]:
            raise InputError(Option("set"), f" cannot change the modality {taken[0]!r}. Give update rows with ids.")
        notes = tuple(f"The store gains the column {name!r}." for name in new)

        def with_roles(batch: pa.RecordBatch) -> pa.RecordBatch:
            constants = {name: [value] * len(batch) for name, value in self.values.items() if name not in computed}
            table = frames.from_columns(NAME, dict(zip(batch.schema.names, batch.columns, strict=True)) | constants)
            fields = [field.with_metadata({ROLE: json.dumps({"role": role(field.name)})}) for field in table.schema]
            return table.cast(pa.schema(fields)).combine_chunks().to_batches()[0]

        def role(name: str) -> str:
            return "id" if name == "id" else "labels" if normalize_name(name) in of_labels else "metadata"

        with (
            state.reading(users_sql=True) as db,
            filters.selected(db, stored, self.which, {"id": "id", **computed}) as rows,
        ):
            batches = filter(len, relations.for_arrow(NAME, _widened(rows, stored.metadata)).arrow(READ_ROWS))
            yield Source(NAME, map(with_roles, batches), notes=notes)


def _widened(rows: duckdb.DuckDBPyRelation, held: Mapping[str, str]) -> duckdb.DuckDBPyRelation:
    """SQL gives 2.5 the narrowest type that holds it. A value from Python would be a DOUBLE, or a BIGINT."""
    wider = {"decimal": "DOUBLE", "integer": "BIGINT"}
    exact = {normalize_name(name) for name, kind in held.items() if "DECIMAL" in kind}
    columns = (
        f"{quoted(name)}::{relations.replaced(kind, {} if normalize_name(name) in exact else wider)} AS {quoted(name)}"
        if relations.leaves(kind) & wider.keys()
        else quoted(name)
        for name, kind in zip(rows.columns, rows.types, strict=True)
    )
    return rows.project(", ".join(columns))
