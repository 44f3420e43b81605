"""The small tables that say what a store is: settings, modalities, classes, rounds and commits."""

import json
import uuid

from hashdb.schema import Calibration, Catalog, Commit, Counts, Encoder, Modality, RoundRecord
from hashdb.settings import METHODS, PAPERS_CLASSES, PAPERS_SHARE, Settings
from hashdb.storage.transaction import Transaction, listed, quoted

#: Of `hashdb_modalities`, for the fields of an `Encoder`.
ENCODER_COLUMNS = ("content", "encoder", *Encoder._fields[2:])
_COUNTS = ", ".join(Counts._fields)


def load(db: Transaction, format: int) -> Catalog:
    """`format` is that of the file, which `db` may be a copy of."""
    [(layout, source, view_columns, *facts)] = db.run(
        f"""SELECT layout, source, view_columns, ranks_by_codes, altered_at,
        (SELECT coalesce(sum(rows), 0)::BIGINT FROM {db}.hashdb_round_log WHERE waiting),
        (SELECT coalesce(max(until), 0) FROM {db}.hashdb_relabelled) FROM {db}.hashdb_store"""
    )
    rows = db.run(
        f"SELECT modality, width, row({', '.join(ENCODER_COLUMNS)}), row(source_column, unchecked, model_round), "
        f"shortest, longest FROM {db}.hashdb_modalities ORDER BY round, modality"
    )
    modalities = {
        name: Modality(width, Encoder(*own) if own[0] else None, *rest) for name, width, own, rest, *_ in rows
    }
    [last] = round_records(db, "ORDER BY round DESC LIMIT 1")
    (commit, counts), (id_type, metadata) = last_commit(db), entry_types(db)
    return Catalog(
        *(format, commit, settings(db), json.loads(layout), counts, modalities, last, id_type, metadata),
        **dict(zip(("ranks_by_codes", "altered_at", "waiting", "relabelled_in"), facts, strict=True)),
        lengths={name: [shortest, longest] for name, *_, shortest, longest in rows if shortest},
        calibrations=calibrations(db, last.round),
        source=source and json.loads(source),
        views_fit=json.loads(view_columns) == metadata,
    )


def settings(db: Transaction) -> Settings:
    """Every format has them in this place."""
    return Settings(**json.loads(db.one(f"SELECT settings FROM {db}.hashdb_store")))


def last_commit(db: Transaction) -> tuple[Commit, Counts]:
    query = f"SELECT change, token::VARCHAR, {_COUNTS} FROM {db}.hashdb_commits ORDER BY change DESC LIMIT 1"
    [(change, token, *counts)] = db.run(query)
    return Commit(change, token), Counts(*counts)


def add_commit(db: Transaction, change: int, counts: Counts) -> Commit:
    commit = Commit(change, str(uuid.uuid4()))
    db.run(f"INSERT INTO {db}.hashdb_commits (change, token, {_COUNTS}) VALUES ({listed([*commit, *counts])})")
    return commit


def calibrations(db: Transaction, as_of: int) -> dict[str, Calibration]:
    rows = db.run(
        f"SELECT modality, {', '.join(map(quoted, Calibration._fields))} FROM {db}.hashdb_calibrations "
        f"WHERE round <= {as_of} QUALIFY round = max(round) OVER (PARTITION BY modality)"
    )
    return {name: Calibration(*fields) for name, *fields in rows}


def set_calibration(db: Transaction, modality: str, number: int, calibration: Calibration) -> None:
    db.run(f"DELETE FROM {db}.hashdb_calibrations WHERE modality = ? AND round = {number}", modality)
    db.insert("hashdb_calibrations", round=number, modality=modality, **calibration._asdict())


def suits_codes(db: Transaction, settings: Settings, labelled: int, so_far: bool) -> bool:
    """Whether an unpinned store ranks by its codes, given that it has `so_far`, or had a first round fit for them."""
    if settings.method != METHODS[0] or not settings.keep_features:
        return True
    if not so_far or labelled < PAPERS_SHARE * db.one(f"SELECT count(*) FROM {db}.hashdb_entries"):
        return False
    return (
        db.one(f"SELECT count(*) FROM {db}.hashdb_classes") <= PAPERS_CLASSES or len(label_counts(db)) <= PAPERS_CLASSES
    )


def label_counts(db: Transaction) -> dict[str, int]:
    """How many live items have each label that is in use."""
    return dict(
        db.run(f"SELECT label, count(*) FROM (SELECT unnest(labels) AS label FROM {db}.hashdb_entries) GROUP BY 1")
    )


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


def set_modality(db: Transaction, name: str, **values: object) -> None:
    changes = ", ".join(f"{column} = ?" for column in values)
    db.run(f"UPDATE {db}.hashdb_modalities SET {changes} WHERE modality = ? COLLATE C", *values.values(), name)


def modality_columns(modality: Modality) -> dict[str, object]:
    encoder = dict(zip(ENCODER_COLUMNS, modality.encoder or [None] * len(ENCODER_COLUMNS), strict=True))
    width, _, column, unchecked, model_round = modality
    return {"width": width, "source_column": column, "unchecked": unchecked, "model_round": model_round, **encoder}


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


def swap_classes(db: Transaction, one: str, other: str) -> None:
    """Each name takes the other's class number. Where `other` has none, `one` is left without."""
    swapped = "CASE WHEN label = $1 THEN $2 ELSE $1 END"
    db.run(f"UPDATE {db}.hashdb_classes SET label = {swapped} WHERE label IN ($1, $2)", one, other)


def set_store(db: Transaction, **values: object) -> None:
    """A dict is saved as JSON."""
    saved = (json.dumps(value) if isinstance(value, dict) else value for value in values.values())
    db.run(f"UPDATE {db}.hashdb_store SET {', '.join(f'{column} = ?' for column in values)}", *saved)
