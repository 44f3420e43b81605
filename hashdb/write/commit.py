"""Writing a change, in one transaction."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import chain

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow, to_matrix
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import THUMBNAIL, VECTOR, metadata_names, prefixed
from hashdb.io.spool import Spool
from hashdb.schema import Modality
from hashdb.storage import catalog, entries, metadata, migrate, verify, versions
from hashdb.storage.session import Session, word_columns
from hashdb.write.change import Change
from hashdb.write.fit import Fitted
from hashdb.write.state import StoreState


def commit(state: StoreState, change: Change, arriving: tuple[Fitted, Spool] | None) -> None:
    """`arriving` is the round, and its rows with their codes."""
    coded, bits = arriving and arriving[1], state.settings.bits
    with state.handle.commit(state.stored) as db:
        if coded and state.stored is None:
            migrate.create(db, state.settings, "VARCHAR" if coded.schema.field("id").type == pa.string() else "BIGINT")
        for rows in filter(None, (change.updates, coded)):
            metadata.evolve_schema(db, bits, rows.reader, metadata_names(rows.schema), change.report.source)
        number = catalog.add_commit(db)
        entries.delete(db, bits, change.replaced, number)
        if arriving:
            _add_items(db, state, change, *arriving, number)
            _add_round(db, state, change, *arriving)
        if change.updates:
            metadata.update(db, change.updates.reader, metadata_names(change.updates.schema), number)
        catalog.remember(db, asdict(change.column_options), max(state.context.next_id, change.stats.largest_id + 1))


def _add_items(db: Session, state: StoreState, change: Change, fitted: Fitted, coded: Spool, number: int) -> None:
    def numbered(spool: Spool, columns: list[str]) -> Iterator[tuple[entries.Arrivals, pa.RecordBatch]]:
        start = fitted.first_arrival
        for batch in spool.batches(columns) if columns else ():
            yield np.arange(start, start := start + len(batch)), batch

    def rows() -> Iterator[pa.RecordBatch]:
        columns = ["id", "labels", *metadata_names(coded.schema), *word_columns(state.settings.bits)]
        for arrivals, batch in numbered(coded, columns):
            batch = batch.append_column("arrival", to_arrow(arrivals))
            batch = batch.append_column("round", pa.repeat(fitted.chunk.round, len(batch)))
            yield batch.append_column("hashdb_change", pa.repeat(number, len(batch)))

    def by_modality(spool: Spool, prefix: str, title: str) -> Iterator[pa.RecordBatch]:
        """The values that are not null, beside their arrival and modality."""
        columns = prefixed(spool.schema, prefix)
        for arrivals, batch in numbered(spool, list(columns.values())):
            for name, column in columns.items():
                if len(present := arrivals[batch[column].is_valid().to_numpy(zero_copy_only=False)]):
                    whose = {"arrival": present, "modality": pa.repeat(name, len(present))}
                    yield pa.record_batch(whose | {title: batch[column].drop_null()})

    def vectors() -> Iterator[pa.RecordBatch]:
        for batch in by_modality(change.features or coded, VECTOR, "vector"):
            prints = fingerprints(to_matrix(batch["vector"], len(batch["vector"][0])))
            yield batch.append_column("fingerprint", to_arrow(prints))

    tables = {"hashdb_entries": rows(), "hashdb_thumbnails": by_modality(coded, THUMBNAIL, "jpeg")}
    for table, batches in (tables | ({"hashdb_vectors": vectors()} if state.settings.keep_features else {})).items():
        if (first := next(batches, None)) is not None:
            db.append(table, pa.RecordBatchReader.from_batches(first.schema, chain([first], batches)))


def _add_round(db: Session, state: StoreState, change: Change, fitted: Fitted, coded: Spool) -> None:
    stats, number, outcome, bits = change.stats, fitted.chunk.round, fitted.outcome, state.settings.bits
    for name, total in stats.sums.items():
        modality = Modality(stats.widths[name], change.encoders.get(name))
        catalog.add_modality(db, name, number, modality, (total / stats.vectors[name]).tolist())
    state.functions.save(db, number, outcome.version)
    versions.save_state(db, state.learner, outcome.state)
    record = catalog.RoundRecord(
        number,
        datetime.now(UTC).replace(tzinfo=None),
        change.report.source,
        fitted.first_arrival,
        stats.rows,
        len(fitted.new_classes),
        bool(outcome.version),
        fitted.seconds,
        outcome.score,
        verify.codes_checksum(entries.codes_of(batch, bits) for batch in coded.batches(word_columns(bits))),
        versions.checksum(outcome.version),
    )
    catalog.add_round(db, record, fitted.new_classes)
