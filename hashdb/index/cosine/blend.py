"""The blend's penalty: `label_weight * -log p`, where p is the chance that the query has one of an item's classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index import native
from hashdb.index.cosine.class_codes import TUNING, ClassCodes, ClassSums
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.row_labels import Labels
from hashdb.index.layers import Functions


@dataclass
class Blend:
    """For one modality, in one snapshot, as of one round."""

    #: Only the newest counts.
    functions: Functions
    #: Of the segments, and of the tail.
    sums: tuple[ClassSums, ClassSums]
    #: With their sets. They allow every item of that round, so that no other filter changes a distance.
    voters: list[CosineSegment]

    def __post_init__(self) -> None:
        self._model = native.PATHS and native.core.model_classes(*(sums.compiled for sums in self.sums))
        self._bounds = [
            *pairwise(accumulate((0 if voter.sets is None else len(voter.sets) for voter in self.voters), initial=0))
        ]

    def penalised(
        self, segments: Sequence[CosineSegment], query: CosineQuery, weight: float | None
    ) -> list[CosineSegment]:
        """`segments` are the voters' own, as a filter sees them."""
        each = self._in_numpy(query, weight) if (path := native.path()) is None else self._in_core(path, query, weight)
        return [
            CosineSegment(part.sketches, part.allowed, voter.sets, own)
            for part, voter, own in zip(segments, self.voters, each, strict=True)
        ]

    def _in_core(self, path: int, query: CosineQuery, weight: float | None) -> list[NDArray[np.float32]]:
        version, vector = self.functions.compiled[-1], np.ascontiguousarray(query.vector, np.float32)
        voters, weight = tuple(voter.compiled for voter in self.voters), -1 if weight is None else weight
        found = native.core.blend_penalties(
            path, self._model, version, voters, vector, query.effort, query.exact, weight
        )
        every = np.frombuffer(found, np.float32)
        return [every[start:end] for start, end in self._bounds]

    def _in_numpy(self, query: CosineQuery, weight: float | None) -> list[NDArray[np.float32]]:
        """The twin of `kernel/blend.c`."""
        classes = self.sums[0].codes.plus(self.sums[1].codes)
        outputs, scored = self.functions.plain[-1].class_outputs(query.vector[None])
        logits, several = class_logits(outputs[0], scored, classes), classes.several_labels
        misses = log_misses(logits, votes(self.voters, query, len(logits), several), several)
        weight = default_label_weight(classes) if weight is None else weight
        return [penalties(voter.sets.table, misses, weight) for voter in self.voters if voter.sets]


def default_label_weight(classes: ClassCodes) -> float:
    return TUNING.several_labels_weight if classes.several_labels else TUNING.label_weight


def class_logits(outputs: Floats, scored: bool, classes: ClassCodes) -> Floats:
    """From `HashFunction.class_outputs`: by the class scores if there are any, and otherwise by the mean codes."""
    if not scored:
        return classes.logits(outputs)
    scores = outputs[: len(classes.counts)]
    logits = np.full(len(classes.counts), TUNING.untrained)
    logits[: len(scores)] = scores
    # The function knows nothing against a class that came after it, so that class's rows must not be buried.
    return np.where(logits > TUNING.untrained, logits, classes.prior_odds if classes.several_labels else logits.max())


def votes(segments: Sequence[CosineSegment], query: CosineQuery, classes: int, several_labels: bool) -> Floats:
    """`segments` should allow every live row, so that no filter changes an item's distance."""
    plain = [CosineSegment(segment.sketches, segment.allowed) for segment in segments]
    radius, effort = voting_radius(several_labels), TUNING.voting_effort * query.effort
    voters, distances = nearest(plain, CosineQuery(query.vector, TUNING.voters, radius, effort, query.exact))
    tally = np.zeros(classes)
    for segment in segments:
        ranks, positions = segment.find(voters[: TUNING.voters])
        if (sets := segment.sets) is not None and len(ranks):
            tally += tallied(sets.table.take(sets["row_sets"][positions]), ranks, distances[ranks], classes)
    return tally


def voting_radius(several_labels: bool) -> float:
    """With several labels a row, only the query's own copies vote."""
    return TUNING.same_distance if several_labels else math.inf


def tallied(voters: Labels, ranks: NDArray[np.intp], distances: Floats, classes: int) -> Floats:
    tally, each = np.zeros(classes), np.where(distances <= TUNING.same_distance, TUNING.same_votes, 1 / (1 + ranks))
    np.add.at(tally, voters.classes, np.repeat(each, np.diff(voters.starts)))
    return tally


def log_misses(logits: Floats, votes: Floats, several_labels: bool) -> Floats:
    """For each class, log(1 - p) for the chance p that the query has it."""
    if several_labels:
        return -np.logaddexp(0, logits + np.log1p(votes))
    # The hash function and the neighbours make different mistakes, so their product beats either.
    chances = np.exp(logits - logits.max()) * (TUNING.prior_votes + votes)
    misses: Floats = np.log1p(-np.minimum(chances / chances.sum(), 1 - TUNING.least_chance))
    return misses


def penalties(sets: Labels, misses: Floats, label_weight: float) -> NDArray[np.float32]:
    """For each row of `sets`, from `log_misses`."""
    chances = np.maximum(-np.expm1(sets.summed(misses)), TUNING.least_chance)
    return (label_weight * np.abs(np.log(chances))).astype(np.float32)
