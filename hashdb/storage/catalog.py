"""The small tables that say what a store is: settings, modalities, classes, rounds and commits."""

import json
import uuid
from typing import Any

from hashdb.scale import Lengths
from hashdb.schema import Catalog, Commit, Encoder, Modality, RoundRecord
from hashdb.settings import Settings
from hashdb.storage.transaction import Transaction, listed, quoted

#: Of `hashdb_modalities`, for the fields of an `Encoder`.
ENCODER_COLUMNS = ("content", "encoder", *Encoder._fields[2:])


def load(db: Transaction, format: int) -> Catalog:
    """`format` is that of the file, which `db` may be a copy of."""
    [(layout, waiting, relabelled_in)] = db.run(
        f"""SELECT layout, (SELECT coalesce(sum(rows), 0)::BIGINT FROM {db}.hashdb_round_log WHERE waiting),
        (SELECT coalesce(max(until), 0) FROM {db}.hashdb_relabelled) FROM {db}.hashdb_store"""
    )
    rows = db.run(
        f"SELECT modality, width, row({', '.join(ENCODER_COLUMNS)}), shortest, longest "
        f"FROM {db}.hashdb_modalities ORDER BY round, modality"
    )
    modalities = {name: Modality(width, Encoder(*encoder) if encoder[0] else None) for name, width, encoder, *_ in rows}
    lengths = {name: ends for name, _, _, *ends in rows if ends[0]}
    [last] = round_records(db, "ORDER BY round DESC LIMIT 1")
    commit, next_id = last_commit(db)
    known = format, commit, settings(db), json.loads(layout), next_id, modalities, last
    return Catalog(*known, *entry_types(db), waiting, relabelled_in, lengths)


def settings(db: Transaction) -> Settings:
    """Every format has them in this place."""
    return Settings(**json.loads(db.one(f"SELECT settings FROM {db}.hashdb_store")))


def last_commit(db: Transaction) -> tuple[Commit, int]:
    """And the next automatic id."""
    query = f"SELECT change, token::VARCHAR, next_id FROM {db}.hashdb_commits ORDER BY change DESC LIMIT 1"
    [(change, token, next_id)] = db.run(query)
    return Commit(change, token), next_id


def add_commit(db: Transaction, change: int, next_id: int) -> Commit:
    commit = Commit(change, str(uuid.uuid4()))
    db.run(f"INSERT INTO {db}.hashdb_commits (change, token, next_id) VALUES ({change}, '{commit.token}', {next_id})")
    return commit


def entry_types(db: Transaction) -> tuple[str, dict[str, str]]:
    """The SQL type of the ids, and of each metadata column. The store's later columns all start with `hashdb_`."""
    types = db.types(f"{db}.hashdb_entries")
    own = ("arrival", "round", "id", "labels")
    return types["id"], {name: kind for name, kind in types.items() if not (name in own or name.startswith("hashdb_"))}


def round_records(db: Transaction, which: str = "ORDER BY round") -> list[RoundRecord]:
    rows = db.run(f"SELECT {', '.join(map(quoted, RoundRecord._fields))} FROM {db}.hashdb_round_log {which}")
    return [RoundRecord(*row) for row in rows]


def classes(db: Transaction) -> list[str]:
    """Labels, by class number."""
    return [label for (label,) in db.run(f"SELECT label FROM {db}.hashdb_classes ORDER BY class")]


def add_modality(
    db: Transaction, name: str, number: int, modality: Modality, mean: list[float], usual: Lengths | None
) -> None:
    encoder = dict(zip(ENCODER_COLUMNS, modality.encoder or (), strict=False))
    lengths = usual._asdict() if usual else {}
    db.insert("hashdb_modalities", modality=name, round=number, width=modality.width, mean=mean, **encoder, **lengths)


def set_encoder(db: Transaction, name: str, encoder: Encoder) -> None:
    changes = ", ".join(f"{column} = ?" for column in ENCODER_COLUMNS)
    db.run(f"UPDATE {db}.hashdb_modalities SET {changes} WHERE modality = ? COLLATE C", *encoder, name)


def add_round(db: Transaction, record: RoundRecord) -> None:
    db.insert("hashdb_round_log", **record._asdict())


def update_round(db: Transaction, number: int, **values: int | str) -> None:
    changes = ", ".join(f"{name} = {listed([value])}" for name, value in values.items())
    db.run(f"UPDATE {db}.hashdb_round_log SET {changes} WHERE round = {number}")


def add_classes(db: Transaction, number: int, new_classes: list[str]) -> None:
    db.run(
        f"INSERT INTO {db}.hashdb_classes (class, label, round) "
        f"SELECT (SELECT count(*) FROM {db}.hashdb_classes) + place - 1, label, ? "
        "FROM unnest(?::VARCHAR[]) WITH ORDINALITY AS new(label, place)",
        number,
        new_classes,
    )


def remember(db: Transaction, column_options: dict[str, Any]) -> None:
    db.run(f"UPDATE {db}.hashdb_store SET layout = ?", json.dumps(column_options))
