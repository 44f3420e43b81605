"""The papers' streams, cut from a folder of labelled features. `docs/papers.md` describes the files."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from hashdb.evaluation.rounds import ReplayRound
from hashdb.hashing.rows import Rows
from hashdb.io import column_values

CHUNK_ROWS, QUERIES = 1000, 300
#: A drifting class's five sub-classes peak this many steps apart, each with a Gaussian of half that deviation.
PEAKS_APART = 5


class Data(NamedTuple):
    table: pa.Table
    labels: np.ndarray  # (rows, classes), boolean
    vectors: dict[str, np.ndarray]


class Group(NamedTuple):
    """Super-classes of CIFAR-100 that behave alike."""

    count: int
    appears: int = 0
    #: The step after which they drift, for 20 steps. Until then they show their first sub-class alone.
    drifts: int | None = None


@cache
def load(path: Path, label: str, **modalities: str) -> Data:
    table = pq.read_table(path)
    column = table[label].combine_chunks()
    several = hasattr(column, "offsets")
    names, numbers = np.unique((column.flatten() if several else column).to_pylist(), return_inverse=True)
    labels = np.zeros((len(table), len(names)), bool)
    labels[pc.list_parent_indices(column).to_numpy() if several else np.arange(len(table)), numbers] = True
    vectors = {
        name: pc.list_flatten(table[column]).to_numpy().reshape(len(table), -1) for name, column in modalities.items()
    }
    return Data(table, labels, vectors)


def as_rounds(data: Data, picks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[ReplayRound]:
    """`picks` has the positions of each round's rows and of its queries."""
    classes, stored = np.zeros(0, int), 0

    def rows(positions: np.ndarray) -> Rows:
        return Rows(
            column_values.id_keys(pa.array(stored + np.arange(len(positions)))),
            sparse.csr_array(data.labels[positions][:, classes].astype(float)),
            {name: vectors[positions].astype(np.float32) for name, vectors in data.vectors.items()},
            {name: np.ones(len(positions), bool) for name in data.vectors},
        )

    for number, (items, queries) in enumerate(picks, 1):
        known = len(classes)
        classes = np.append(classes, np.setdiff1d(np.flatnonzero(data.labels[items].any(axis=0)), classes))
        yield ReplayRound.of(number, known, partial(list, [rows(items)]), partial(list, [rows(queries)]))
        stored += len(items)


def drawn(
    data: Data, test: np.ndarray, weights: list[np.ndarray], random: np.random.Generator
) -> Iterator[ReplayRound]:
    """Each step draws afresh by the rows' weights, so an image may come again, as in the CPH paper."""

    def draw(weight: np.ndarray, size: int) -> np.ndarray:
        return random.choice(len(weight), size, replace=False, p=weight / weight.sum())

    return as_rounds(data, ((draw(weight * ~test, CHUNK_ROWS), draw(weight * test, QUERIES)) for weight in weights))


def new_classes(count: int, folder: Path, seed: int) -> Iterator[ReplayRound]:
    """CPH's Table I."""
    data, random = load(folder / "cifar10.parquet", "label", image="gist"), np.random.default_rng(seed)
    order = random.permutation(10)
    weights = [data.labels[:, order[: 5 if t < 6 else 5 + count]].sum(axis=1) for t in range(21)]
    return drawn(data, data.table["test"].to_numpy(), weights, random)


def drifting(groups: list[Group], steps: int, folder: Path, seed: int) -> Iterator[ReplayRound]:
    """CPH's Tables II and III. The classes present in a step are equally likely."""
    data, random = load(folder / "cifar100.parquet", "superclass", image="gist"), np.random.default_rng(seed)
    fine = np.unique(data.table["label"].to_numpy(), return_inverse=True)[1]
    weights = np.zeros((steps, fine.max() + 1))
    behaviours = [group for group in groups for _ in range(group.count)]
    for group, members in zip(behaviours, random.permutation(data.labels.T), strict=False):
        subclasses = random.permutation(np.unique(fine[members]))
        for t in range(group.appears, steps):
            age = 0 if group.drifts is None else np.clip(t - group.drifts, 0, 20)
            shares = np.exp(-2 * (age / PEAKS_APART - np.arange(5)) ** 2) if age else np.eye(5)[0]
            weights[t, subclasses] = shares / shares.sum()
    return drawn(data, data.table["test"].to_numpy(), list(weights[:, fine]), random)


def multi_label(folder: Path, seed: int) -> Iterator[ReplayRound]:
    """CPH's Section IV-E: pictures with only the 12 commonest classes, and from step 11 any picture."""
    data, random = load(folder / "mirflickr.parquet", "labels", image="gist"), np.random.default_rng(seed)
    early = _rarest_class(data) < 12
    weights = [early * 1.0 if t <= 10 else np.ones(len(early)) for t in range(21)]
    return drawn(data, random.random(len(early)) < 0.1, weights, random)


def expanding_labels(folder: Path, seed: int) -> Iterator[ReplayRound]:
    """OH-ELS's seven rounds: the six commonest classes, then three more a round. An item comes with its rarest class.

    A tenth of the rows are held out, and each round asks some of those that have arrived.
    """
    data, random = load(folder / "mirflickr.parquet", "labels", image="gist", text="text"), np.random.default_rng(seed)
    arrives = np.maximum(_rarest_class(data) // 3 - 1, 0)
    held = random.random(len(arrives)) < 0.1
    picks = (
        (np.flatnonzero((arrives == t) & ~held), random.permutation(np.flatnonzero((arrives <= t) & held))[:QUERIES])
        for t in range(7)
    )
    return as_rounds(data, picks)


def _rarest_class(data: Data) -> np.ndarray:
    """For each row, that class's place from the commonest."""
    return (data.labels * np.argsort(np.argsort(-data.labels.sum(axis=0)))).max(axis=1)


CPH_SCENARIOS: dict[str, Callable[[Path, int], Iterator[ReplayRound]]] = {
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
