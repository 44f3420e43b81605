"""The one class model: the chance of each class, given a vector. `blend`, `classify`, `audit` and `suggest` use it.

It is a kernel ridge regression on the labelled items nearest to the vector, fitted when it is asked. So it follows from
the live items and their labels alone, however they came to be so. A class's score is near 1 where it surrounds the
vector, and near 0 where it is not about. Unlike a vote, it counts a crowd of near copies as little more than one item.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.rotation import padded_width, rotate, unrotate
from hashdb.index.cosine.row_labels import Labels, LabelSets
from hashdb.index.cosine.sketches import unit_vectors
from hashdb.schema import Calibration

Arrivals = NDArray[np.int64]
Points = NDArray[np.float32]


class Tuning(NamedTuple):
    """Every constant of the class model and the blend. The index carries them to `kernel/blend.c`, in this order."""

    #: More are a little more accurate, at a cost that grows as the square.
    neighbours: int = 96
    #: The kernel's reach, in mean squared distances of the neighbours. Less trusts the very nearest more.
    reach: float = 1.25
    #: More suits noisy labels.
    ridge: float = 0.25
    #: Squared distances this small are the sketches' rounding.
    least_reach: float = 1e-12
    #: An item this near is the query itself, give or take an encoder's rounding, unless its neighbours are all within
    #: so many times as far. Its classes are then the query's, by a logit this much above any other.
    same_distance: float = 1e-4
    same_ratio: float = 100.0
    same_logit: float = 20.0
    #: No class is less likely than this, so that penalties stay finite.
    least_chance: float = 1e-12
    #: A blend first guesses the classes of this many of the nearest items, and if that does not settle its hits, of
    #: so many times as many. More miss fewer hits that have no label, and take longer.
    guesses: int = 100
    more_guesses: int = 4


TUNING = Tuning()
#: Items have several labels, rather than one, from this many for each that has any.
SEVERAL_LABELS = 1.25
#: Queries whose neighbours are decoded together, which bounds memory.
BATCH = 32


def chances(scores: Floats, calibration: Calibration, sure: NDArray[np.bool_] | None = None) -> Floats:
    """(..., classes) -> (..., classes + 1). The last is the chance of any one class that has no score."""
    scores = np.concatenate([np.clip(scores, 0, 1), np.zeros((*scores.shape[:-1], 1))], axis=-1)
    logits = calibration.on_score * scores + calibration.on_root * np.sqrt(scores) + calibration.offset
    if sure is not None and sure.any():
        logits[np.flatnonzero(sure)] = logits.max() + TUNING.same_logit
    if calibration.several_labels:
        return np.asarray(1 / (1 + np.exp(-logits)))
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    others = max(calibration.classes - scores.shape[-1] + 1, 0)
    return np.asarray(odds / (odds[..., :-1].sum(axis=-1, keepdims=True) + others * odds[..., -1:]))


class Regression:
    """For one query. It also scores other vectors that are near it."""

    def __init__(self, point: Points, neighbours: Points, labels: Labels) -> None:
        """The vectors have length one, and are rotated alike."""
        self._point, self._offsets = point, neighbours - point  # or float32 would lose the small distances
        self._squares = np.vecdot(self._offsets, self._offsets)
        #: 1 - cosine, of each neighbour.
        self.distances = self._squares / 2
        self._reach = max(TUNING.reach * float(self._squares.sum()) / max(len(neighbours), 1), TUNING.least_reach)
        #: Those that any neighbour has, sorted, and whether each neighbour has each.
        self.classes, columns = np.unique(labels.classes, return_inverse=True)
        self.targets = np.zeros((len(neighbours), len(self.classes)), np.float32)
        self.targets[np.repeat(np.arange(len(neighbours)), labels.sizes), columns] = 1
        self._gram = self._kernel(self._offsets)
        self._gram.flat[:: len(neighbours) + 1] += TUNING.ridge
        self._weights = np.linalg.solve(self._gram, self.targets)
        #: The query's, for each of `classes`.
        self.scores: Floats = np.exp(-self._squares / np.float32(self._reach)) @ self._weights

    def scores_of(self, vectors: Points) -> Floats:
        return self._kernel(vectors - self._point) @ self._weights

    def held_out(self) -> Floats:
        """Each neighbour's scores, as if it had no label. Leaving one out has a closed form."""
        return np.asarray(self.targets - self._weights / np.diag(np.linalg.inv(self._gram))[:, None])

    def _kernel(self, offsets: Points) -> Points:
        squares = np.vecdot(offsets, offsets)[:, None] + self._squares - 2 * (offsets @ self._offsets.T)
        return np.asarray(np.exp(np.maximum(squares, 0) / np.float32(-self._reach)))


@dataclass
class ClassModel:
    """Of one modality's live items, which it knows by their arrivals."""

    #: With their sets. They allow every item, whatever a search's filter, so that no filter changes a distance.
    segments: Sequence[CosineSegment]
    calibration: Calibration

    @cached_property
    def sets(self) -> list[LabelSets]:
        return [part.sets for part in self.segments if part.sets is not None]

    @cached_property
    def labelled(self) -> list[CosineSegment]:
        """The same segments, allowing only the items that have a label."""
        return [
            part._replace(allowed=sets["labelled"] if part.allowed is None else sets["labelled"] & part.allowed)
            for part, sets in zip(self.segments, self.sets, strict=True)
        ]

    def arrivals(self, labelled: bool | None = None) -> Arrivals:
        """Sorted. An item whose vector is zero has no direction, and is left out."""
        found = [np.empty(0, np.uint32)]
        for part, own in zip(self.segments, self.labelled, strict=True):
            positions = np.arange(len(part.sketches), dtype=np.uint32)
            wanted = part.allows(positions) & (part.sketches["lengths"] > 0)
            found.append(
                part.sketches["arrivals"][wanted if labelled is None else wanted & (own.allows(positions) == labelled)]
            )
        return np.sort(np.concatenate(found)).astype(np.int64)

    def class_rows(self) -> tuple[NDArray[np.int64], int]:
        """How many items have each class, up to the last that is in use, and how many have any."""
        classes, counts, rows = [np.empty(0, np.uint32)], [np.empty(0, np.intp)], 0
        for part, sets in zip(self.labelled, self.sets, strict=True):
            own = sets["row_sets"][part.allows(np.arange(len(part.sketches), dtype=np.uint32))]
            classes.append(sets["set_classes"])
            counts.append(np.repeat(np.bincount(own, minlength=len(sets)), sets.table.sizes))
            rows += len(own)
        return np.bincount(np.concatenate(classes), np.concatenate(counts)).astype(np.int64), rows

    def vectors(self, arrivals: Arrivals) -> Points:
        """Of length one, and rotated."""
        vectors = np.empty((len(arrivals), padded_width(self._width)), np.float32)
        for part in self.segments:
            found, positions = part.find(arrivals)
            vectors[found] = part.sketches.units(positions)
        return vectors

    def labels(self, arrivals: Arrivals) -> Labels:
        rows, classes = [np.empty(0, np.intp)], [np.empty(0, np.uint32)]
        for part, sets in zip(self.segments, self.sets, strict=True):
            found, positions = part.find(arrivals)
            own = sets.table.take(sets["row_sets"][positions])
            rows.append(np.repeat(found, own.sizes))
            classes.append(own.classes.astype(np.uint32))
        order = np.argsort(every := np.concatenate(rows), kind="stable")
        return Labels(every[order].searchsorted(np.arange(len(arrivals) + 1)), np.concatenate(classes)[order])

    def regressions(self, queries: Floats, own: Arrivals | None = None, exact: bool = False) -> Iterator[Regression]:
        """`own` has, for each query, the stored item that must not vouch for it."""
        for start in range(0, len(queries), BATCH):
            units, found = unit_vectors(queries[start : start + BATCH])[0], []
            for row, unit in enumerate(units, start):
                near = nearest(self.labelled, CosineQuery(unit, TUNING.neighbours + (own is not None), exact=exact))[0]
                found.append((near if own is None else near[near != own[row]])[: TUNING.neighbours])
            vectors, labels = self.vectors(every := np.concatenate(found)), self.labels(every)
            places = np.split(np.arange(len(every)), np.cumsum([*map(len, found)])[:-1])
            for point, rows in zip(rotate(units), places, strict=True):
                yield Regression(point, vectors[rows], labels.take(rows))

    def of_items(self, arrivals: Arrivals) -> Iterator[Regression]:
        """Each without the item's own label."""
        for start in range(0, len(arrivals), BATCH):
            yield from self.regressions(self.as_queries(some := arrivals[start : start + BATCH]), some)

    def as_queries(self, arrivals: Arrivals) -> Points:
        return unrotate(self.vectors(arrivals), self._width)

    @property
    def _width(self) -> int:
        return self.segments[0].sketches.length("mean")
