"""A query's class bits: a regression onto the classes, which also gives the layers that soft ranking reads.

One modality's running sums come first. They are kept so that each class's weight can change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.codewords import TIE_BREAK, Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import ridge_solve, square, triangle
from hashdb.hashing.rows import Arrays, Chunk, Labels, Rows

#: About this many of a round's rows feed the sums, which bounds its time. The largest classes are thinned and weighted.
MOST_ROWS = 100_000
#: A class is checked for drift each time this many of its rows have arrived, on its last so many features.
#: Fewer rows notice drift sooner, from a noisier mean. Fewer features cost less, and see less of a shift.
CHECK_ROWS = 25
CHECK_FEATURES = 256
#: Standard deviations past chance that a class's mean must move for rows to fade. Fewer also fade steady classes.
SIGNIFICANT = 2.5

#: The soft weight that one unit of evidence for a class puts on each class bit. A detail bit's is at most 1.
EVIDENCE = 0.6  # more ranks by class, and less by likeness
#: A multi-label query adds the code that its labels are predicted to have, weighing as this many sure classes.
OWN_CODE = 2.0  # more favours the whole label set over any one shared label
#: The share of the codewords' mean taken off. Scores sum to about one, and at 1 a bit they all share would be noise.
CENTRING = 0.9
#: How far thresholds are staggered, in typical margins. More lets an unsure query land between codewords, where its
#: second guess still counts, and costs a sure one more bits.
STAGGER = 0.2
DECODER_RIDGE = 0.1  # more spreads a class's weight over the bits, and fits the stored codes less closely
#: Past this many classes, a regression for each would dwarf the rest of every version, and of the state.
MANY_CLASSES = 256
#: The log-odds that one unit of cosine is worth. More trusts the nearest prototype more.
SLOPE = 25.0
NO_CHANCE = -1000.0  # the score of a class with no rows


def drawn(keys: NDArray[np.uint64], rates: Floats | float) -> NDArray[np.bool_]:
    """Each row with its probability, decided by its key alone."""
    return keys / 2.0**64 <= rates


def tally(features_of: Features, codewords: Codewords, vectors: Floats, labels: Labels, weights: Floats) -> Arrays:
    """The sums of some labelled rows, each standing for `weights` rows."""
    features = features_of(vectors)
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


def thinned_total(chunk: Chunk, modality: str, sums_of: Callable[[Floats, Labels, Floats], Arrays]) -> Arrays:
    """Over about `MOST_ROWS` labelled rows: `sums_of` their vectors, their labels and how many rows each stands for."""
    class_rows = chunk.class_rows
    if class_rows.sum() > MOST_ROWS and len(chunk.widths) > 1:
        class_rows = chunk.reduce(lambda rows: rows.labels[rows.present[modality]].sum(axis=0), np.add)
    class_rates = np.minimum(1, _quota(class_rows) / np.maximum(class_rows, 1))

    def summarise(rows: Rows) -> Arrays:
        wanted = np.flatnonzero(rows.present[modality] & rows.labelled)
        labels = rows.labels[wanted]
        rates = np.maximum.reduceat(class_rates[labels.indices], labels.indptr[:-1])
        kept = drawn(rows.keys[wanted], rates)
        return sums_of(rows.vectors[modality][wanted[kept]], labels[kept], 1 / rates[kept])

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

    def with_class_bits(
        self, function: HashFunction, codewords: Codewords, ridge: float, random: np.random.Generator
    ) -> HashFunction:
        """`function`, with a query's class scores carried onto its class bits by a decoder."""
        sums, seen = self, self.rows > 0
        if codewords.several_labels:
            decoder = _label_decoder(sums)
        else:
            sums, decoder = sums.balanced(), codewords.words * seen[:, None]
        targets = sums.totals.T @ decoder
        if codewords.several_labels:
            targets += OWN_CODE * sums.codes_by_features().T
        solved = regress(sums.gram, np.hstack([targets, sums.totals.T]), ridge)
        solved, scores = np.hsplit(solved, [decoder.shape[1]])
        margins = class_margins(solved, sums.gram, None if codewords.several_labels else decoder[seen], random)
        logits = Features(function.feature_map).layer(_logits(scores, sums, codewords.several_labels))
        decoder = decoder / (np.sqrt(np.mean(decoder[seen] ** 2)) + 1e-12)
        return with_layers(function, margins, logits, EVIDENCE * decoder)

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


def class_margins(solved: Floats, gram: Floats, words: Floats | None, random: np.random.Generator) -> Floats:
    """A regression onto the class bits, scaled in place to margins near 1. `words` are for one label a row."""
    if words is not None:
        solved[-1] -= CENTRING * words.mean(axis=0)
    solved /= np.sqrt(np.mean(np.sum(solved * (gram @ solved), axis=0)) / gram[-1, -1]) + 1e-12
    if words is not None:
        solved[-1] += STAGGER * (1 - np.abs(words.mean(axis=0))) * random.uniform(-1, 1, words.shape[1])
    return solved


def with_layers(function: HashFunction, margins: Floats, scores: Layer, decoder: Floats) -> HashFunction:
    """`function` keeps its detail bits. `decoder` is (classes, class bits)."""
    layer = Features(function.feature_map).layer(TIE_BREAK * margins)
    detail = function.projection.weights[margins.shape[1] :]
    projection = Layer(np.vstack([layer.weights, detail]), np.pad(layer.bias, (0, len(detail))))
    to_bits = Layer(np.pad(decoder.T, ((0, len(detail)), (0, 0))), np.zeros(len(projection.bias)))
    return HashFunction(function.feature_map, projection, scores=scores, decoder=to_bits)


def regress(gram: Floats, cross: Floats, ridge: float) -> Floats:
    """Ridge regression on features that end in a 1, whose coefficient is left free.

    `ridge` is in rows: the penalty is that many rows' worth of the features' total variance. So it follows the
    features' scale, and fades as rows arrive, down to what covers the rounding of float32 sums.
    """
    rows = gram[-1, -1]
    power = np.trace(gram[:-1, :-1]) / rows
    variance = max(power - np.sum((gram[-1, :-1] / rows) ** 2), 0)
    ridged = gram.copy()
    ridged[np.diag_indices(len(gram) - 1)] += ridge * variance + 1e-5 * rows * power + 1e-6
    factor = linalg.cho_factor(ridged.T, overwrite_a=True, check_finite=False)
    return np.asarray(linalg.cho_solve(factor, cross, check_finite=False))


def _label_decoder(sums: ClassSums) -> Floats:
    """(classes, bits): the weights on a stored code's bits that best tell whether the item has each class."""
    mean = sums.code_gram[-1, :-1] / sums.code_gram[-1, -1]
    scatter = sums.code_gram[:-1, :-1] - np.outer(sums.code_gram[-1, :-1], mean)
    cross = sums.code_totals[:, :-1] - np.outer(sums.code_totals[:, -1], mean)
    decoder = ridge_solve(scatter, cross.T, DECODER_RIDGE).T
    # Least squares shrinks a rare class's weights, which would leave its queries to the common classes.
    return np.asarray(decoder / (np.sqrt(np.mean(decoder**2, axis=1, keepdims=True)) + 1e-12))


def _logits(scores: Floats, sums: ClassSums, several_labels: bool) -> Floats:
    """Class scores as rough log-odds. A steeper `slope` trusts the best class more; a lower `even` admits more."""
    seen = sums.rows > 0
    if several_labels:
        slope, even = 7.0, 0.5
    else:
        own = np.sum(sums.totals.T * scores) / sums.rows.sum()  # a row's mean score for its own class
        slope, even = (2 + np.log(seen.sum())) / own, 0.35 * own
    logits = slope * scores
    logits[-1] = np.where(seen, logits[-1] - slope * even, -50)  # a class with no rows gets no chance
    return logits


@dataclass(frozen=True)
class PooledSums:
    """Where one label is the rule, each class weighs as the root of its rows in `gram` and `cross`."""

    gram: Floats  # a `triangle`
    cross: Floats  # (features, class bits), with the rows' codes
    rows: Floats  # (classes,)
    #: Of the sum of each class's centred vectors. Its direction is in the newest function.
    lengths: Floats


@dataclass(frozen=True)
class ManyClasses:
    """Learning for more classes than can each have sums of their own, so that a small round changes little.

    The class bits are regressed straight onto the rows' codes. A class's score is a vector's cosine with the class's
    *prototype*, its mean direction, which only its own rows change.
    """

    sums: PooledSums
    prototypes: Floats  # (classes, width), each `SLOPE` long or zero

    @classmethod
    def empty(cls, features: Features, bits: int) -> "ManyClasses":
        size, none = features(features.centred.center[None]).shape[1], np.zeros(0, np.float32)
        sums = PooledSums(triangle(np.zeros((size, size))), np.zeros((size, bits), np.float32), none, none)
        return cls(sums, np.zeros((0, len(features.centred.center))))

    @classmethod
    def pooled(cls, sums: ClassSums, features: Features, codewords: Codewords) -> "ManyClasses":
        """From the sums of a store that has just outgrown them."""
        prototypes, lengths = _directions(features.unfolded(sums.totals[:, : features.linear].T))
        if codewords.several_labels:
            gram, cross = sums.gram, sums.codes_by_features().T
        else:
            balanced, scale = sums.balanced(), np.sqrt(sums.rows).sum() / sums.rows.sum()
            gram, cross = scale * balanced.gram, scale * balanced.totals.T @ codewords.words[: len(lengths)]
        return cls(PooledSums(triangle(gram), cross.astype(np.float32), sums.totals[:, -1], lengths), prototypes)

    def plus(self, chunk: Chunk, modality: str, features: Features, codewords: Codewords) -> "ManyClasses":
        new = 0, len(chunk.class_rows) - len(self.prototypes)
        rows, lengths = np.pad(self.sums.rows, new), np.pad(self.sums.lengths, new)
        prototypes, gram, cross = np.pad(self.prototypes, (new, (0, 0))), self.sums.gram, self.sums.cross
        if chunk.class_rows.any():
            tallied, arriving = _tally(chunk, modality, features, codewords, rows), np.flatnonzero(chunk.class_rows)
            changed = arriving[present := tallied["rows"] > 0]
            earlier = prototypes[changed] * (lengths[changed, None] / SLOPE)
            prototypes[changed], lengths[changed] = _directions(earlier + tallied["vectors"][present])
            rows[arriving] += tallied["rows"]
            gram, cross = gram + triangle(tallied["gram"]), cross + tallied["cross"]
        return ManyClasses(PooledSums(gram, cross, rows, lengths), prototypes)

    def with_class_bits(
        self, function: HashFunction, codewords: Codewords, ridge: float, random: np.random.Generator
    ) -> HashFunction:
        gram, seen = square(self.sums.gram), self.sums.rows > 0
        a_row = 1 if codewords.several_labels else gram[-1, -1] / self.sums.rows.sum()
        solved = regress(gram, self.sums.cross, ridge * a_row)
        margins = class_margins(solved, gram, None if codewords.several_labels else codewords.words[seen], random)
        scores = Layer(self.prototypes, np.where(seen, 0, NO_CHANCE))
        return with_layers(function, margins, scores, EVIDENCE * codewords.words)


def _directions(totals: Floats) -> tuple[Floats, Floats]:
    lengths = np.linalg.norm(totals, axis=1).astype(np.float32)
    return SLOPE * totals / np.maximum(lengths, 1e-12)[:, None], lengths


def _tally(chunk: Chunk, modality: str, features: Features, codewords: Codewords, earlier: Floats) -> Arrays:
    """`vectors` and `rows` are only for the classes in the chunk."""
    arriving = np.flatnonzero(chunk.class_rows)
    # What each new row must weigh for its class to weigh the root of all its rows.
    balance = 1 / np.maximum(np.sqrt(earlier + chunk.class_rows) + np.sqrt(earlier), 1)

    def sums_of(vectors: Floats, labels: Labels, stands_for: Floats) -> Arrays:
        weights = stands_for * (1 if codewords.several_labels else labels @ balance / np.diff(labels.indptr))
        roots, members = np.sqrt(weights, dtype=np.float32)[:, None], labels[:, arriving].T
        scaled = features(vectors) * roots
        return {
            "gram": (scaled.T @ scaled).astype(np.float64),
            "cross": scaled.T @ (codewords.codes(labels) * roots).astype(np.float32),
            "vectors": members @ (features.centred(vectors) * stands_for[:, None]),
            "rows": members @ stands_for,
        }

    return thinned_total(chunk, modality, sums_of)
