"""The small tables that say what a store is: settings, modalities, classes and rounds."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.schema import Encoder, Modality
from hashdb.settings import Settings
from hashdb.storage.sqltext import Connection, one, row, word_columns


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


@dataclass(frozen=True)
class Catalog:
    settings: Settings
    layout: dict[str, Any]
    next_id: int
    change: int
    modalities: dict[str, Modality]
    last: RoundRecord
    id_type: str
    metadata: dict[str, str]  # column -> SQL type

    def modality(self, name: str) -> Modality:
        if name not in self.modalities:
            raise InputError(f"This store has no modality {name!r}. It has {', '.join(self.modalities)}.")
        return self.modalities[name]


def load(connection: Connection) -> Catalog:
    [(settings, layout, next_id, change)] = connection.execute("FROM hashdb_store").fetchall()
    modalities = {
        name: Modality(width, Encoder(*encoder) if encoder[0] else None)
        for name, width, *encoder in connection.execute(
            "SELECT modality, width, content, encoder, revision FROM hashdb_modalities ORDER BY round, modality"
        ).fetchall()
    }
    [last] = connection.execute("FROM hashdb_round_log ORDER BY round DESC LIMIT 1").fetchall()
    id_type, metadata = entry_types(connection)
    return Catalog(
        Settings(**json.loads(settings)),
        json.loads(layout),
        next_id,
        change,
        modalities,
        RoundRecord(*last),
        id_type,
        metadata,
    )


def fingerprint(connection: Connection) -> tuple[Any, ...] | None:
    """The count of changes and the time of the last round: enough to tell that nothing has happened."""
    return row(connection, "SELECT change, (SELECT max(ingested_at) FROM hashdb_round_log) FROM hashdb_store")


def entry_types(connection: Connection) -> tuple[str, dict[str, str]]:
    """The SQL type of the ids, and of each metadata column."""
    entries = connection.sql("FROM hashdb_entries")
    types = dict(zip(entries.columns, map(str, entries.types), strict=True))
    return types["id"], {name: kind for name, kind in list(types.items())[4:] if not name.startswith("hashdb_word")}


def round_records(connection: Connection) -> list[RoundRecord]:
    return [RoundRecord(*values) for values in connection.execute("FROM hashdb_round_log ORDER BY round").fetchall()]


def round_record(connection: Connection, number: int) -> RoundRecord | None:
    found = row(connection, "FROM hashdb_round_log WHERE round = ?", number)
    return RoundRecord(*found) if found else None


def classes(connection: Connection) -> list[str]:
    """Labels, by class number."""
    return [label for (label,) in connection.execute("SELECT label FROM hashdb_classes ORDER BY class").fetchall()]


def first_mean(connection: Connection, modality: str) -> NDArray[np.float64]:
    return np.array(one(connection, "SELECT mean FROM hashdb_modalities WHERE modality = ?", modality))


def begin(connection: Connection, settings: Settings, id_type: str) -> None:
    """Fixes what only the first round can know."""
    connection.execute("INSERT INTO hashdb_store VALUES (?, '{}', 0, 0)", [json.dumps(asdict(settings))])
    connection.execute(f"ALTER TABLE hashdb_entries ALTER id TYPE {id_type}")
    for word in word_columns(settings.bits):
        connection.execute(f"ALTER TABLE hashdb_entries ADD COLUMN {word} BIGINT")


def count_change(connection: Connection) -> int:
    return int(one(connection, "UPDATE hashdb_store SET change = change + 1 RETURNING change"))


def add_modality(connection: Connection, name: str, number: int, modality: Modality, mean: list[float]) -> None:
    connection.execute(
        "INSERT INTO hashdb_modalities VALUES (?, ?, ?, ?, ?, ?, ?)",
        [name, number, modality.width, mean, *(modality.encoder or [None] * 3)],
    )


def add_round(
    connection: Connection, record: RoundRecord, new_classes: list[str], layout: dict[str, Any], next_id: int
) -> None:
    connection.execute(f"INSERT INTO hashdb_round_log VALUES ({', '.join('?' * len(record))})", list(record))
    connection.execute(
        "INSERT INTO hashdb_classes SELECT (SELECT count(*) FROM hashdb_classes) + place - 1, label, ? "
        "FROM unnest(?::VARCHAR[]) WITH ORDINALITY AS new(label, place)",
        [record.round, new_classes],
    )
    connection.execute("UPDATE hashdb_store SET layout = ?, next_id = ?", [json.dumps(layout), next_id])
