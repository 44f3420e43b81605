"""What has been written since some commit, for an index that is catching up. Before the first commit is `START`."""

from collections.abc import Iterator
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from hashdb.arrays import to_numpy
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction, quoted, word_columns

START = -1


class VersionRecord(NamedTuple):
    """One modality's function in one version. The keys follow from the weights, and so hold in any copy of a store."""

    round: int
    last_k: int
    key: str
    feature_map_key: str
    #: How many classes had arrived by its round.
    classes: int


def follows(db: Transaction, now: Catalog, earlier: Catalog) -> bool:
    """Whether `earlier` is in this store's own history, with no column of another type. Format 1 cannot tell."""
    if now.format == 1 or not earlier.metadata.items() <= now.metadata.items():
        return False
    found = db.run(f"SELECT token::VARCHAR FROM {db}.hashdb_commits WHERE change = {earlier.commit.change}")
    return found == [(earlier.commit.token,)]


def removed(db: Transaction, earlier: Catalog) -> Arrivals:
    """The items of that time that have since been deleted or written again."""
    since = earlier.commit.change
    query = f"""FROM (
        SELECT arrival FROM {db}.hashdb_deleted WHERE change > {since}
        UNION ALL SELECT arrival FROM {written(db, since)}
    ) WHERE arrival < {earlier.last.end}"""
    return to_numpy(db.table(query)[0], np.int64)


def written(db: Transaction, since: int) -> str:
    """A source for `count` and `rows`."""
    return f"{db}.hashdb_entries" + (f" WHERE hashdb_change > {since}" if since > START else "")


def count(db: Transaction, source: str) -> int:
    return int(db.one(f"SELECT count(*) FROM {source}"))


def schema(db: Transaction, stored: Catalog) -> pa.Schema:
    """The columns that a search can return."""
    return db.table(f"SELECT {_columns(stored)} FROM {db}.hashdb_entries LIMIT 0").schema


def in_local_zone(given: pa.Schema, stored: Catalog) -> pa.Schema:
    """DuckDB gives a zoned timestamp in the zone of the process that asks, which need not be the one that saved it."""
    for name, kind in stored.metadata.items():
        if "TIME ZONE" in kind:
            with duckdb.connect() as scratch:
                local = scratch.sql("SELECT NULL").select(duckdb.ConstantExpression(None).cast(scratch.sqltype(kind)))
                given = given.set(given.get_field_index(name), pa.field(name, local.to_arrow_table()[0].type))
    return given


def rows(db: Transaction, stored: Catalog, source: str, batch_rows: int, sort: bool) -> Iterator[pa.RecordBatch]:
    """The columns of `schema`, then `arrival` and the code. Only an update puts them out of order."""
    words = ", ".join(word_columns(stored.settings.bits))
    query = f"SELECT {_columns(stored)}, arrival, {words} FROM {source}"
    yield from db.stream(query + " ORDER BY arrival ASC" * sort, batch_rows)


def same_items(db: Transaction, stored: Catalog, batches: pa.RecordBatchReader) -> bool:
    """Whether these are the store's items, in the form that `rows` gives, in any order."""
    types = db.types(f"{db}.hashdb_entries")
    values = ", ".join(f"{quoted(name)}::{types[name]}" for name in batches.schema.names)
    digest = f"SELECT count(*), sum(hash({values})) FROM "
    with db.incoming(batches):
        return db.run(f"{digest} hashdb_incoming") == db.run(f"{digest} {db}.hashdb_entries")


def versions(db: Transaction) -> dict[str, list[VersionRecord]]:
    """By modality, oldest first."""
    found: dict[str, list[VersionRecord]] = {}
    for modality, *record in db.run(f"""
        SELECT v.modality, v.round, v.last_k, own.version_checksum[:16], first.version_checksum[:16],
            (SELECT count(*) FROM {db}.hashdb_classes c WHERE c.round <= v.round)
        FROM {db}.hashdb_versions v JOIN {db}.hashdb_round_log own ON own.round = v.round
        JOIN {db}.hashdb_round_log first ON first.round = v.map_round ORDER BY v.round ASC"""):
        found.setdefault(modality, []).append(VersionRecord(*record))
    return found


def _columns(stored: Catalog) -> str:
    return ", ".join(map(quoted, ["id", "labels", "round", *stored.metadata]))
