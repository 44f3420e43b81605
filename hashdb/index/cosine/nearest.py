"""One query's nearest rows by cosine distance, or by the blend, over several segments."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.index import native
from hashdb.index.array_file import Damaged
from hashdb.index.cosine import twin
from hashdb.index.cosine.arguments import CosineQuery, CosineSegment
from hashdb.limits import MAX_ITEMS

_LARGEST = float(np.finfo(np.float32).max)


def nearest(segments: Sequence[CosineSegment], query: CosineQuery) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Arrivals and distances, by distance and then arrival. A zero vector is at distance 1 from everything."""
    if any(query.vector.shape != segment.sketches.mean.shape for segment in segments):
        raise Damaged("its vectors are not as wide as the query")
    k, radius, effort = min(query.k, MAX_ITEMS), min(query.radius, _LARGEST), min(query.effort, _LARGEST)
    if (path := native.path()) is None:
        keys = twin.nearest(segments, query._replace(k=k, radius=radius))
    else:
        compiled = tuple(
            (sketches.compiled, allowed, None if sets is None else sets.compiled, penalties)
            for sketches, allowed, sets, penalties in segments
        )
        vector = np.ascontiguousarray(query.vector, np.float32)
        keys = np.frombuffer(
            native.core.nearest_by_cosine(path, compiled, vector, k, radius, effort, query.exact), "u8"
        )
    return (keys & 0xFFFFFFFF).astype(np.int64), (keys >> 32).astype(np.uint32).view(np.float32)
