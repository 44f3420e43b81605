"""What the blend adds to a cosine search: each segment's label sets, and a query's penalty for each set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from hashdb.index import native
from hashdb.index.cosine import blend
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.index.cosine.class_codes import ClassCodes
from hashdb.index.cosine.sketched import Guide, LimitBlas
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.search.snapshot import Snapshot


@dataclass(frozen=True)
class Blend:
    """For one modality, in one snapshot, as of one round."""

    function: Functions
    classes: ClassCodes
    #: With their sets. They allow every item of that round, so that no other filter changes a distance.
    voters: list[CosineSegment]

    def penalised(
        self, segments: Sequence[CosineSegment], query: CosineQuery, label_weight: float | None
    ) -> list[CosineSegment]:
        """`segments` are the voters' own, as a filter sees them."""
        weight = blend.default_label_weight(self.classes) if label_weight is None else label_weight
        each = self._in_numpy(query, weight) if (path := native.path()) is None else self._in_core(path, query, weight)
        return [
            CosineSegment(part.sketches, part.allowed, voter.sets, penalties)
            for part, voter, penalties in zip(segments, self.voters, each, strict=True)
        ]

    def _in_core(self, path: int, query: CosineQuery, weight: float) -> list[NDArray[np.float32]]:
        features, own = self.function.pairs[-1]
        version, vector = (features.compiled, own.compiled), np.ascontiguousarray(query.vector, np.float32)
        voters = tuple((part.compiled, allowed, sets and sets.compiled, None) for part, allowed, sets, _ in self.voters)
        found = native.core.blend_penalties(
            path, self._model, version, voters, vector, query.effort, query.exact, weight
        )
        ends = accumulate((len(voter.sets or ()) for voter in self.voters), initial=0)
        return [np.frombuffer(found, np.float32)[start:end] for start, end in pairwise(ends)]

    @cached_property
    def _model(self) -> object:
        return native.core.model_classes(self.classes.rows, self.classes.counts, self.classes.ones)

    def _in_numpy(self, query: CosineQuery, weight: float) -> list[NDArray[np.float32]]:
        """The twin of `kernel/blend.c`."""
        logits = blend.class_logits(*self.function.class_outputs(query.vector), self.classes)
        votes = blend.votes(self.voters, query, len(logits), self.classes.several_labels)
        misses = blend.log_misses(logits, votes, self.classes.several_labels)
        return [blend.penalties(voter.sets.table, misses, weight) for voter in self.voters if voter.sets]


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
