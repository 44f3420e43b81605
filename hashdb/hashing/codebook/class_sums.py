"""The running sums of one modality's regression onto classes, kept so that each class's weight can change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.hash_function import Floats
from hashdb.hashing.codebook.codewords import Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import square, triangle
from hashdb.hashing.rows import Arrays, Chunk, Labels, Rows

#: About this many of a round's rows feed the sums, which bounds its time. The largest classes are thinned and weighted.
MOST_ROWS = 100_000
#: A class is checked for drift each time this many of its rows have arrived, on its last so many features.
#: Fewer rows notice drift sooner, from a noisier mean. Fewer features cost less, and see less of a shift.
CHECK_ROWS = 25
CHECK_FEATURES = 256
#: Standard deviations past chance that a class's mean must move for rows to fade. Fewer also fade steady classes.
SIGNIFICANT = 2.5


def drawn(keys: NDArray[np.uint64], rates: Floats | float) -> NDArray[np.bool_]:
    """Each row with its probability, decided by its key alone."""
    return keys / 2.0**64 <= rates


def tally(features: Floats, labels: Labels, weights: Floats, codewords: Codewords) -> Arrays:
    """The sums of some labelled rows, each standing for `weights` rows."""
    codes = np.column_stack([codewords.codes(labels), np.ones(len(weights))])
    # Where one label is the rule, a row with several is shared out among them, so the classes' rows add up.
    shares = weights if codewords.several_labels else weights / np.diff(labels.indptr)
    members = (sparse.diags_array(shares) @ labels).T.astype(np.float32)
    scaled = features * np.sqrt(weights, dtype=np.float32)[:, None]
    sums = {
        "gram": (scaled.T @ scaled).astype(np.float64),
        "totals": members @ features,
        "code_gram": codes.T @ (weights[:, None] * codes),
        "code_totals": members @ codes,
    }
    if codewords.several_labels:
        sums["code_cross"] = (weights[:, None] * codes[:, :-1]).T.astype(np.float32) @ features
    return sums


class Thinning:
    """Picks about `MOST_ROWS` of the labelled rows that have a modality. It can be pickled."""

    def __init__(self, chunk: Chunk, modality: str) -> None:
        class_rows = chunk.class_rows
        if class_rows.sum() > MOST_ROWS and len(chunk.widths) > 1:
            class_rows = chunk.reduce(lambda rows: rows.labels[rows.present[modality]].sum(axis=0), np.add)
        self._modality, self._class_rates = modality, np.minimum(1, _quota(class_rows) / np.maximum(class_rows, 1))

    def __call__(self, rows: Rows) -> tuple[Floats, Labels, Floats]:
        """The vectors and labels of those in this batch, and how many rows each stands for."""
        wanted = np.flatnonzero(rows.present[self._modality] & rows.labelled)
        labels = rows.labels[wanted]
        rates = np.maximum.reduceat(self._class_rates[labels.indices], labels.indptr[:-1])
        kept = drawn(rows.keys[wanted], rates)
        return rows.vectors[self._modality][wanted[kept]], labels[kept], 1 / rates[kept]


def tally_round(chunk: Chunk, modality: str, features: Features, codewords: Codewords) -> Arrays:
    thinning = Thinning(chunk, modality)

    def summarise(rows: Rows) -> Arrays:
        vectors, labels, weights = thinning(rows)
        return tally(features(vectors), labels, weights, codewords)

    return chunk.total(summarise)


def _quota(class_rows: NDArray[np.int64]) -> float:
    """The most rows that a class may give if all together are to give `MOST_ROWS`."""
    ascending = np.sort(class_rows)
    left = MOST_ROWS - (np.cumsum(ascending) - ascending)
    return max(float(np.max(left / np.arange(len(ascending), 0, -1))), CHECK_ROWS)


@dataclass(frozen=True)
class ClassSums:
    """Features and codes end in a 1, so each last column counts rows."""

    gram: Floats  # (features, features), or its `triangle` when packed
    totals: Floats  # (classes, features)
    code_gram: Floats  # (class bits + 1, class bits + 1), of the rows' codes
    code_totals: Floats  # (classes, class bits + 1)
    unchecked: Floats  # the last columns of `totals`, over the rows since each class's last check
    code_cross: Floats | None = None  # (class bits, features), kept only where rows have several labels

    @classmethod
    def first(cls, tallied: Arrays) -> "ClassSums":
        return cls(**tallied, unchecked=np.zeros((len(tallied["totals"]), CHECK_FEATURES)))

    def packed(self) -> "ClassSums":
        """As the state keeps them."""
        arrays = vars(self) | {"gram": triangle(self.gram)}
        return replace(self, **{name: np.asarray(a, np.float32) for name, a in arrays.items() if a is not None})

    def unpacked(self, classes: int) -> "ClassSums":
        """With empty sums for the classes that are new since they were packed."""
        extra = (0, classes - len(self.totals)), (0, 0)
        by_class = {name: np.pad(vars(self)[name], extra) for name in ("totals", "code_totals", "unchecked")}
        return replace(self, gram=square(self.gram), **by_class)

    @property
    def rows(self) -> Floats:
        return self.totals[:, -1].astype(np.float64)

    def codes_by_features(self) -> Floats:
        """`code_cross`. Rows that were summed without it had one label each, so their classes' mean codes give it."""
        if self.code_cross is not None:
            return self.code_cross
        means = self.code_totals[:, :-1] / np.maximum(self.code_totals[:, -1:], 1e-9)
        return means.T @ self.totals

    def plus(self, tallied: Arrays, forget: bool) -> "ClassSums":
        """With a round's sums added. With `forget`, a class whose mean has moved first loses weight."""
        recent = self.unchecked + tallied["totals"][:, -CHECK_FEATURES:]
        due = recent[:, -1] >= CHECK_ROWS
        old = self._reweighted(self._still_true(recent, due)) if forget else self
        if "code_cross" in tallied:
            old = replace(old, code_cross=old.codes_by_features())
        sums = {name: vars(old)[name] + array for name, array in tallied.items()}
        return ClassSums(**sums, unchecked=np.where(due[:, None], 0, recent))

    def without(self, classes: Sequence[int], several_labels: bool) -> "ClassSums":
        """Those classes lose all their weight. Rows that have other labels too stay in the others' sums."""
        factors = np.ones(len(self.totals))
        factors[list(classes)] = 0
        left = replace(self, totals=factors[:, None] * self.totals) if several_labels else self._reweighted(factors)
        return replace(
            left, code_totals=factors[:, None] * self.code_totals, unchecked=factors[:, None] * self.unchecked
        )

    def balanced(self) -> "ClassSums":
        """With each class weighing as the root of its rows, so that a large one does not drown the rest."""
        weights = np.sqrt(self.rows)
        return self._reweighted(weights / np.maximum(self.rows, 1e-9) * self.rows.sum() / weights.sum())

    def _still_true(self, recent: Floats, due: NDArray[np.bool_]) -> Floats:
        """The share of each class's weight to keep, as a Kalman filter on its mean would.

        A shift that sampling explains costs nothing, so a steady class keeps all it has, and so does an absent one.
        """
        shares = np.ones(len(self.totals))
        totals = self.totals[:, -CHECK_FEATURES:].astype(np.float64)
        earlier = totals - self.unchecked
        checked = due & (earlier[:, -1] >= CHECK_ROWS)
        means = totals / np.maximum(totals[:, -1:], 1e-9)
        scatter = self.gram[-CHECK_FEATURES:, -CHECK_FEATURES:] - totals.T @ means
        if np.trace(scatter) <= 1e-6 * self.rows.sum():  # only rounding: no scale to judge a shift by
            return shares
        before, now = earlier[checked], recent[checked]
        moved = before / before[:, -1:] - now / now[:, -1:]
        shift = np.sum(moved**2, axis=1) * self.rows.sum() / np.trace(scatter)
        deviation = np.sqrt(2) * np.linalg.norm(scatter) / np.trace(scatter)
        by_chance = (1 / before[:, -1] + 1 / now[:, -1]) * (1 + SIGNIFICANT * deviation)
        filtered = 1 / (1 + np.maximum(shift - by_chance, 0) * before[:, -1])
        # A few odd rows must not erase a long history: each `CHECK_ROWS` of them halve it at most.
        shares[checked] = np.maximum(filtered, 0.5 ** (now[:, -1] / CHECK_ROWS))
        return shares

    def _reweighted(self, factors: Floats) -> "ClassSums":
        """As if each class had `factors` times its rows, with the same mean and the same pooled scatter about it."""
        if np.all(factors == 1):
            return self
        overall = factors @ self.rows / self.rows.sum()
        change = (factors - overall) / np.maximum(self.rows, 1e-9)
        gram = self.totals.T @ (change[:, None] * self.totals)
        gram += overall * self.gram
        return replace(self, gram=gram, totals=factors[:, None] * self.totals)
