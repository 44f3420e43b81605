"""An immutable set of items, with all that a search needs of them. Its rows are in order of arrival."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.bits import Codes, words_for
from hashdb.index import code_blocks, columns, native
from hashdb.index.array_file import ArrayFile, Arrays, Damaged
from hashdb.index.code_blocks import CodeBlocks
from hashdb.index.columns import Columns
from hashdb.index.cosine.arguments import CosineSegment
from hashdb.index.cosine.sketched import Sketched
from hashdb.index.parts import Folder, Parts

if TYPE_CHECKING:
    from hashdb.index.keywords.postings import Postings

#: A scan of fewer codes takes microseconds, and sorting them would save next to none.
SORTED_ROWS = 32_768

Rows = NDArray[np.int64]
Bitmap = NDArray[np.uint8]  # lowest bit first


class Items(NamedTuple):
    """A batch, as the store gives it."""

    arrivals: NDArray[np.int64]
    codes: Codes
    columns: pa.RecordBatch


class Slot:
    """Holds a segment's parts for cosine and keywords once they are made, for each snapshot and filter that has it."""

    def __init__(self, parts: Parts | None = None) -> None:
        #: None for a segment in memory.
        self.folder = parts if isinstance(parts, Folder) else None
        self.sketched: Sketched | None = None
        self.postings: Postings | None = None
        self.lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Segment:
    #: It holds the rows that commits after this one wrote, up to the next segment's.
    since: int
    #: `arrivals`, the rows in order of id, and the ids themselves: `ids`, or else `id_text` cut at `id_starts`.
    keys: ArrayFile
    columns: Columns
    codes: CodeBlocks
    #: The rows that have since been deleted or written again, sorted. None if there are none.
    removed: ArrayFile | None = None
    #: The rows that pass a filter, if this is the segment as that filter sees it.
    filter_mask: Bitmap | None = None
    slot: Slot = field(default_factory=Slot)
    compiled: object = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "compiled", native.read("keys", self.keys))

    def __len__(self) -> int:
        return len(self.keys["arrivals"])

    @property
    def removed_rows(self) -> Rows:
        return np.empty(0, np.int64) if self.removed is None else self.removed["rows"]

    @property
    def live(self) -> int:
        return len(self) - len(self.removed_rows)

    @cached_property
    def allowed_codes(self) -> Bitmap:
        return self.allowed(self.codes.arrays["positions"], self.codes.arrays["present"].view(np.uint8))

    @property
    def sketched(self) -> Sketched:
        if (sketched := self.slot.sketched) is None:
            raise Damaged("a segment has no sketches")
        return sketched

    @cached_property
    def sketches(self) -> dict[str, CosineSegment]:
        """By modality, allowing the rows that a search may return."""
        whole = self.filter_mask is None and self.removed is None
        return {
            name: CosineSegment(own.sketches, None if whole else self.allowed(*own.layout).view(np.uint32)[:-1])
            for name, own in self.sketched.vectors.items()
        }

    def allowed(self, positions: NDArray[np.uint32], present: Bitmap) -> Bitmap:
        """For a structure that keeps each row at one of the `present` positions: those that a search may return."""
        if self.filter_mask is not None:
            flags = np.zeros(8 * len(present), np.bool_)
            flags[positions.take(np.flatnonzero(self._unpacked(self.filter_mask)))] = True
            present = np.packbits(flags, bitorder="little")
        if len(gone := positions[self.removed_rows]):
            np.bitwise_and.at(present := present.copy(), gone >> 3, ~(1 << (gone & 7)).astype(np.uint8))
        return present

    def is_allowed(self) -> NDArray[np.bool_]:
        """By row."""
        flags = np.ones(len(self), np.bool_) if self.filter_mask is None else self._unpacked(self.filter_mask)
        flags[self.removed_rows] = False
        return flags

    def rows_of(self, arrivals: NDArray[np.int64]) -> tuple[NDArray[np.bool_], Rows]:
        """Which of these arrivals it has a row for, and those rows."""
        own = self.keys["arrivals"]
        rows = np.searchsorted(own, arrivals.astype(np.uint32))
        found = own.take(rows, mode="clip") == arrivals
        return found, rows[found]

    def without(self, arrivals: NDArray[np.int64], parts: Parts) -> "Segment":
        rows = np.union1d(self.removed_rows, self.rows_of(arrivals)[1]) if len(arrivals) else self.removed_rows
        return (
            self
            if len(rows) == len(self.removed_rows)
            else replace(self, removed=parts.save("removed", {"rows": rows}))
        )

    def find(self, wanted: int | str) -> int | None:
        """The live row with this id."""
        order, id_of = self.keys["id_order"].data, self.keys["ids"].item if "ids" in self.keys else self._string_id
        place = bisect_left(order, wanted, key=id_of)
        if place == len(order) or id_of(row := order[place]) != wanted:
            return None
        gone = self.removed_rows
        return None if len(gone) and gone.take(gone.searchsorted(row), mode="clip") == row else row

    def _string_id(self, row: int) -> str:
        batch = bisect_right(self.columns.first_rows, row) - 1
        return str(self.columns.column(batch, _STRING_ID)[row - self.columns.first_rows[batch]].as_py())

    def _unpacked(self, bitmap: Bitmap) -> NDArray[np.bool_]:
        return np.unpackbits(bitmap, count=len(self), bitorder="little").view(np.bool_)


_STRING_ID = pa.field("id", pa.string())


def build(
    parts: Parts, since: int, count: int, schema: pa.Schema, items: Iterable[Items], bits: int, class_bits: range | None
) -> Segment:
    """From `count` items in order of arrival. Their columns are streamed, so only the codes and ids are held."""
    arrivals, codes, ids = np.empty(count, np.uint32), np.empty((words_for(bits), count), np.uint64), []

    def batches() -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in items:
            some = slice(done, done := done + len(batch.arrivals))
            arrivals[some], codes[:, some] = batch.arrivals, batch.codes.T
            ids.append(batch.columns["id"])
            yield batch.columns

    stream, contents = columns.write(parts, schema, batches())
    keys = parts.save("keys", {"arrivals": arrivals, **_id_arrays(pa.chunked_array(ids)), **contents})
    ids.clear()
    blocks = CodeBlocks(parts.save("codes", code_blocks.laid_out(codes, arrivals, class_bits)))
    return Segment(since, keys, Columns(stream, keys), blocks, slot=Slot(parts))


def _id_arrays(ids: pa.ChunkedArray) -> Arrays:
    if pa.types.is_integer(ids.type):
        numbers = to_numpy(ids, np.int64)
        return {"ids": numbers, "id_order": np.argsort(numbers).astype(np.uint32)}
    import pyarrow.compute as pc

    # UTF-8 sorts as Python's strings do.
    order = to_numpy(pc.sort_indices(ids), np.uint64).astype(np.uint32)
    _, starts, text = pa.concat_arrays(ids.cast(pa.large_string()).chunks).buffers()
    return {
        "id_order": order,
        "id_starts": np.frombuffer(starts, np.int64, len(ids) + 1),
        "id_text": np.frombuffer(text, np.uint8),
    }
