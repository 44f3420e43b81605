"""From query vectors to the weights of their search, by the hash functions of the last K versions."""

from collections.abc import Sequence

import numpy as np

from hashdb.hash_function import Floats, HashFunction
from hashdb.index.scan import applied
from hashdb.index.weights import Weights, soft, summed
from hashdb.settings import Rank

#: Queries are projected this many at a time, to bound the memory that their features take.
PROJECTED_ROWS = 256


def weigh(functions: Sequence[HashFunction], vectors: Floats, rank: Rank) -> Weights:
    if len(vectors) > PROJECTED_ROWS:
        starts = range(0, len(vectors), PROJECTED_ROWS)
        parts = [weigh(functions, vectors[start : start + PROJECTED_ROWS], rank) for start in starts]
        return Weights(*map(np.concatenate, zip(*parts, strict=True)))
    features = {lift: lift(vectors, applied) for lift in {function.lift for function in functions}}
    if rank == "soft":
        return soft(np.sum([function.confidence(features[function.lift]) for function in functions], axis=0))
    return summed(np.array([applied(function.projection, features[function.lift]) for function in functions]) > 0)
