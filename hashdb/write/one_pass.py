"""A bulk load in one pass: rows are coded as they are read, so their vectors are never written to disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from hashdb.hashing.drift import SAMPLE_ROWS
from hashdb.hashing.rows import Reduce, Rows
from hashdb.io.spool import Spool
from hashdb.settings import OnConflict, TrainOrWait
from hashdb.write.fit import Coder, untrained_coder
from hashdb.write.sources import is_file
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats, RowMaker


class Unforeseen(Exception):
    """The chunk has a new class or modality, and must be read again the usual way."""


def worth_trying(state: StoreState, given: Any, train: TrainOrWait, on_conflict: OnConflict) -> bool:
    """Nothing may need the vectors later, no row may be dropped, and the chunk must bear being read twice."""
    return train == "never" and on_conflict == "error" and not state.settings.keep_features and is_file(given)


class OnePass:
    """An executor whose work is done by the time it is asked."""

    def __init__(self, state: StoreState) -> None:
        self._state = state

    def run(self, folder: Path, batches: Iterator[pa.RecordBatch], stats: ChunkStats) -> Spool:
        """`stats` must have counted each batch by the time it arrives."""
        self._coded = Spool(folder / "coded", self._coding(batches, stats))
        return self._coded

    def reduce(self, rows: RowMaker) -> Reduce:
        """Of such a round's rows, learning reads only those that score the current version."""
        return self._sample.reduce

    def encode(self, coder: Coder) -> Spool:
        return self._coded

    def _coding(self, batches: Iterator[pa.RecordBatch], stats: ChunkStats) -> Iterator[pa.RecordBatch]:
        classes, coder = set(self._state.all_learned.classes), None
        for batch in batches:
            foreseen = coder.rows.widths if coder else self._state.context.modalities
            if not (stats.widths.keys() <= foreseen.keys() and stats.labels.keys() <= classes):
                raise Unforeseen
            if coder is None:
                coder = untrained_coder(self._state, stats.widths, batch)
                self._sample: Rows = coder.rows(batch[:0])
            rows = coder.rows(batch)
            highest = self._sample.keys[-1] if len(self._sample) == SAMPLE_ROWS else rows.keys.max()
            joined = self._sample.joined(rows.take(rows.keys <= highest))
            self._sample = joined.lowest(SAMPLE_ROWS, joined.labelled)
            yield coder(batch, rows)
