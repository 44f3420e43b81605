"""Describing a store, and checking it."""

from typing import Any

import pyarrow as pa

from hashdb.admin import index_checks
from hashdb.errors import StoreError
from hashdb.index.native import kernel
from hashdb.schema import Catalog, Modality
from hashdb.storage import catalog, entries, migrate, verify
from hashdb.storage.database import Database
from hashdb.storage.transaction import Transaction
from hashdb.write.indexer import Indexer


def info(database: Database, indexer: Indexer, rank: str | None) -> dict[str, Any]:
    """`rank` is one that is yet to be pinned."""
    with database.reading() as (db, stored):
        live = entries.count(db)
        return {
            "store": database.name,
            "collection": db.schema,
            "collections": migrate.collections(db),
            "format": stored.format,
            "items": live,
            "deleted": stored.last.end - live,
            "waiting": len(entries.waiting(db)) if stored.waiting else 0,
            "rounds": stored.last.round,
            "classes": len(catalog.label_counts(db)),
            "id_type": stored.id_type,
            "modalities": {name: _described(modality) for name, modality in stored.modalities.items()},
            "metadata": stored.metadata,
            **stored.settings.flat(),
            "rank": rank or stored.rank,
            "rank_pinned": bool(rank or stored.settings.rank),
            "label_weight": {
                name: own.label_weight if (own := stored.calibrations.get(name)) else 0.0 for name in stored.modalities
            },
            "source": stored.source and (stored.source["sql"] or stored.source["files"][0]),
            "index": index_checks.describe(indexer, db, stored),
            "kernel": kernel(),
        }


def _described(modality: Modality) -> dict[str, Any]:
    """Without the fields that do not apply to it."""
    fields = zip(catalog.ENCODER_COLUMNS, modality.encoder or (), strict=False)
    return {"width": modality.width} | {name: value for name, value in fields if value and name != "recipe"}


def rounds(database: Database) -> pa.Table:
    with database.reading() as (db, _):
        return db.table(f"FROM {db}.hashdb_rounds ORDER BY round")


def check(database: Database, indexer: Indexer) -> None:
    with database.reading() as (db, stored):
        refuse_if_damaged(database, db, stored)
        index_checks.check(indexer, db, stored)


def refuse_if_damaged(database: Database, db: Transaction, stored: Catalog) -> None:
    if problems := list(verify.problems(db, stored)):
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise StoreError(f"{database.name} is damaged: {'; '.join(problems[:10])}{more}. Restore a backup, or rebuild.")
