"""The classes of one segment's rows, and what their codes say about each class.

starts, classes         uint32: each row's class numbers, as `Labels` has them
present, counts, ones   int64: the `ClassCodes` of the classes that any row has, removed rows included
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes
from hashdb.index.array_file import ArrayFile, Arrays
from hashdb.index.code_blocks import CodeBlocks
from hashdb.index.cosine.class_codes import ClassCodes
from hashdb.index.cosine.row_sets import Labels


def build_row_classes(codes: Codes, labels: Labels, bits: int) -> Arrays:
    """Only the first `bits` of a code describe its class."""
    present, numbers = np.unique(labels.classes, return_inverse=True)
    sums = ClassCodes.of(codes, Labels(labels.starts, numbers), len(present), bits)
    return {
        "starts": labels.starts.astype(np.uint32),
        "classes": labels.classes.astype(np.uint32),
        "sizes": np.array([sums.rows, bits]),
        "present": present,
        "counts": sums.counts,
        "ones": sums.ones,
    }


class RowClasses:
    def __init__(self, file: ArrayFile, codes: CodeBlocks) -> None:
        self._file, self._codes = file.verified("sizes", "present", "counts", "ones"), codes
        (labelled, self._bits), present = file["sizes"].tolist(), file["present"]
        self._count = int(present.max(initial=-1)) + 1
        counts, ones = np.zeros(self._count, np.int64), np.zeros((self._count, self._bits), np.int64)
        counts[present], ones[present] = file["counts"], file["ones"].reshape(-1, self._bits)
        self._whole = self._latest = np.empty(0, np.int64), ClassCodes(labelled, counts, ones)

    def sums(self, removed: NDArray[np.int64]) -> ClassCodes:
        """Of the other rows. Only those removed since the last call are read."""
        before, sums = self._latest
        if removed is before or not len(removed) + len(before):
            return sums
        since = np.setdiff1d(removed, before, assume_unique=True)
        if len(before) + len(since) != len(removed):  # an earlier snapshot is asking
            since, sums = removed, self._whole[1]
        sums = sums.plus(ClassCodes.of(*self._of(since), self._count, self._bits), -1)
        self._latest = removed, sums
        return sums

    def completed(self, rows: NDArray[np.int64], classes: ClassCodes) -> Labels:
        """These rows' classes, with a guess for each that has none."""
        return classes.completed(*self._of(rows))

    def _of(self, rows: NDArray[np.int64]) -> tuple[Codes, Labels]:
        return self._codes.of_rows(rows), self.labels.take(rows)

    @cached_property
    def labels(self) -> Labels:
        file = self._file.verified("starts", "classes")
        return Labels(file["starts"].astype(np.intp), file["classes"].astype(np.intp))
