"""Online Hashing with Expanding Label Space: codes come from the labels, and the functions are fitted to them.

`docs/oh-els.md` lists the departures from the paper.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.bits import Bits
from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Version
from hashdb.hashing.base import Learner
from hashdb.hashing.first_lift import check_hidden, first_lift, random_projection
from hashdb.hashing.label_sets import Sample, covering, distinct
from hashdb.hashing.oh_els_steps import (
    Anchors,
    Coder,
    Likelihood,
    b_step,
    batch_sums,
    hash_projection,
    signs,
    start_codes,
    v_step,
    w_step,
)
from hashdb.hashing.rows import Arrays, Chunk, Rows

#: The V, B and W steps alternate on this many of a chunk's labelled rows.
SAMPLE = 4000
#: Replayed anchors are drawn from this many past items, and one more for each class they miss.
POOL = 2000
MAX_ANCHORS = 2000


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
        ranges = {
            "alpha": (1e-6, 1e9),
            "lam": (0, 1000),
            "iterations": (1, 1000),
            "new_anchors": (1, MAX_ANCHORS),
            "old_anchors": (1, MAX_ANCHORS),
        }
        for name, (least, most) in ranges.items():
            if not least <= getattr(self, name) <= most:
                raise InputError(f"{name} must be from {least:g} to {most:g}, not {getattr(self, name)}.")
        check_hidden(self.hidden)

    def lambda_for(self, bits: int) -> float:
        return self.lam or float(np.interp(np.log2(bits), [4, 5, 6], [4, 8, 10]))


class ExpandingLabelSpace(Learner):
    """The state is the classifier W, a pool of past codes with their labels, and each modality's sums for Eq. 18."""

    Options = OhElsOptions
    #: Set in a round that learns codes. In any other, labelled rows take the functions' output too.
    coder: Coder | None = None

    @property
    def options(self) -> OhElsOptions:
        return OhElsOptions(**self.settings.own)  # type: ignore[arg-type]

    def advance(self, chunk: Chunk, train: bool) -> Version:
        names = sorted(name for name in chunk.widths if train or name not in self.functions)
        lifts = {name: self._lift(chunk, name) for name in names}
        version = {}
        if names and chunk.class_rows.any():
            self.coder = self._learn_codes(chunk)
            if len(chunk.class_rows) == 1:
                self.notes.append("oh-els has seen only one class, so every row of this round gets the same code.")
            for name in names:
                sums = chunk.total(partial(_labelled_sums, name, lifts[name], self.coder))
                if sums["rows"]:
                    version[name] = HashFunction(lifts[name], hash_projection(self._accumulate(name, sums)))
        for name in names:
            if name in self.functions and name not in version:
                self.notes.append(f"No row with {name} has a label, so its function stays as it was.")
            elif name not in version:
                version[name] = self._without_labels(chunk, name, lifts[name], self.functions | version)
        return version

    def encode(self, rows: Rows) -> Bits:
        if self.coder is None:
            return super().encode(rows)
        labelled = rows.labelled
        codes = np.empty((len(rows), self.settings.bits), np.bool_)
        codes[labelled] = self.coder(rows.labels[labelled]) > 0
        codes[~labelled] = super().encode(rows.take(~labelled))
        return codes

    def _lift(self, chunk: Chunk, name: str) -> FeatureMap:
        if name in self.functions:
            return self.functions[name].lift
        return first_lift(chunk, name, self.options.hidden, self.random(0, *name.encode()))

    def _learn_codes(self, chunk: Chunk) -> Coder:
        """Alternate the three steps of Eq. 6. Rows with the same labels take the same steps, so each set goes once."""
        options, bits, random = self.options, self.settings.bits, self.random(1, chunk.round)
        sample, pool = Sample.of(chunk, SAMPLE), self._pool(len(chunk.class_rows))
        labels, numbers = distinct(sample.labels)
        rows = np.bincount(numbers).astype(np.float64)
        previous = self.state.get("classifier", np.zeros((0, bits)))[: None if options.regularise else 0]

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
                likelihood = Likelihood.fitted(options.lambda_for(bits) / bits, labels, rows, anchors)
            v = v_step(v, labels, anchors, classifier, likelihood)
            anchors = Anchors(v[new], labels[new]).joined(old)
            b = b_step(b, labels, anchors, likelihood)
            classifier = w_step(v, labels, rows, previous, options.alpha)

        coder = Coder(start, anchors, likelihood, labels)
        self.state["classifier"] = classifier.astype(np.float32)
        self._keep_pool(pool.joined(Anchors(coder(sample.labels), sample.labels)), sample)
        return coder

    def _class_codes(self, chunk: Chunk, pool: Anchors) -> Floats:
        """Where each class starts: at its past mean code, or else at a random one."""
        codes = signs(self.random(3, chunk.round).standard_normal((len(chunk.class_rows), self.settings.bits)))
        if not len(pool.codes) and self.functions:
            # All that is stored came without labels, and stays findable only if the classes start among it.
            votes = chunk.total(partial(_class_votes, self.functions))["votes"]
            codes = signs(votes + codes / 2)
        counts = pool.labels.sum(0)[:, None]
        return np.where(counts > 0, pool.labels.T @ pool.codes / np.maximum(counts, 1), codes)

    def _pool(self, classes: int) -> Anchors:
        if "pool.keys" not in self.state:
            return Anchors(np.zeros((0, self.settings.bits)), sparse.csr_array((0, classes)))
        members, starts = self.state["pool.classes"], self.state["pool.starts"]
        labels = sparse.csr_array((np.ones(len(members)), members, starts), (len(starts) - 1, classes), copy=True)
        return Anchors(signs(np.unpackbits(self.state["pool.codes"], axis=1, count=self.settings.bits)), labels)

    def _keep_pool(self, items: Anchors, sample: Sample) -> None:
        """`items` is the old pool and then the sample. Keeping the lowest keys keeps a fair draw of every round."""
        keys = np.concatenate([self.state.get("pool.keys", sample.keys[:0]), sample.keys])
        kept = covering(keys, items.labels, POOL)
        pool = items.take(kept)
        self.state["pool.keys"] = keys[kept]
        self.state["pool.codes"] = np.packbits(pool.codes > 0, axis=1)
        self.state["pool.classes"] = pool.labels.indices.astype(np.int32)
        self.state["pool.starts"] = pool.labels.indptr.astype(np.int32)

    def _accumulate(self, name: str, sums: Arrays) -> Arrays:
        """Add this round to the running sums. G is symmetric, so one triangle is kept."""
        lower = np.tri(len(sums["xx"]), dtype=np.bool_)
        total = {}
        for part, value in (sums | {"xx": sums["xx"][lower]}).items():
            key = f"sums.{part}.{name}"
            total[part] = self.state[key] = np.asarray(value + self.state.get(key, 0))
        gram = np.empty(lower.shape, np.float32)
        gram[lower] = gram.T[lower] = total["xx"]
        return total | {"xx": gram}

    def _without_labels(self, chunk: Chunk, name: str, lift: FeatureMap, others: Version) -> HashFunction:
        """A first function for a modality that no labelled row has. It enters no running sum."""
        sums = chunk.total(partial(_paired_sums, name, lift, others))
        if sums["rows"]:
            self.notes.append(f"No row with {name} has a label, so it learns from the other modalities of its rows.")
            return HashFunction(lift, hash_projection(sums))
        self.notes.append(f"No row with {name} has a label, so it starts with random projections.")
        return HashFunction(lift, random_projection(lift, self.settings.bits, self.random(4, *name.encode())))


def _labelled_sums(name: str, lift: FeatureMap, coder: Coder, rows: Rows) -> Arrays:
    wanted = rows.labelled & rows.present[name]
    return batch_sums(lift(rows.vectors[name][wanted]), coder(rows.labels[wanted]))


def _paired_sums(name: str, lift: FeatureMap, others: Version, rows: Rows) -> Arrays:
    outputs = _outputs(others, rows)
    wanted = rows.present[name] & outputs.any(1)
    return batch_sums(lift(rows.vectors[name][wanted]), outputs[wanted])


def _class_votes(functions: Version, rows: Rows) -> Arrays:
    return {"votes": rows.labels.T @ _outputs(functions, rows)}


def _outputs(functions: Version, rows: Rows) -> Floats:
    """Each row's code by those of its modalities that have a function, or zeros if none has."""
    total = np.zeros((len(rows), max((len(function.projection.bias) for function in functions.values()), default=0)))
    for name in sorted(functions.keys() & rows.present.keys()):
        function, present = functions[name], rows.present[name]
        total[present] += function.projection(function.lift(rows.vectors[name][present]))
    return np.sign(total)


LEARNER = ExpandingLabelSpace
