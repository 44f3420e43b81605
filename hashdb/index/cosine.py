"""One query's nearest rows by cosine distance, or by the blend, over several segments."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.index import cosine_reference
from hashdb.index.cosine_request import CosineQuery, CosineSegment
from hashdb.index.scan import kernel
from hashdb.limits import MAX_ITEMS


def nearest(segments: Sequence[CosineSegment], query: CosineQuery) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Arrivals and distances, by distance and then arrival. A zero vector is at distance 1 from everything."""
    if any(query.vector.shape != segment.sketches.mean.shape for segment in segments):
        raise ValueError("the query is not as wide as the segments")
    query = query._replace(k=min(query.k, MAX_ITEMS))
    if (name := kernel()) == "numpy":
        keys = cosine_reference.nearest(segments, query)
    else:
        from hashdb.index import cosine_binding

        keys = cosine_binding.nearest(name, segments, query)
    return (keys & 0xFFFFFFFF).astype(np.int64), (keys >> 32).astype(np.uint32).view(np.float32)
