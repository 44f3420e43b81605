"""Online Hashing with Expanding Label Space: codes come from the labels, and the functions are fitted to them.

The W step comes first, on the paper's arrays transposed. The V and B steps are in `likelihood`, and Eq. 18 is in
`linear`. `docs/papers.md` lists the departures from the paper.
"""

from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from hashdb.bits import Bits
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer, Version
from hashdb.hashing import linear
from hashdb.hashing.base import Learner, accumulated, check_ranges, summed_margins
from hashdb.hashing.likelihood import Anchors, LabelSetCoder, Likelihood, PackedItems, b_step, default_lambda, signs
from hashdb.hashing.rows import Arrays, Chunk, Labels, Rows, covering, covering_sample, distinct

#: Eq. 16's matrix is singular whenever a chunk has fewer distinct codes than bits.
CLASSIFIER_RIDGE = 0.01
#: The V, B and W steps alternate on this many of a chunk's labelled rows. More cost time in every iteration.
SAMPLE = 4000
#: Replayed anchors are drawn from this many past items, and one more for each class they miss. More enlarge the state.
POOL = 2000
MAX_ANCHORS = 2000  # a step holds a number for each pair of a label set and an anchor


def start_codes(class_codes: Floats, tilt: Floats, labels: Labels) -> Floats:
    """The vote of each row's classes. The small `tilt` breaks ties."""
    return signs(labels @ class_codes + tilt)


def w_step(v: Floats, labels: Labels, rows: Floats, previous: Floats, alpha: float) -> Floats:
    """Eq. 15 for the classes that `previous` has, and Eq. 16 for the rest. Each code stands for `rows` items."""
    weighted = v * rows[:, None]
    gram, cross = v.T @ weighted, labels.T @ weighted
    old = len(previous)
    kept = linalg.solve(gram + alpha * np.eye(len(gram)), (cross[:old] + alpha * previous).T, assume_a="pos")
    return np.vstack([kept.T, linear.ridge_solve(gram, cross[old:].T, CLASSIFIER_RIDGE).T])


@dataclass(frozen=True)
class OhElsOptions:
    #: The weight of the consistency regulariser in Eq. 6.
    alpha: float = 100.0
    #: The paper's lambda. 0 takes its value for the code's length.
    lam: float = 0.0
    iterations: int = 4
    #: Anchors drawn from the chunk, and from past rounds, in each iteration.
    new_anchors: int = 150
    old_anchors: int = 250
    #: Random ReLU units that the functions read beside the vector. 0 gives the paper's linear functions.
    hidden: int = 1024
    replay: bool = True
    regularise: bool = True

    def __post_init__(self) -> None:
        check_ranges(self, alpha=("1e-06", "1e+09"), lam=(0, 1000), iterations=(1, 1000))
        check_ranges(self, new_anchors=(1, MAX_ANCHORS), old_anchors=(1, MAX_ANCHORS), hidden=(0, linear.MAX_HIDDEN))


@dataclass(frozen=True)
class FunctionSums:
    """The running total of `batch_sums`."""

    rows: NDArray[np.int64]
    x: Floats
    b: Floats
    xx: Floats  # G is symmetric, so one linear.triangle is kept
    xb: Floats


@dataclass
class OhElsState:
    classifier: Floats | None  # W, (classes, bits)
    pool: PackedItems | None  # the past items that anchors are replayed from
    sums: dict[str, FunctionSums]


class ExpandingLabelSpace(Learner):
    Options, State = OhElsOptions, OhElsState
    options: OhElsOptions
    state: OhElsState
    #: Set in a round that learns codes. In any other, labelled rows take the functions' output too.
    coder: LabelSetCoder | None = None

    def partial_fit(self, chunk: Chunk, train: bool) -> Version:
        names = sorted(name for name in chunk.widths if train or name not in self.functions)
        feature_maps = {name: function.feature_map for name, function in self.functions.items()}
        for name in sorted(names - feature_maps.keys()):
            feature_maps[name] = linear.first_feature_map(
                chunk, name, self.options.hidden, self.random(0, *name.encode())
            )
        version = {}
        if names and chunk.class_rows.any():
            self.coder = self._learn_codes(chunk)
            if len(chunk.class_rows) == 1:
                self.notes.append("oh-els has seen only one class, so every row of this round gets the same code.")
            for name in names:
                sums = linear.code_sums(chunk, name, feature_maps[name], partial(_label_codes, self.coder))
                if sums["rows"]:
                    version[name] = HashFunction(feature_maps[name], self._fit_projection(name, sums))
        for name in names:
            if name in self.functions and name not in version:
                self.notes.append(f"No row with {name} has a label, so its function stays as it was.")
            elif name not in version:
                version[name] = self._without_labels(chunk, name, feature_maps[name], self.functions | version)
        return version

    def refit(self, chunk: Chunk, name: str) -> HashFunction:
        """The paper's second step, on every item."""
        self.rename(name, None)
        feature_map = linear.first_feature_map(chunk, name, self.options.hidden, self.random(0, *name.encode()))
        sums = linear.code_sums(chunk, name, feature_map, Rows.signed_codes)
        return HashFunction(feature_map, self._fit_projection(name, sums))

    def encode(self, rows: Rows) -> Bits:
        if self.coder is None:
            return super().encode(rows)
        codes = _label_codes(self.coder, rows) > 0
        codes[~rows.labelled] = super().encode(rows.take(~rows.labelled))
        return codes

    def _learn_codes(self, chunk: Chunk) -> LabelSetCoder:
        """Alternate the three steps of Eq. 6. Rows with the same labels take the same steps, so each set goes once."""
        options, bits, random = self.options, self.settings.bits, self.random(1, chunk.round)
        sample, classes = covering_sample(chunk, SAMPLE), len(chunk.class_rows)
        pool = self.state.pool.unpacked(bits, classes) if self.state.pool else Anchors.empty(bits, classes)
        labels, numbers = distinct(sample.labels)
        rows = np.bincount(numbers).astype(np.float64)
        previous = self.state.classifier
        if previous is None or not options.regularise:
            previous = np.zeros((0, bits))

        def draw(size: int, most: int) -> NDArray[np.int64]:
            return random.choice(size, min(size, most), replace=False)

        start = partial(start_codes, self._class_codes(chunk, pool), 1e-3 * self.random(2).standard_normal(bits))
        v = b = start(labels)
        classifier = w_step(v, labels, rows, previous, options.alpha)
        for iteration in range(options.iterations):
            new = numbers[draw(len(numbers), options.new_anchors)]
            old = pool.take(draw(len(pool.codes), options.old_anchors if options.replay else 0))
            anchors = Anchors(b[new], labels[new]).joined(old)
            if not iteration:
                likelihood = Likelihood.fitted((options.lam or default_lambda(bits)) / bits, labels, rows, anchors)
            v = b_step(v, labels, anchors, likelihood, classifier)  # the V step
            anchors = Anchors(v[new], labels[new]).joined(old)
            b = b_step(b, labels, anchors, likelihood)
            classifier = w_step(v, labels, rows, previous, options.alpha)

        coder = LabelSetCoder(start, anchors, likelihood, labels)
        self.state.classifier = classifier.astype(np.float32)
        self._keep_pool(pool.joined(Anchors(coder(sample.labels), sample.labels)), sample)
        return coder

    def _class_codes(self, chunk: Chunk, pool: Anchors) -> Floats:
        """Where each class starts: at its past mean code, or else at a random one."""
        codes = signs(self.random(3, chunk.round).standard_normal((len(chunk.class_rows), self.settings.bits)))
        if not len(pool.codes) and self.functions:
            # All that is stored came without labels, and stays findable only if the classes start among it.
            outputs = partial(_outputs, self.functions, self.settings.bits)
            codes = signs(chunk.reduce(lambda rows: rows.labels.T @ outputs(rows), add) + codes / 2)
        counts = pool.labels.sum(0)[:, None]
        return np.where(counts > 0, pool.labels.T @ pool.codes / np.maximum(counts, 1), codes)

    def _keep_pool(self, items: Anchors, sample: Rows) -> None:
        """`items` is the old pool and then the sample. Keeping the lowest keys keeps a fair draw of every round."""
        keys = np.concatenate([self.state.pool.keys, sample.keys]) if self.state.pool else sample.keys
        kept = covering(keys, items.labels, POOL)
        self.state.pool = PackedItems.of(keys[kept], items.take(kept))

    def _fit_projection(self, name: str, sums: Arrays) -> Layer:
        """Add this round to the running sums, and solve Eq. 18 on them."""
        total = accumulated(FunctionSums, self.state.sums.get(name), sums | {"xx": linear.triangle(sums["xx"])})
        self.state.sums[name] = total
        return linear.hash_projection(vars(total) | {"xx": linear.square(total.xx, np.float32)})

    def _without_labels(self, chunk: Chunk, name: str, feature_map: FeatureMap, others: Version) -> HashFunction:
        """A first function for a modality that no labelled row has. It enters no running sum."""
        sums = linear.code_sums(chunk, name, feature_map, partial(_outputs, others, self.settings.bits))
        if sums["rows"]:
            self.notes.append(f"No row with {name} has a label, so it learns from the other modalities of its rows.")
            return HashFunction(feature_map, linear.hash_projection(sums))
        self.notes.append(f"No row with {name} has a label, so it starts with random projections.")
        return linear.random_function(feature_map, self.settings.bits, self.random(4, *name.encode()))


def _label_codes(coder: LabelSetCoder, rows: Rows) -> Floats:
    """Zeros for a row with no label."""
    codes = np.zeros((len(rows), coder.codes.shape[1]))
    codes[rows.labelled] = coder(rows.labels[rows.labelled])
    return codes


def _outputs(functions: Version, bits: int, rows: Rows) -> Floats:
    """Each row's code by those of its modalities that have a function, or zeros if none has."""
    return np.sign(summed_margins(functions, sorted(functions.keys() & rows.present.keys()), rows, bits))
