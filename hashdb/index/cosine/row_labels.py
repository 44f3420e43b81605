"""The classes of one segment's rows, and the same as the blend reads them.

There, a row without a label has its likeliest class, and rows with the same classes share a *set*, and a penalty.

    set_starts, set_classes               uint32: each set's classes
    row_sets                              uint32 [position]
    partition_set_starts, partition_sets  uint32: the sets that each partition's rows have
    guide                                 uint8: names what the classes were guessed by. Empty if none was guessed
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.array_file import ArrayFile, as_array


class Labels(NamedTuple):
    """Row r has the classes `classes[starts[r] : starts[r + 1]]`, each once."""

    starts: NDArray[np.integer]
    classes: NDArray[np.integer]

    def take(self, rows: NDArray[np.integer]) -> "Labels":
        sizes = (self.starts[rows + 1] - self.starts[rows]).astype(np.intp)
        starts = np.concatenate([[0], np.cumsum(sizes)])
        return Labels(starts, self.classes[np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], sizes)])

    def summed(self, values: Floats) -> Floats:
        """(..., classes) -> (..., rows): the sum of each row's classes' values. Every row must have a class."""
        return np.add.reduceat(values[..., self.classes], self.starts[:-1], axis=-1)


class RowLabels(ArrayFile):
    KIND = "labels"

    @staticmethod
    def laid_out(labels: Labels) -> dict[str, NDArray[Any]]:
        arrays = {"starts": labels.starts.astype(np.uint32), "classes": labels.classes.astype(np.uint32)}
        return arrays | {"complete": np.array([np.diff(labels.starts).all()])}

    @property
    def table(self) -> Labels:
        return Labels(self["starts"], self["classes"])

    @property
    def complete(self) -> bool:
        """Whether every row has a label."""
        return bool(self["complete"][0])


def build_label_sets(sketches: ArrayFile, labels: Labels, guide: str = "") -> dict[str, NDArray[Any]]:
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
        "guide": as_array(guide),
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
