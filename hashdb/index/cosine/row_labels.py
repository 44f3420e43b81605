"""The classes of one segment's rows. Rows with the same classes, or with none, share a *set*, and so a penalty.

set_starts, set_classes               uint32: each set's classes
row_sets                              uint32 [position]
partition_set_starts, partition_sets  uint32: the sets that each partition's rows have
labelled                              uint32: a bit for each position that has a class, and a vector that is not zero
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index.array_file import ArrayFile
from hashdb.index.cosine.sketches import BLOCK, Sketches


class Labels(NamedTuple):
    """Row r has the classes `classes[starts[r] : starts[r + 1]]`, each once."""

    starts: NDArray[np.integer]
    classes: NDArray[np.integer]

    def take(self, rows: NDArray[np.integer]) -> "Labels":
        sizes = (self.starts[rows + 1] - self.starts[rows]).astype(np.intp)
        starts = np.concatenate([[0], np.cumsum(sizes)])
        return Labels(starts, self.classes[np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], sizes)])

    def summed(self, values: NDArray[Any]) -> NDArray[Any]:
        """(classes,) -> (rows,): the sum of each row's classes' values."""
        sums = np.concatenate([np.zeros(1, values.dtype), np.cumsum(values[self.classes])])
        return np.asarray(sums[self.starts[1:]] - sums[self.starts[:-1]])

    @property
    def sizes(self) -> NDArray[np.intp]:
        return np.diff(self.starts).astype(np.intp)


def build_label_sets(sketches: Sketches, labels: Labels) -> dict[str, NDArray[Any]]:
    """`labels` has the sketches' rows in order of arrival."""
    positions, starts = sketches["positions"], sketches["starts"]
    # A wrapping sum of 64-bit hashes names a set, whatever the order of its classes.
    names = labels.summed(_hashed(np.arange(labels.classes.max(initial=0) + 1)))
    _, examples, sets = np.unique(names, return_index=True, return_inverse=True)
    table, row_sets = labels.take(examples), np.empty(len(positions), np.uint32)
    row_sets[positions] = sets
    firsts = np.arange(len(starts)) * len(examples)
    pairs = np.unique(np.repeat(firsts[:-1], np.diff(starts)) + row_sets)
    labelled = np.pad((table.sizes > 0)[row_sets] & (sketches["lengths"] > 0), (0, -len(row_sets) % BLOCK))
    return {
        "set_starts": table.starts.astype(np.uint32),
        "set_classes": table.classes.astype(np.uint32),
        "row_sets": row_sets,
        "partition_set_starts": pairs.searchsorted(firsts).astype(np.uint32),
        "partition_sets": (pairs % len(examples)).astype(np.uint32),
        "labelled": np.packbits(labelled, bitorder="little").view(np.uint32),
    }


def _hashed(classes: NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64."""
    mixed = (classes.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return (mixed ^ mixed >> 31).view(np.uint64)


class LabelSets(ArrayFile):
    KIND = "sets"

    def __len__(self) -> int:
        return self.length("set_starts") - 1

    @property
    def table(self) -> Labels:
        return Labels(self["set_starts"], self["set_classes"])
