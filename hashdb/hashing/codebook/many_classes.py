"""Learning for more classes than can each have sums of their own, so that a small round changes little.

The class bits are regressed straight onto the rows' codes. A class's score is a vector's cosine with the class's
*prototype*, its mean direction, which only its own rows change.
"""

from dataclasses import dataclass

import numpy as np

from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.class_bits import EVIDENCE, class_margins, regress, with_layers
from hashdb.hashing.codebook.class_sums import ClassSums, Thinning
from hashdb.hashing.codebook.codewords import Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import square, triangle
from hashdb.hashing.rows import Arrays, Chunk, Rows

#: Past this many classes, a regression for each would dwarf the rest of every version, and of the state.
MANY_CLASSES = 256
#: The log-odds that one unit of cosine is worth. More trusts the nearest prototype more.
SLOPE = 25.0
NO_CHANCE = -1000.0  # the score of a class with no rows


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
