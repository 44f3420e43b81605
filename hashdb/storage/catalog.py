"""The small tables that say what a store is: settings, modalities, classes, rounds and commits."""

import json
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from hashdb.errors import InputError, Option
from hashdb.scale import UNUSUAL, Lengths
from hashdb.schema import Encoder, Modality
from hashdb.settings import Settings
from hashdb.storage.transaction import Transaction, listed, literal

#: A format-1 store's usual lengths are taken from this many of a modality's first vectors.
MEASURED_ROWS = 256
#: Of `hashdb_modalities`, for the fields of an `Encoder`. Format 1 has the first three.
ENCODER_COLUMNS = ("content", "encoder", *Encoder._fields[2:])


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
    #: Its rows were added, and are yet to be trained on.
    waiting: bool = False
    erased: int = 0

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
    #: Added rows that are yet to be trained on, counting any that have been deleted.
    waiting: int = 0
    #: The last round that gave an item other labels.
    relabelled_in: int = 0
    #: By modality, the fields of `scale.Lengths`, unless its first round had only zeros.
    lengths: dict[str, list[float]] = field(default_factory=dict)

    def modality(self, name: str) -> Modality:
        if name not in self.modalities:
            raise InputError(f"This store has no modality {name!r}. It has {', '.join(self.modalities)}.")
        return self.modalities[name]

    def require_features(self, purpose: str, *cure: str | Option) -> None:
        if not self.settings.keep_features:
            problem = " needs kept features, and this store was made with "
            raise InputError(purpose, problem, Option("keep_features", False), ".", *cure)


def load(db: Transaction, format: int) -> Catalog:
    later = f"""(SELECT coalesce(sum(rows), 0)::BIGINT FROM {db}.hashdb_round_log WHERE waiting),
        (SELECT coalesce(max(until), 0) FROM {db}.hashdb_relabelled)"""
    [(settings, layout, waiting, relabelled_in)] = db.run(
        f"SELECT settings, layout, {later if format > 1 else '0, 0'} FROM {db}.hashdb_store"
    )
    encoder = ", ".join(ENCODER_COLUMNS if format > 1 else ENCODER_COLUMNS[:3])
    rows = db.run(
        f"SELECT modality, width, row({encoder}), {'shortest, longest' if format > 1 else 'NULL, NULL'} "
        f"FROM {db}.hashdb_modalities ORDER BY round, modality"
    )
    modalities = {name: Modality(width, Encoder(*encoder) if encoder[0] else None) for name, width, encoder, *_ in rows}
    lengths = {name: ends for name, _, _, *ends in rows if ends[0]} if format > 1 else measured_lengths(db)
    [last] = round_records(db, "ORDER BY round DESC LIMIT 1")
    (commit, next_id), chosen = last_commit(db, format), Settings(**json.loads(settings))
    known = format, commit, chosen, json.loads(layout), next_id, modalities, last
    return Catalog(*known, *entry_types(db), waiting, relabelled_in, lengths)


def measured_lengths(db: Transaction) -> dict[str, list[float]]:
    """For a store that did not record them. Without kept features, vectors are at least as long as their mean."""
    found = {}
    for name, mean in db.run(f"SELECT modality, sqrt(list_dot_product(mean, mean)) FROM {db}.hashdb_modalities"):
        first = f"""SELECT vector::DOUBLE[] AS x FROM {db}.hashdb_vectors
            WHERE modality = {literal(name)} LIMIT {MEASURED_ROWS}"""
        ends = db.one(
            f"SELECT quantile_disc(nullif(sqrt(list_dot_product(x, x)), 0), {[UNUSUAL, 1 - UNUSUAL]}) FROM ({first})"
        )
        if ends or mean:
            found[name] = ends or [mean, float("inf")]
    return found


def last_commit(db: Transaction, format: int) -> tuple[Commit, int]:
    """And the next automatic id."""
    query = f"SELECT change, token::VARCHAR, next_id FROM {db}.hashdb_commits ORDER BY change DESC LIMIT 1"
    if format == 1:
        last_round = f"(SELECT max(ingested_at) FROM {db}.hashdb_round_log)::VARCHAR"
        query = f"SELECT change, {last_round}, next_id FROM {db}.hashdb_store"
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
    """Format 1 lacks the fields that have defaults."""
    rows = db.run(f"FROM {db}.hashdb_round_log {which}")
    names = [name for name, *_ in db.connection.description]
    return [RoundRecord(**{n: v for n, v in zip(names, row, strict=True) if n in RoundRecord._fields}) for row in rows]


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
