"""`duplicates`: every pair of items whose vectors are within a cosine distance, whatever their labels."""

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, Option
from hashdb.index.cosine.near_pairs import near_pairs
from hashdb.index.cosine.nearest import COPY_DISTANCE
from hashdb.labels.labelled import Items

#: A larger answer is refused, which bounds memory.
MOST_PAIRS = 10_000_000


def duplicates(items: Items, radius: float, most: int) -> pa.Table:
    arrivals = items.arrivals
    found, count = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))], 0
    for pairs in near_pairs(len(arrivals), lambda rows: items.vectors(arrivals[rows]), radius + COPY_DISTANCE):
        found.append(pairs)
        if (count := count + len(pairs[0])) > most:
            raise InputError(
                f"More than {most:,} pairs of items are within {radius} of each other. Give a smaller ",
                Option("radius"),
                ", or first delete any large group of copies.",
            )
    first, second, distances = map(np.concatenate, zip(*found, strict=True))
    distances = np.where(distances < COPY_DISTANCE, 0, np.minimum(distances.astype(np.float64), radius))
    order = np.lexsort((second, first, distances))
    ids, others = items.ids(arrivals[first[order]]), items.ids(arrivals[second[order]])
    return pa.table({"id": ids, "other": others, "distance": to_arrow(distances[order])})
