"""What one segment keeps of one modality's vectors, for cosine search and re-ranking.

A vector is scaled to length one, less the segment's mean, rotated, and less its partition's centroid. That residual is
kept twice: as signs, which a search scans (RaBitQ; Gao and Long, 2024), and at 12 bits a value, which give its
distance. A row's *position* is its place in order of partition and then length. With `padded` the rotated width:

    mean              float32 [width]
    centroids         int8    [partition][padded], times `centroid_steps`
    routes            int8    [group][padded / 4][64][4], the same again; `route_units` scale them to length 1
    reach             float32 [1], how far among the partitions a search reads: see `Router.reach`
    starts            uint32  [partition + 1], each partition's first position
    arrivals          uint32  [position]
    positions         uint32  [row], for the rows in order of arrival; `row_arrivals` has their arrivals
    signs             uint8   [block][padded / 8][BLOCK]
    biases, scales    float32 [block][BLOCK], which turn a sum over the signs into a distance
    worst_sine        float32 [1], of the angle between any residual and its signs
    codes             uint8   [position][padded * 3 / 2]: each value's high byte, then the low 4 bits of two values
    factors           float32 [position][3]: the codes' step; the decoded unit vector's length, or 0 for a zero
                              vector; and at most how far it is from the true one
    lengths           float64 [position], of the vectors as given; `length_range` has the least and the greatest
    fingerprints      uint32  [row], sorted; `fingerprinted` has their positions
    centre            float64 [width], about which `rerank` takes angles
    centred_error     float32 [1], about the most that a distance from there is off
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.array_file import ArrayFile
from hashdb.index.cosine.rotation import padded_width, rotate

#: Rows whose signs are scanned together.
BLOCK = 32
#: A code runs from -LEVELS to LEVELS. With 12 bits a unit vector is decoded to about 0.0004, whatever its width.
LEVELS = 2047

Positions = NDArray[np.uint32] | NDArray[np.intp]


def unit_vectors(vectors: Floats) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """And their lengths, in float64 because the square of a float32 can overflow. A zero vector stays zero."""
    units = vectors.astype(np.float64)
    lengths = np.sqrt(np.vecdot(units, units))
    units *= 1 / np.where(lengths > 0, lengths, 1)[:, None]
    return units.astype(np.float32), lengths


class Sketches(ArrayFile):
    KIND = "sketches"
    _layout: tuple[NDArray[np.uint32], NDArray[np.uint8]] | None = None

    def __len__(self) -> int:
        return self.length("arrivals")

    @property
    def factors(self) -> NDArray[np.float32]:
        """(3, positions): the steps, the lengths and the errors."""
        return self["factors"].reshape(-1, 3).T

    def layout(self, keys: ArrayFile) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """The position of each of a segment's rows, and a bitmap of those in use.

        A spare last word takes the rows that lack this modality.
        """
        if self._layout is None:
            positions, spare = self["positions"], -(-len(self) // BLOCK) * BLOCK
            if len(self) < (rows := keys.length("arrivals")):
                positions = np.full(rows, spare, np.uint32)
                positions[keys["arrivals"].searchsorted(self["row_arrivals"])] = self["positions"]
            self._layout = positions, np.packbits(np.arange(spare + BLOCK) < len(self), bitorder="little")
        return self._layout

    def find(self, arrivals: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
        """The indices of those arrivals that this segment has, and their positions."""
        known = self["row_arrivals"]
        rows = known.searchsorted(arrivals.astype(np.uint32))
        found = np.flatnonzero(known.take(rows, mode="clip") == arrivals)
        return found, self["positions"][rows[found]]

    def copies(self, fingerprint: int) -> NDArray[np.uint32]:
        """The positions of the rows with this `rerank.fingerprints` value, in order of arrival."""
        known, wanted = self["fingerprints"], np.uint32(fingerprint)
        return self["fingerprinted"][known.searchsorted(wanted) : known.searchsorted(wanted, "right")]

    def points(self, positions: Positions) -> NDArray[np.float32]:
        """The rows' unit vectors less the mean, rotated."""
        padded = padded_width(len(self["mean"]))
        codes = self.take("codes", positions, padded * 3 // 2)
        levels = codes[:, :padded].view(np.int8) * np.int16(16)
        levels += np.hstack([codes[:, padded:] & 15, codes[:, padded:] >> 4])
        partitions = self["starts"].searchsorted(positions, "right") - 1
        points: NDArray[np.float32] = levels.astype(np.float32)
        points *= self.take("factors", positions, 3)[:, :1]
        points += self["centroids"].reshape(-1, padded)[partitions] * self["centroid_steps"][partitions, None]
        return points

    def units(self, positions: Positions) -> NDArray[np.float32]:
        """The rows' unit vectors, rotated.

        Rotating keeps every angle, so compare these with `rotate(query)` and nothing has to be rotated back.
        """
        units = self.points(positions)
        units += self._rotated_mean
        return units

    def centred_distances(self, positions: Positions, query: Floats) -> Floats:
        """1 - cosine about the centre, as `rerank.by_cosine` has it. The query must not be the centre itself."""
        (direction, centre), (_, offset) = unit_vectors(np.stack([query - self["centre"], self["centre"]]))
        direction, centre = rotate(np.stack([direction, centre]))
        units, lengths = self.units(positions), self["lengths"][positions]
        # Each row and the centre are divided by the longer of the two, so that float32 holds them at any scale.
        longer = np.maximum(np.maximum(lengths, offset), np.finfo(np.float64).tiny)
        units *= (lengths / longer).astype(np.float32)[:, None]
        units -= (offset / longer).astype(np.float32)[:, None] * centre
        apart = np.maximum(np.sqrt(np.vecdot(units, units)), 1e-30).astype(np.float64)
        distances: Floats = np.clip(1 - np.vecdot(units, direction) / apart, 0, 2)
        return distances

    @cached_property
    def _rotated_mean(self) -> NDArray[np.float32]:
        return rotate(self["mean"][None]).reshape(-1)
