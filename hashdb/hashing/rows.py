"""A round's rows as a learner sees them: arrays, a batch at a time, wherever they are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
Labels = sparse.csr_array


@dataclass(frozen=True)
class Rows:
    """A batch. It has every modality of its chunk, and a column for every class the store knows."""

    keys: NDArray[np.uint64]  # (n,) a hash of each id: samples and held-out rows are picked by it, never by position
    labels: "sparse.csr_array[np.float64]"  # (n, classes), 0/1
    vectors: dict[str, NDArray[np.float32]]  # modality -> (n, width), zeros where a row lacks it
    present: dict[str, NDArray[np.bool_]]  # modality -> (n,)
    #: (n, bits), of rows that are stored, for a function that is to be learned onto their codes.
    codes: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return np.diff(self.labels.indptr) > 0

    def signed_codes(self) -> NDArray[np.float64]:
        return np.where(np.asarray(self.codes), 1.0, -1.0)

    def take(self, which: NDArray[Any] | slice) -> "Rows":
        """The rows at these positions, or where this mask is true."""
        return Rows(
            self.keys[which],
            self.labels[which],
            {name: vectors[which] for name, vectors in self.vectors.items()},
            {name: present[which] for name, present in self.present.items()},
            None if self.codes is None else self.codes[which],
        )

    def lowest(self, size: int, wanted: NDArray[np.bool_]) -> "Rows":
        """The `size` wanted rows with the lowest keys, in key order."""
        candidates = np.flatnonzero(wanted)
        return self.take(candidates[np.argsort(self.keys[candidates], kind="stable")[:size]])

    def reduce(self, summarise: Callable[["Rows"], T], combine: Callable[[T, T], T]) -> T:
        """The `Reduce` of a chunk that is this one batch."""
        return summarise(self)

    def joined(self, other: "Rows") -> "Rows":
        return Rows(
            np.concatenate([self.keys, other.keys]),
            sparse.vstack([self.labels, other.labels], format="csr"),
            {name: np.concatenate([vectors, other.vectors[name]]) for name, vectors in self.vectors.items()},
            {name: np.concatenate([present, other.present[name]]) for name, present in self.present.items()},
        )


class Reduce(Protocol):
    """One pass over a chunk: `summarise` each batch, and `combine` the results in any order and grouping.

    Both may be pickled and run in other processes, so neither may change anything outside itself.
    """

    def __call__(self, summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T: ...


@dataclass(frozen=True)
class Chunk:
    """A round's rows. They may not fit in memory, so all access goes through `reduce`."""

    round: int
    size: int
    widths: dict[str, int]  # the modalities that at least one row has
    class_rows: NDArray[np.int64]  # (classes,) rows in this chunk, for every class the store knows
    known: int  # classes numbered below this were in the store before this round
    reduce: Reduce
    #: Its rows have their codes already, which its functions must fit.
    stored: bool = False
    #: Some of its rows are old items with new labels. So if a class looks different in it, that is no sign of drift.
    relabelled: bool = False
    #: If it is time to forget the items that have left: the labelled ones that stay.
    kept: "Chunk | None" = None
    #: Classes that have lost all their items.
    emptied: Sequence[int] = ()

    def total(self, summarise: Callable[[Rows], Arrays]) -> Arrays:
        """The sum over batches of arrays that have the same names and shapes for each."""
        return self.reduce(summarise, lambda a, b: {name: a[name] + b[name] for name in a})

    def sample(self, size: int, wanted: Callable[[Rows], NDArray[np.bool_]]) -> Rows:
        """The `Rows.lowest` of the whole chunk: the same however it is split."""

        def lowest(rows: Rows) -> Rows:
            return rows.lowest(size, wanted(rows))

        return self.reduce(lowest, lambda a, b: lowest(a.joined(b)))


def set_names(labels: Labels) -> NDArray[np.uint64]:
    """Each labelled row's set, as the wrapping sum of a random word for each class. Two collide once in 2**64."""
    words = np.random.default_rng(0).integers(2**64, size=labels.shape[1], dtype=np.uint64)
    return np.add.reduceat(words[labels.indices], labels.indptr[:-1])


def distinct(labels: Labels) -> tuple[Labels, NDArray[np.intp]]:
    """The different rows of `labels`, in the order of their names, and for each row its number among them."""
    _, first, numbers = np.unique(set_names(labels), return_index=True, return_inverse=True)
    return labels[first], numbers


def covering(keys: NDArray[np.uint64], labels: Labels, size: int) -> NDArray[np.intp]:
    """The positions, in key order, of the `size` lowest keys and of each class's lowest."""
    order = np.argsort(keys, kind="stable")
    positions, classes = labels[order].nonzero()
    firsts = positions[np.unique(classes, return_index=True)[1]]
    return order[np.union1d(np.arange(min(size, len(order))), firsts)]


def covering_sample(chunk: Chunk, size: int) -> Rows:
    """Labelled rows of a chunk, without their vectors: a fair draw, and one more for each class the draw missed."""

    def thinned(rows: Rows) -> Rows:
        labelled = Rows(rows.keys, rows.labels, {}, {}).take(rows.labelled)
        return labelled.take(covering(labelled.keys, labelled.labels, size))

    return chunk.reduce(thinned, lambda a, b: thinned(a.joined(b)))
