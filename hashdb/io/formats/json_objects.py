"""The rows inside JSON that is one object: under its keys, as a list or an object for each column, or wrapped."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hashdb.io.formats.unpacking import Unreadable
from hashdb.io.hints import Hints
from hashdb.io.source import normalize_name
from hashdb.io.vector_text import VECTOR_WIDTH
from hashdb.schema import as_integer

Object = dict[str, Any]

#: Keys that name a column rather than an item, though they give it no role.
_COLUMNS = {"emb", "embedding", "embeddings", "vec", "vector", "vectors", "features", "values", "payload", "metadata"}


def distinct(pairs: list[tuple[str, Any]]) -> Object:
    if len(found := dict(pairs)) < len(pairs):
        raise Unreadable(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated.")
    return found


loads = json.JSONDecoder(object_pairs_hook=distinct).decode


def rows(whole: Object, hints: Hints) -> Iterable[Object] | None:
    """None if the object is itself one row."""
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    objects = {key: value for key, value in whole.items() if isinstance(value, dict)}
    known = {normalize_name(key): value for key, value in whole.items() if normalize_name(key) in hints.known}
    if "embedding_dict" in objects:
        return _identified(_llama_index(objects, hints), hints)
    if lists.keys() >= {"columns", "data"} and all(isinstance(row, list) for row in whole["data"]):  # pandas' "split"
        names, index = ["", *map(str, whole["columns"])], lists.get("index") or [None] * len(whole["data"])
        return (dict(zip(names, [at, *row], strict=True)) for at, row in zip(index, whole["data"], strict=True))
    if not all(isinstance(value, list | dict) for value in known.values()):
        return None
    names_items = _share_of_columns(whole, hints) < 0.5
    if lists:
        has_ids = hints.id in known and not any(isinstance(value, float | list) for value in known[hints.id])
        if names_items and not has_ids and 3 * len(lists) > 2 * len(whole) and all(map(_is_vector, lists.values())):
            return _identified(whole, hints)
        first, *others = lists.values()
        if first and not (others or known) and all(isinstance(row, dict) for row in first):
            return first
        is_table = hints.id in known or any(isinstance(cell, list) for column in lists.values() for cell in column)
        if is_table and len(lists) == len(whole) and all(len(column) == len(first) for column in others):
            return (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        return None
    turned = _turned(objects)
    if len(turned) < sum(map(len, objects.values())):  # the objects have keys in common
        return _identified(turned if _holds_columns(objects, turned, hints) else whole, hints)
    if len(inside := [found for value in objects.values() if (found := rows(value, hints))]) == 1:
        return inside[0]
    return _identified(whole, hints) if names_items and objects and len(objects) == len(whole) else None


def _is_vector(values: list[Any]) -> bool:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return not values or (len(values) > 1 and isinstance(values[0], int | float | None))


def _share_of_columns(keys: Object, hints: Hints) -> float:
    names = hints.known | _COLUMNS | set(map(normalize_name, hints.context.metadata))
    return sum(normalize_name(key) in names for key in keys) / max(len(keys), 1)


def _turned(objects: dict[str, Object]) -> dict[str, Object]:
    turned: dict[str, Object] = {}
    for outer, cells in objects.items():
        for inner, cell in cells.items():
            turned.setdefault(inner, {})[outer] = cell
    return turned


def _holds_columns(objects: dict[str, Object], turned: dict[str, Object], hints: Hints) -> bool:
    """As pandas writes a frame. A row has cells of several kinds, its keys are known names, and they are the fewer."""

    def as_rows(these: dict[str, Object], names: Object) -> tuple[bool, float]:
        kinds = [{float if type(cell) is int else type(cell) for cell in row.values()} for row in these.values()]
        share = _share_of_columns(names, hints)  # among words with their vectors, a few such as "text" say nothing
        return any(len(own - {type(None)}) > 1 for own in kinds), round(share) if kinds[0] == {list} else share

    outer, inner = as_rows(objects, turned), as_rows(turned, objects)
    if outer == inner and min(len(objects), len(turned)) >= VECTOR_WIDTH:
        raise Unreadable("either its outer keys or its inner ones could name the items. Save an array of objects.")
    return (inner, len(turned)) > (outer, len(objects))


def _llama_index(store: Object, hints: Hints) -> dict[str, Object]:
    """Its SimpleVectorStore. A node's id is its key, whatever its metadata holds."""
    documents, metadata = store.get("text_id_to_ref_doc_id", {}), store.get("metadata_dict", {})
    return {
        node: {"ref_doc_id": documents.get(node)}
        | {key + "_" * (normalize_name(key) == "id"): value for key, value in (metadata.get(node) or {}).items()}
        | {hints.unnamed: vector}
        for node, vector in store["embedding_dict"].items()
    }


def _identified(keyed: Object, hints: Hints) -> list[Object]:
    """The keys are the ids. Beside the rows' own, they are a column, unless they only repeat those or count rows."""
    found = [value if isinstance(value, dict) else {hints.unnamed: value} for value in keyed.values()]
    own = next((name for row in found for name in row if normalize_name(name) == hints.id), None)
    if own and all(key in (str(place), str(found[place].get(own))) for place, key in enumerate(keyed)):
        return found
    keys = list(keyed) if None in (numbers := list(map(as_integer, keyed))) else numbers
    return [{"key" if own else hints.id: key} | row for key, row in zip(keys, found, strict=True)]
