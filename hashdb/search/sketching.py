"""Makes a segment's parts for cosine search from the store's kept features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_numpy
from hashdb.index.cosine.class_codes import class_bits
from hashdb.index.cosine.row_classes import build_row_classes
from hashdb.index.cosine.row_sets import Labels, build_label_sets
from hashdb.index.cosine.sketch_builder import Batch, build_sketches
from hashdb.index.cosine.sketched import Sketched
from hashdb.index.parts import Parts
from hashdb.index.segment import Segment
from hashdb.storage import catalog, features
from hashdb.storage.catalog import Catalog
from hashdb.storage.entries import Arrivals
from hashdb.storage.transaction import Transaction

_LABELS = pa.field("labels", pa.list_(pa.string()))


def sketch(db: Transaction, stored: Catalog, part: Segment, parts: Parts) -> None:
    """Sets `part.slot`. Rows that have been deleted have no vectors any more, and are left out."""
    arrivals, settings = part.keys["arrivals"], stored.settings
    labels, sketches = _labels(part, catalog.classes(db)), {}
    for name, modality in stored.modalities.items():
        if not len(having := features.having(db, name, arrivals.astype(np.int64))):
            continue
        arrays = build_sketches(having.astype(np.uint32), modality.width, _Kept(db, name, modality.width, having))
        if np.diff((own := labels.take(arrivals.searchsorted(having.astype(np.uint32)))).starts).all():
            arrays |= build_label_sets(arrays, own)
        sketches[name] = parts.save("sketches", arrays | {"centre": features.rerank_center(db, name)})
        del arrays  # before the next modality's are made
    codes, bits = part.codes.of_rows(np.arange(len(part))), class_bits(settings.bits, settings.detail_bits)
    saved = parts.save("labels", build_row_classes(codes, labels, bits))
    part.slot.sketched = Sketched(saved, sketches, arrivals, part.codes)


@dataclass
class _Kept(Iterable[Batch]):
    """Read anew on each pass, so that the floats are never all in memory."""

    db: Transaction
    modality: str
    width: int
    arrivals: Arrivals

    def __iter__(self) -> Iterator[Batch]:
        for arrivals, vectors in features.batches(self.db, self.modality, self.width, self.arrivals):
            yield arrivals.astype(np.uint32), vectors


def _labels(part: Segment, classes: list[str]) -> Labels:
    """As class numbers. A label that is not among the `classes` is left out."""
    numbers = {label: number for number, label in enumerate(classes)}
    rows: list[NDArray[np.intp]] = []
    found: list[NDArray[np.intp]] = []
    for batch, first in enumerate(part.columns.first_rows):
        lists = part.columns.column(batch, _LABELS)
        starts = to_numpy(lists.offsets, np.int32)
        names = lists.values[starts[0] : starts[-1]].to_pylist()
        found.append(np.array([numbers.get(name, -1) for name in names], np.intp))
        rows.append(first + np.repeat(np.arange(len(lists)), np.diff(starts)))
    known = (every := np.concatenate(found)) >= 0
    return Labels(np.concatenate(rows)[known].searchsorted(np.arange(len(part) + 1)), every[known])
