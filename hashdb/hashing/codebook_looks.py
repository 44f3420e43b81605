"""Bits that describe looks: ITQ on the anchor modality, which the other modalities learn to imitate."""

import numpy as np

from hashdb.hash_function import Floats
from hashdb.hashing.codebook_lift import Features
from hashdb.hashing.codebook_sums import MOST_ROWS, drawn, square, triangle
from hashdb.hashing.itq import itq
from hashdb.hashing.ridge import ridge_solve
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.settings import Settings

#: A modality keeps its own ITQ until this many rows have had both it and the anchor.
FEWEST_PAIRS = 16


def own_looks(centred: Floats, settings: Settings, random: np.random.Generator, before: Floats | None) -> Floats:
    """(bits, width) directions, with margins near 1. Those of the concept bits serve until there are labels.

    Starting from the directions used `before` keeps the bits stored under them partly right.
    """
    concept = settings.bits - settings.detail_bits
    starts = (None, None) if before is None else (before[:concept], before[concept:])
    parts = (
        itq(centred, concept, random, start=starts[0]),
        itq(centred, settings.detail_bits, random, whiten=concept > 0, start=starts[1]),
    )
    return np.vstack([part / (np.sqrt(np.mean((centred @ part.T) ** 2)) or 1) for part in parts if len(part)])


def tally_pairs(
    chunk: Chunk, modality: str, features: Features, anchor: str, anchor_features: Features, looks: Floats
) -> Arrays:
    """Sums for a regression from `modality` onto the anchor's `looks`, over the rows that have both."""
    rate = min(1, MOST_ROWS / chunk.size)

    def summarise(rows: Rows) -> Arrays:
        both = rows.present[modality] & rows.present[anchor] & drawn(rows.keys, rate)
        inputs = features.folded(features.centred(rows.vectors[modality][both]).astype(np.float32))
        targets = anchor_features.centred(rows.vectors[anchor][both]) @ looks.T
        return {"gram": triangle(inputs.T @ inputs), "cross": inputs.T @ targets, "rows": np.array(len(inputs))}

    return chunk.total(summarise)


def imitated_looks(pairs: Arrays, features: Features) -> Floats:
    """(bits, width) directions. Their margins shrink as they explain less, so soft ranking trusts them less."""
    return features.unfolded(
        ridge_solve(square(pairs["gram"]), pairs["cross"], 2 * features.linear / int(pairs["rows"]))
    )
