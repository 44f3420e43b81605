"""A source's rows, checked and put in the one form the rest of hashdb reads.

A batch has `id`, `labels` and the metadata, and for each modality a column named by a prefix below.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, Message, Option
from hashdb.io import column_values, relations, types
from hashdb.io.hints import ColumnOptions, Context
from hashdb.io.roles import Schema, infer_schema
from hashdb.io.source import Source, first_few, is_index, normalize_name, rebatched
from hashdb.io.types import BadCell, blank_as_null, is_list, mostly, plain
from hashdb.limits import MAX_NAME_BYTES
from hashdb.schema import ABSENT, INT64, as_integer

VECTOR, CONTENT, THUMBNAIL = "hashdb_vector:", "hashdb_content:", "hashdb_thumbnail:"
#: Beside a thumbnail: the `path` of its picture's file, if it came from one, and a `fingerprint` of the bytes.
ORIGINAL = "hashdb_original:"
#: The rows of a batch that a learner sees.
BATCH_ROWS = 8192


def prefixed(schema: pa.Schema, prefix: str) -> dict[str, str]:
    """Modality -> its column."""
    return {name.removeprefix(prefix): name for name in schema.names if name.startswith(prefix)}


def metadata_names(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name not in ("id", "labels") and not name.startswith("hashdb_")]


@dataclass
class Checker:
    """Turns a source's batches into checked ones. It can be pickled, to run where the rows are."""

    name: str
    schema: Schema
    context: Context
    untyped: bool = False
    #: False for a file of changes, whose rows need no vector.
    whole_items: bool = True
    #: Of every modality seen so far.
    widths: dict[str, int] = field(default_factory=dict)

    def __call__(self, batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
        schema, given = self.schema, plain_batch(self.name, batch)
        columns = {"id": self._ids(given, first_row)}
        with self.locating(schema.labels, first_row, columns["id"]):
            columns["labels"] = column_values.read_labels(_label_cells(given, schema, self.untyped), schema.multi_hot)
        if not schema.exported:  # what a store already holds must go on being accepted, however long it is
            if self.whole_items and schema.id:
                with self.locating([schema.id], first_row):
                    _refuse_long("id", columns["id"])
            with self.locating(schema.labels, first_row):
                _refuse_long("label", columns["labels"])
        columns |= {name: given[column] for name, column in schema.metadata.items()}
        if ABSENT in given.schema.names and not self.whole_items:
            columns[ABSENT] = _absent(given, schema)
        modalities = {CONTENT + name: blank_as_null(given[column]) for name, (column, _) in schema.contents.items()}
        for name, names in schema.vectors.items():
            with self.locating(names, first_row, columns["id"]):
                lists = column_values.as_lists([given[column] for column in names])
                known = self.context.modalities.get(name)
                width = known.width if known else self.widths.get(name, column_values.usual_width(lists))
                modalities[VECTOR + name] = column_values.read_vectors(lists, width)
                self.widths |= {name: width} if width else {}
        empty = np.all([column.is_null().to_numpy(zero_copy_only=False) for column in modalities.values()], axis=0)
        if self.whole_items and empty.any():
            with self.locating([*schema.vectors, *schema.contents], first_row, columns["id"]):
                raise BadCell(int(empty.argmax()), "the row has no modality at all. It needs at least one vector")
        return pa.record_batch(columns | modalities | {name: given[own] for name, own in schema.pictures.items()})

    def _ids(self, batch: pa.RecordBatch, first_row: int) -> pa.Array:
        stored = self.context.id_type
        if self.schema.id is None:
            start = self.context.next_id + first_row
            if start + len(batch) - 1 not in INT64:
                raise InputError(
                    f"{self.name} has no ids, and none are left above the store's largest. Add an id column."
                )
            return pa.array(start + np.arange(len(batch)))
        with self.locating([self.schema.id], first_row):
            found = column_values.read_ids(batch[self.schema.id])
            if stored is None or found.type == stored:
                return found
            if self.untyped:
                return found.cast(stored) if stored == pa.string() else column_values.ids_from_text(found)
            row = next((row for row, text in enumerate(found.to_pylist()) if as_integer(str(text)) is None), 0)
            kind = "strings" if stored == pa.string() else "integers"
            raise BadCell(row, f"the id is {found[row].as_py()!r}, but this store's ids are {kind}")

    @contextmanager
    def locating(self, columns: list[str], first_row: int, known_ids: pa.Array | None = None) -> Iterator[None]:
        column = repr(columns[0]) + (f" to {columns[-1]!r}" if len(columns) > 1 else "") if columns else ""
        try:
            yield
        except BadCell as bad:
            which = f"id {known_ids[bad.row].as_py()!r}; " if known_ids is not None and self.schema.id else ""
            raise InputError(
                f"{self.name}, column {column}, row {first_row + bad.row} ({which}rows count from 0): {bad}."
            ) from None
        except pa.ArrowException as error:
            raise InputError(f"{self.name}, column {column}: {error}") from error


def checker_for(
    source: Source, first: pa.RecordBatch, asked: ColumnOptions, context: Context, whole_items: bool = True
) -> Checker:
    """Gives the columns their roles, judging by the first batch, and refuses a chunk whose roles cannot work."""
    name, first = source.name, plain_batch(source.name, first)
    schema = infer_schema(name, first, source.untyped, asked, context)
    for modality in [] if whole_items else list(schema.contents.keys() - asked.modalities.keys()):
        if not (modality in context.modalities and context.modalities[modality].encoder):
            del schema.contents[modality]  # a new column of words is metadata, as it would be beside vectors
    if not schema.multi_hot and column_values.looks_multi_hot(_label_cells(first, schema, source.untyped)):
        raise InputError(
            f"{name}, column {schema.labels[0]!r}: the labels look like a 0/1 matrix. Pass ",
            Option("multi_hot", True),
            " if they are; if 0 and 1 are the names of classes, save them as strings.",
        )
    if whole_items and not schema.vectors and not schema.contents:
        raise InputError(
            f"{name}: no column holds a modality. Expected a list of 8 or more numbers, a run such as image_0 ... "
            "image_511, or a choice by ",
            Option("modality", {"NAME": "COLUMN"}),
            ", where COLUMN may also be several, as in a,b,c or a...z. "
            f"The columns are {first_few(types.dotted_names(first.schema))}.",
        )
    if schema.id is None and (not whole_items or context.remembered.id_column or context.id_type == pa.string()):
        raise InputError(
            f"{name}: there is no column {context.remembered.id_column or 'id'!r}. Name the ids with ",
            Option("id_column"),
            ".",
        )
    if source.untyped:
        ids_too = [schema.id] if schema.id and context.id_type is None else []
        new = [
            column for column in schema.metadata.values() if normalize_name(column) not in context.remembered.metadata
        ]
        schema.notes += [note for column in (*ids_too, *new) if (note := _why_text(column, first[column]))]
    return Checker(name, schema, context, source.untyped, whole_items)


def checked(
    source: Source, asked: ColumnOptions, context: Context, whole_items: bool = True
) -> tuple[Schema, Iterator[pa.RecordBatch]] | None:
    """None if the source has no rows."""
    given = relations.restored(source.name, map(_with_index_named, rebatched(source.batches)))
    old = context.remembered
    choices = (asked.id_column or old.id_column, asked.label_column or old.label_column, *asked.metadata, *old.metadata)
    if paths := [name for name in (*choices, *{**old.modalities, **asked.modalities}.values()) if name and "." in name]:
        given = (types.lifted(plain_batch(source.name, batch), paths) for batch in given)
    if (first := next(given, None)) is None:
        return None
    checker = checker_for(source, first, asked, context, whole_items)

    def batches() -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in chain([first], given):
            yield checker(batch, done)
            done += len(batch)

    return checker.schema, batches()


def _with_index_named(batch: pa.RecordBatch) -> pa.RecordBatch:
    """An index of words, dates or file names is data, though it has no name. One of integers only counts rows."""
    for place, column in enumerate(batch.schema):
        if is_index(column.name, place) and not (pa.types.is_integer(column.type) or column.type == pa.null()):
            name = "index" + "_" * sum(normalize_name(other).rstrip("_") == "index" for other in batch.schema.names)
            batch = batch.set_column(place, name, batch.column(place))
    return batch


def plain_batch(source: str, batch: pa.RecordBatch) -> pa.RecordBatch:
    fields, columns = [], []
    for old, column in zip(batch.schema, batch.columns, strict=True):
        try:
            columns.append(plain(column))
        except pa.ArrowException as error:
            raise InputError(f"{source}, column {old.name!r}: cannot read the type {old.type}: {error}") from error
        fields.append(pa.field(old.name, columns[-1].type, metadata=old.metadata))
    return pa.record_batch(columns, schema=pa.schema(fields))


def _absent(batch: pa.RecordBatch, schema: Schema) -> pa.Array:
    """The columns that each row lacks, by their names in the store. A struct's field counts as absent if it is null."""
    rows = list(map(set, batch[ABSENT].to_pylist()))
    for column in batch.schema.names[batch.schema.names.index(ABSENT) + 1 :]:
        for row in pc.indices_nonzero(batch[column].is_null()).to_pylist():
            rows[row].add(column)
    stored = {name: {column} for name, column in schema.metadata.items()} | {"labels": set(schema.labels)}
    return pa.array([[name for name in stored if stored[name] <= row] for row in rows], pa.list_(pa.string()))


def _refuse_long(what: str, column: pa.Array) -> None:
    values = column.flatten() if is_list(column.type) else column
    if pa.types.is_string(values.type) and len(values):
        sizes = pc.binary_length(values).to_numpy()
        if sizes[place := int(sizes.argmax())] > MAX_NAME_BYTES:
            row = pc.list_parent_indices(column)[place].as_py() if is_list(column.type) else place
            raise BadCell(row, f"the {what} has {sizes[place]:,} bytes, and the limit is {MAX_NAME_BYTES:,}")


def _why_text(name: str, column: pa.Array) -> str | None:
    """A note for a column that a user would take for numbers or dates, but that could not safely be read as such."""
    if not mostly(column, r"^\W*(\d+ \w{3,9} )?\d[\d\W]*$"):
        return None
    values = column.drop_null().to_pylist()
    odd = next((value for value in values if not re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", value)), values[0])
    return Message(
        f"The column {name!r} is kept as text, with values such as {odd!r}. "
        "Numbers and dates get a type only if all are written like 1234.5 or 2024-03-01.",
        *((" For a number with a comma, pass ", Option("decimal"), ".") if "," in odd else ()),
    )


def _label_cells(batch: pa.RecordBatch, schema: Schema, untyped: bool) -> pa.Array:
    if not schema.labels:
        return pa.nulls(len(batch))
    if len(schema.labels) > 1:
        return column_values.as_lists([batch[column] for column in schema.labels])
    return column_values.labels_from_text(batch[schema.labels[0]]) if untyped else batch[schema.labels[0]]
