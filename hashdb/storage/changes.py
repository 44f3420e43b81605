"""What has been written since some commit, for the index. Before the first commit is `START`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_numpy
from hashdb.schema import Catalog
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction, literal, quoted, word_columns

START = -1


class VersionRecord(NamedTuple):
    """One modality's function in one version. The keys follow from the weights, and so hold in any copy of a store."""

    round: int
    key: str
    feature_map_key: str


def follows(db: Transaction, now: Catalog, earlier: Catalog) -> bool:
    """Whether `earlier` is in this store's own history, and its vectors are still the store's."""
    found = db.run(f"SELECT token::VARCHAR FROM {db}.hashdb_commits WHERE change = {earlier.commit.change}")
    before, after = ({(name, own.model_round) for name, own in at.modalities.items()} for at in (earlier, now))
    return found == [(earlier.commit.token,)] and before <= after


def deleted(db: Transaction, since: int) -> Arrivals:
    return to_numpy(db.table(f"SELECT arrival FROM {db}.hashdb_deleted WHERE change > {since}")[0], np.int64)


def written(db: Transaction, since: int) -> str:
    """A source for `arrivals` and `rows`."""
    return f"{db}.hashdb_entries" + (f" WHERE hashdb_change > {since}" if since > START else "")


def arrivals(db: Transaction, source: str) -> Arrivals:
    """In the order in which `rows` gives them unsorted."""
    return to_numpy(db.table(f"SELECT arrival FROM {source}")[0], np.int64)


def schema(db: Transaction, stored: Catalog) -> pa.Schema:
    """The columns that a search can return."""
    return db.table(f"SELECT {_columns(stored)} FROM {db}.hashdb_entries LIMIT 0").schema


def rows(db: Transaction, stored: Catalog, source: str, batch_rows: int, sort: bool) -> Iterator[pa.RecordBatch]:
    """The columns of `schema`, then `arrival` and the code. Only an update puts them out of order."""
    yield from db.stream(_rows(stored, source) + " ORDER BY arrival ASC" * sort, batch_rows)


def first_rows(db: Transaction, stored: Catalog, source: str, most: int) -> pa.Table:
    """The same, in any order."""
    return db.table(f"{_rows(stored, source)} LIMIT {most}")


def same_items(db: Transaction, stored: Catalog, batches: pa.RecordBatchReader) -> bool:
    """Whether these are the store's items, in the form that `rows` gives, in any order."""
    types = db.types(f"{db}.hashdb_entries")
    values = ", ".join(f"{quoted(name)}::{types[name]}" for name in batches.schema.names)
    digest = f"SELECT count(*), sum(hash({values})) FROM "
    with db.incoming(batches):
        return db.run(f"{digest} hashdb_incoming") == db.run(f"{digest} {db}.hashdb_entries")


def versions(
    db: Transaction, stored: Catalog, modality: str, last_k: int | None, as_of: int | None
) -> list[VersionRecord]:
    """Those that a query sums over, oldest first. Before the modality's present model, it is that model's first."""
    since = stored.modalities[modality].model_round
    chosen = f"""FROM {db}.hashdb_versions WHERE modality = {literal(modality)}
        AND round BETWEEN {since} AND {max(as_of or stored.last.round, since)}
        QUALIFY row_number() OVER (ORDER BY round DESC)
            <= {last_k or "first_value(last_k) OVER (ORDER BY round DESC)"}"""
    found = db.run(f"""
        SELECT v.round, own.version_checksum[:16] || v.modality, first.version_checksum[:16] || v.modality
        FROM ({chosen}) v JOIN {db}.hashdb_round_log own ON own.round = v.round
        JOIN {db}.hashdb_round_log first ON first.round = v.map_round ORDER BY v.round ASC""")
    return [VersionRecord(*row) for row in found]


def _rows(stored: Catalog, source: str) -> str:
    return f"SELECT {_columns(stored)}, arrival, {', '.join(word_columns(stored.settings.bits))} FROM {source}"


def _columns(stored: Catalog) -> str:
    return ", ".join(map(quoted, ["id", "labels", "round", *stored.metadata]))
