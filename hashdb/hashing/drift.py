"""Drift, for every method: how well the current version finds the arriving rows' classes, and if that has dropped."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.bits import Bits
from hashdb.hash_function import Floats, HashFunction, Layer, Version
from hashdb.hashing.rows import Arrays, Chunk, Rows

Labels: TypeAlias = "sparse.csr_array[np.float64]"

PREFIX = "drift."
#: The most arriving rows that are scored, and the most stored items that they are ranked against.
SAMPLE_ROWS = 1000
#: About the standard deviation of one query's average precision, on data hard enough for it to matter.
DEVIATION = 0.35
#: A shortfall this small is no reason to train, however sure.
TOLERANCE = 0.01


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
    """The level that scores have reached, and the scores since the last verdict on them."""

    level: float = 1.0
    total: float = 0.0
    rows: int = 0

    @property
    def dropped(self) -> bool:
        return self.rows > 0 and self.level - self.total / self.rows > TOLERANCE + 2.5 * DEVIATION / self.rows**0.5

    def seeing(self, scores: Floats) -> "Watch":
        return replace(self, total=self.total + float(scores.sum()), rows=self.rows + len(scores))

    def after(self, trained: bool) -> "Watch":
        """The watch for the next round. Small rounds pool their scores until there are enough for a verdict."""
        if self.rows < SAMPLE_ROWS / 2 and not (trained and self.dropped):
            return self
        mean = self.total / self.rows
        if mean < self.level and not trained:
            return Watch(self.level)
        # The level rises with the scores. It sinks only in training, which shows that it is out of reach.
        return Watch(mean + (self.level - mean) * 0.5 ** (self.rows / SAMPLE_ROWS))


class Monitor:
    """One round's view of drift, from a sample of its labelled rows."""

    def __init__(self, state: Arrays, functions: Mapping[str, HashFunction], chunk: Chunk, bits: int) -> None:
        self._state, self._functions, self._known = state, functions, chunk.known
        self._panel = Panel.unpacked(state, bits, len(chunk.class_rows))
        self._sample = chunk.sample(SAMPLE_ROWS, lambda rows: rows.labelled) if chunk.class_rows.any() else None
        self._current = self._scores(functions)
        self._watch = Watch(*state.get(f"{PREFIX}watch", np.zeros(0)).tolist()).seeing(self._current)
        #: Mean average precision under the version that was current when the round began.
        self.score = float(self._current.mean()) if len(self._current) else None

    def dropped(self) -> bool:
        """Whether the score is below its level, or versions now lose score within a round of being trained.

        Under steady drift every score comes from a version one round old, so the level alone looks healthy.
        What gives it away is that the version before scores worse still, on the same rows.
        """
        if self.score is None:
            return False
        if self._watch.dropped or not any(name.startswith(f"{PREFIX}before.") for name in self._state):
            return self._watch.dropped
        lost = self._current - self._scores({name: self._before(name) for name in self._functions})
        return bool(lost.mean() > TOLERANCE + lost.std() / np.sqrt(len(lost)))

    def state_after(self, version: Version, encode: Callable[[Rows], Bits], novel: bool, auto: bool) -> Arrays:
        """Take in the round's codes and functions. Training on something `novel` makes earlier scores no guide."""
        watch = self._watch.after(trained=bool(version))
        if self._sample is not None:
            self._panel = self._panel.joined(self._sample, encode(self._sample))
            if novel and len(own := self._scores(version)):
                watch = Watch(level=float(own.mean()))
        state = self._panel.packed() | {f"{PREFIX}watch": np.array(astuple(watch), np.float64)}
        for name, function in self._functions.items():
            if auto and not novel and name in version and version[name].lift is function.lift:
                layer = np.column_stack([function.projection.weights, function.projection.bias])
                state[f"{PREFIX}before.{name}"] = layer.astype(np.float32)
        return state

    def _before(self, modality: str) -> HashFunction:
        """The function that the last round replaced, if it was kept, or else the current one."""
        function, layer = self._functions[modality], self._state.get(f"{PREFIX}before.{modality}")
        return function if layer is None else HashFunction(function.lift, Layer(layer[:, :-1], layer[:, -1]))

    def _scores(self, functions: Mapping[str, HashFunction]) -> Floats:
        """A score for each sampled row in each of its modalities."""
        scores: list[Floats] = [np.zeros(0)]
        if self._sample is not None and len(self._panel.keys):
            for name in sorted(functions.keys() & self._sample.present.keys()):
                rows = self._sample.take(self._sample.present[name])
                scores.append(self._panel.scores(functions[name].encode(rows.vectors[name]), rows.labels, self._known))
        pooled = np.concatenate(scores)
        return np.compress(~np.isnan(pooled), pooled)
