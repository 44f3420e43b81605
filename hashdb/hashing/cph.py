"""Concept Preserving Hashing: each round's function sends every class back to where its references lie.

The equations come first, on sums over a chunk's labelled rows. Arrays hold one item a row, so X here is the paper's X
transposed. The similarity of Eq. 4 is S = 2LL' - 11' - I, and X is centred, so X'SX = 2 (L'X)'(L'X) - X'X: no array has
a row and a column for each item. `docs/papers.md` lists the departures from the paper.
"""

from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer, Version
from hashdb.hashing import linear
from hashdb.hashing.base import Learner, check_ranges, refuse_several
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.limits import MAX_LAST_K

#: A share of the mean eigenvalue of X'X, not counting those that too few rows leave at zero. More fits less noise.
RIDGE = 0.05
#: Round 1 looks for each bit among this many of the best directions, or among `bits` if that is more.
DIRECTIONS = 128  # more leave each bit a wider choice, and a larger eigenproblem
#: Class means that differ in fewer directions cannot give the bits different cuts, so all others are searched too.
FEWEST_DIRECTIONS = 3  # more tells a class's items apart better, and costs mAP
#: Among equal eigenvalues the direction with more variance wins, by this much, so that rounding does not choose.
TIE_BREAK = 1e-4
#: The sequential learning of round 1 sees this many labelled rows. More cost time for every bit.
SAMPLE = 4000
#: With this many rows of every class, a round owes nothing to the previous function. Fewer adapt sooner, to more noise.
ENOUGH_ROWS = 10

#: Class numbers and row keys, one pair for each reference.
Picks = tuple[NDArray[np.intp], NDArray[np.uint64]]


@dataclass(frozen=True)
class Moments:
    """Sums over the labelled rows, about their mean."""

    rows: int
    mean: Floats  # (d,)
    gram: Floats  # (d, d) X'X
    class_sums: Floats  # (classes, d) L'X
    class_rows: NDArray[np.int64]  # (classes,)

    @classmethod
    def centred(cls, sums: Arrays, class_rows: NDArray[np.int64]) -> "Moments":
        mean = sums["x"] / sums["rows"]
        gram = sums["xx"] - np.outer(sums["x"], mean)
        return cls(int(sums["rows"]), mean, gram, sums["lx"] - np.outer(class_rows, mean), class_rows)

    @property
    def class_means(self) -> Floats:
        return self.mean + self.class_sums / self.class_rows[:, None]


def similarity_directions(moments: Moments, beta: float, count: int = 0) -> tuple[Floats, Floats]:
    """Eq. 9's matrix X'SX + beta X'X, as its eigenvectors (d, k) and falling eigenvalues against X'X plus a ridge.

    First come the directions in which the classes' means differ. All others share the eigenvalue beta - 1, and Eq. 7
    is zero in them. If the first are fewer than `count`, those with the most variance make up the number.
    """
    factor = linear.ridge_factor(moments.gram, RIDGE * max(1, len(moments.gram) / moments.rows))
    whitened = linalg.solve_triangular(factor, moments.class_sums.T, lower=True)
    basis, singular, _ = linalg.svd(whitened, full_matrices=False)
    real = singular > 1e-6 * singular[0]
    basis, gains = basis[:, real], 2 * singular[real] ** 2 - 1 + beta
    if (wanted := min(count, len(basis)) - len(gains)) > 0:
        variances, axes = linalg.eigh(moments.gram, subset_by_index=[len(basis) - wanted, len(basis) - 1])
        axes = factor.T @ axes[:, variances > 1e-6 * variances[-1]][:, ::-1]
        others, lengths = linalg.qr(np.hstack([basis, axes / np.linalg.norm(axes, axis=0)]), mode="economic")
        others = others[:, len(gains) :][:, np.abs(np.diag(lengths))[len(gains) :] > 1e-3]
        basis = np.hstack([basis, others])
        gains = np.concatenate([gains, beta - 1 - TIE_BREAK * np.arange(others.shape[1])])
    return linalg.solve_triangular(factor, basis, lower=True, trans="T"), gains


def similarity_budget(moments: Moments, bits: int) -> float:
    """R starts as this multiple of S: about what `bits` bits can use up. With more, the commonest classes take all."""
    return bits / 3 * moments.rows / float(moments.class_rows.sum())


def sequential_projection(moments: Moments, sample: Floats, bits: int, beta: float) -> Layer:
    """Eq. 9, a bit at a time: h is the sign of the best direction for R, which starts as S and then loses h h'.

    The bit's weights are the least-squares fit to h, which moves its boundary out of the classes it cut through.
    """
    basis, gains = similarity_directions(moments, beta)
    if len(gains) < FEWEST_DIRECTIONS:
        basis, gains = similarity_directions(moments, beta, max(bits, DIRECTIONS))
    basis, gains = basis[:, : max(bits, DIRECTIONS)], gains[: max(bits, DIRECTIONS)]
    z = (sample - moments.mean) @ basis
    residual = np.diag(gains) * similarity_budget(moments, bits)  # Z'RZ
    chosen = np.zeros((bits, len(gains)))
    for bit in range(bits):
        direction = linalg.eigh(residual, subset_by_index=[len(gains) - 1] * 2)[1][:, 0]
        h = np.sign(z @ direction)
        # An eigenvector's sign is arbitrary, and rounding must not choose it.
        h *= np.copysign(1, h @ np.cos(np.arange(len(z)) + bit))
        explained = h @ z * (moments.rows / len(z))
        chosen[bit] = explained / (np.linalg.norm(explained) or 1)
        residual -= np.outer(explained, explained)
    weights = chosen @ basis.T * np.sqrt(moments.rows)
    return Layer(weights, -weights @ moments.mean)


def blended_targets(labels: "sparse.csr_array[np.float64]", targets: Floats) -> Floats:
    """For each class, the sum over its rows of their labels' mean target. With one label a row, rows * its target.

    Classes that share most of their rows cannot have their means far apart, and Eq. 11 would fit noise to put them so.
    """
    counts = np.maximum(np.diff(labels.indptr), 1)
    return np.asarray(labels.T @ (labels @ targets / counts[:, None]))


def reference_pull(moments: Moments, targets: Floats) -> Floats:
    """X'S*Psi of Eq. 7, (d, bits), where each class has as many references as rows, all at its target."""
    return 2 * moments.class_sums.T @ (moments.class_rows[:, None] * targets)


def preserving_weights(moments: Moments, targets: Floats, beta: float) -> Floats:
    """Eq. 11 without its minus sign, (bits, d). The classes' means land about on their targets.

    A class of one or two rows has an eigenvalue near or below zero. The floor stops that blowing it up or mirroring it.
    """
    basis, gains = similarity_directions(moments, beta)
    return (reference_pull(moments, targets).T @ basis / np.maximum(gains, 1)) @ basis.T


def preserving_projection(moments: Moments, targets: Floats, beta: float, previous: Layer, coverage: float) -> Layer:
    """Keep 1 - `coverage` of the previous function, and let Eq. 11 make up the rest of the way to the targets."""
    kept = Layer((1 - coverage) * previous.weights, (1 - coverage) * previous.bias)
    missing = targets - kept(moments.class_means)
    shared = moments.class_rows @ missing / moments.class_rows.sum()
    weights = preserving_weights(moments, missing - shared, beta)
    # The bias moves every class, so a chunk gets only its share of it.
    return Layer(kept.weights + weights, kept.bias + coverage * shared - weights @ moments.mean)


@dataclass(frozen=True)
class CphOptions:
    #: The weight of the references in Eq. 3. It scales a round's projections.
    alpha: float = 1.0
    #: The weight of the projections' variance in Eq. 3.
    beta: float = 0.05
    #: How many rows of each class become its references.
    references: int = 100
    #: How many versions a query sums over by default.
    last_k: int = 10
    #: Random ReLU units that the functions read beside the vector. 0 gives the paper's linear functions.
    hidden: int = 512

    def __post_init__(self) -> None:
        check_ranges(self, alpha=("1e-6", "1e6"), beta=(0, "1e6"), references=(1, 10_000))
        check_ranges(self, last_k=(1, MAX_LAST_K), hidden=(0, linear.MAX_HIDDEN))


@dataclass
class References:
    """Eq. 11 reads the concept reference matrix only through each class's sum, so that and a count are kept."""

    sum: Floats  # (classes, bits)
    count: NDArray[np.int64]  # (classes,)


@dataclass
class CphState:
    references: References | None


class ConceptPreserving(Learner):
    Options, State = CphOptions, CphState
    options: CphOptions
    state: CphState
    one_modality = True

    def partial_fit(self, chunk: Chunk, train: bool) -> Version:
        modality, options = self._only_modality(chunk), self.options
        previous = self.functions.get(modality)
        if previous and not train:
            return {}
        feature_map = previous.feature_map if previous else self._new_feature_map(chunk, modality)
        moments = _moments(chunk, modality, feature_map)
        if moments is None:
            outcome = "its function stays as it was" if previous else "it starts with random projections"
            self.notes.append(f"cph needs a chunk with two or more classes that look different, so {outcome}.")
            if previous:
                return {}
            return {modality: linear.random_function(feature_map, self.settings.bits, self.random(1), options.last_k)}

        references = self.state.references = self._references_for(len(chunk.class_rows))
        if previous:
            targets = options.alpha * self._targets(chunk, moments, references, previous)
            coverage = _coverage(chunk, references)
            projection = preserving_projection(moments, targets, options.beta, previous.projection, coverage)
        else:
            sample = feature_map(chunk.sample(SAMPLE, lambda rows: rows.labelled).vectors[modality])
            projection = sequential_projection(moments, sample, self.settings.bits, options.beta)
        function = HashFunction(feature_map, projection, options.last_k)
        self._top_up(references, chunk, modality, function)
        return {modality: function}

    def refit(self, chunk: Chunk, name: str) -> HashFunction:
        """The paper has no such step, so it is OH-ELS's. The references stay, since the codes do."""
        feature_map = self._new_feature_map(chunk, name)
        sums = linear.code_sums(chunk, name, feature_map, Rows.signed_codes)
        return HashFunction(feature_map, linear.hash_projection(sums), self.options.last_k)

    def _new_feature_map(self, chunk: Chunk, name: str) -> FeatureMap:
        return linear.first_feature_map(chunk, name, self.options.hidden, self.random(0))

    def _only_modality(self, chunk: Chunk) -> str:
        names = list(dict.fromkeys([*self.functions, *chunk.widths]))
        refuse_several(names)
        return names[0]

    def _references_for(self, classes: int) -> References:
        old = self.state.references or References(np.zeros((0, self.settings.bits)), np.zeros(0, np.int64))
        new = 0, classes - len(old.count)
        return References(np.pad(old.sum, (new, (0, 0))), np.pad(old.count, new))

    def _targets(self, chunk: Chunk, moments: Moments, references: References, previous: HashFunction) -> Floats:
        """Where each of the chunk's classes must land: towards its references, or if it has none, a random corner."""
        classes = np.flatnonzero(chunk.class_rows)
        targets = references.sum[classes]
        if not references.count.any():
            # All that is stored came from random projections, and stays findable only if the classes land among it.
            targets = previous.projection(moments.class_means)
        corners = self.random(2, chunk.round).choice([-1.0, 1.0], targets.shape)
        size = np.sqrt(np.mean(targets**2, axis=1, keepdims=True))
        targets = np.divide(targets, size, out=corners, where=size > 0)
        blended: Floats = chunk.reduce(lambda rows: blended_targets(rows.labels[:, classes], targets), add)
        return blended / moments.class_rows[:, None]

    def _top_up(self, references: References, chunk: Chunk, modality: str, function: HashFunction) -> None:
        """Eq. 2: classes that are short of references take this chunk's rows with the lowest keys."""
        wanted = np.minimum(self.options.references - references.count, chunk.class_rows)
        if not wanted.any():
            return
        classes, keys = chunk.reduce(partial(_picks, wanted), partial(_merge, wanted))
        highest = np.zeros(len(wanted), np.uint64)
        np.maximum.at(highest, classes, keys)

        def summarise(rows: Rows) -> Floats:
            positions, classes = rows.labels.nonzero()
            picked = (wanted[classes] > 0) & (rows.keys[positions] <= highest[classes])
            positions, repeats = np.unique(positions[picked], return_inverse=True)
            projections = function.projection(function.feature_map(rows.vectors[modality][positions]))
            total = np.zeros((len(wanted), projections.shape[1]))
            np.add.at(total, classes[picked], projections[repeats])
            return total

        references.sum += chunk.reduce(summarise, add)
        references.count += wanted


def _coverage(chunk: Chunk, references: References) -> float:
    """The share of the classes that this chunk has enough rows to speak for."""
    rows = chunk.class_rows[(chunk.class_rows > 0) | (references.count > 0)]
    return float(np.minimum(rows / ENOUGH_ROWS, 1).mean())


def _moments(chunk: Chunk, modality: str, feature_map: FeatureMap) -> Moments | None:
    """None if the chunk has nothing to tell apart: a single class, or features that are the same in every class."""
    classes = np.flatnonzero(chunk.class_rows)
    if len(classes) < 2:
        return None

    def summarise(rows: Rows) -> Arrays:
        rows = rows.take(rows.labelled)
        x = feature_map(rows.vectors[modality])
        return {"rows": np.array(len(x)), "x": x.sum(0), "xx": x.T @ x, "lx": rows.labels[:, classes].T @ x}

    moments = Moments.centred(chunk.total(summarise), chunk.class_rows[classes])
    return moments if np.abs(moments.class_means - moments.mean).max() > 1e-6 else None


def _picks(wanted: NDArray[np.int64], rows: Rows) -> Picks:
    positions, classes = rows.labels.nonzero()
    return _merge(wanted, (classes.astype(np.intp), rows.keys[positions]))


def _merge(wanted: NDArray[np.int64], *parts: Picks) -> Picks:
    """The `wanted[c]` lowest keys of each class c."""
    classes, keys = np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
    order = np.lexsort((keys, classes))
    classes, keys = classes[order], keys[order]
    keep = np.arange(len(classes)) - np.searchsorted(classes, classes) < wanted[classes]
    return classes[keep], keys[keep]
