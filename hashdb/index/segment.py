"""An immutable set of items, with all that a search needs of them. Its rows are in order of arrival."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.bits import Codes, words_for
from hashdb.index import codes, columns, native
from hashdb.index.array_file import ArrayFile, Arrays
from hashdb.index.codes import CodeBlocks, Searched
from hashdb.index.columns import Columns
from hashdb.index.cosine.nearest import CosineSegment
from hashdb.index.cosine.row_labels import LabelSets
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.folder import Parts

#: A scan of fewer codes takes microseconds, and sorting them would save next to none.
SORTED_ROWS = 32_768

Rows = NDArray[np.int64]
Bitmap = NDArray[np.uint8]  # lowest bit first
NO_ROWS: Rows = np.empty(0, np.int64)


class Items(NamedTuple):
    """A batch, as the store gives it."""

    arrivals: NDArray[np.int64]
    codes: Codes
    columns: pa.RecordBatch


class Keys(ArrayFile):
    """`arrivals`, the rows in `id_order`, and the ids themselves: `ids`, or else `id_text` cut at `id_starts`."""

    KIND = "keys"

    def find(self, wanted: int | str) -> int | None:
        own = wanted.encode(errors="surrogatepass") if isinstance(wanted, str) else wanted
        if native.path() is not None:
            return native.core.find(self.compiled, own)
        order = self["id_order"].data
        place = bisect_left(order, own, key=self._id)
        return order[place] if place < len(order) and self._id(order[place]) == own else None

    def _id(self, row: int) -> Any:
        if "ids" in self:
            return self["ids"].item(row)
        return self["id_text"][slice(*self["id_starts"][row : row + 2])].tobytes()


class Removed(ArrayFile):
    """The sorted `rows` of a segment that have since been deleted or written again."""

    KIND = "removed"


class Terms(ArrayFile):
    """A segment's keyword index: see `keywords/postings.py`."""

    KIND = "terms"


@dataclass(eq=False)
class Segment:
    #: It holds the rows that commits after this one wrote, up to the next segment's.
    since: int
    rows: int
    keys: Keys
    codes: CodeBlocks
    columns: Columns
    #: These two are only where features are kept. A modality that no row has is left out.
    sketches: Mapping[str, Sketches] = field(default_factory=dict)
    sets: Mapping[str, LabelSets] = field(default_factory=dict)
    terms: Terms | None = None
    removed: Removed | None = None
    #: Those that went after that part was written.
    removed_in_tail: Rows = field(default_factory=lambda: NO_ROWS)
    #: The rows that pass a filter, if this is the segment as that filter sees it.
    filter_mask: Bitmap | None = None

    def __post_init__(self) -> None:
        gone, later = self.removed["rows"] if self.removed else NO_ROWS, self.removed_in_tail
        self.removed_rows: Rows = np.insert(gone, gone.searchsorted(later), later) if len(later) else gone
        #: Whether a search may return every row.
        self.is_whole = self.filter_mask is None and not len(self.removed_rows)
        self._searched: Searched | None = None
        self._by_cosine: dict[str, CosineSegment] = {}

    def __len__(self) -> int:
        return self.rows

    @property
    def live(self) -> int:
        return self.rows - len(self.removed_rows)

    def by_codes(self) -> Searched:
        if self._searched is None:
            own = self.codes
            allowed = None if self.is_whole else self._allowed(own["positions"], own["present"].view(np.uint8))
            self._searched = Searched(own, allowed)
        return self._searched

    def by_cosine(self, modality: str) -> CosineSegment:
        if (found := self._by_cosine.get(modality)) is None:
            own = self.sketches[modality]
            allowed = None if self.is_whole else self._allowed(*own.layout(self.keys)).view(np.uint32)[:-1]
            found = self._by_cosine[modality] = CosineSegment(own, allowed, self.sets.get(modality))
        return found

    def having(self, modality: str) -> int:
        """How many live rows have a vector of this modality."""
        if (own := self.sketches.get(modality)) is None or len(own) == self.rows:
            return 0 if own is None else self.live
        return len(own) - len(own.find(self.keys["arrivals"][self.removed_rows].astype(np.int64))[0])

    def is_allowed(self) -> NDArray[np.bool_]:
        """By row."""
        flags = np.ones(self.rows, np.bool_) if self.filter_mask is None else self._unpacked(self.filter_mask)
        flags[self.removed_rows] = False
        return flags

    def live_rows_of(self, arrivals: NDArray[np.int64]) -> Rows:
        """Of those of these arrivals that it has, sorted."""
        rows, gone = locate((self.keys,), arrivals)[0], self.removed_rows
        rows = np.unique(rows[rows >= 0])
        return rows[gone.take(gone.searchsorted(rows), mode="clip") != rows] if len(gone) else rows

    def find(self, wanted: int | str) -> int | None:
        """The live row with this id."""
        row, gone = self.keys.find(wanted), self.removed_rows
        return None if row is None or (len(gone) and gone.take(gone.searchsorted(row), mode="clip") == row) else row

    def _allowed(self, positions: NDArray[np.uint32], present: Bitmap) -> Bitmap:
        """For a structure that keeps each row at one of the `present` positions: those that a search may return."""
        if self.filter_mask is not None:
            passing = self._unpacked(self.filter_mask)
            most = 2 * np.count_nonzero(passing) > self.rows  # only the fewer are moved
            flags = np.full(8 * len(present), most)
            flags[positions.take(np.flatnonzero(passing ^ most)).astype(np.intp)] = not most
            present = present & np.packbits(flags, bitorder="little")
        if len(gone := positions[self.removed_rows]):
            np.bitwise_and.at(present := present.copy(), gone >> 3, ~(1 << (gone & 7)).astype(np.uint8))
        return present

    def _unpacked(self, bitmap: Bitmap) -> NDArray[np.bool_]:
        return np.unpackbits(bitmap, count=self.rows, bitorder="little").view(np.bool_)


def locate(every: tuple[Keys, ...], arrivals: NDArray[np.int64]) -> tuple[Rows, NDArray[np.int64]]:
    """Each item's row, numbered through the segments in turn, or -1; and its id, if ids are integers.

    An item that was written again has its live row in the later segment.
    """
    rows, ids = np.empty(len(arrivals), np.int64), np.empty(len(arrivals), np.int64)
    rows.fill(-1)
    if native.path() is not None:
        native.core.locate(tuple([keys.compiled for keys in every]), np.ascontiguousarray(arrivals), rows, ids)
        return rows, ids
    start = 0
    for keys in every:
        places = keys["arrivals"].searchsorted(arrivals.astype(np.uint32))
        found = keys["arrivals"].take(places, mode="clip") == arrivals
        rows[found], ids[found] = start + places[found], keys["ids"][places[found]] if "ids" in keys else 0
        start += len(keys["arrivals"])
    return rows, ids


def of_items(
    parts: Parts, since: int, count: int, schema: pa.Schema, items: Iterable[Items], bits: int, class_bits: range | None
) -> Segment:
    """From `count` items in order of arrival. Their columns are streamed, so only the codes and ids are held."""
    arrivals, words, ids = np.empty(count, np.uint32), np.empty((words_for(bits), count), np.uint64), []

    def batches() -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in items:
            some = slice(done, done := done + len(batch.arrivals))
            arrivals[some], words[:, some] = batch.arrivals, batch.codes.T
            ids.append(batch.columns["id"])
            yield batch.columns

    saved = parts.save(Columns, columns.laid_out(schema, batches()))
    keys = parts.save(Keys, {"arrivals": arrivals, **_id_arrays(pa.chunked_array(ids))})
    ids.clear()
    return Segment(since, count, keys, parts.save(CodeBlocks, codes.laid_out(words, arrivals, class_bits)), saved)


def _id_arrays(ids: pa.ChunkedArray) -> Arrays:
    if pa.types.is_integer(ids.type):
        numbers = to_numpy(ids, np.int64)
        return {"ids": numbers, "id_order": np.argsort(numbers).astype(np.uint32)}
    import pyarrow.compute as pc

    order = to_numpy(pc.sort_indices(ids), np.uint64).astype(np.uint32)
    _, starts, text = pa.concat_arrays(ids.cast(pa.large_string()).chunks).buffers()
    return {
        "id_order": order,
        "id_starts": np.frombuffer(starts, np.int64, len(ids) + 1),
        "id_text": np.frombuffer(text, np.uint8),
    }
