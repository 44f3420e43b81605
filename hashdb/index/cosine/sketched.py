"""A segment's parts for cosine search, and what is worked out from them once for all the snapshots that share it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.index.array_file import ArrayFile
from hashdb.index.code_blocks import CodeBlocks
from hashdb.index.cosine.class_codes import ClassCodes
from hashdb.index.cosine.row_classes import RowClasses
from hashdb.index.cosine.row_sets import LabelSets, build_label_sets
from hashdb.index.cosine.sketches import BLOCK, Sketches

#: Up to this many rows are guessed again whenever a class's code changes, which takes a few milliseconds. More rows
#: keep their guesses until a round trains, so that a small write costs the next search little.
GUESSED_AT_ONCE = 10_000

#: Gives a context in which BLAS keeps to the store's threads.
LimitBlas = Callable[[], AbstractContextManager[object]]


class Guide(NamedTuple):
    """What the classes of unlabelled rows are guessed by."""

    #: The last round that trained, and the classes that had arrived by then.
    round: int
    classes: ClassCodes


class Vectors:
    """One modality's sketches, beside the segment's rows. Rows that lack the modality have no sketch."""

    def __init__(self, file: ArrayFile, arrivals: NDArray[np.uint32]) -> None:
        self.sketches, self._arrivals = Sketches(file.verified("centre", "worst_error")), arrivals
        #: What `rerank` takes angles about.
        self.centre: NDArray[np.float64] = file["centre"]
        self._guessed: tuple[Guide, LabelSets] | None = None

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        """The segment's rows that have a sketch."""
        return self._arrivals.searchsorted(self.sketches.file["row_arrivals"])

    @cached_property
    def layout(self) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """Each row's position, and a bitmap of those in use. A spare last word takes the rows without a sketch."""
        count, positions = len(self.sketches), self.sketches.positions
        spare = -(-count // BLOCK) * BLOCK
        if count < len(self._arrivals):
            positions = np.full(len(self._arrivals), spare, np.uint32)
            positions[self.rows] = self.sketches.positions
        return positions, np.packbits(np.arange(spare + BLOCK) < count, bitorder="little")

    def sets(self, classes: RowClasses, guide: Guide, limit_blas: LimitBlas) -> LabelSets:
        if "row_sets" in self.sketches.file:
            return self._saved_sets
        if self._guessed is None or not self._guesses_hold(self._guessed[0], guide):
            with limit_blas():
                labels = classes.completed(self.rows, guide.classes)
            self._guessed = guide, LabelSets(ArrayFile.in_memory(build_label_sets(self.sketches.file, labels)))
        return self._guessed[1]

    def _guesses_hold(self, old: Guide, new: Guide) -> bool:
        if len(self.sketches) > GUESSED_AT_ONCE and old.round == new.round:
            return bool(np.isin(np.flatnonzero(old.classes.counts), np.flatnonzero(new.classes.counts)).all())
        return np.array_equal(old.classes.prototypes, new.classes.prototypes)

    @cached_property
    def _saved_sets(self) -> LabelSets:
        """They are saved with the sketches if no row needs a guess."""
        return LabelSets(self.sketches.file.verified("set_starts", "set_classes"))


class Sketched:
    """Nothing is read until a search asks for it."""

    def __init__(
        self, labels: ArrayFile, sketches: dict[str, ArrayFile], arrivals: NDArray[np.uint32], codes: CodeBlocks
    ) -> None:
        """`sketches` is by modality, and leaves out those that no row has."""
        self.labels, self.sketches, self._arrivals, self._codes = labels, sketches, arrivals, codes

    def files(self) -> Iterable[ArrayFile]:
        return self.labels, *self.sketches.values()

    @cached_property
    def classes(self) -> RowClasses:
        return RowClasses(self.labels, self._codes)

    @cached_property
    def vectors(self) -> dict[str, Vectors]:
        return {name: Vectors(file, self._arrivals) for name, file in self.sketches.items()}
