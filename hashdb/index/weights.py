"""Every ranking is one weighted Hamming distance. This turns a query's codes, or its confidence, into its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Bits
from hashdb.hash_function import Floats, HashFunction

#: The weight of a query's surest bit under soft ranking: seven bit planes.
SOFT_SCALE = 127
#: Queries are projected this many at a time, to bound the memory that their features take.
PROJECTED_ROWS = 256


class Weights(NamedTuple):
    """A code's distance is `base`, plus `|signed[b]|` for each bit b where it differs from `signed[b] > 0`."""

    signed: NDArray[np.int16]  # (queries, bits)
    base: NDArray[np.int64]  # (queries,)

    def of(self, queries: slice) -> "Weights":
        return Weights(self.signed[queries], self.base[queries])


def weigh_in_numpy(functions: Sequence[HashFunction], vectors: Floats, softly: bool) -> Weights:
    """The twin of `kernel/encode.c`."""
    if len(vectors) > PROJECTED_ROWS:
        batches = np.split(vectors, range(PROJECTED_ROWS, len(vectors), PROJECTED_ROWS))
        return Weights(
            *map(np.concatenate, zip(*(weigh_in_numpy(functions, some, softly) for some in batches), strict=True))
        )
    features = {feature_map: feature_map(vectors) for feature_map in {function.feature_map for function in functions}}
    if softly:
        return soft(np.sum([function.confidence(features[function.feature_map]) for function in functions], axis=0))
    return summed(np.array([function.projection(features[function.feature_map]) for function in functions]) > 0)


def summed(codes: Bits) -> Weights:
    """The sum of the Hamming distances to K codes a query, given as (K, queries, bits)."""
    versions = len(codes)
    votes = codes.sum(axis=0, dtype=np.int16)
    return Weights(2 * votes - versions, np.minimum(votes, versions - votes).sum(axis=1, dtype=np.int64))


def soft(confidence: Floats) -> Weights:
    surest = np.abs(confidence).max(axis=1, keepdims=True)
    signed = np.rint(SOFT_SCALE * confidence / np.where(surest > 0, surest, 1))
    return Weights(signed.astype(np.int16), np.zeros(len(signed), np.int64))
