"""A bulk load in one pass: rows are coded as they are read, so their vectors are never written to disk."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from hashdb.hashing.drift import SAMPLE_ROWS
from hashdb.hashing.rows import Rows
from hashdb.settings import OnConflict, Train
from hashdb.write.pipeline import Coder, Round, standing_coder
from hashdb.write.state import StoreState
from hashdb.write.stats import ChunkStats


class Unforeseen(Exception):
    """The chunk needs more than the store's standing way of coding, and must be read again the usual way."""


def worth_trying(past: StoreState, given: Any, train: Train, on_conflict: OnConflict) -> bool:
    """Nothing may need the vectors later, no row may be dropped, and the chunk must bear being read twice."""
    is_file = isinstance(given, str | os.PathLike) and Path(given).expanduser().is_file()
    return is_file and train == "never" and on_conflict == "error" and not past.settings.keep_features


class OnePass:
    def __init__(self, past: StoreState, source: str, stats: ChunkStats) -> None:
        """`stats` must have counted each batch by the time it arrives here."""
        self._past, self._source, self._census = past, source, stats
        self._classes = set(past.classes)
        self._coder: Coder | None = None
        self._sample: Rows | None = None

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        widths = self._census.widths
        foreseen = self._coder.rows.widths if self._coder else self._past.newest
        if not (widths.keys() <= foreseen.keys() and self._census.labels.keys() <= self._classes):
            raise Unforeseen
        self._coder = self._coder or standing_coder(self._past, self._source, widths, batch)
        rows = self._coder.rows(batch)
        self._add_to_sample(rows)
        return self._coder.with_codes(batch, rows)

    def _add_to_sample(self, rows: Rows) -> None:
        if self._sample is not None:
            highest = self._sample.keys[-1] if len(self._sample) == SAMPLE_ROWS else rows.keys.max()
            rows = self._sample.joined(rows.take(rows.keys <= highest))
        self._sample = rows.lowest(SAMPLE_ROWS, rows.labelled)

    def finish(self, this: Round) -> None:
        """Of such a round's rows, learning reads only those that score the current version."""
        assert self._sample is not None
        this.learn(self._sample.reduce, "never")
