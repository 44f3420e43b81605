"""Where each term occurs in one segment. An occurrence is a row in the high half of an integer, and then a position."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tantivy
from numpy.typing import NDArray

from hashdb.arrays import to_arrow, to_numpy
from hashdb.errors import Damaged
from hashdb.index.array_file import Arrays, as_array
from hashdb.index.folder import Parts
from hashdb.index.index import Index
from hashdb.index.keywords.terms import JOINED, RUN_END, folded, terms
from hashdb.index.keywords.texts import text_fields, texts
from hashdb.index.segment import Rows, Segment, Terms

#: A part that was made otherwise is made again.
LAYOUT = f"2 {tantivy.__version__}"  # type: ignore[attr-defined]
#: Rows are indexed in blocks of about this much text. More would take more memory, and less would slow a search.
BLOCK_BYTES = 2**24
ROW_SHIFT = 32

Occurrences = NDArray[np.int64]


class Block:
    """Sorted `keys` of terms, whose `occurrences` are cut at `starts`; and each row's number of terms, in `lengths`."""

    def __init__(self, part: Terms, number: int) -> None:
        names = "keys", "starts", "occurrences", "lengths"
        self._keys, self._starts, self._occurrences, self.lengths = (part[f"{name} {number}"] for name in names)

    def find(self, keys: NDArray[np.uint64]) -> Occurrences:
        """Where these terms follow each other, in order of rows."""
        places = zip(self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right"), strict=True)
        each = [self._occurrences[self._starts[start] : self._starts[stop]] for start, stop in places]
        rarest = min(range(len(each)), key=lambda place: len(each[place]))
        found: Occurrences = each[rarest]
        for place, own in enumerate(each):
            if place != rarest and len(found):
                wanted = found + (place - rarest)
                found = found[own.take(own.searchsorted(wanted), mode="clip") == wanted]
        return found


def blocks(part: Terms) -> list[Block]:
    """In order of rows."""
    if part.text("layout") != LAYOUT:
        raise Damaged("a keyword index was made by another version")
    return [Block(part, number) for number in range(part["blocks"].item())]


def keys_of(found: Sequence[str]) -> NDArray[np.uint64]:
    digests = (blake2b(term.removeprefix(JOINED).encode(), digest_size=8).digest() for term in found)
    return np.frombuffer(b"".join(digests), np.uint64)


def build_terms(part: Segment, schema: pa.Schema, parts: Parts) -> Terms:
    table = Index([part], schema).table(["round", *(field.name for field in text_fields(schema))])
    step = max(len(table) * BLOCK_BYTES // table.nbytes, 1)

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        firsts = range(0, len(table), step)
        yield from (("layout", as_array(LAYOUT)), ("blocks", np.array([len(firsts)])))
        for number, first in enumerate(firsts):
            yield from ((f"{name} {number}", own) for name, own in _block(table.slice(first, step)).items())

    return parts.save(Terms, arrays())


def _block(table: pa.Table) -> Arrays:
    strings, rows = texts(table)
    distinct, found, sizes = _analysed(strings)
    has_position = np.array([not term.startswith(JOINED) for term in distinct], np.bool_)
    occurrences = has_position.astype(np.int64)[found]
    # A position is left free between two strings, so that no phrase runs from one into the next.
    occurrences[(sizes.cumsum() - sizes)[sizes > 0]] += (np.diff(rows[sizes > 0], prepend=0) << ROW_SHIFT) + 1
    occurrences.cumsum(out=occurrences)
    uncounted = occurrences[(~has_position | [term == RUN_END for term in distinct])[found]] >> ROW_SHIFT
    lengths = np.bincount(rows, sizes, len(table)) - np.bincount(uncounted, minlength=len(table))
    keys, places = np.unique(keys_of(distinct), return_inverse=True)
    order = (places << 32)[found]
    order += np.arange(len(found), dtype=np.uint32)
    order.sort()  # several times as fast as a stable `argsort`
    starts = order.searchsorted(np.arange(len(keys) + 1) << 32)
    order &= 0xFFFFFFFF
    return {"keys": keys, "starts": starts, "occurrences": occurrences[order], "lengths": lengths.astype(np.uint32)}


def _analysed(strings: pa.Array) -> tuple[list[str], NDArray[np.int32], Rows]:
    """The distinct terms, the strings' terms as places among those, and how many each string has.

    Most of what lies between spaces comes again and again, and is analysed once.
    """
    split = pc.ascii_split_whitespace(strings)
    pieces = split.flatten().dictionary_encode()
    lines = terms(folded("\n".join([*pieces.dictionary.to_pylist(), ""])))
    numbers = {term: number for number, term in enumerate(dict.fromkeys(["\n", *lines]))}
    numbered = np.fromiter(map(numbers.__getitem__, lines), np.int32, len(lines))
    ends = np.flatnonzero(numbered == 0)
    offsets = to_arrow(np.concatenate([[0], ends - np.arange(len(ends))]))
    by_piece = pa.LargeListArray.from_arrays(offsets, to_arrow(numbered[numbered > 0])).take(pieces.indices)
    starts = to_numpy(by_piece.offsets, np.int64)[to_numpy(split.offsets, np.int32)]
    return [*numbers], to_numpy(by_piece.values, np.int32), np.diff(starts)
