"""Preparing to move a modality to another model. Its items keep their codes, and a function is learned onto those."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb import embeddings
from hashdb.arrays import to_arrow, to_lists, to_matrix, to_numpy, whole
from hashdb.embeddings.model import Model, Vectors
from hashdb.embeddings.own import UNCHECKED, Own
from hashdb.errors import InputError, Option
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import BATCH_ROWS, VECTOR, checked
from hashdb.io.hints import ColumnOptions, Hints
from hashdb.io.query_input import SUFFIXES
from hashdb.io.source import first_few, normalize_name, progress, rebatched
from hashdb.io.spool import Spool
from hashdb.limits import MAX_WIDTH
from hashdb.report import Report
from hashdb.schema import PICTURE_SUFFIXES, RECIPE, Catalog, Content, Encoder, Modality
from hashdb.storage import edits, entries, features
from hashdb.storage.database import Database, PendingCommit
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction, word_columns
from hashdb.write import conflicts, sources
from hashdb.write.append import IngestOptions
from hashdb.write.change import Change, LocalExecutor
from hashdb.write.fit import Lesson
from hashdb.write.originals import fingerprint
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats

#: Items that are embedded, and saved for a run that follows a kill, at a time.
SAVED_ROWS = {"text": 256, "pictures": 32}


@dataclass(frozen=True)
class Move:
    modality: str
    #: A model, or else rows of id and vector.
    model: str | Own | None
    rows: Any
    options: IngestOptions
    #: The metadata column of the words or the paths, in place of the one that the modality knows.
    column: str | None = None


def is_model(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given)  # noqa: PTH111 - it may be no valid path
        return not (name.lower().endswith(SUFFIXES) or os.path.isfile(name))  # noqa: PTH113
    return callable(given) or any(hasattr(type(given), name) for name in ("encode", "embed_documents"))


def saved_folder(database: Database) -> Path | None:
    """Where the vectors made so far are kept."""
    return Path(f"{database.path}.reembed") if database.path and not database.encrypted else None


def forget_saved(database: Database) -> None:
    if folder := saved_folder(database):
        shutil.rmtree(folder, ignore_errors=True)


def prepare(move: Move, state: StoreState, folder: Path) -> Change:
    stored, name = state.require_store(), move.modality
    stored.modality(name)
    stored.require_features("reembed")
    with state.reading() as db:
        if not len(having := features.some(db, name)):
            raise InputError(f"No item has the modality {name!r}.")
    encoder, column, source, batches = (
        _given(move, state, having, folder) if move.model is None else _embedded(move, state, having)
    )
    vectors, stats = Spool(folder / "vectors", rebatched(batches, BATCH_ROWS)), ChunkStats()

    def with_items(db: Transaction, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = entries.columns_at(
            db, ["id", "labels", *word_columns(stored.settings.bits)], to_numpy(batch[0], np.int64)
        )
        return stats.count(
            pa.record_batch({own: whole(rows[own]) for own in rows.column_names} | {VECTOR + name: batch[1]}), {}
        )

    with state.reading() as db:
        spool = Spool(folder / "items", (with_items(db, batch) for batch in vectors.batches()))
    width = stats.widths[name]

    def edit(this: PendingCommit) -> None:
        rows = (
            batch.append_column("fingerprint", to_arrow(fingerprints(to_matrix(batch[1], width))))
            for batch in vectors.batches()
        )
        schema = vectors.schema.append(pa.field("fingerprint", pa.uint32()))
        edits.replace_vectors(this.db, name, pa.RecordBatchReader.from_batches(schema, rows), sort=move.model is None)

    moved = {name: Modality(width, encoder, column, model_round=stored.last.round + 1)}
    executor, lesson = LocalExecutor(spool, folder), Lesson(stored=True, new_model=name)
    roles = state.context.remembered
    if (old := stored.modalities[name].column) and old != column:  # later rows must not be embedded from the old one
        chosen = {name: str(column)} if normalize_name(roles.modalities.get(name, "")) == normalize_name(old) else {}
        roles = replace(
            roles, modalities={**roles.modalities, **chosen}, metadata=sorted({*roles.metadata, normalize_name(old)})
        )
    return Change(Report(source), roles, executor, stats, modalities=moved, lesson=lesson, edit=edit)


New = tuple[Encoder | None, str | None, str, Iterator[pa.RecordBatch]]


def _given(move: Move, state: StoreState, having: Arrivals, folder: Path) -> New:
    name, old = move.modality, state.context.remembered
    context = replace(state.context, modalities={}, remembered=ColumnOptions(old.id_column))
    with sources.opened(move.rows, Hints(move.options.columns, context, move.options.format), state.database) as source:
        schema, batches = checked(source, move.options.columns, context) or (None, iter(()))
        found = [*schema.vectors] if schema and schema.id else []
        if not schema or len(found := [own for own in found if own in (name, old.modalities.get(name))] or found) != 1:
            raise InputError(
                f"{source.name} must have rows of an id and one vector. If it has several, call one {name!r}."
            )
        spool = Spool(folder / "given", (batch.select(["id", VECTOR + found[0]]) for batch in batches))
    clash = conflicts.find(state, spool)
    conflicts.refuse_any(spool, source.name, schema.id, clash.repeats, "is repeated. Give each item one row.")
    conflicts.refuse_any(
        spool, source.name, schema.id, np.setdiff1d(np.arange(spool.rows), clash.stored_rows), "is not in the store."
    )
    valid = np.concatenate([batch[1].is_valid().to_numpy(zero_copy_only=False) for batch in spool.batches()])
    _refuse(state, np.setdiff1d(having, clash.stored_arrivals[valid]), f"have no vector in {source.name}")

    by_arrival = (
        pa.record_batch({"arrival": clash.stored_arrivals[rows], "vector": batch[1]}).drop_null()
        for rows, batch in spool.numbered()
    )
    return None, state.require_store().modalities[name].column, source.name, by_arrival


def _embedded(move: Move, state: StoreState, having: Arrivals) -> New:
    stored, name, asked = state.require_store(), move.modality, move.options.encoders
    assert move.model is not None
    column = _column(move, stored)
    with state.reading() as db:
        content, originals = _originals(db, stored, move, column, having)
    lacking = [original is None for original in originals]
    _refuse(
        state,
        having[lacking],
        "have no stored words" if content == "text" else "have no picture file, or one that has changed",
    )

    prefixes = asked.query_prefixes.get(name), asked.document_prefixes.get(name)
    encoder = Encoder(content, embeddings.name_of(move.model), "", RECIPE, False, *prefixes)
    model = embeddings.load(encoder, move.model if isinstance(move.model, Own) else None)
    saved = saved_folder(state.database) if model.encoder.revision != UNCHECKED else None

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, len(having), step := SAVED_ROWS[content]):
            vectors = _vectors(model, originals[start : start + step], saved)
            if vectors.shape[1] > MAX_WIDTH:
                raise InputError(
                    f"{encoder.name} gives vectors of {vectors.shape[1]:,} values, and the limit is {MAX_WIDTH:,}."
                )
            yield pa.record_batch({"arrival": having[start : start + step], "vector": to_lists(vectors)})

    return model.encoder, column, encoder.name, progress(batches(), "Embedding", len(having))


def _column(move: Move, stored: Catalog) -> str | None:
    text = {normalize_name(name): name for name, kind in stored.metadata.items() if kind == "VARCHAR"}
    if move.column is not None and normalize_name(move.column) not in text:
        raise InputError(
            Option("column"), f" must name a column of text. The store has {', '.join(text.values()) or 'none'}."
        )
    wanted = (
        move.column,
        stored.modalities[move.modality].column,
        move.modality,
        "text" * (len(stored.modalities) == 1),
    )
    return next((text[normalize_name(name)] for name in wanted if name and normalize_name(name) in text), None)


def _originals(
    db: Transaction, stored: Catalog, move: Move, column: str | None, having: Arrivals
) -> tuple[Content, list[Any]]:
    """Each item's words, or its picture's path and fingerprint; or None."""
    cells = entries.columns_at(db, [column], having)[0].to_pylist() if column else [None] * len(having)
    cells, modality = [cell if cell and cell.strip() else None for cell in cells], stored.modalities[move.modality]
    are_paths = any(cells) and all(cell.lower().endswith(PICTURE_SUFFIXES) for cell in cells if cell)
    if not (modality.has_pictures and move.column is None) and not (are_paths and not modality.encoder):
        return "text", cells
    known, originals = features.pictures(db, move.modality, having, "path, fingerprint"), []
    # A sync leaves alone a picture that has only moved, so it may now be where the last source says.
    source = Path(next(iter(stored.source["files"]), "") if stored.source else "")
    home, ids = source if source.is_dir() else source.parent, entries.columns_at(db, ["id"], having)[0].to_pylist()
    for own, cell, path, before in zip(ids, cells, *(column.to_pylist() for column in known.columns[-2:]), strict=True):
        places = path, cell, home / (cell or str(own))
        files = ((Path(place), fingerprint(Path(place))) for place in places if place)
        originals.append(next((file for file in files if file[1] is not None and before in (None, file[1])), None))
    return "pictures", originals


def _vectors(model: Model, originals: list[Any], saved: Path | None) -> Vectors:
    """A saved batch is named for all that its vectors follow from, so no other is ever taken for it."""
    file = saved and saved / f"{hashlib.sha256(ascii([model.encoder, originals]).encode()).hexdigest()}.npy"
    if file and file.exists():
        return np.asarray(np.load(file, allow_pickle=False))
    vectors = model.encode([own if isinstance(own, str) else model.open(own[0]).prepared for own in originals])
    if file:
        file.parent.mkdir(0o700, exist_ok=True)
        np.save(draft := file.with_name("draft.npy"), vectors)
        draft.replace(file)
    return vectors


def _refuse(state: StoreState, arrivals: Arrivals, problem: str) -> None:
    if len(arrivals):
        with state.reading() as db:
            ids = first_few(map(repr, entries.columns_at(db, ["id"], arrivals[:13])[0].to_pylist()))
        raise InputError(f"Nothing was changed, since {len(arrivals):,} of the items {problem}: {ids}.")
