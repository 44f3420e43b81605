"""The labels of one segment's rows, as the blend reads them. Rows with the same labels share a *set*, and a penalty.

They can be made again without reading any vector, as they are when the guesses for unlabelled rows change.

    set_starts, set_classes               uint32: each set's classes
    row_sets                              uint32 [position]
    partition_set_starts, partition_sets  uint32: the sets that each partition's rows have
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import native
from hashdb.index.array_file import ArrayFile, Arrays


class Labels(NamedTuple):
    """Row r has the classes `classes[starts[r] : starts[r + 1]]`, each once."""

    starts: NDArray[np.intp]
    classes: NDArray[np.intp]

    def take(self, rows: NDArray[np.intp]) -> "Labels":
        sizes = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        return Labels(starts, self.classes[np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], sizes)])

    def summed(self, values: Floats) -> Floats:
        """(..., classes) -> (..., rows): the sum of each row's classes' values. Every row must have a class."""
        return np.add.reduceat(values[..., self.classes], self.starts[:-1], axis=-1)


def build_label_sets(sketches: Arrays, labels: Labels) -> dict[str, NDArray[Any]]:
    """`labels` has the rows in order of arrival, each with at least one class: see `ClassCodes.completed`."""
    positions, starts = sketches["positions"], sketches["starts"]
    if len(labels.starts) != len(positions) + 1 or not np.diff(labels.starts).all():
        raise ValueError("every row needs a class")
    # A sum of 64-bit hashes names a set, whatever the order of its classes.
    names = np.add.reduceat(_hashed(labels.classes), labels.starts[:-1])
    _, examples, sets = np.unique(names, return_index=True, return_inverse=True)
    table, row_sets = labels.take(examples), np.empty(len(positions), np.uint32)
    row_sets[positions] = sets
    firsts = np.arange(len(starts)) * len(examples)
    pairs = np.unique(np.repeat(firsts[:-1], np.diff(starts)) + row_sets)
    return {
        "set_starts": table.starts.astype(np.uint32),
        "set_classes": table.classes.astype(np.uint32),
        "row_sets": row_sets,
        "partition_set_starts": pairs.searchsorted(firsts).astype(np.uint32),
        "partition_sets": (pairs % len(examples)).astype(np.uint32),
    }


def _hashed(classes: NDArray[np.intp]) -> NDArray[np.uint64]:
    """SplitMix64."""
    mixed = (classes.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return (mixed ^ mixed >> 31).view(np.uint64)


class LabelSets:
    def __init__(self, file: ArrayFile) -> None:
        self.compiled, self.of_rows = native.read("label sets", file), file["row_sets"]
        self.table = Labels(file["set_starts"].astype(np.intp), file["set_classes"].astype(np.intp))

    def __len__(self) -> int:
        return len(self.table.starts) - 1
