"""What the blend adds to a cosine search: each segment's label sets, and a query's penalty for each set."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from hashdb.index.cosine import blend
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.index.cosine.class_codes import ClassCodes
from hashdb.index.cosine.sketched import Guide, LimitBlas
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.query.snapshot import Snapshot


class Blend(NamedTuple):
    """For one modality, in one snapshot, as of one round."""

    function: Functions
    classes: ClassCodes
    #: With their sets. They allow every item of that round, so that no other filter changes a distance.
    voters: list[CosineSegment]

    def penalised(
        self, segments: Sequence[CosineSegment], query: CosineQuery, label_weight: float | None
    ) -> list[CosineSegment]:
        """`segments` are the voters' own, as a filter sees them."""
        logits = blend.class_logits(*self.function.class_outputs(query.vector), self.classes)
        votes = blend.votes(self.voters, query, len(logits), self.classes.several_labels)
        misses = blend.log_misses(logits, votes, self.classes.several_labels)
        weight = blend.default_label_weight(self.classes) if label_weight is None else label_weight
        return [
            CosineSegment(part.sketches, part.allowed, sets, blend.penalties(sets.table, misses, weight))
            for part, (_, _, sets, _) in zip(segments, self.voters, strict=True)
            if sets is not None
        ]


def prepared(snapshot: Snapshot, then: Index, modality: str, function: Functions, limit: LimitBlas) -> Blend | None:
    """`then` is the index as of the round asked for. None until a round has trained on a label that is still in use."""
    segments, newest = snapshot.index.segments, snapshot.versions.records[modality][-1]
    if not (sums := [part.sketched.classes.sums(part.removed_rows) for part in segments]):
        return None
    classes = reduce(ClassCodes.plus, sums)
    guide = Guide(newest.round, classes.first(newest.classes))
    if not guide.classes.counts.any():
        return None
    having = [part.sketched for part in segments if modality in part.sketched.vectors]
    sets = [own.vectors[modality].sets(own.classes, guide, limit) for own in having]
    voters = [part._replace(sets=own) for part, own in zip(then.sketches(modality), sets, strict=True)]
    return Blend(function, classes, voters)
