"""A request's items as an Arrow table in which each column's role is stated, so that none is guessed."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from hashdb.errors import InputError, summary
from hashdb.io.source import ROLE, normalize_name
from hashdb.report import Report
from hashdb.schema import Catalog, Content, as_stored, normalize_label
from hashdb.server.bodies import (
    MAX_COLUMNS,
    Add,
    Edit,
    Ingest,
    Item,
    NewVector,
    Reembed,
    RenameLabel,
    Scope,
    Seen,
    Sync,
    Update,
)
from hashdb.server.reads import require_content
from hashdb.storage import catalog
from hashdb.storage.filters import Filter, all_of
from hashdb.storage.transaction import listed, literal
from hashdb.store import Store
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


def ingest(store: Store, asked: Ingest) -> Report:
    table, modality = _items(store.searcher.catalog(), asked.items)
    return store.ingest(table, train=asked.train, on_conflict=asked.on_conflict, modality=modality)


def add(store: Store, asked: Add) -> Report:
    table, modality = _items(store.searcher.catalog(), asked.items)
    return store.add(table, on_conflict=asked.on_conflict, modality=modality)


def update(store: Store, asked: Update) -> Report:
    """Changed items wait for the server's next training."""
    stored = store.searcher.catalog()
    _refuse_paths(stored, asked.set or (asked.items[0].metadata if asked.items else ()))
    if asked.items is None:
        values = dict(asked.set or {})
        for name in values.keys() - {"labels"}:
            _check_name(name)
        moments = {normalize_name(name): f"::{kind}" for name, kind in stored.metadata.items() if kind in MOMENTS}
        for name, value in values.items():
            if isinstance(value, str):
                values[name] = literal(value) + moments.get(normalize_name(name), "")
        return store.update(where=where(store, asked), set=values, train="later")
    table, modality = _items(stored, asked.items, "labels" in asked.items[0].model_fields_set)
    seen = {
        own.id: {*map(normalize_label, own.expected_labels)} for own in asked.items if own.expected_labels is not None
    }
    changes = Expecting(table, seen) if seen else table
    return store.update(changes, missing=asked.missing, modality=modality, train="later")


def edit(store: Store, asked: Edit) -> Report:
    """Unlike an update's values, the text never changes a column's type."""
    stored, values = store.searcher.catalog(), {"labels": f"[{listed(map(str, asked.labels))}]::VARCHAR[]"}
    _refuse_paths(stored, asked.cells)
    for name, text in asked.cells.items():
        if (kind := stored.metadata.get(name)) is None:
            raise InputError(f"There is no metadata column {name!r}.")
        is_nested = kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))
        values[name] = f"({'NULL' if text is None else literal(text)}){'::JSON' * is_nested}::{kind}"
    changes = Assignments(Filter(_is_item(stored, asked)), values)
    return store.update(Expecting(changes, {asked.id: {*map(normalize_label, asked.expected_labels)}}), train="later")


def delete_unchanged(store: Store, asked: Seen) -> int:
    """0 if the item has other labels than those expected."""
    own, seen = "coalesce(labels, [])", f"[{listed(map(str, asked.expected_labels))}]::VARCHAR[]"
    same = f"list_has_all({own}, {seen}) AND list_has_all({seen}, {own})"
    return store.delete(where=f"{_is_item(store.searcher.catalog(), asked)} AND {same}")


def _is_item(stored: Catalog, asked: Seen) -> str:
    own = as_stored(asked.id, stored.id_type)
    return "false" if own is None else f"id = {listed([own])}"


def rename_label(store: Store, asked: RenameLabel) -> Report:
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


def sync(store: Store, asked: Sync) -> Report:
    stored, labelled = store.searcher.catalog(), any("labels" in item.model_fields_set for item in asked.items)
    if labelled and (bare := [row for row, item in enumerate(asked.items) if "labels" not in item.model_fields_set]):
        raise InputError(f"items.{bare[0]} has no labels, and others have. Give each item a list, or none of them.")
    _refuse_paths(stored, {name for item in asked.items for name in item.metadata})
    table, modality = _items(stored, asked.items, labelled) if asked.items else (pa.table({}), {})
    return store.sync(table, modality=modality, where=where(store, asked), force=asked.force, dry_run=asked.dry_run)


def _refuse_paths(stored: Catalog, names: Iterable[str]) -> None:
    """A change to the column of a modality's files has them read, and these would be the server's own."""
    paths = {normalize_name(own.column) for own in stored.modalities.values() if own.has_pictures and own.column}
    if named := [name for name in names if normalize_name(name) in paths]:
        raise InputError(f"The column {named[0]!r} names files, which a request may not do. Send the picture itself.")


def reembed(store: Store, asked: Reembed) -> Report:
    vectors = pa.array([item.vector for item in asked.items], pa.list_(pa.float64()))
    own = _column("vector", vectors, role="modality", modality=asked.modality, encoder=None)
    return store.reembed(asked.modality, _table([*_ids(asked.items, store.searcher.catalog().id_type), own]))


def where(store: Store, asked: Scope) -> str | None:
    labels = tuple(normalize_label(label) or "" for label in asked.labels) or None
    return Filter(all_of(asked.conditions, store.searcher.catalog()) or None, labels).sql() or None


def _items(stored: Catalog, items: Sequence[Item], labelled: bool = True) -> tuple[pa.Table, dict[str, str]]:
    """And the column of each modality that is given as words or pictures."""
    columns = [*_ids(items, stored.id_type), *[_labels(items)] * labelled, *_metadata(items, stored.metadata)]
    for name, cells in _by_key(item.vectors for item in items).items():
        stored.modality(name)
        vectors = pa.array(cells, pa.list_(pa.float64()))
        columns.append(_column(f"vectors.{name}", vectors, role="modality", modality=name, encoder=None))

    # The store remembers a choice of column, so any other than its own would change how it reads the next file.
    usual, chosen = stored.column_options["modalities"], {}
    for name, content, values in _contents(items):
        require_content(name, stored.modality(name), content)
        if any(name in item.vectors for item in items):
            raise InputError(f"The modality {name!r} is given both as vectors and as {content}. Send them apart.")
        chosen[name] = stored.modalities[name].column or usual.get(name, name)
        columns.append(_column(chosen[name], values))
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


def _labels(items: Sequence[Item]) -> Column:
    labels = pa.array([list(map(str, item.labels)) for item in items], pa.list_(pa.string()))
    return _column("labels", labels, role="labels")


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


def _metadata(items: Sequence[Item], stored: Mapping[str, str]) -> Iterator[Column]:
    types = {normalize_name(name): kind for name, kind in stored.items()}
    for name, cells in _by_key(item.metadata for item in items).items():
        _check_name(name)
        try:
            values = pa.array(cells)
            if pa.types.is_string(values.type) and (moment := MOMENTS.get(types.get(normalize_name(name), ""))):
                values = values.cast(moment)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"The metadata {name!r} cannot be read as one type: {summary(error)}") from error
        yield _column(name, values, role="metadata")


def _check_name(name: str) -> None:
    # Inside an ingest, a column that starts with hashdb_ can stand for a modality.
    if normalize_name(name) in ("", "id", "labels") or normalize_name(name).startswith("hashdb_"):
        raise InputError(f"Metadata cannot be called {name!r}. Choose another name.")


def _contents(items: Sequence[Item]) -> Iterator[tuple[str, Content, pa.Array]]:
    for name, cells in _by_key(item.texts for item in items).items():
        yield name, "text", pa.array(cells, pa.string())
    for name, cells in _by_key(item.pictures for item in items).items():
        yield name, "pictures", pa.array(cells, pa.binary())
