"""The blend's penalty: `label_weight * -log p`, where p is the chance that the query has one of an item's classes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.index.cosine.class_codes import ClassCodes
from hashdb.index.cosine.nearest import nearest
from hashdb.index.cosine.row_sets import Labels

#: More puts the likeliest class first and the true neighbours later. From 0.05 to 0.2 little changes.
LABEL_WEIGHT = 0.1
#: With several labels a row most items probably share one, so -log p is small and needs far more weight.
SEVERAL_LABELS_WEIGHT = 5.0
#: The query's nearest rows vote for their classes, the n-th with 1 / n of a vote.
VOTERS = 10
#: A row this near is the query itself, give or take an encoder's rounding. It has enough votes to settle the class.
SAME_DISTANCE, SAME_VOTES = 1e-4, 1e6
#: The share of a query's effort that finding them gets. Less is quicker, and misses a voter more often.
VOTING_EFFORT = 0.4
#: Every class starts with this many votes. More leaves more to the hash function.
PRIOR_VOTES = 0.2
#: Class scores give -50 to a class that no round has trained on.
UNTRAINED = -49.0
#: No class is less likely than this, so that penalties stay finite.
LEAST_CHANCE = 1e-12


def default_label_weight(classes: ClassCodes) -> float:
    return SEVERAL_LABELS_WEIGHT if classes.several_labels else LABEL_WEIGHT


def class_logits(outputs: Floats, scored: bool, classes: ClassCodes) -> Floats:
    """From `Functions.class_outputs`: by the class scores if there are any, and otherwise by the mean codes."""
    if not scored:
        return classes.logits(outputs)
    scores = outputs[: len(classes.counts)]
    logits = np.full(len(classes.counts), UNTRAINED)
    logits[: len(scores)] = scores
    # The function knows nothing against a class that came after it, so that class's rows must not be buried.
    return np.where(logits > UNTRAINED, logits, classes.prior_odds if classes.several_labels else logits.max())


def votes(segments: Sequence[CosineSegment], query: CosineQuery, classes: int, several_labels: bool) -> Floats:
    """`segments` should allow every live row, so that no filter changes an item's distance."""
    plain = [CosineSegment(segment.sketches, segment.allowed) for segment in segments]
    radius, effort = voting_radius(several_labels), VOTING_EFFORT * query.effort
    voters, distances = nearest(plain, CosineQuery(query.vector, VOTERS, radius, effort, query.exact))
    tally = np.zeros(classes)
    for segment in segments:
        ranks, positions = segment.find(voters[:VOTERS])
        if (sets := segment.sets) is not None and len(ranks):
            tally += tallied(sets.table.take(sets.of_rows[positions].astype(np.intp)), ranks, distances[ranks], classes)
    return tally


def voting_radius(several_labels: bool) -> float:
    """With several labels a row, only the query's own copies vote."""
    return SAME_DISTANCE if several_labels else math.inf


def tallied(voters: Labels, ranks: NDArray[np.intp], distances: Floats, classes: int) -> Floats:
    tally, each = np.zeros(classes), np.where(distances <= SAME_DISTANCE, SAME_VOTES, 1 / (1 + ranks))
    np.add.at(tally, voters.classes, np.repeat(each, np.diff(voters.starts)))
    return tally


def log_misses(logits: Floats, votes: Floats, several_labels: bool) -> Floats:
    """For each class, log(1 - p) for the chance p that the query has it."""
    if several_labels:
        return -np.logaddexp(0, logits + np.log1p(votes))
    # The hash function and the neighbours make different mistakes, so their product beats either.
    chances = np.exp(logits - logits.max()) * (PRIOR_VOTES + votes)
    misses: Floats = np.log1p(-np.minimum(chances / chances.sum(), 1 - LEAST_CHANCE))
    return misses


def penalties(sets: Labels, misses: Floats, label_weight: float) -> NDArray[np.float32]:
    """For each row of `sets`, from `log_misses`."""
    chances = np.maximum(-np.expm1(sets.summed(misses)), LEAST_CHANCE)
    return (label_weight * np.abs(np.log(chances))).astype(np.float32)
