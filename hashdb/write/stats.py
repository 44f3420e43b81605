"""What a chunk holds, counted batch by batch, and its batches as a learner's rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from hashdb.arrays import to_matrix
from hashdb.bits import unpack
from hashdb.errors import InputError
from hashdb.hashing.rows import Rows
from hashdb.io import column_values
from hashdb.io.batches import VECTOR, prefixed
from hashdb.limits import MAX_CLASSES
from hashdb.scale import Scale
from hashdb.storage.entries import codes_of
from hashdb.storage.transaction import word_columns


@dataclass
class ChunkStats:
    """The stats of batches add up in any order."""

    rows: int = 0
    labelled: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    vectors: Counter[str] = field(default_factory=Counter)  # modality -> rows that have it
    widths: dict[str, int] = field(default_factory=dict)
    sums: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # only of modalities new to the store
    largest_id: int = -1
    scales: dict[str, Scale] = field(default_factory=dict)

    def count(self, batch: pa.RecordBatch, stored: Mapping[str, object]) -> pa.RecordBatch:
        """Adds a checked batch, and hands it back. `stored` has the store's modalities."""
        part = ChunkStats(len(batch), int(np.count_nonzero(np.diff(batch["labels"].offsets.to_numpy()))))
        counted = pc.value_counts(batch["labels"].flatten())
        part.labels.update(dict(zip(*(column.to_pylist() for column in counted.flatten()), strict=True)))
        if pa.types.is_integer(batch["id"].type) and len(batch):
            part.largest_id = pc.max(batch["id"]).as_py()
        for name, column in prefixed(batch.schema, VECTOR).items():
            if rows := len(batch) - batch[column].null_count:
                part.vectors[name], part.widths[name] = rows, len(batch[column].flatten()) // rows
                part.scales[name] = Scale.of(vectors := to_matrix(batch[column], part.widths[name]))
                if name not in stored:
                    part.sums[name] = vectors.sum(axis=0, dtype=np.float64)
        self.add(part)
        return batch

    def add(self, other: "ChunkStats") -> "ChunkStats":
        for name, width in other.widths.items():
            if self.widths.setdefault(name, width) != width:
                raise InputError(f"The modality {name!r} has vectors of both {self.widths[name]} and {width} values.")
        self.rows, self.labelled = self.rows + other.rows, self.labelled + other.labelled
        self.labels.update(other.labels)
        self.vectors.update(other.vectors)
        self.sums |= {name: self.sums.get(name, 0) + total for name, total in other.sums.items()}
        for name, scale in other.scales.items():
            self.scales[name] = self.scales[name].plus(scale) if name in self.scales else scale
        self.largest_id = max(self.largest_id, other.largest_id)
        _check_classes(len(self.labels))
        return self

    def classes_after(self, known: list[str]) -> list[str]:
        """New labels are sorted, so that class numbers do not depend on the order of the rows."""
        classes = known + sorted(self.labels.keys() - set(known))
        _check_classes(len(classes))
        return classes


def _check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"The labels make more than {MAX_CLASSES:,} classes, which is the limit. Check the label column."
        )


@dataclass(frozen=True)
class RowMaker:
    """Turns a checked batch into `Rows`. It can be pickled."""

    classes: pa.Array  # every label, by class number
    widths: dict[str, int]
    #: Of the stored codes, if the batches have those.
    bits: int = 0

    @classmethod
    def of(cls, classes: list[str], widths: Mapping[str, int], bits: int = 0) -> "RowMaker":
        return cls(pa.array(classes, pa.string()), dict(sorted(widths.items())), bits)

    @property
    def columns(self) -> list[str]:
        return ["id", "labels", *(VECTOR + name for name in self.widths), *word_columns(self.bits)]

    def __call__(self, batch: pa.RecordBatch) -> Rows:
        offsets = batch["labels"].offsets.to_numpy()
        numbers = pc.index_in(batch["labels"].flatten(), self.classes).to_numpy()
        shape = (len(batch), len(self.classes))
        labels = sparse.csr_array((np.ones(len(numbers)), numbers.copy(), offsets - offsets[0]), shape=shape)
        labels.sort_indices()
        vectors, present = {}, {}
        for name, width in self.widths.items():
            column = batch[VECTOR + name]
            present[name] = column.is_valid().to_numpy(zero_copy_only=False)
            vectors[name] = to_matrix(column, width)
            if column.null_count:
                given, vectors[name] = vectors[name], np.zeros((len(batch), width), np.float32)
                vectors[name][present[name]] = given
        codes = unpack(codes_of(batch, self.bits), self.bits) if self.bits else None
        return Rows(column_values.id_keys(batch["id"]), labels, vectors, present, codes)
