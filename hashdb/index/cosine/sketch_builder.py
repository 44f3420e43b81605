"""From one segment's vectors of one modality to the arrays that `sketches.py` describes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.index.cosine import partitions
from hashdb.index.cosine.partitions import Points, Router
from hashdb.index.cosine.rotation import padded_width, rotate
from hashdb.index.cosine.sketches import BLOCK, LEVELS, unit_vectors
from hashdb.index.rerank import fingerprints

Batch = tuple[NDArray[np.uint32], Points]

#: Values rotated and quantised at a time, few enough to stay in the cache.
ROTATED_VALUES, QUANTISED_VALUES = 2**15, 2**16
#: Cover float32 rounding: of a unit vector, and in rotating a point, as a share of its length.
UNIT_ROUNDING, POINT_ROUNDING = 1.5e-7, 2e-6
#: An error points in a random direction. Its part along a query is taken to be within this many standard deviations.
DEVIATIONS = 5
_TINY = np.float32(1e-30)


def build_sketches(
    arrivals: NDArray[np.uint32], centre: NDArray[np.float64], batches: Iterable[Batch]
) -> dict[str, NDArray[Any]]:
    """`arrivals` is sorted and not empty. `batches` gives each of them once, in any order, with finite values.

    It is read twice if the segment is large enough for partitions, and otherwise once.
    """
    count = partitions.partition_count(len(arrivals), width := len(centre))
    if count == 1:
        vectors = _gather(arrivals, width, batches)
        batches = [(arrivals, vectors)]
        mean, router, reach = _mean(vectors), Router(np.zeros((1, padded_width(width)), np.float32)), 0.0
    else:
        mean, router, reach = _fit(arrivals, width, batches, count)
    return {
        "mean": mean,
        "centre": centre,
        "centroids": router.rounded,
        "centroid_steps": router.steps,
        "routes": router.routes,
        "route_units": router.units,
        "reach": np.array([reach], np.float32),
    } | _arrange(arrivals, _encode(arrivals, batches, mean, router, centre), len(router.steps))


def _gather(arrivals: NDArray[np.uint32], width: int, batches: Iterable[Batch]) -> Points:
    """The vectors of `arrivals`, in that order."""
    gathered, found = np.empty((len(arrivals), width), np.float32), 0
    for some, vectors in batches:
        rows = np.searchsorted(arrivals, some)
        wanted = arrivals.take(rows, mode="clip") == some
        gathered[rows[wanted]] = vectors[wanted]
        found += int(wanted.sum())
    if found != len(arrivals):
        raise ValueError("the batches do not hold each of the segment's rows once")
    return gathered


def _mean(vectors: Points) -> Points:
    """Of the unit vectors. Zero vectors are left out, or a few would pull it off a tight cluster."""
    total, count = np.zeros(vectors.shape[1]), 0
    for units, lengths in (unit_vectors(vectors[rows]) for rows in _slices(vectors, QUANTISED_VALUES)):
        total, count = total + units.sum(axis=0, dtype=np.float64), count + int(np.count_nonzero(lengths))
    mean: Points = (total / max(count, 1)).astype(np.float32)
    return mean


def _fit(
    arrivals: NDArray[np.uint32], width: int, batches: Iterable[Batch], count: int
) -> tuple[Points, Router, float]:
    """The mean, the centroids and the reach. The centroids learn nothing from the probes, as from no query."""
    probes, rest = np.split(np.random.default_rng(0).permutation(arrivals), [partitions.PROBES])
    others = rest[-min(len(arrivals) // 10, partitions.SAMPLE_VALUES // (2 * width)) :]
    learned = rest[: count * partitions.SAMPLE_A_PARTITION]
    chosen = np.unique(np.concatenate([probes, others, learned]))
    points = _gather(chosen, width, batches)
    points, lengths = _points(points, mean := _mean(points))
    router = partitions.k_means(points[chosen.searchsorted(learned)], count)
    asked, found = (points[rows[lengths[rows] > 0]] for rows in map(chosen.searchsorted, (probes, others)))
    return mean, router, router.reach(asked, found, len(arrivals))


def _slices(points: Points, values: int) -> Iterator[slice]:
    step = max(values // padded_width(points.shape[1]), 16)
    return (slice(start, start + step) for start in range(0, len(points), step))


def _points(vectors: Points, mean: Points) -> tuple[Points, NDArray[np.float64]]:
    """The vectors scaled to length one, centred and rotated; and their lengths."""
    points, lengths = np.empty((len(vectors), padded_width(len(mean))), np.float32), np.empty(len(vectors))
    for rows in _slices(points, ROTATED_VALUES):
        units, lengths[rows] = unit_vectors(vectors[rows])
        points[rows] = rotate(units - mean)
    return points, lengths


def _encode(
    arrivals: NDArray[np.uint32], batches: Iterable[Batch], mean: Points, router: Router, centre: NDArray[np.float64]
) -> dict[str, NDArray[Any]]:
    """What is kept of each row, in order of arrival."""
    centroids, rotated_mean = router.centroids, rotate(mean[None])[0]
    columns: dict[str, NDArray[Any]] = {}
    seen = np.zeros(len(arrivals), np.bool_)
    for some, vectors in ((own[rows], many[rows]) for own, many in batches for rows in _slices(many, QUANTISED_VALUES)):
        places = np.searchsorted(arrivals, some)
        seen[places] = arrivals[places] == some
        points, lengths = _points(vectors, mean)
        encoded = _quantise(points, centroids[chosen := router(points)], rotated_mean, lengths > 0)
        encoded |= {"partition": chosen, "lengths": lengths, "prints": fingerprints(vectors)}
        encoded["centred_errors"] = _centred_errors(vectors, lengths, encoded["factors"][:, 2], centre)
        for name, values in encoded.items():
            if name not in columns:
                columns[name] = np.empty((len(arrivals), *values.shape[1:]), values.dtype)
            columns[name][places] = values
    if not seen.all():
        raise ValueError("the batches do not hold each of the segment's rows once")
    return columns


def _quantise(points: Points, centroids: Points, mean: Points, nonzero: NDArray[np.bool_]) -> dict[str, NDArray[Any]]:
    """Each row's residual from its centroid, at 1 bit a value and at 12."""
    count, width = points.shape
    residuals = points - centroids
    sizes, positive = np.abs(residuals), residuals > 0
    squares, total = np.vecdot(residuals, residuals), np.maximum(sizes.sum(axis=1), _TINY)
    # RaBitQ: v . residual is about scale * (v . signs), and v is the query's own residual.
    scales = squares / total
    along_signs = 2 * np.vecdot(centroids, positive.astype(np.float32)) - centroids.sum(axis=1)

    steps = np.maximum(sizes.max(axis=1), _TINY) / LEVELS
    scaled = residuals / steps[:, None]
    levels = np.rint(scaled)
    wrong = np.subtract(levels, scaled, out=scaled)
    errors = steps * np.sqrt(np.vecdot(wrong, wrong))
    norms = np.sqrt(1 + 2 * steps * (np.vecdot(wrong, points) + np.vecdot(wrong, mean)) + errors**2)
    rounding = UNIT_ROUNDING + POINT_ROUNDING * np.sqrt(np.vecdot(points, points) + squares)
    whole = levels.astype(np.int16)
    low = whole.astype(np.uint8) & 15
    codes = np.empty((count, width * 3 // 2), np.uint8)
    codes[:, :width] = whole >> 4
    codes[:, width:] = low[:, : width // 2] | low[:, width // 2 :] * np.uint8(16)
    return {
        "signs": np.packbits(positive, axis=1, bitorder="little"),
        # A zero vector is at distance 1, where half its squared distance from a unit vector is 1/2.
        "biases": squares / 2 + scales * along_signs + np.float32(0.5) * ~nonzero,
        "scales": scales,
        "sines": np.sqrt(np.maximum(1 - total / np.maximum(scales * width, _TINY), 0)) * (scales > 0),
        "codes": codes,
        "factors": np.stack([steps, norms * nonzero, errors + rounding], axis=1),
    }


def _centred_errors(
    vectors: Points, lengths: NDArray[np.float64], errors: Points, centre: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Seen from the centre, a row that lies near it turns far for a small error. Only a part of that faces a query."""
    offsets = vectors - centre
    apart, moved = np.sqrt(np.vecdot(offsets, offsets)), errors * lengths
    turns: NDArray[np.float64] = np.divide(moved, apart, out=np.full(len(apart), 2.0), where=2 * apart > moved)
    return turns * (DEVIATIONS / math.sqrt(padded_width(len(centre))))


def _arrange(arrivals: NDArray[np.uint32], columns: dict[str, NDArray[Any]], count: int) -> dict[str, NDArray[Any]]:
    """Puts the rows in order of partition, and then of length."""
    order = np.lexsort((columns["lengths"], columns["partition"]))
    positions = np.empty(len(order), np.uint32)
    positions[order] = np.arange(len(order))
    starts = np.zeros(count + 1, np.uint32)
    starts[1:] = np.cumsum(np.bincount(columns["partition"], minlength=count))
    codes = columns["codes"]
    # A slab at a time, since a second copy of the codes would double the memory that a build takes.
    for slab in codes.view("V96").T:
        slab[:] = slab[order]
    blocks = order.take(np.arange(-(-len(order) // BLOCK) * BLOCK), mode="clip").reshape(-1, BLOCK)
    by_print = np.argsort(columns["prints"], kind="stable")
    return {
        "starts": starts,
        "arrivals": arrivals[order].astype(np.uint32, copy=False),
        "positions": positions,
        "row_arrivals": arrivals.astype(np.uint32, copy=False),
        "signs": np.ascontiguousarray(columns["signs"][blocks].transpose(0, 2, 1)),
        "biases": columns["biases"][blocks],
        "scales": columns["scales"][blocks],
        "worst_sine": columns["sines"].max(keepdims=True),
        "codes": codes,
        "factors": columns["factors"][order],
        "centred_error": columns["centred_errors"].max(keepdims=True).astype(np.float32),
        "lengths": columns["lengths"][order],
        "length_range": np.array([columns["lengths"].min(), columns["lengths"].max()]),
        "fingerprints": columns["prints"][by_print],
        "fingerprinted": positions[by_print],
    }
