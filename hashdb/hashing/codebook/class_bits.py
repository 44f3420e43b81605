"""From class sums to the class bits of a hash function, and to the layers that soft ranking reads."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.class_sums import ClassSums, Thinning
from hashdb.hashing.codebook.codewords import Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import ridge_solve, square, triangle
from hashdb.hashing.rows import Arrays, Chunk, Rows

#: Class scores settle a class bit's soft weight, and its margin only breaks ties.
TIE_BREAK = 1e-3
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


def with_class_bits(
    function: HashFunction, sums: ClassSums, codewords: Codewords, ridge: float, random: np.random.Generator
) -> HashFunction:
    """`function`, with a query's class scores carried onto its class bits by a decoder."""
    seen = sums.rows > 0
    if codewords.several_labels:
        decoder = _label_decoder(sums)
    else:
        sums, decoder = sums.balanced(), codewords.words * seen[:, None]
    targets = sums.totals.T @ decoder
    if codewords.several_labels:
        targets += OWN_CODE * sums.codes_by_features().T
    solved, scores = np.hsplit(regress(sums.gram, np.hstack([targets, sums.totals.T]), ridge), [decoder.shape[1]])
    margins = class_margins(solved, sums.gram, None if codewords.several_labels else decoder[seen], random)
    logits = Features(function.feature_map).layer(_logits(scores, sums, codewords.several_labels))
    return with_layers(function, margins, logits, EVIDENCE * (decoder / (np.sqrt(np.mean(decoder[seen] ** 2)) + 1e-12)))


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
    layer, detail = (
        Features(function.feature_map).layer(TIE_BREAK * margins),
        function.projection.weights[margins.shape[1] :],
    )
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
    thinning, arriving = Thinning(chunk, modality), np.flatnonzero(chunk.class_rows)
    # What each new row must weigh for its class to weigh the root of all its rows.
    balance = 1 / np.maximum(np.sqrt(earlier + chunk.class_rows) + np.sqrt(earlier), 1)

    def summarise(rows: Rows) -> Arrays:
        vectors, labels, stands_for = thinning(rows)
        weights = stands_for * (1 if codewords.several_labels else labels @ balance / np.diff(labels.indptr))
        roots, members = np.sqrt(weights, dtype=np.float32)[:, None], labels[:, arriving].T
        scaled = features(vectors) * roots
        return {
            "gram": (scaled.T @ scaled).astype(np.float64),
            "cross": scaled.T @ (codewords.codes(labels) * roots).astype(np.float32),
            "vectors": members @ (features.centred(vectors) * stands_for[:, None]),
            "rows": members @ stands_for,
        }

    return chunk.total(summarise)
