"""The small tables that say what a store is: settings, modalities, classes, rounds and commits."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Option
from hashdb.schema import Encoder, Modality
from hashdb.settings import Settings
from hashdb.storage.session import Session


class RoundRecord(NamedTuple):
    """A row of `hashdb_round_log`."""

    round: int
    ingested_at: datetime
    source: str
    first_arrival: int
    rows: int
    new_classes: int
    trained: bool
    train_seconds: float
    score: float | None
    codes_checksum: str
    version_checksum: str

    @property
    def end(self) -> int:
        """The arrival after this round's last."""
        return self.first_arrival + self.rows


class Commit(NamedTuple):
    """The count alone does not name a state of the store: a restored backup can reach it again by other changes."""

    change: int
    #: Random. Format 1 has none, and the time of its last round stands in.
    token: str


@dataclass(frozen=True)
class Catalog:
    format: int
    commit: Commit
    settings: Settings
    #: The fields of the `ColumnOptions` that later chunks inherit.
    column_options: dict[str, Any]
    next_id: int
    modalities: dict[str, Modality]
    last: RoundRecord
    id_type: str
    metadata: dict[str, str]  # column -> SQL type

    def modality(self, name: str) -> Modality:
        if name not in self.modalities:
            raise InputError(f"This store has no modality {name!r}. It has {', '.join(self.modalities)}.")
        return self.modalities[name]

    def require_features(self, purpose: str, *cure: str) -> None:
        if not self.settings.keep_features:
            problem = " needs kept features, and this store was made with "
            raise InputError(purpose, problem, Option("keep_features", False), ".", *cure)


def load(db: Session, format: int) -> Catalog:
    [(settings, layout, next_id)] = db.run(f"SELECT settings, layout, next_id FROM {db}.hashdb_store")
    modalities = {
        name: Modality(width, Encoder(*encoder) if encoder[0] else None)
        for name, width, *encoder in db.run(
            f"SELECT modality, width, content, encoder, revision FROM {db}.hashdb_modalities ORDER BY round, modality"
        )
    }
    [last] = round_records(db, "ORDER BY round DESC LIMIT 1")
    commit, chosen = last_commit(db, format), Settings(**json.loads(settings))
    return Catalog(format, commit, chosen, json.loads(layout), next_id, modalities, last, *entry_types(db))


def last_commit(db: Session, format: int) -> Commit:
    token = f"token FROM {db}.hashdb_commits c WHERE c.change = s.change"
    if format == 1:
        token = f"max(ingested_at) FROM {db}.hashdb_round_log"
    return Commit(*db.run(f"SELECT s.change, (SELECT {token})::VARCHAR FROM {db}.hashdb_store s")[0])


def add_commit(db: Session) -> int:
    """Gives its number."""
    change = int(db.one(f"UPDATE {db}.hashdb_store SET change = change + 1 RETURNING change"))
    db.run(f"INSERT INTO {db}.hashdb_commits (change, token) VALUES ({change}, uuid())")
    return change


def entry_types(db: Session) -> tuple[str, dict[str, str]]:
    """The SQL type of the ids, and of each metadata column. The store's later columns all start with `hashdb_`."""
    types = db.types(f"{db}.hashdb_entries")
    own = ("arrival", "round", "id", "labels")
    return types["id"], {name: kind for name, kind in types.items() if not (name in own or name.startswith("hashdb_"))}


def round_records(db: Session, which: str = "ORDER BY round") -> list[RoundRecord]:
    rows = db.run(f"SELECT {', '.join(RoundRecord._fields)} FROM {db}.hashdb_round_log {which}")
    return [RoundRecord(*values) for values in rows]


def classes(db: Session) -> list[str]:
    """Labels, by class number."""
    return [label for (label,) in db.run(f"SELECT label FROM {db}.hashdb_classes ORDER BY class")]


def first_mean(db: Session, modality: str) -> NDArray[np.float64]:
    return np.array(db.one(f"SELECT mean FROM {db}.hashdb_modalities WHERE modality = ?", modality))


def add_modality(db: Session, name: str, number: int, modality: Modality, mean: list[float]) -> None:
    encoder = dict(zip(("content", "encoder", "revision"), modality.encoder or (), strict=False))
    db.insert("hashdb_modalities", modality=name, round=number, width=modality.width, mean=mean, **encoder)


def add_round(db: Session, record: RoundRecord, new_classes: list[str]) -> None:
    db.insert("hashdb_round_log", **record._asdict())
    db.run(
        f"INSERT INTO {db}.hashdb_classes (class, label, round) "
        f"SELECT (SELECT count(*) FROM {db}.hashdb_classes) + place - 1, label, ? "
        "FROM unnest(?::VARCHAR[]) WITH ORDINALITY AS new(label, place)",
        record.round,
        new_classes,
    )


def remember(db: Session, column_options: dict[str, Any], next_id: int) -> None:
    db.run(f"UPDATE {db}.hashdb_store SET layout = ?, next_id = ?", json.dumps(column_options), next_id)
