"""The routes that write. Items become an Arrow table in which each column's role is stated, so that none is guessed."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from fastapi import APIRouter

from hashdb.errors import InputError, summary
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import ROLE, normalize_name
from hashdb.report import Report
from hashdb.schema import Catalog, Content, as_stored, normalize_label
from hashdb.server import answers, bodies
from hashdb.server.bodies import MAX_COLUMNS, Item, NewVector
from hashdb.server.reads import Served, require_content
from hashdb.storage import catalog
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import listed, literal
from hashdb.write.alter import prepare_label
from hashdb.write.assignments import Assignments
from hashdb.write.change import Change
from hashdb.write.state import StoreState
from hashdb.write.update import Clash, Expecting

Column = tuple[pa.Field, pa.Array]

#: JSON has no type for these, so they arrive as ISO 8601 strings.
MOMENTS = {
    "DATE": pa.date32(),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"), pa.timestamp("us")),
}
DECIMAL = re.compile(r"DECIMAL\(\d+,(\d+)\)")
#: Each kind of content's field in an item, and its type.
CONTENTS: dict[Content, Any] = {"text": ("texts", pa.string()), "pictures": ("pictures", pa.binary())}

router = APIRouter()


@router.post("/ingest", response_model=answers.Ingested)
def ingest(store: Served, asked: bodies.Ingest) -> Report:
    """Adds the items as one round, whole or not at all. Needs `--writable`."""
    table, modality = _items(store.searcher.catalog(), asked.items)
    return store.ingest(table, train=asked.train, on_conflict=asked.on_conflict, modality=modality)


@router.post("/add", response_model=answers.Added)
def add(store: Served, asked: bodies.Add) -> Report:
    """Stores a few items at once. The server trains on them later. Needs `--writable`."""
    table, modality = _items(store.searcher.catalog(), asked.items)
    return store.add(table, on_conflict=asked.on_conflict, modality=modality)


@router.post("/update", response_model=answers.Updated)
def update(store: Served, asked: bodies.Update) -> Report:
    """Sets labels, metadata, words, pictures or vectors. The server trains on them later. Needs `--writable`."""
    stored = store.searcher.catalog()
    if asked.items is None:
        values = {}
        for name, given in (asked.set or {}).items():
            value = given if name == "labels" else _typed(stored, name, [given])[0].as_py()
            values[name] = literal(value) if isinstance(value, str) else value
        return store.update(where=asked.sql(stored), set=values, train="later")
    table, modality = _items(stored, asked.items, "labels" in asked.items[0].model_fields_set)
    seen = {
        own.id: {*map(normalize_label, own.expected_labels)} for own in asked.items if own.expected_labels is not None
    }
    changes = Expecting(table, seen) if seen else table
    return store.update(changes, missing=asked.missing, modality=modality, train="later")


@router.post("/delete")
def delete(store: Served, asked: bodies.Delete) -> answers.Deleted:
    """If any id is unknown, none is deleted, unless `missing` is `skip`. Needs `--writable`."""
    where = asked.sql(store.searcher.catalog())
    return answers.Deleted(deleted=store.delete(asked.ids, where=where, missing=asked.missing))


@router.post("/ui/edit", include_in_schema=False)
def edit(store: Served, asked: bodies.Edit) -> int:
    """Unlike an update's values, the text never changes a column's type."""
    stored, values = store.searcher.catalog(), {"labels": f"[{listed(map(str, asked.labels))}]::VARCHAR[]"}
    for name, text in asked.cells.items():
        if (kind := stored.metadata.get(name)) is None:
            raise InputError(f"There is no metadata column {name!r}.")
        _check_name(stored, name)
        is_nested = kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))
        values[name] = f"({'NULL' if text is None else literal(text)}){'::JSON' * is_nested}::{kind}"
    seen = {asked.id: {*map(normalize_label, asked.expected_labels)}}
    return store.update(Expecting(Assignments(Filter(_is_item(stored, asked)), values), seen), train="later").updated


@router.post("/ui/delete", include_in_schema=False)
def delete_unchanged(store: Served, asked: bodies.Seen) -> int:
    """0 if the item has other labels than those expected."""
    own, seen = "coalesce(labels, [])", f"[{listed(map(str, asked.expected_labels))}]::VARCHAR[]"
    same = f"list_has_all({own}, {seen}) AND list_has_all({seen}, {own})"
    return store.delete(where=f"{_is_item(store.searcher.catalog(), asked)} AND {same}")


def _is_item(stored: Catalog, asked: bodies.Seen) -> str:
    own = as_stored(asked.id, stored.id_type)
    return "false" if own is None else f"id = {listed([own])}"


@router.post("/rename-label", response_model=answers.Updated)
def rename_label(store: Served, asked: bodies.RenameLabel) -> Report:
    """Renames a label, merges it into another, or takes it off every item. Needs `--writable`."""

    def prepare(state: StoreState, folder: Path) -> Change:
        with state.reading() as db:
            counts = catalog.label_counts(db)
        for label, expected in asked.expected_items.items():
            if (found := counts.get(normalize_label(label) or "", 0)) != expected:
                raise Clash(
                    f"Nothing was changed, since the count of {label!r} is now {found:,}, and not {expected:,}."
                )
        return prepare_label(asked.old, asked.new, state, folder)

    return store.writer.write(prepare, "always")


@router.post("/sync", response_model=answers.Synced)
def sync(store: Served, asked: bodies.Sync) -> Report:
    """Makes the store, or the part of it in scope, equal to these items. Needs `--writable`."""
    stored, labelled = store.searcher.catalog(), any("labels" in item.model_fields_set for item in asked.items)
    if labelled and (bare := [row for row, item in enumerate(asked.items) if "labels" not in item.model_fields_set]):
        raise InputError(f"items.{bare[0]} has no labels, and others have. Give each item a list, or none of them.")
    table, modality = _items(stored, asked.items, labelled) if asked.items else (pa.table({}), {})
    return store.sync(table, modality=modality, where=asked.sql(stored), force=asked.force, dry_run=asked.dry_run)


@router.post("/reembed", response_model=answers.Ingested)
def reembed(store: Served, asked: bodies.Reembed) -> Report:
    """Moves a modality to these vectors, which every item that has it must have. Needs `--writable`."""
    vectors = pa.array([item.vector for item in asked.items], pa.list_(pa.float64()))
    own = _column("vector", vectors, role="modality", modality=asked.modality, encoder=None)
    return store.reembed(asked.modality, _table([*_ids(asked.items, store.searcher.catalog().id_type), own]))


@router.post("/alter", response_model=answers.Altered)
def alter(store: Served, asked: bodies.Alter) -> Report:
    """Renames, drops or retypes columns and modalities, or pins the store's rank. Needs `--writable`."""
    return store.alter(**dict(asked))


@router.post("/train", response_model=answers.Ingested)
def train(store: Served) -> Report:
    """Learns now from the added items that wait. Needs `--writable`."""
    return store.train()


@router.post("/compact", status_code=204)
def compact(store: Served) -> None:
    """Gives back the space of deleted items, and erases their data. Needs `--writable`."""
    store.compact()


def _items(stored: Catalog, items: Sequence[Item], labelled: bool = True) -> tuple[pa.Table, dict[str, str]]:
    """And the column of each modality that is given as words or pictures."""
    columns = [*_ids(items, stored.id_type)]
    if labelled:
        labels = pa.array([[*map(str, item.labels)] for item in items], pa.list_(pa.string()))
        columns.append(_column("labels", labels, role="labels"))
    for name, cells in _by_key(item.metadata for item in items).items():
        columns.append(_column(name, _typed(stored, name, cells), role="metadata"))
    for name, cells in _by_key(item.vectors for item in items).items():
        stored.modality(name)
        vectors = pa.array(cells, pa.list_(pa.float64()))
        columns.append(_column(f"vectors.{name}", vectors, role="modality", modality=name, encoder=None))

    # The store remembers a choice of column, so any other than its own would change how it reads the next file.
    usual, chosen = stored.column_options["modalities"], {}
    for content, (field, kind) in CONTENTS.items():
        for name, cells in _by_key(getattr(item, field) for item in items).items():
            require_content(name, stored.modality(name), content)
            if any(name in item.vectors for item in items):
                raise InputError(f"The modality {name!r} is given both as vectors and as {content}. Send them apart.")
            chosen[name] = stored.modalities[name].column or usual.get(name, name)
            columns.append(_column(chosen[name], pa.array(cells, kind)))
    return _table(columns), chosen


def _table(columns: Sequence[Column]) -> pa.Table:
    fields, arrays = zip(*columns, strict=True)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _column(name: str, values: pa.Array, **role: object) -> Column:
    return pa.field(name, values.type, metadata={ROLE: json.dumps(role)} if role else None), values


def _by_key(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A column for each key, with None in the rows that lack it."""
    rows = list(rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) > MAX_COLUMNS:
        raise InputError(f"The items have {len(keys):,} different keys, and the limit is {MAX_COLUMNS}.")
    return {key: [row.get(key) for row in rows] for key in keys}


def _ids(items: Sequence[Item | NewVector], id_type: str) -> Iterator[Column]:
    if all(item.id is None for item in items):
        return
    ids = [None if item.id is None else as_stored(item.id, id_type) for item in items]
    if None in ids:
        row = ids.index(None)
        if items[row].id is None:
            raise InputError(f"items.{row} has no id. Give every item one, or none of them.")
        raise InputError(f"items.{row} has the id {items[row].id!r}, but this store's ids are 64-bit integers.")
    yield _column("id", pa.array(ids), role="id")


def _typed(stored: Catalog, name: str, cells: list[Any]) -> pa.Array:
    _check_name(stored, name)
    held = next((kind for own, kind in stored.metadata.items() if normalize_name(own) == normalize_name(name)), "")
    kind = pa.decimal128(38, int(scale[1])) if (scale := DECIMAL.fullmatch(held)) else MOMENTS.get(held)
    try:
        values = pa.array(cells)
        return values.cast(kind) if kind and pa.types.is_string(values.type) else values
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"The metadata {name!r} cannot be read as one type: {summary(error)}") from error


def _check_name(stored: Catalog, name: str) -> None:
    # Later chunks' labels and modalities are found by these names, unless the store remembers other columns for them.
    usual = ColumnOptions(**stored.column_options)
    roles = ("" if usual.label_column else "label", *(stored.modalities.keys() - usual.modalities.keys()))
    taken = {*map(normalize_name, roles)} - {*map(normalize_name, stored.metadata)}
    if normalize_name(name) in ("", "id", "labels", *taken) or normalize_name(name).startswith("hashdb_"):
        raise InputError(
            f"Metadata cannot be called {name!r}, which has another use in this store. Choose another name."
        )
    # The files that a modality's column names are read, now or by `reembed`, and these would be the server's own.
    paths = {normalize_name(own.column) for own in stored.modalities.values() if own.has_pictures and own.column}
    if normalize_name(name) in paths:
        raise InputError(f"The column {name!r} names files, which a request may not do. Send the picture itself.")
