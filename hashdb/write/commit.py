"""Writing a change, in one transaction."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow, to_flags, to_matrix
from hashdb.hashing.methods import Outcome
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import ORIGINAL, THUMBNAIL, VECTOR, metadata_names, prefixed
from hashdb.io.spool import Spool
from hashdb.schema import Catalog, Modality, RoundRecord
from hashdb.settings import PAPERS_ROWS
from hashdb.storage import catalog, entries, interface, metadata, migrate, verify, versions
from hashdb.storage.database import PendingCommit
from hashdb.storage.transaction import Transaction, word_columns
from hashdb.write.change import Change
from hashdb.write.delete import remove
from hashdb.write.fit import Fitted
from hashdb.write.indexer import Indexer
from hashdb.write.state import StoreState
from hashdb.write.tail import TAIL_ROWS, TailRows

#: The source of a round that many calls may have added to.
ADDED = "add"


def commit(indexer: Indexer, state: StoreState, change: Change, fitted: Fitted | None, coded: Spool | None) -> Catalog:
    """`coded` has the rows that arrive, with their codes."""
    with indexer.publishing(state.stored) as tail, state.database.commit(state.stored) as this:
        db, number, stored = this.db, this.change, state.stored
        if coded and stored is None:
            migrate.create(db, state.settings, "VARCHAR" if coded.schema.field("id").type == pa.string() else "BIGINT")
        if state.is_pinning:
            catalog.set_store(db, settings=asdict(state.settings))
        if change.edit:
            change.edit(this)
        _evolve_schema(this, state, change.report.source, [*filter(None, (change.updates, coded))])
        if fitted and change.returning is not None and len(again := np.flatnonzero(change.returning != entries.ABSENT)):
            kept = entries.keep_history(db, change.returning[again], fitted.first_arrival + again, fitted.round)
            if kept and this.catalog:
                this.catalog = replace(this.catalog, relabelled_in=fitted.round)
        if stored and len(change.replaced):
            remove(this, tail, stored, change.replaced)
        if fitted:
            if coded:
                _add_items(db, state, change, fitted, coded, number, tail)
                this.count(labelled=change.stats.labelled)
            _log_round(this, state, change, fitted, coded)
        if change.updates:
            tail.changed()
            metadata.update(db, change.updates.reader, metadata_names(change.updates.schema), number)

        known = state.context.modalities
        edited = {name: new for name, new in change.modalities.items() if name in known}
        for name, modality in edited.items():
            catalog.set_modality(db, name, **catalog.modality_columns(modality))
        options = change.column_options and asdict(change.column_options)
        if remembers := options and not (stored and options == stored.column_options):
            catalog.set_store(db, layout=options)
        if edited or remembers or change.edit or state.is_pinning:
            this.reload()
        this.counts = this.counts._replace(next_id=max(state.context.next_id, change.stats.largest_id + 1))
    assert this.catalog
    return this.catalog


def _evolve_schema(this: PendingCommit, state: StoreState, source: str, spools: list[Spool]) -> None:
    types = state.stored.metadata if state.stored else {}
    for rows in spools:
        if metadata.evolve_schema(this.db, types, rows.reader, metadata_names(rows.schema), source):
            types = catalog.entry_types(this.db)[1]
            interface.install(this.db)
            this.reload()


def _add_items(
    db: Transaction, state: StoreState, change: Change, fitted: Fitted, coded: Spool, number: int, tail: TailRows
) -> None:
    def rows() -> Iterator[pa.RecordBatch]:
        columns = ["id", "labels", *metadata_names(coded.schema), *word_columns(state.settings.bits)]
        for numbers, batch in coded.numbered(columns):
            batch = batch.append_column("arrival", to_arrow(fitted.first_arrival + numbers))
            batch = batch.append_column("round", to_arrow(np.full(len(batch), fitted.round, np.int32)))
            tail.add(batch)
            yield batch.append_column("hashdb_change", pa.repeat(number, len(batch)))

    def by_modality(spool: Spool, prefix: str, title: str) -> Iterator[pa.RecordBatch]:
        """The values that are not null, beside their arrival and modality, and for a picture its original."""
        columns = prefixed(spool.schema, prefix)
        originals = prefixed(spool.schema, ORIGINAL) if prefix == THUMBNAIL else {}
        for numbers, batch in spool.numbered([*columns.values(), *originals.values()]) if columns else ():
            for name, column in columns.items():
                if len(present := fitted.first_arrival + numbers[to_flags(valid := batch[column].is_valid())]):
                    own = {"arrival": present, "modality": pa.repeat(name, len(present))}
                    own[title] = batch[column].drop_null()
                    if name in originals:
                        own["path"], own["fingerprint"] = batch[originals[name]].filter(valid).flatten()
                    yield pa.record_batch(own)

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
    for old, new in change.lesson.heirs.items():
        catalog.swap_classes(db, old, new)
    if outcome:
        _save_learning(this, state, change, fitted, outcome)
    else:
        earlier = last if last and last.round == record.round else record._replace(rows=0, new_classes=0)
        checksum = verify.added_checksum(
            earlier.codes_checksum, range(record.first_arrival, record.end), np.vstack([*codes])
        )
        rows, new_classes = earlier.rows + record.rows, earlier.new_classes + record.new_classes
        record = earlier._replace(rows=rows, new_classes=new_classes, codes_checksum=checksum)
    if this.catalog and this.catalog.last.round == record.round:
        this.catalog = replace(this.catalog, last=record, waiting=this.catalog.waiting + fitted.rows)
    else:
        this.reload()
    if last and last.round == record.round:
        catalog.update_round(
            db, last.round, rows=record.rows, new_classes=record.new_classes, codes_checksum=record.codes_checksum
        )
    else:
        catalog.add_round(db, record)


def _save_learning(this: PendingCommit, state: StoreState, change: Change, fitted: Fitted, outcome: Outcome) -> None:
    db, stats, stored = this.db, change.stats, state.stored
    for name, total in stats.sums.items():
        if name != change.lesson.new_model:
            modality = change.modalities.get(name) or Modality(stats.widths[name])
            db.insert(
                "hashdb_modalities", modality=name, round=fitted.round, mean=[], **catalog.modality_columns(modality)
            )
        # Seen from itself, a lone vector would have no direction.
        mean = total / stats.vectors[name] * (stats.vectors[name] > 1)
        shortest, longest = stats.scales[name].usual or (None, None)
        catalog.set_modality(db, name, mean=mean.tolist(), shortest=shortest, longest=longest)
    fitted.before.functions.save(db, fitted.round, outcome.version, fitted.before.newest)
    versions.save_state(db, fitted.before.arrays, outcome.state)
    if change.lesson.stored and not change.lesson.new_model:
        entries.stop_waiting(db, state.settings.keep_features)
    if outcome.forgot:
        this.counts = this.counts._replace(forgotten=this.counts.departed)
    so_far = stored.ranks_by_codes if stored else stats.labelled >= PAPERS_ROWS
    if (
        outcome.version
        and (so_far or not stored)
        and not catalog.suits_codes(db, state.settings, this.counts.labelled, so_far)
    ):
        catalog.set_store(db, ranks_by_codes=False)
