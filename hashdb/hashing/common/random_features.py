"""The feature map that `cph` and `oh-els` fix in a modality's first round."""

import numpy as np

from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.hashing.rows import Arrays, Chunk, Rows

MAX_HIDDEN = 4096  # the sums grow as its square


def first_feature_map(chunk: Chunk, modality: str, hidden: int, random: np.random.Generator) -> FeatureMap:
    """Centre on this chunk's mean, scale to length one, and append `hidden` random ReLU units.

    Features that are never negative are counts or energies, whose few large values would drown the rest, so they
    take a square root first.
    """

    def summarise(rows: Rows) -> Arrays:
        vectors = rows.vectors[modality]
        return {
            "rows": np.array(rows.present[modality].sum()),
            "negative": np.array((vectors < 0).sum()),
            "values": vectors.sum(0, dtype=np.float64),
            "roots": np.sqrt(np.abs(vectors), dtype=np.float64).sum(0),
        }

    sums = chunk.total(summarise)
    root = not sums["negative"]
    center = sums["roots" if root else "values"] / sums["rows"]
    if not hidden:
        return FeatureMap(center, root, unit=True)
    # This scale gives the units together about the variance of the vector they extend.
    weights = random.standard_normal((hidden, len(center))) * np.sqrt(2 / hidden)
    return FeatureMap(center, root, unit=True, hidden=Layer(weights, np.zeros(hidden)))


def random_function(feature_map: FeatureMap, bits: int, random: np.random.Generator, last_k: int = 1) -> HashFunction:
    """Random hyperplanes through the centre, for want of labels: Hamming distance then follows the angle."""
    weights = np.zeros((bits, feature_map(feature_map.center[None]).shape[1]))
    weights[:, : len(feature_map.center)] = random.standard_normal((bits, len(feature_map.center)))
    return HashFunction(feature_map, Layer(weights, np.zeros(bits)), last_k)
