"""Concept Preserving Hashing: each round's function sends every class back to where its references lie.

Arrays hold one item a row, so they are the transposes of the paper's. `docs/cph.md` lists the departures.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Version
from hashdb.hashing.base import Learner
from hashdb.hashing.cph_steps import Moments, blended_targets, preserving_projection, sequential_projection
from hashdb.hashing.first_lift import check_hidden, first_lift, random_projection
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.limits import MAX_LAST_K

#: The sequential learning of round 1 sees this many labelled rows.
SAMPLE = 4000
#: With this many rows of every class, a round owes nothing to the previous function.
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
        if not 1e-6 <= self.alpha <= 1e6:
            raise InputError(f"alpha must be from 1e-6 to 1e6, not {self.alpha}.")
        if not 0 <= self.beta <= 1e6:
            raise InputError(f"beta must be from 0 to 1e6, not {self.beta}.")
        if not 1 <= self.references <= 10_000:
            raise InputError(f"references must be from 1 to 10000, not {self.references}.")
        if not 1 <= self.last_k <= MAX_LAST_K:
            raise InputError(f"last_k must be from 1 to {MAX_LAST_K}, not {self.last_k}.")
        check_hidden(self.hidden)


class ConceptPreserving(Learner):
    """Eq. 11 reads the concept reference matrix only through each class's sum, so the state is that and a count."""

    Options = CphOptions
    one_modality = True

    @property
    def options(self) -> CphOptions:
        return CphOptions(**self.settings.own)  # type: ignore[arg-type]

    def advance(self, chunk: Chunk, train: bool) -> Version:
        modality, options = self._only_modality(chunk), self.options
        previous = self.functions.get(modality)
        if previous and not train:
            return {}
        lift = previous.lift if previous else first_lift(chunk, modality, options.hidden, self.random(0))
        moments = _moments(chunk, modality, lift)
        if moments is None:
            outcome = "its function stays as it was" if previous else "it starts with random projections"
            self.notes.append(f"cph needs a chunk with two or more classes that look different, so {outcome}.")
            if previous:
                return {}
            projection = random_projection(lift, self.settings.bits, self.random(1))
            return {modality: HashFunction(lift, projection, options.last_k)}

        self._make_room(len(chunk.class_rows))
        if previous:
            targets, coverage = options.alpha * self._targets(chunk, moments, previous), self._coverage(chunk)
            projection = preserving_projection(moments, targets, options.beta, previous.projection, coverage)
        else:
            sample = lift(chunk.sample(SAMPLE, lambda rows: rows.labelled).vectors[modality])
            projection = sequential_projection(moments, sample, self.settings.bits, options.beta)
        function = HashFunction(lift, projection, options.last_k)
        self._top_up(chunk, modality, function)
        return {modality: function}

    def _only_modality(self, chunk: Chunk) -> str:
        names = list(dict.fromkeys([*self.functions, *chunk.widths]))
        if len(names) > 1:
            raise InputError(
                f"The method cph takes one modality, but there are {len(names)}: {', '.join(names)}. "
                f"Choose one with --modality {names[0]}=COLUMN, or use the method codebook or oh-els."
            )
        return names[0]

    def _make_room(self, classes: int) -> None:
        sums = self.state.get("references.sum", np.zeros((0, self.settings.bits)))
        counts = self.state.get("references.count", np.zeros(0, np.int64))
        self.state["references.sum"] = np.pad(sums, ((0, classes - len(sums)), (0, 0)))
        self.state["references.count"] = np.pad(counts, (0, classes - len(counts)))

    def _targets(self, chunk: Chunk, moments: Moments, previous: HashFunction) -> Floats:
        """Where each of the chunk's classes must land: towards its references, or if it has none, a random corner."""
        classes = np.flatnonzero(chunk.class_rows)
        targets = self.state["references.sum"][classes]
        if not self.state["references.count"].any():
            # All that is stored came from random projections, and stays findable only if the classes land among it.
            targets = previous.projection(moments.class_means)
        corners = self.random(2, chunk.round).choice([-1.0, 1.0], targets.shape)
        size = np.sqrt(np.mean(targets**2, axis=1, keepdims=True))
        targets = np.divide(targets, size, out=corners, where=size > 0)
        blended = chunk.total(lambda rows: {"sum": blended_targets(rows.labels[:, classes], targets)})
        return blended["sum"] / moments.class_rows[:, None]

    def _coverage(self, chunk: Chunk) -> float:
        """The share of the classes that this chunk has enough rows to speak for."""
        rows = chunk.class_rows[(chunk.class_rows > 0) | (self.state["references.count"] > 0)]
        return float(np.minimum(rows / ENOUGH_ROWS, 1).mean())

    def _top_up(self, chunk: Chunk, modality: str, function: HashFunction) -> None:
        """Eq. 2: classes that are short of references take this chunk's rows with the lowest keys."""
        wanted = np.minimum(self.options.references - self.state["references.count"], chunk.class_rows)
        if not wanted.any():
            return
        classes, keys = chunk.reduce(partial(_picks, wanted), partial(_merge, wanted))
        highest = np.zeros(len(wanted), np.uint64)
        np.maximum.at(highest, classes, keys)
        added = chunk.total(partial(_references, modality, function, wanted > 0, highest))["sum"]
        self.state["references.sum"] = self.state["references.sum"] + added
        self.state["references.count"] = self.state["references.count"] + wanted


def _moments(chunk: Chunk, modality: str, lift: FeatureMap) -> Moments | None:
    """None if the chunk has nothing to tell apart."""
    classes = np.flatnonzero(chunk.class_rows)
    if len(classes) < 2:
        return None
    moments = Moments.centred(chunk.total(partial(_sums, modality, lift, classes)), chunk.class_rows[classes])
    return moments if moments.classes_differ else None


def _sums(modality: str, lift: FeatureMap, classes: NDArray[np.intp], rows: Rows) -> Arrays:
    rows = rows.take(rows.labelled)
    x = lift(rows.vectors[modality])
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


def _references(
    modality: str, function: HashFunction, short: NDArray[np.bool_], highest: NDArray[np.uint64], rows: Rows
) -> Arrays:
    positions, classes = rows.labels.nonzero()
    picked = short[classes] & (rows.keys[positions] <= highest[classes])
    positions, repeats = np.unique(positions[picked], return_inverse=True)
    projections = function.projection(function.lift(rows.vectors[modality][positions]))
    total = np.zeros((len(short), projections.shape[1]))
    np.add.at(total, classes[picked], projections[repeats])
    return {"sum": total}


LEARNER = ConceptPreserving
