"""Synthetic classes, and a stand-in for the store that feeds them to a learner round by round."""

import functools
import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from hashdb.hashing.methods import resolve_settings, run_round
from hashdb.hashing.rows import Chunk, Rows

UNLABELLED = ()


@dataclass(frozen=True)
class Items:
    keys: np.ndarray
    truth: list[tuple[int, ...]]  # each item's classes
    labels: list[tuple[int, ...]]  # what the learner is told
    vectors: dict[str, np.ndarray]  # NaN in a row that lacks the modality

    def unlabelled(self, start: int = 0) -> "Items":
        """The same items, with no labels from position `start` on."""
        return replace(self, labels=self.labels[:start] + [UNLABELLED] * (len(self.labels) - start))

    def only(self, name: str) -> "Items":
        return replace(self, vectors={name: self.vectors[name]})

    def lacking(self, name: str, which) -> "Items":
        vectors = self.vectors[name].copy()
        vectors[which] = np.nan
        return replace(self, vectors=self.vectors | {name: vectors})


class World:
    """Each class is a Gaussian blob in each modality. An item with several classes lies at the sum of their centres."""

    def __init__(self, widths: Mapping[str, int] | None = None, noise=1.0, scale=1.0, shift=0.0, classes=12):
        self.random = np.random.default_rng(7)
        widths = widths or {"image": 48}
        self.centres = {name: self.random.standard_normal((classes, width)) for name, width in widths.items()}
        self.noise, self.scale, self.shift = noise, scale, shift

    def draw(self, classes: Sequence[int | tuple[int, ...]], each: int = 30) -> Items:
        truth = [entry if isinstance(entry, tuple) else (entry,) for entry in classes] * each
        vectors = {}
        for name, centres in self.centres.items():
            middle = np.array([centres[list(entry)].sum(0) for entry in truth])
            vectors[name] = (middle + self.noise * self.random.standard_normal(middle.shape)) * self.scale + self.shift
        return Items(self.random.integers(2**64, size=len(truth), dtype=np.uint64), truth, truth, vectors)


def hot(labels: Sequence[tuple[int, ...]], classes: int) -> "sparse.csr_array":
    matrix = np.zeros((len(labels), classes))
    for row, entry in enumerate(labels):
        matrix[row, list(entry)] = 1
    return sparse.csr_array(matrix)


def through_a_file(array: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return np.load(io.BytesIO(file.getvalue()))


@dataclass
class Feed:
    """Keeps what a store would. The state is made read-only, so a learner that writes into it fails."""

    options: dict
    batch: int | None = None  # if set, a chunk is shuffled and read this many rows at a time
    reload: bool = False  # whether the state, the functions and the encoder are serialised each round
    state: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)
    versions: list = field(default_factory=list)
    classes: dict = field(default_factory=dict)
    codes: list = field(default_factory=list)
    truth: list = field(default_factory=list)

    def ingest(self, items: Items, train="always"):
        known = len(self.classes)
        for name in sorted({name for entry in items.labels for name in entry}):
            self.classes.setdefault(name, len(self.classes))
        rows = Rows(
            items.keys,
            hot([tuple(self.classes[name] for name in entry) for entry in items.labels], len(self.classes)),
            {name: np.nan_to_num(vectors).astype(np.float32) for name, vectors in items.vectors.items()},
            {name: ~np.isnan(vectors[:, 0]) for name, vectors in items.vectors.items()},
        )
        order = np.random.default_rng(0).permutation(len(rows)) if self.batch else np.arange(len(rows))
        size = self.batch or len(rows)
        batches = [rows.take(order[start : start + size]) for start in range(0, len(rows), size)]
        chunk = Chunk(
            len(self.versions) + 1,
            len(rows),
            {name: vectors.shape[1] for name, vectors in rows.vectors.items()},
            rows.labels.sum(0).astype(np.int64),
            known,
            lambda summarise, combine: functools.reduce(combine, map(summarise, batches)),
        )
        outcome = run_round(resolve_settings(self.options), self.state, self.functions, chunk, train)

        self.state, self.functions, encode = outcome.state, self.functions | outcome.version, outcome.encode
        if self.reload:
            self.state = {name: through_a_file(array) for name, array in self.state.items()}
            self.functions, encode = pickle.loads(pickle.dumps((self.functions, encode)))
        for array in self.state.values():
            array.setflags(write=False)
        self.versions.append(outcome.version)
        self.codes.append(np.concatenate([encode(batch) for batch in batches])[np.argsort(order)])
        self.truth += items.truth
        return outcome

    def precision(self, queries: Items, modality="image") -> float:
        """Of the R nearest items, the share with one of the query's classes, where R is how many have one."""
        functions = [version[modality] for version in self.versions if modality in version]
        vectors, codes = queries.vectors[modality].astype(np.float32), np.concatenate(self.codes)
        distances = sum(
            (function.encode(vectors)[:, None] != codes).sum(2) for function in functions[-functions[-1].last_k :]
        )
        shuffled = distances + np.random.default_rng(0).random(distances.shape)
        classes = 1 + max(max(entry) for entry in self.truth + queries.truth)
        relevant = (hot(queries.truth, classes) @ hot(self.truth, classes).T).toarray() > 0
        ranked = np.take_along_axis(relevant, shuffled.argsort(1), 1)
        return float(np.mean([row[: row.sum()].mean() for row in ranked]))
