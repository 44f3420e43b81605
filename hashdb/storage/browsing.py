"""Items and labels as a person browses them: with no query, and as of any round."""

import pyarrow as pa

from hashdb.schema import Catalog
from hashdb.storage import filters, history
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Transaction, literal, quoted


def label_counts(db: Transaction, stored: Catalog, as_of: int | None) -> list[tuple[str, int, str]]:
    """Each label in use, how many items have it, and the id of one."""
    labels = f"SELECT id, unnest(labels) AS label FROM {_items(db, stored, as_of)} WHERE {_until(as_of)}"
    return db.run(f"SELECT label, count(*), min(id)::VARCHAR FROM ({labels}) GROUP BY label ORDER BY label")


def labels_an_item(db: Transaction) -> float:
    """The mean, over the items that have any."""
    return float(db.one(f"SELECT coalesce(avg(len(labels)), 0) FROM {db}.hashdb_entries WHERE len(labels) > 0"))


def id_holds(text: str) -> str:
    """As a filter's `where`. Case is ignored."""
    return f"contains(lower(id::VARCHAR), lower({literal(text)}))"


def first_items(db: Transaction, stored: Catalog, wanted: Filter, k: int) -> tuple[pa.Table, int]:
    """The first k to arrive of the items that pass, and how many pass."""
    columns = {name: quoted(name) for name in ("arrival", "id", "labels", "round", *stored.metadata)}
    with filters.selected(db, stored, wanted, columns, _items(db, stored, wanted.as_of)) as rows:
        [(total,)] = rows.count("*").fetchall()
        return rows.order("arrival").limit(k).to_arrow_table().drop_columns("arrival"), total


def _items(db: Transaction, stored: Catalog, as_of: int | None) -> str:
    if as_of is None or as_of >= stored.relabelled_in:
        return f"{db}.hashdb_entries"
    return history.with_current(db, stored, as_of)


def _until(as_of: int | None) -> str:
    return Filter(None, as_of=as_of).sql() or "true"
