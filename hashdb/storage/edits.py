"""Changing names and types in the tables, and a modality's vectors all at once."""

from collections.abc import Mapping

import duckdb
import pyarrow as pa

from hashdb.errors import InputError, summary
from hashdb.schema import Catalog
from hashdb.storage import catalog, metadata, verify
from hashdb.storage.transaction import Transaction, listed, literal, quoted

#: Those that have the column `modality`.
_BY_MODALITY = ("vectors", "thumbnails", "modalities", "versions", "feature_maps", "weights", "calibrations")


def checked_type(db: Transaction, name: str, held: str, asked: object) -> str:
    """The type as DuckDB spells it, if the column can have it with no value changed."""
    try:
        kind = str(db.connection.sqltype(str(asked)))
    except duckdb.Error as error:
        raise InputError(f"{asked!r} is not one of DuckDB's types: {summary(error)}") from error
    if metadata.sql_type(db.table(f"SELECT NULL::{kind}")[0].type, db) != kind:
        raise InputError(f"Metadata cannot have the type {kind}. Use VARCHAR, BIGINT, DOUBLE or another plain one.")
    same = f"TRY_CAST(TRY_CAST(v AS {kind}) AS {held}) IS NOT DISTINCT FROM v"
    if held == "VARCHAR" and (kind == "DOUBLE" or kind.startswith("DECIMAL")):  # 1.50 and 2 are spelled otherwise
        plain = r"length(v) <= 16 AND regexp_full_match(v, '-?(0|[1-9]\d*)(\.\d+)?')"
        same += f" OR coalesce({plain} AND TRY_CAST(v AS {kind})::DOUBLE = TRY_CAST(v AS DOUBLE), false)"
    cells = f"(SELECT id, arrival, {quoted(name)} AS v FROM {db}.hashdb_entries)"
    for own, value in db.run(f"SELECT id, v::VARCHAR FROM {cells} WHERE NOT ({same}) ORDER BY arrival LIMIT 1"):
        raise InputError(f"The column {name!r} cannot be {kind}: that would change {value!r:.80}, of the item {own!r}.")
    return kind


def refuse_bare_items(db: Transaction, stored: Catalog, dropped: list[str]) -> None:
    if stored.settings.keep_features:
        others = f"(FROM {db}.hashdb_vectors WHERE modality NOT IN ({listed(dropped)}))"
        for own, count in db.run(
            f"SELECT id, count(*) OVER () FROM {db}.hashdb_entries ANTI JOIN {others} USING (arrival) LIMIT 1"
        ):
            raise InputError(f"{count:,} items, such as {own!r}, would have no vector left. Delete them first.")


def alter_columns(db: Transaction, names: Mapping[str, str | None], types: Mapping[str, str]) -> None:
    changes = [f"ALTER {quoted(name)} TYPE {kind}" for name, kind in types.items()]
    changes += [
        f"RENAME {quoted(name)} TO {quoted(new)}" if new else f"DROP {quoted(name)}" for name, new in names.items()
    ]
    for change in changes:
        db.run(f"ALTER TABLE {db}.hashdb_entries {change}")


def alter_modalities(db: Transaction, names: Mapping[str, str | None]) -> None:
    """A version's checksum covers its modalities' names, so it is taken again, but only if it held before."""
    rounds = {
        number for (number,) in db.run(f"SELECT round FROM {db}.hashdb_versions WHERE modality IN ({listed(names)})")
    }
    records = [record for record in catalog.round_records(db) if record.round in rounds]
    sound = [record for record in records if verify.stored_version_checksum(db, record) == record.version_checksum]
    for table in _BY_MODALITY:
        for name, new in names.items():
            change = (
                f"UPDATE {db}.hashdb_{table} SET modality = {literal(new)}"
                if new
                else f"DELETE FROM {db}.hashdb_{table}"
            )
            db.run(f"{change} WHERE modality = {literal(name)}")
    for record in sound:
        catalog.update_round(db, record.round, version_checksum=str(verify.stored_version_checksum(db, record)))


def rename_label(db: Transaction, old: str, new: str) -> None:
    """In earlier rounds too. No live item has the new one."""
    others = "list_filter(labels, lambda own: own <> $2)"
    for table in ("hashdb_entries", "hashdb_relabelled"):
        renamed = f"list_transform({others}, lambda own: CASE WHEN own = $1 THEN $2 ELSE own END)"
        db.run(f"UPDATE {db}.{table} SET labels = {renamed} WHERE list_contains(labels, $1)", old, new)
    catalog.swap_classes(db, old, new)


def replace_vectors(db: Transaction, modality: str, rows: pa.RecordBatchReader, sort: bool) -> None:
    """The rows have `arrival`, `fingerprint` and `vector`. They are read back quickest in order of arrival."""
    db.run(f"DELETE FROM {db}.hashdb_vectors WHERE modality = {literal(modality)}")
    with db.incoming(rows):
        given = f"SELECT *, {literal(modality)} AS modality FROM hashdb_incoming{' ORDER BY arrival' * sort}"
        db.run(f"INSERT INTO {db}.hashdb_vectors BY NAME {given}")
