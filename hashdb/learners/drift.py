"""Drift, for every method: how well the current version finds the arriving rows' classes, and if that has dropped."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.bits import Bits
from hashdb.learners.rows import Arrays, Chunk, Rows
from hashdb.version import Floats, HashFunction

Labels: TypeAlias = "sparse.csr_array[np.float64]"

PREFIX = "drift."
#: The most arriving rows that are scored, and the most stored items that they are ranked against.
SAMPLE_ROWS = 1000
#: About the standard deviation of one query's average precision, on data hard enough for it to matter.
DEVIATION = 0.35
#: A shortfall this small is no reason to train, however sure.
TOLERANCE = 0.01
#: What training is expected to win back after a drop, at least.
RECOVERY = 0.1
#: A level that training fails to reach is given up over about this many scored rows.
PATIENCE = 6000


@dataclass(frozen=True)
class Panel:
    """The codes and labels of some stored items, shared evenly among the classes. It holds no features."""

    keys: NDArray[np.uint64]
    codes: Bits  # (n, bits)
    labels: Labels  # (n, classes)

    @classmethod
    def unpacked(cls, state: Arrays, bits: int, classes: int) -> "Panel":
        if f"{PREFIX}keys" not in state:
            return cls(np.zeros(0, np.uint64), np.zeros((0, bits), np.bool_), sparse.csr_array((0, classes)))
        keys, codes, indices, indptr = (state[PREFIX + name] for name in ("keys", "codes", "indices", "indptr"))
        labels = sparse.csr_array((np.ones(len(indices)), indices, indptr), (len(keys), classes), copy=True)
        return cls(keys, np.unpackbits(codes, axis=1, count=bits).view(np.bool_), labels)

    def packed(self) -> Arrays:
        return {
            f"{PREFIX}keys": self.keys,
            f"{PREFIX}codes": np.packbits(self.codes, axis=1),
            f"{PREFIX}indices": self.labels.indices,
            f"{PREFIX}indptr": self.labels.indptr,
        }

    def joined(self, rows: Rows, codes: Bits) -> "Panel":
        """Each class's lowest key gets a seat, then each one's second lowest, and so on."""
        keys = np.concatenate([self.keys, rows.keys])
        labels = sparse.vstack([self.labels, rows.labels], format="csr")
        classes = np.maximum.reduceat(labels.indices, labels.indptr[:-1])  # a row sits for its newest class
        by_class = np.lexsort((keys, classes))
        turn = np.arange(len(keys)) - np.searchsorted(classes[by_class], classes[by_class])
        seated = by_class[np.lexsort((keys[by_class], turn))[:SAMPLE_ROWS]]
        return Panel(keys[seated], np.concatenate([self.codes, codes])[seated], labels[seated])

    def scores(self, queries: Bits, labels: Labels, known: int) -> Floats:
        """Each query's average precision. It is 0 with none of the `known` classes, or NaN if they have no seat."""
        agreement = (2 * queries.astype(np.float32) - 1) @ (2 * self.codes.astype(np.float32) - 1).T
        order = np.argsort(-agreement.astype(np.int16), axis=1, kind="stable")
        relevant = np.take_along_axis((labels @ self.labels.T).toarray() > 0, order, axis=1)
        precision = np.cumsum(relevant, axis=1) / np.arange(1, len(self.keys) + 1)
        average = np.sum(precision, axis=1, where=relevant) / np.maximum(relevant.sum(axis=1), 1)
        return np.where(relevant.any(axis=1) | (labels[:, :known].sum(axis=1) == 0), average, np.nan)


@dataclass(frozen=True)
class Watch:
    """The level that scores are held to, and the scores since the last verdict on them.

    Under steady drift even a version from the round before is stale, so matching its score proves nothing. A drop
    therefore sets the level above the score, and training goes on until it stops closing the gap.
    """

    level: float = 1.0
    #: The mean score at the last verdict, if that was a drop and training followed. Otherwise NaN.
    recovering_from: float = np.nan
    #: Whether the level is only a version's score on the rows it was trained on, which flatters it.
    flattered: bool = True
    total: float = 0.0
    rows: int = 0

    @property
    def dropped(self) -> bool:
        return self.rows > 0 and self.level - self._mean > TOLERANCE + 2 * self._error

    @property
    def _mean(self) -> float:
        return self.total / self.rows

    @property
    def _error(self) -> float:
        return float(DEVIATION / np.sqrt(self.rows))

    def seeing(self, scores: Floats) -> "Watch":
        return replace(self, total=self.total + float(scores.sum()), rows=self.rows + len(scores))

    def after(self, trained: bool) -> "Watch":
        """The watch for the next round. Small rounds pool their scores until there are enough for a verdict."""
        if self.dropped and trained:
            return Watch(self._level_after_drop(), self._mean, flattered=False)
        if self.rows < SAMPLE_ROWS / 2:
            return self
        level = self.level if self.dropped else max(self.level, self._mean - self._error)
        return Watch(level, flattered=self.flattered and self.dropped)

    def _level_after_drop(self) -> float:
        hoped = self._mean + RECOVERY
        if self.flattered:
            return min(self.level, hoped)
        if np.isnan(self.recovering_from):
            return min(max(self.level, hoped), 1)
        if self._mean > self.recovering_from + 3 * self._error:
            return self.level
        return self._mean + (min(self.level, hoped) - self._mean) * float(np.exp(-self.rows / PATIENCE))


class Monitor:
    """One round's view of drift, from a sample of its labelled rows."""

    def __init__(self, state: Arrays, functions: Mapping[str, HashFunction], chunk: Chunk, bits: int) -> None:
        self._chunk = chunk
        self._panel = Panel.unpacked(state, bits, len(chunk.class_rows))
        self._sample = chunk.sample(SAMPLE_ROWS, lambda rows: rows.labelled) if chunk.class_rows.any() else None
        scores = self._scores(functions)
        #: Mean average precision under the version that was current when the round began.
        self.score = float(scores.mean()) if len(scores) else None
        self.watch = Watch(*state.get(f"{PREFIX}watch", np.zeros(0)).tolist()).seeing(scores)

    def state_after(self, version: Mapping[str, HashFunction], encode: Callable[[Rows], Bits], novel: bool) -> Arrays:
        """Take in the round's codes and functions. Training on something `novel` makes earlier scores no guide."""
        watch = self.watch.after(trained=bool(version))
        if self._sample is not None:
            self._panel = self._panel.joined(self._sample, encode(self._sample))
            if novel and len(own := self._scores(version)):
                watch = Watch(level=float(own.mean()))
        return self._panel.packed() | {f"{PREFIX}watch": np.array(astuple(watch), np.float64)}

    def _scores(self, functions: Mapping[str, HashFunction]) -> Floats:
        """A score for each sampled row in each of its modalities."""
        scores = [np.zeros(0)]
        if self._sample is not None and len(self._panel.keys):
            for name in sorted(functions.keys() & self._sample.present.keys()):
                rows = self._sample.take(self._sample.present[name])
                scores.append(
                    self._panel.scores(functions[name].encode(rows.vectors[name]), rows.labels, self._chunk.known)
                )
        pooled = np.concatenate(scores)
        return pooled[~np.isnan(pooled)]
