"""Concept Preserving Hashing: each round's function sends every class back to where its references lie.

`docs/cph.md` lists the departures from the paper.
"""

from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Option
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Version
from hashdb.hashing.base import Learner, check_ranges
from hashdb.hashing.common.random_features import MAX_HIDDEN, first_feature_map, random_function
from hashdb.hashing.cph.projections import Moments, blended_targets, preserving_projection, sequential_projection
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.limits import MAX_LAST_K

#: The sequential learning of round 1 sees this many labelled rows. More cost time for every bit.
SAMPLE = 4000
#: With this many rows of every class, a round owes nothing to the previous function. Fewer adapt sooner, to more noise.
ENOUGH_ROWS = 10

#: Class numbers and row keys, one pair for each reference.
Picks = tuple[NDArray[np.intp], NDArray[np.uint64]]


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
        check_ranges(self, last_k=(1, MAX_LAST_K), hidden=(0, MAX_HIDDEN))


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
        feature_map = previous.lift if previous else first_feature_map(chunk, modality, options.hidden, self.random(0))
        moments = _moments(chunk, modality, feature_map)
        if moments is None:
            outcome = "its function stays as it was" if previous else "it starts with random projections"
            self.notes.append(f"cph needs a chunk with two or more classes that look different, so {outcome}.")
            if previous:
                return {}
            return {modality: random_function(feature_map, self.settings.bits, self.random(1), options.last_k)}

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

    def _only_modality(self, chunk: Chunk) -> str:
        names = list(dict.fromkeys([*self.functions, *chunk.widths]))
        if len(names) > 1:
            raise InputError(
                f"The method cph takes one modality, but there are {len(names)}: {', '.join(names)}. Choose one with ",
                Option("modality", {names[0]: "COLUMN"}),
                ", or use the method codebook or oh-els.",
            )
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
            projections = function.projection(function.lift(rows.vectors[modality][positions]))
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
    moments = Moments.centred(chunk.total(partial(_sums, modality, feature_map, classes)), chunk.class_rows[classes])
    return moments if np.abs(moments.class_means - moments.mean).max() > 1e-6 else None


def _sums(modality: str, feature_map: FeatureMap, classes: NDArray[np.intp], rows: Rows) -> Arrays:
    rows = rows.take(rows.labelled)
    x = feature_map(rows.vectors[modality])
    return {"rows": np.array(len(x)), "x": x.sum(0), "xx": x.T @ x, "lx": rows.labels[:, classes].T @ x}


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
