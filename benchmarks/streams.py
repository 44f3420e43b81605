"""The papers' streams of rounds, as `hashdb evaluate` holds them in memory. docs/papers.md describes them."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from benchmarks.data import Items, load
from hashdb.evaluation.rounds import ReplayRound
from hashdb.hashing.rows import Rows
from hashdb.io.column_values import id_keys

CHUNK_ROWS, QUERIES = 1000, 300
#: A drifting class's five sub-classes peak this many steps apart, each with a Gaussian of half that deviation.
PEAKS_APART = 5

Stream = Iterator[ReplayRound]


class Group(NamedTuple):
    """Super-classes of CIFAR-100 that behave alike."""

    count: int
    appears: int = 0
    #: The step after which they drift, for 20 steps. Until then they show their first sub-class alone.
    drifts: int | None = None


def as_rounds(labels: np.ndarray, picks: Iterable[tuple[np.ndarray, np.ndarray]], **vectors: np.ndarray) -> Stream:
    """`picks` has the positions of each round's rows and of its queries."""
    classes, stored = np.zeros(0, int), 0

    def rows(positions: np.ndarray) -> Rows:
        return Rows(
            id_keys(pa.array(stored + np.arange(len(positions)))),
            sparse.csr_array(labels[positions][:, classes].astype(float)),
            {name: matrix[positions] for name, matrix in vectors.items()},
            {name: np.ones(len(positions), bool) for name in vectors},
        )

    for number, (items, queries) in enumerate(picks, 1):
        known = len(classes)
        classes = np.append(classes, np.setdiff1d(np.flatnonzero(labels[items].any(axis=0)), classes))
        yield ReplayRound.of(number, known, partial(list, [rows(items)]), partial(list, [rows(queries)]))
        stored += len(items)


def drawn(items: Items, test: np.ndarray, weights: Iterable[np.ndarray], random: np.random.Generator) -> Stream:
    """Each step draws afresh by the rows' weights, so an image may come again, as in the CPH paper."""

    def draw(weight: np.ndarray, size: int) -> np.ndarray:
        return random.choice(len(weight), size, replace=False, p=weight / weight.sum())

    picks = ((draw(weight * ~test, CHUNK_ROWS), draw(weight * test, QUERIES)) for weight in weights)
    return as_rounds(items.classes, picks, image=items.vectors)


def new_classes(count: int, data: Path, seed: int) -> Stream:
    """CPH's Table I."""
    items, random = load(data, "cifar10", "label", "gist"), np.random.default_rng(seed)
    order = random.permutation(10)
    weights = [items.classes[:, order[: 5 if t < 6 else 5 + count]].sum(axis=1) for t in range(21)]
    return drawn(items, items.test, weights, random)


def drifting(groups: list[Group], steps: int, data: Path, seed: int) -> Stream:
    """CPH's Tables II and III. The classes present in a step are equally likely."""
    items, random = load(data, "cifar100", "superclass", "gist"), np.random.default_rng(seed)
    fine = load(data, "cifar100", "label", "gist").classes.argmax(axis=1)
    weights = np.zeros((steps, fine.max() + 1))
    behaviours = [group for group in groups for _ in range(group.count)]
    for group, members in zip(behaviours, random.permutation(items.classes.T), strict=False):
        subclasses = random.permutation(np.unique(fine[members]))
        for t in range(group.appears, steps):
            age = 0 if group.drifts is None else np.clip(t - group.drifts, 0, 20)
            shares = np.exp(-2 * (age / PEAKS_APART - np.arange(5)) ** 2) if age else np.eye(5)[0]
            weights[t, subclasses] = shares / shares.sum()
    return drawn(items, items.test, weights[:, fine], random)


def rarest_class(items: Items) -> np.ndarray:
    """For each row, that class's place from the commonest."""
    return (items.classes * np.argsort(np.argsort(-items.classes.sum(axis=0)))).max(axis=1)


def multi_label(data: Path, seed: int) -> Stream:
    """CPH's Section IV-E: pictures with only the 12 commonest classes, and from step 11 any picture."""
    items, random = load(data, "mirflickr", "labels", "gist"), np.random.default_rng(seed)
    weights = [(rarest_class(items) < 12) | (t > 10) for t in range(21)]
    return drawn(items, random.random(len(items)) < 0.1, weights, random)


def expanding_labels(data: Path, seed: int) -> Stream:
    """OH-ELS's seven rounds: the six commonest classes, then three more a round. An item comes with its rarest class.

    A tenth of the rows are held out, and each round asks some of those that have arrived.
    """
    items, tags = (load(data, "mirflickr", "labels", column) for column in ("gist", "text"))
    arrives, random = np.maximum(rarest_class(items) // 3 - 1, 0), np.random.default_rng(seed)
    held = random.random(len(arrives)) < 0.1
    picks = (
        (np.flatnonzero((arrives == t) & ~held), random.permutation(np.flatnonzero((arrives <= t) & held))[:QUERIES])
        for t in range(7)
    )
    return as_rounds(items.classes, picks, image=items.vectors, text=tags.vectors)


SCENARIOS = {
    "CIFAR10_1": partial(new_classes, 1),
    "CIFAR10_3": partial(new_classes, 3),
    "CIFAR10_5": partial(new_classes, 5),
    "CIFAR100_20": partial(drifting, [Group(20, drifts=0)], 21),
    "CIFAR100_15": partial(drifting, [Group(15, drifts=0)], 21),
    "CIFAR100_10": partial(drifting, [Group(10, drifts=0)], 21),
    "CIFAR100_10_6": partial(drifting, [Group(6, drifts=0), Group(4)], 21),
    "CIFAR100_10_3": partial(drifting, [Group(3, drifts=0), Group(7)], 21),
    "CIFAR100_DN": partial(drifting, [Group(5), Group(5, drifts=0), Group(10, appears=21)], 41),
    "CIFAR100_ND": partial(drifting, [Group(5), Group(10, drifts=20), Group(5, appears=6)], 41),
    "CIFAR100_D&N": partial(drifting, [Group(5), Group(5, drifts=0), Group(10, appears=6)], 21),
    "MIRFlickr": multi_label,
}
