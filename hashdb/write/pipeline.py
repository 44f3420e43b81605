"""One round, from checked rows to its commit. All but `write` runs outside DuckDB's lock."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow, to_matrix
from hashdb.bits import Bits, pack
from hashdb.errors import InputError
from hashdb.hashing.rows import Chunk, Reduce, Rows
from hashdb.hashing.training import run_round
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import THUMBNAIL, VECTOR, metadata_names, prefixed
from hashdb.io.column_options import ColumnOptions
from hashdb.io.progress import progress
from hashdb.io.spool import Spool
from hashdb.limits import MAX_ITEMS, MAX_MODALITIES
from hashdb.report import Report
from hashdb.schema import Encoder, Modality
from hashdb.settings import Train
from hashdb.storage import catalog, entries, functions, metadata, migrate, verify
from hashdb.storage.sqltext import Connection, append, word_columns
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats, RowMaker, check_classes

T = TypeVar("T")


@dataclass(frozen=True)
class Coder:
    """Gives a checked batch its code columns, and drops its vectors. It can be pickled."""

    rows: RowMaker
    encode: Callable[[Rows], Bits]
    bits: int

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self.with_codes(batch, self.rows(batch))

    def with_codes(self, batch: pa.RecordBatch, rows: Rows) -> pa.RecordBatch:
        """For a caller that already has the batch's `rows`."""
        codes = pack(self.encode(rows)).view(np.int64)
        coded = batch.select(["id", "labels", *metadata_names(batch.schema)])
        for word, values in zip(word_columns(self.bits), codes.T, strict=True):
            coded = coded.append_column(word, to_arrow(values))
        return coded


class Round:
    def __init__(self, past: StoreState, source: str, stats: ChunkStats) -> None:
        self.past, self.source, self.stats = past, source, stats
        last = past.stored.last if past.stored else None
        self.number, self.first_arrival = (last.round + 1, last.end) if last else (1, 0)
        # In sorted order, so that class numbers do not depend on the order of the rows.
        self.new_classes = sorted(stats.labels.keys() - set(past.classes))
        self.classes = past.classes + self.new_classes
        self.rows = RowMaker(pa.array(self.classes, pa.string()), dict(sorted(stats.widths.items())))
        check_classes(len(self.classes))
        if len(stats.widths.keys() | past.context.modalities.keys()) > MAX_MODALITIES:
            raise InputError(
                f"{source}: a store takes up to {MAX_MODALITIES} modalities. Keep some columns as --metadata."
            )
        if self.first_arrival + stats.rows > MAX_ITEMS:
            raise InputError(f"{source}: a store takes up to {MAX_ITEMS:,} items, counting deleted ones.")

    def learn(self, over: Reduce, train: Train) -> Coder:
        past, stats, start = self.past, self.stats, time.perf_counter()
        class_rows = np.array([stats.labels[label] for label in self.classes], np.int64)
        chunk = Chunk(self.number, stats.rows, self.rows.widths, class_rows, len(past.classes), over)
        self.outcome = run_round(past.settings, past.state, past.newest, chunk, train)
        self.seconds = time.perf_counter() - start
        return Coder(self.rows, self.outcome.encode, past.settings.bits)

    def learn_here(self, spool: Spool, train: Train, folder: Path) -> Spool:
        """Learns from a spool in this process, and returns its rows with their codes."""

        def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
            batches = progress(spool.batches(self.rows.columns), "Training", spool.rows)
            return reduce(combine, (summarise(self.rows(batch)) for batch in batches))

        coder = self.learn(over, train)
        return Spool(folder / "coded", map(coder, progress(spool.batches(), "Encoding", spool.rows)))

    def write(
        self,
        connection: Connection,
        coded: Spool,
        kept: Spool,
        replaced: entries.Arrivals,
        choices: ColumnOptions,
        encoders: Mapping[str, Encoder],
    ) -> None:
        """`coded` has the rows with their codes, and `kept` the same rows' vectors and thumbnails."""
        past, stats, bits = self.past, self.stats, self.past.settings.bits
        if past.stored is None:
            migrate.create(connection)
            catalog.begin(
                connection, past.settings, "VARCHAR" if coded.schema.field("id").type == pa.string() else "BIGINT"
            )
        names = metadata_names(coded.schema)
        metadata.evolve_schema(connection, bits, coded.reader, names, self.source)
        entries.delete(connection, bits, replaced, catalog.count_change(connection))

        _append_all(connection, "hashdb_entries", self._entries(coded, ["id", "labels", *names, *word_columns(bits)]))
        if past.settings.keep_features:
            _append_all(connection, "hashdb_vectors", self._vectors(kept))
        _append_all(connection, "hashdb_thumbnails", self._thumbnails(kept))

        for name, total in stats.sums.items():
            modality = Modality(stats.widths[name], encoders.get(name))
            catalog.add_modality(connection, name, self.number, modality, (total / stats.vectors[name]).tolist())
        version = self.outcome.version
        past.versions.save(connection, self.number, version)
        functions.save_state(connection, past.state, self.outcome.state)
        record = catalog.RoundRecord(
            self.number,
            datetime.now(UTC).replace(tzinfo=None),
            self.source,
            self.first_arrival,
            stats.rows,
            len(self.new_classes),
            bool(version),
            self.seconds,
            self.outcome.score,
            verify.codes_checksum(entries.codes_of(batch, bits) for batch in coded.batches(word_columns(bits))),
            functions.checksum(version),
        )
        next_id = max(past.context.next_id, stats.largest_id + 1)
        catalog.add_round(connection, record, self.new_classes, asdict(choices), next_id)

    def report(self) -> Report:
        notes = [*self._doubts_about_labels(), *self.outcome.notes]
        trained, score = bool(self.outcome.version), self.outcome.score
        return Report(
            self.source, self.number, self.stats.rows, self.new_classes, trained, self.seconds, score, notes=notes
        )

    def _doubts_about_labels(self) -> Iterator[str]:
        new, by_case = set(self.new_classes), defaultdict(list)
        for label in self.classes:
            by_case[label.casefold()].append(label)
        twins = [
            " and ".join(map(repr, group)) for group in by_case.values() if len(group) > 1 and new.intersection(group)
        ]
        if twins:
            yield f"Warning: these labels differ only in case, and are separate classes: {'; '.join(twins[:10])}."
        if blanks := sorted(new & {"NA", "N/A", "#N/A", "NULL", "null", "None"}):
            yield f"Warning: {blanks[0]!r} is taken as a class. Leave the cell empty for a row that has no label."
        known = set(self.classes)
        for label in self.new_classes:
            if any(mark in label and set(map(str.strip, label.split(mark))) & known for mark in ",;|"):
                yield f'Warning: {label!r} is taken as one class. For several labels, give a list, as in ["a", "b"].'
                break

    def _numbered(self, spool: Spool, columns: list[str]) -> Iterator[tuple[entries.Arrivals, pa.RecordBatch]]:
        start = self.first_arrival
        for batch in spool.batches(columns):
            yield np.arange(start, start := start + len(batch)), batch

    def _entries(self, coded: Spool, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for arrivals, batch in self._numbered(coded, columns):
            yield batch.append_column("arrival", to_arrow(arrivals)).append_column(
                "round", pa.repeat(self.number, len(batch))
            )

    def _by_modality(self, kept: Spool, columns: dict[str, str]) -> Iterator[tuple[str, pa.RecordBatch, pa.Array]]:
        """The values that are not null, beside their arrival and modality."""
        for arrivals, batch in self._numbered(kept, list(columns.values())) if columns else ():
            for name, column in columns.items():
                present = arrivals[batch[column].is_valid().to_numpy(zero_copy_only=False)]
                if len(present):
                    whose = pa.record_batch({"arrival": present, "modality": pa.repeat(name, len(present))})
                    yield name, whose, batch[column].drop_null()

    def _vectors(self, kept: Spool) -> Iterator[pa.RecordBatch]:
        for name, whose, vectors in self._by_modality(kept, prefixed(kept.schema, VECTOR)):
            prints = fingerprints(to_matrix(vectors, self.stats.widths[name]))
            yield whose.append_column("fingerprint", to_arrow(prints)).append_column("vector", vectors)

    def _thumbnails(self, kept: Spool) -> Iterator[pa.RecordBatch]:
        for _, whose, jpegs in self._by_modality(kept, prefixed(kept.schema, THUMBNAIL)):
            yield whose.append_column("jpeg", jpegs)


def standing_coder(past: StoreState, source: str, widths: Mapping[str, int], batch: pa.RecordBatch) -> Coder:
    """How any round that does not train codes rows of known classes and modalities. Only `batch`'s columns are read."""
    this = Round(past, source, ChunkStats(widths=dict(widths)))
    return this.learn(this.rows(batch[:0]).reduce, "never")


def _append_all(connection: Connection, table: str, batches: Iterator[pa.RecordBatch]) -> None:
    if (first := next(batches, None)) is not None:
        append(connection, table, pa.RecordBatchReader.from_batches(first.schema, chain([first], batches)))
