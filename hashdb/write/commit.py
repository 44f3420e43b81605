"""Writing a change, in one transaction."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow, to_matrix
from hashdb.hashing.training import Outcome
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import THUMBNAIL, VECTOR, metadata_names, prefixed
from hashdb.io.spool import Spool
from hashdb.schema import Modality, RoundRecord
from hashdb.storage import catalog, entries, interface, metadata, migrate, verify, versions
from hashdb.storage.database import PendingCommit
from hashdb.storage.transaction import Transaction, word_columns
from hashdb.write.change import Change
from hashdb.write.fit import Fitted
from hashdb.write.indexer import Indexer
from hashdb.write.state import StoreState
from hashdb.write.tail import TAIL_ROWS, TailRows

#: The source of a round that many calls may have added to.
ADDED = "add"


def commit(indexer: Indexer, state: StoreState, change: Change, fitted: Fitted | None, coded: Spool | None) -> None:
    """`coded` has the rows that arrive, with their codes."""
    with indexer.publishing(state.stored) as tail, state.database.commit(state.stored) as this:
        db, number = this.db, this.change
        if coded and state.stored is None:
            migrate.create(db, state.settings, "VARCHAR" if coded.schema.field("id").type == pa.string() else "BIGINT")
        _evolve_schema(this, state, change.report.source, [*filter(None, (change.updates, coded))])
        if fitted and change.relabelled:
            entries.keep_history(db, change.replaced, fitted.first_arrival, fitted.round)
        entries.delete(db, state.settings.bits, change.replaced, number)
        tail.delete(change.replaced)
        if fitted:
            if coded:
                _add_items(db, state, change, fitted, coded, number, tail)
            _log_round(this, state, change, fitted, coded)
        if change.updates:
            tail.changed()
            metadata.update(db, change.updates.reader, metadata_names(change.updates.schema), number)
        for name, encoder in change.encoders.items():
            if name in state.context.modalities and state.context.modalities[name].encoder != encoder:
                catalog.set_encoder(db, name, encoder)
                this.reload()
        this.next_id = max(state.context.next_id, change.stats.largest_id + 1)
        options = asdict(change.column_options)
        if not (state.stored and options == state.stored.column_options):
            catalog.remember(db, options)
            this.reload()


def _evolve_schema(this: PendingCommit, state: StoreState, source: str, spools: list[Spool]) -> None:
    types = state.stored.metadata if state.stored else {}
    for rows in spools:
        if metadata.evolve_schema(this.db, types, rows.reader, metadata_names(rows.schema), source):
            id_type, types = catalog.entry_types(this.db)
            interface.install(this.db, state.settings.bits, id_type, list(types))
            this.reload()


def _add_items(
    db: Transaction, state: StoreState, change: Change, fitted: Fitted, coded: Spool, number: int, tail: TailRows
) -> None:
    def numbered(spool: Spool, columns: list[str]) -> Iterator[tuple[entries.Arrivals, pa.RecordBatch]]:
        start = fitted.first_arrival
        for batch in spool.batches(columns) if columns else ():
            yield np.arange(start, start := start + len(batch)), batch

    def rows() -> Iterator[pa.RecordBatch]:
        columns = ["id", "labels", *metadata_names(coded.schema), *word_columns(state.settings.bits)]
        for arrivals, batch in numbered(coded, columns):
            batch = batch.append_column("arrival", to_arrow(arrivals))
            batch = batch.append_column("round", to_arrow(np.full(len(batch), fitted.round, np.int32)))
            tail.add(batch)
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
            matrix = to_matrix(batch["vector"], len(batch["vector"][0]))
            if coded.rows <= TAIL_ROWS:
                tail.add_vectors(batch["modality"][0].as_py(), batch["arrival"].to_pylist(), matrix)
            yield batch.append_column("fingerprint", to_arrow(fingerprints(matrix)))

    tables = {"hashdb_entries": rows(), "hashdb_thumbnails": by_modality(coded, THUMBNAIL, "jpeg")}
    if state.settings.keep_features or fitted.outcome is None:  # rows that wait are trained on from their features
        tables["hashdb_vectors"] = vectors()
    for table, batches in tables.items():
        if len(first := list(islice(batches, 2))) == 1:
            db.append(table, pa.Table.from_batches(first))
        elif first:
            db.append(table, pa.RecordBatchReader.from_batches(first[0].schema, chain(first, batches)))


def _log_round(this: PendingCommit, state: StoreState, change: Change, fitted: Fitted, coded: Spool | None) -> None:
    db, outcome, bits, last = this.db, fitted.outcome, state.settings.bits, state.stored and state.stored.last
    codes = (entries.codes_of(batch, bits) for batch in (coded.batches(word_columns(bits)) if coded else ()))
    record = RoundRecord(
        fitted.round,
        datetime.now(UTC).replace(tzinfo=None),
        change.report.source if outcome else ADDED,
        fitted.first_arrival,
        rows=coded.rows if coded else 0,
        new_classes=len(fitted.new_classes),
        trained=bool(outcome and outcome.version),
        train_seconds=fitted.seconds,
        score=outcome.score if outcome else None,
        codes_checksum=verify.codes_checksum(codes) if outcome else "",
        version_checksum=versions.checksum(outcome.version if outcome else {}),
        waiting=outcome is None,
    )
    if fitted.new_classes:
        catalog.add_classes(db, fitted.round, fitted.new_classes)
    if outcome:
        _save_learning(db, state, change, fitted, outcome)
    else:
        earlier = last if last and last.round == record.round else record._replace(rows=0, new_classes=0)
        checksum = verify.added_checksum(
            earlier.codes_checksum, range(record.first_arrival, record.end), np.vstack([*codes])
        )
        rows, new_classes = earlier.rows + record.rows, earlier.new_classes + record.new_classes
        record = earlier._replace(rows=rows, new_classes=new_classes, codes_checksum=checksum)
    if this.catalog and this.catalog.last.round == record.round and not change.relabelled:
        this.catalog = replace(this.catalog, last=record, waiting=this.catalog.waiting + fitted.rows)
    else:
        this.reload()
    if last and last.round == record.round:
        catalog.update_round(
            db, last.round, rows=record.rows, new_classes=record.new_classes, codes_checksum=record.codes_checksum
        )
    else:
        catalog.add_round(db, record)


def _save_learning(db: Transaction, state: StoreState, change: Change, fitted: Fitted, outcome: Outcome) -> None:
    for name, total in change.stats.sums.items():
        modality = Modality(change.stats.widths[name], change.encoders.get(name))
        mean = (total / change.stats.vectors[name]).tolist()
        catalog.add_modality(db, name, fitted.round, modality, mean, change.stats.scales[name].usual)
    fitted.before.functions.save(db, fitted.round, outcome.version, fitted.before.newest)
    versions.save_state(db, fitted.before.arrays, outcome.state)
    if change.already_stored:
        entries.stop_waiting(db, state.settings.keep_features)
