"""Scores for many stored items at once. The labelled items are split into cells, each with one regression.

A cell's regression also reads the labelled items just outside it, so that an item at its edge is not misjudged. Time
and memory follow the number of items, and not its square.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from hashdb.index.cosine.partitions import SAMPLE_VALUES, k_means
from hashdb.labels.class_scores import (
    KEPT_SCORES,
    Calibration,
    Floats32,
    Scores,
    factor,
    kernel,
    solve,
    squared_distances,
    targets,
)
from hashdb.labels.live_items import Items
from hashdb.storage.entries import Arrivals

#: About this many labelled items belong to a cell. More are more accurate, at a cost an item that grows as the square.
CELL_ROWS = 64
#: An item is read by this many of the cells nearest to it, its own included.
OVERLAP = 3
#: No regression reads more items than this. Up to this many need no cells.
MOST_ROWS = 1536
#: Each item is compared with every cell's centre, so there are at most this many, fitted on so many items each.
MOST_CELLS, SAMPLE_A_CELL = 4096, 16
#: The kernel's reach, in mean squared distances between a cell's items. Less trusts the very nearest more.
REACH = 1.0
RIDGE = 0.2  # more suits noisy labels
#: Items that the calibration is fitted on, and items compared at a time.
SAMPLE_ROWS, BATCH_ROWS = 2000, 2048

Places = NDArray[np.intp]


class Survey(NamedTuple):
    #: Of the labelled items, each as if it had no label.
    held_out: Scores
    others: Scores
    calibration: Calibration


def survey(labelled: Items, others: Arrivals, every: Items) -> Survey:
    """`others` are items of `every` to score too."""
    arrivals, in_use = labelled.arrivals, labelled.classes_in_use
    labels, centres = labelled.labels(arrivals), _centres(labelled)
    near = _nearest_cells(labelled, arrivals, centres, OVERLAP)
    # An item is asked about in the nearest cell that has labelled items of its own.
    inhabited = np.unique(near[:, 0])
    homes = inhabited[_nearest_cells(every, others, centres[inhabited], 1)]
    held_out, scored = _blank(len(arrivals), len(in_use)), _blank(len(others), len(in_use))

    for own, read, asked in _groups(near, homes, len(centres)):
        vectors = labelled.vectors(arrivals[read])
        vectors -= (mean := vectors.mean(axis=0))
        squares = squared_distances(vectors, vectors)
        reach = REACH * float(squares.mean())
        lower, (wanted, classes) = factor(kernel(squares, reach), RIDGE), targets(labels[read])
        weights = solve(lower, wanted)
        # Leaving an item out has a closed form, which needs the diagonal of the inverse.
        inverse = linalg.lapack.strtri(lower, lower=True)[0][:, :own]
        values = wanted[:own] - weights[:own] / np.einsum("ij,ij->j", inverse, inverse)[:, None]
        held_out.classes[read[:own]], held_out.values[read[:own]] = Scores.of(values, classes, in_use, KEPT_SCORES)
        for some in _batches(asked):
            values = kernel(squared_distances(every.vectors(others[some]) - mean, vectors), reach) @ weights
            scored.classes[some], scored.values[some] = Scores.of(values, classes, in_use, KEPT_SCORES)

    sample = np.random.default_rng(0).permutation(len(arrivals))[:SAMPLE_ROWS]
    calibration = Calibration.fitted(held_out.take(sample), labels[sample], len(in_use), labelled.several_labels)
    return Survey(held_out, scored, calibration)


def _blank(rows: int, classes: int) -> Scores:
    shape = rows, min(KEPT_SCORES, classes)
    return Scores(np.empty(shape, np.int32), np.empty(shape, np.float32))


def _batches(places: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    return (places[start : start + BATCH_ROWS] for start in range(0, len(places), BATCH_ROWS))


def _centres(items: Items) -> Floats32:
    first = items.vectors(items.arrivals[:1])
    if len(items.arrivals) <= MOST_ROWS:
        return first
    count = min(len(items.arrivals) // CELL_ROWS, MOST_CELLS, SAMPLE_VALUES // (first.size * SAMPLE_A_CELL))
    sample = np.random.default_rng(0).choice(items.arrivals, count * SAMPLE_A_CELL, replace=False)
    return k_means(items.vectors(np.sort(sample)) - first, count) + first


def _nearest_cells(items: Items, arrivals: Arrivals, centres: Floats32, count: int) -> Places:
    """(arrivals, count or fewer), the nearest first."""
    nearest = [np.empty((0, count := min(count, len(centres))), np.intp)]
    for some in _batches(arrivals):
        squares = squared_distances(items.vectors(some) - centres[0], centres - centres[0])
        nearest.append(np.empty((len(some), count), np.intp))
        for rank in range(count):
            nearest[-1][:, rank] = squares.argmin(axis=1)
            squares[np.arange(len(some)), nearest[-1][:, rank]] = np.inf
    return np.concatenate(nearest)


def _groups(near: Places, homes: Places, cells: int) -> Iterator[tuple[int, Places, Places]]:
    """For each regression: how many labelled items are its own, those and the others it reads, and whom it scores.

    A cell that is too large is dealt out among several.
    """
    members, visitors, asking = (_by_cell(part, cells) for part in (near[:, :1], near[:, 1:], homes))
    for own, outside, asked in zip(members, visitors, asking, strict=True):
        shares = -(-len(own) // MOST_ROWS)
        for share in range(shares):
            mine = own[share::shares]
            yield len(mine), np.concatenate([mine, outside])[:MOST_ROWS], asked[share::shares]


def _by_cell(near: Places, cells: int) -> list[Places]:
    """The rows that name each cell, those that name it in an earlier column first."""
    named = near.T.ravel()
    rows = np.argsort(named, kind="stable") % max(len(near), 1)
    return np.split(rows, np.cumsum(np.bincount(named, minlength=cells))[:-1])
