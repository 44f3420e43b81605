"""Detail bits tell a class's items apart: ITQ on each primary modality, which the others learn to imitate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.hashing.codebook.class_bits import MOST_ROWS, drawn
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import TOO_FEW, itq, nearest_orthonormal, ridge_solve, square, triangle
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.settings import Settings

#: A modality keeps its own ITQ until this many rows have had both it and the primary. Fewer imitate sooner, and worse.
FEWEST_PAIRS = 16
#: The imitation's ridge, by features a pair. More fits less noise from few pairs, and shrinks the margins.
PAIR_RIDGE = 2


@dataclass(frozen=True)
class PairSums:
    """The running total of `tally_pairs`."""

    gram: Floats  # a `triangle`
    cross: Floats  # (features, bits)
    rows: NDArray[np.int64]

    def imitation(self, features: Features) -> Floats | None:
        """(bits, width) directions. Their margins shrink as they explain less, so soft ranking trusts them less."""
        if self.rows < FEWEST_PAIRS:
            return None
        share = PAIR_RIDGE * features.linear / int(self.rows)
        return features.unfolded(ridge_solve(square(self.gram), self.cross, share))


def bit_shares(primaries: list[str], settings: Settings) -> dict[str, slice]:
    """Each one's equal part of the detail bits. The first also has the class bits, until there are labels."""
    ends = np.linspace(settings.bits - settings.detail_bits, settings.bits, len(primaries) + 1).astype(int).tolist()
    return {name: slice(start, end) for name, start, end in zip(primaries, [0, *ends[1:-1]], ends[1:], strict=True)}


def own_projection(centred: Floats, settings: Settings, random: np.random.Generator, before: Floats | None) -> Floats:
    """(bits, width) directions, with margins near 1. Those of the class bits serve until there are labels.

    Starting from the directions used `before` keeps the bits stored under them partly right.
    """
    class_bits = settings.bits - settings.detail_bits
    if len(centred) < TOO_FEW:  # random directions, at right angles where the width allows, need no data
        shape = settings.bits, centred.shape[1]
        return np.asarray(nearest_orthonormal(random.standard_normal(shape)) * np.sqrt(max(shape)), np.float32)
    starts = (None, None) if before is None else (before[:class_bits], before[class_bits:])
    parts = (
        itq(centred, class_bits, random, start=starts[0]),
        itq(centred, settings.detail_bits, random, whiten=class_bits > 0, start=starts[1]),
    )
    scaled = [part / (np.sqrt(np.mean((centred @ part.T) ** 2)) or 1) for part in parts if len(part)]
    return np.vstack(scaled).astype(np.float32)


def tally_pairs(
    chunk: Chunk, modality: str, features: Features, other: str, targets: Callable[[Rows], Floats]
) -> Arrays:
    """Sums for a regression from `modality` onto some targets, over the rows that have the `other` modality too."""
    rate = min(1, MOST_ROWS / chunk.size)

    def summarise(rows: Rows) -> Arrays:
        both = rows.take(rows.present[modality] & rows.present[other] & drawn(rows.keys, rate))
        inputs = features.folded(features.centred(both.vectors[modality]).astype(np.float32))
        return {"gram": triangle(inputs.T @ inputs), "cross": inputs.T @ targets(both), "rows": np.array(len(inputs))}

    return chunk.total(summarise)


def projected(primary: str, features: Features, directions: Floats, rows: Rows) -> Floats:
    return np.asarray(features.centred(rows.vectors[primary]) @ directions.T)
