"""The segments of one state of a store, searched as one. Its rows are numbered through them in turn."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.bits import Codes
from hashdb.index import scan
from hashdb.index.columns import Columns
from hashdb.index.cosine.nearest import CosineSegment
from hashdb.index.segment import Rows, Segment, locate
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
        self._keys = tuple(part.keys for part in segments)
        self._has_numbers = bool(segments) and "ids" in self._keys[0]
        #: How many blocks a query of the last search read.
        self.blocks_read = 0

    def restricted(self, keep: NDArray[np.bool_]) -> "Index":
        """Only the rows for which `keep` holds. Nothing but a bit for each row is copied."""
        masks = (np.packbits(flags, bitorder="little") for flags in np.split(keep, self.starts[1:])[:-1])
        return Index(
            [replace(part, filter_mask=mask) for part, mask in zip(self.segments, masks, strict=True)], self.schema
        )

    def nearest(self, weights: Weights, k: int, radius: int | None = None, threads: int = 1) -> scan.Hits:
        searched = tuple(part.by_codes() for part in self.segments)
        hits, blocks = scan.nearest(searched, weights, k, radius, threads, self.blocks_read)
        self.blocks_read = blocks // max(len(weights.base), 1)
        return hits

    def sketches(self, modality: str) -> list[CosineSegment]:
        """Of the segments that have any vector of this modality."""
        return [part.by_cosine(modality) for part in self.segments if modality in part.sketches]

    def allowed(self) -> NDArray[np.bool_]:
        """By row."""
        return np.concatenate([np.empty(0, np.bool_), *(part.is_allowed() for part in self.segments)])

    def copies(self, modality: str, fingerprint: int) -> NDArray[np.int64]:
        """The allowed items whose vector has this fingerprint, in order of arrival."""
        found = [np.empty(0, np.int64)]
        for part in self.sketches(modality):
            if len(positions := part.sketches.copies(fingerprint)):
                found.append(part.sketches["arrivals"][positions[part.allows(positions)]].astype(np.int64))
        return np.sort(np.concatenate(found))

    def locate(self, arrivals: NDArray[np.int64]) -> tuple[Rows, pa.Array]:
        """The rows and the ids of live items."""
        rows, ids = locate(self._keys, arrivals)
        return rows, to_arrow(ids) if self._has_numbers else self.take(["id"], rows)[0]

    def find(self, wanted: int | str) -> tuple[int, int] | None:
        """The row and the arrival of the item with this id."""
        for start, part in zip(self.starts[-2::-1], self.segments[::-1], strict=True):
            if (row := part.find(wanted)) is not None:
                return start + row, part.keys.take("arrivals", np.array([row])).item()
        return None

    def code(self, row: int) -> Codes:
        place = bisect_right(self.starts, row) - 1
        return self.segments[place].codes.of_rows(np.array([row - self.starts[place]]))

    def take(self, names: Sequence[str], rows: Rows) -> list[pa.Array | pa.ChunkedArray]:
        fields = [self.schema.field(name) for name in names]
        if not len(rows):
            return [pa.nulls(0, field.type) for field in fields]
        if len(rows) <= SLICED_ROWS:
            places = [*map(self._place, rows.tolist())]
            return [
                pa.concat_arrays([columns.column(batch, field).slice(row, 1) for columns, batch, row in places])
                for field in fields
            ]
        starts = [start + row for start, part in self.numbered() for row in part.columns.first_rows]
        distinct, back = np.unique(rows, return_inverse=True)
        by_batch = zip(starts, np.split(distinct, np.searchsorted(distinct, starts[1:])), strict=True)
        wanted = [(*self._place(start)[:2], to_arrow(own - start)) for start, own in by_batch if len(own)]
        taken = ([columns.column(batch, field).take(own) for columns, batch, own in wanted] for field in fields)
        return [pa.chunked_array(pieces).take(to_arrow(back)) for pieces in taken]

    def nbytes(self, names: Sequence[str], arrivals: NDArray[np.int64]) -> int:
        """What `take` would copy for these items."""
        rows, times = np.unique(locate(self._keys, arrivals)[0], return_counts=True)
        fields, places = [*map(self.schema.field, names)], map(self._place, rows.tolist())
        sizes = [sum(own.column(batch, field).slice(row, 1).nbytes for field in fields) for own, batch, row in places]
        return int(times @ sizes)

    def table(self, names: Sequence[str]) -> pa.Table:
        """Every row, removed ones too."""
        columns = [
            pa.chunked_array([batch for part in self.segments for batch in part.columns.batches(field)], field.type)
            for field in map(self.schema.field, names)
        ]
        return pa.Table.from_arrays(columns, names)

    def arrivals(self) -> NDArray[np.uint32]:
        return np.concatenate([np.empty(0, np.uint32), *(keys["arrivals"] for keys in self._keys)])

    def numbered(self) -> Iterator[tuple[int, Segment]]:
        """Each segment, after its first row."""
        return zip(self.starts, self.segments, strict=False)

    def _place(self, row: int) -> tuple[Columns, int, int]:
        """A row's columns, its batch in those, and its row there."""
        place = bisect_right(self.starts, row) - 1
        columns, row = self.segments[place].columns, row - self.starts[place]
        firsts = columns.first_rows
        batch = bisect_right(firsts, row) - 1
        return columns, batch, row - firsts[batch]
