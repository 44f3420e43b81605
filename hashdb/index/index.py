"""The segments of one state of a store, searched as one. Its rows are numbered through them in turn."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import Codes
from hashdb.index import native, scan
from hashdb.index.array_file import Damaged
from hashdb.index.code_blocks import Searched
from hashdb.index.cosine.arguments import CosineSegment
from hashdb.index.segment import Rows, Segment
from hashdb.index.weights import Weights

#: New rows are merged with a segment of up to this many times as many. More means fewer segments for a search to
#: visit, and each row sorted more often.
MERGE_RATIO = 2
#: Up to this many rows are cut out one by one, which is quicker than `take` and spares importing pyarrow.compute.
SLICED_ROWS = 100


def merge_from(segments: Sequence[Segment], arriving: int) -> int:
    """The first segment to make again along with the arriving rows.

    Sizes then fall geometrically, so there are O(log n) segments and a row is sorted O(log n) times. One that has
    lost a third of its rows is made again too.
    """
    first = next((place for place, part in enumerate(segments) if 3 * part.live < 2 * len(part)), len(segments))
    merged = arriving + sum(part.live for part in segments[first:])
    while first and segments[first - 1].live <= MERGE_RATIO * merged:
        first -= 1
        merged += segments[first].live
    return first


class Index:
    def __init__(self, segments: Sequence[Segment], schema: pa.Schema) -> None:
        self.segments, self.schema = tuple(segments), schema
        self.starts = [0, *accumulate(map(len, segments))]
        self._keys = tuple(part.compiled for part in segments)
        self._integer_ids = pa.types.is_integer(schema.field("id").type)
        #: How many blocks a query of the last search read.
        self.blocks_read = 0

    def restricted(self, keep: NDArray[np.bool_]) -> "Index":
        """Only the rows for which `keep` holds. Nothing but a bit for each row is copied."""
        masks = (np.packbits(flags, bitorder="little") for flags in np.split(keep, self.starts[1:])[:-1])
        return Index(
            [replace(part, filter_mask=mask) for part, mask in zip(self.segments, masks, strict=True)], self.schema
        )

    def nearest(self, weights: Weights, k: int, radius: int | None = None, threads: int = 1) -> scan.Hits:
        hits, blocks = scan.nearest(self._searched, weights, k, radius, threads, self.blocks_read)
        self.blocks_read = blocks // max(len(weights.base), 1)
        return hits

    def sketches(self, modality: str) -> list[CosineSegment]:
        """Of the segments that have any vector of this modality."""
        return [part.sketches[modality] for part in self.segments if modality in part.sketches]

    def copies(self, modality: str, fingerprint: int) -> NDArray[np.int64]:
        """The allowed items whose vector has this fingerprint, in order of arrival."""
        found = [np.empty(0, np.int64)]
        for part in self.sketches(modality):
            if len(positions := part.sketches.copies(fingerprint)):
                found.append(part.sketches.arrivals[positions[part.allows(positions)]].astype(np.int64))
        return np.sort(np.concatenate(found))

    def locate(self, arrivals: NDArray[np.int64]) -> tuple[Rows, pa.Array]:
        """The rows and the ids of live items. An item that was written again has its live row in the later segment."""
        if native.path() is None:
            rows, ids = np.full(len(arrivals), -1), None
            for start, part in zip(self.starts, self.segments, strict=False):
                found, own = part.rows_of(arrivals)
                rows[found] = start + own
            if (rows < 0).any():
                raise Damaged("it has no row for an item that it found")
        else:
            rows, ids = native.locate(self._keys, arrivals)
        return rows, to_arrow(ids) if self._integer_ids and ids is not None else self.take(["id"], rows)[0]

    def allows(self, arrivals: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of these live items passes the filter."""
        passes = np.ones(len(arrivals), np.bool_)
        for part in self.segments:
            if part.filter_mask is not None:
                found, rows = part.rows_of(arrivals)
                passes[found] = part.filter_mask[rows >> 3] >> (rows & 7) & 1
        return passes

    def find(self, wanted: int | str) -> tuple[int, int] | None:
        """The row and the arrival of the item with this id."""
        for start, part in zip(self.starts[-2::-1], self.segments[::-1], strict=True):
            if (row := part.find(wanted)) is not None:
                return start + row, int(part.keys["arrivals"][row])
        return None

    def code(self, row: int) -> Codes:
        place = bisect_right(self.starts, row) - 1
        return self.segments[place].codes.of_rows(np.array([row - self.starts[place]]))

    def take(self, names: Sequence[str], rows: Rows) -> list[pa.Array | pa.ChunkedArray]:
        fields, (starts, batches) = [self.schema.field(name) for name in names], self._batches
        if not len(rows):
            return [pa.nulls(0, field.type) for field in fields]
        if len(rows) <= SLICED_ROWS:
            places = [(batches[at := bisect_right(starts, row) - 1], row - starts[at]) for row in rows.tolist()]
            return [
                pa.concat_arrays([part.columns.column(batch, field).slice(row, 1) for (part, batch), row in places])
                for field in fields
            ]
        distinct, back = np.unique(rows, return_inverse=True)
        by_batch = zip(starts, batches, np.split(distinct, np.searchsorted(distinct, starts[1:])), strict=True)
        wanted = [(part.columns, batch, to_arrow(own - start)) for start, (part, batch), own in by_batch if len(own)]
        taken = ([columns.column(batch, field).take(own) for columns, batch, own in wanted] for field in fields)
        return [pa.chunked_array(pieces).take(to_arrow(back)) for pieces in taken]

    def table(self, names: Sequence[str]) -> pa.Table:
        """Every row, removed ones too."""
        batches = self._batches[1]
        return pa.table(
            {
                field.name: pa.chunked_array([part.columns.column(batch, field) for part, batch in batches], field.type)
                for field in map(self.schema.field, names)
            }
        )

    def arrivals(self) -> NDArray[np.uint32]:
        return np.concatenate([np.empty(0, np.uint32), *(part.keys["arrivals"] for part in self.segments)])

    @cached_property
    def _searched(self) -> tuple[Searched, ...]:
        return tuple(part.codes.searched(part.allowed_codes) for part in self.segments)

    @cached_property
    def _batches(self) -> tuple[list[int], list[tuple[Segment, int]]]:
        """The first row of each batch of columns, and its segment and its number there."""
        starts = [
            start + row
            for start, part in zip(self.starts, self.segments, strict=False)
            for row in part.columns.first_rows
        ]
        return starts, [(part, batch) for part in self.segments for batch in range(len(part.columns.first_rows))]
