"""One modality's live items, by their arrivals: their vectors from the sketches, their labels and their ids."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from hashdb.errors import InputError
from hashdb.hashing.rows import Labels
from hashdb.index.cosine import row_labels
from hashdb.index.cosine.class_codes import TUNING
from hashdb.index.cosine.rotation import padded_width
from hashdb.index.index import Index
from hashdb.index.segment import Segment
from hashdb.storage.entries import Arrivals


@dataclass(frozen=True)
class Items:
    index: Index
    modality: str
    #: Labels, by class number.
    classes: list[str]
    #: Changes with each round, and each new class.
    rounds: Hashable

    def having_labels(self, labelled: bool = True) -> "Items":
        """Those with a label, or those with none."""
        flags = [(np.diff(_labels(part).starts) > 0) == labelled for part in self.index.segments]
        return self if all(map(np.all, flags)) else replace(self, index=self.index.restricted(np.concatenate(flags)))

    @cached_property
    def arrivals(self) -> Arrivals:
        """Sorted. An item whose vector is zero has no direction, and is left out."""
        found = [np.empty(0, np.uint32)]
        for part in self.index.sketches(self.modality):
            sketches = part.sketches
            found.append(
                sketches["arrivals"][part.allows(np.arange(len(sketches), dtype="u4")) & (sketches.factors[1] > 0)]
            )
        return np.sort(np.concatenate(found)).astype(np.int64)

    def vectors(self, arrivals: Arrivals) -> NDArray[np.float32]:
        """Of length one, and rotated."""
        parts = self.index.sketches(self.modality)
        vectors = np.empty((len(arrivals), padded_width(len(parts[0].sketches["mean"]))), np.float32)
        for part in parts:
            found, positions = part.find(arrivals)
            vectors[found] = part.sketches.units(positions)
        return vectors

    def labels(self, arrivals: Arrivals) -> Labels:
        """(arrivals, classes), 0 and 1."""
        rows = self.index.locate(arrivals)[0]
        places, classes = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for start, part in self.index.numbered():
            found = np.flatnonzero((rows >= start) & (rows < start + len(part)))
            own = _labels(part).take(rows[found] - start)
            places.append(np.repeat(found, np.diff(own.starts)))
            classes.append(own.classes.astype(np.intp))
        cells = np.concatenate(places), np.concatenate(classes)
        return sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), (len(arrivals), len(self.classes)))

    def ids(self, arrivals: Arrivals) -> pa.Array:
        return self.index.locate(np.ascontiguousarray(arrivals))[1]

    def names(self, classes: NDArray[np.int32]) -> pa.Array:
        return pa.array([self.classes[number] for number in classes.tolist()], pa.string())

    @cached_property
    def class_rows(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.classes), np.int64)
        for part in self.index.segments:
            if own := part.sketches.get(self.modality):
                counted, labels = np.zeros(len(part), np.bool_), _labels(part)
                counted[part.keys["arrivals"].searchsorted(own["arrivals"])] = own.factors[1] > 0
                members = np.repeat(counted & part.is_allowed(), np.diff(labels.starts))
                counts += np.bincount(labels.classes[members], minlength=len(counts))
        return counts

    @cached_property
    def classes_in_use(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.class_rows)

    @property
    def several_labels(self) -> bool:
        """For items that all have a label."""
        return bool(self.class_rows.sum() >= TUNING.several_labels * len(self.arrivals))

    def require_two_classes(self, call: str) -> None:
        if (count := len(self.classes_in_use)) < 2:
            raise InputError(
                f"{call} needs {self.modality!r} items of two or more classes, and this store has {count}. "
                "Give some items labels with update; suggest says which."
            )


def _labels(part: Segment) -> row_labels.Labels:
    assert part.labels
    return part.labels.table
