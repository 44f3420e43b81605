"""How rows differ from the stored items of the same ids."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_flags, to_matrix, to_numpy, whole
from hashdb.index.rerank import fingerprints
from hashdb.io.batches import CONTENT, VECTOR, metadata_names, prefixed
from hashdb.io.column_values import id_keys
from hashdb.io.source import Source
from hashdb.io.spool import Spool
from hashdb.schema import ABSENT
from hashdb.storage import entries, features, metadata
from hashdb.storage.entries import Arrivals
from hashdb.write import conflicts
from hashdb.write.originals import fingerprint, picture_file
from hashdb.write.state import StoreState

Flags = NDArray[np.bool_]
#: Begin the names of two columns for each modality: the row gives what the item has, and the item has any.
SAME, HAD = "hashdb_same:", "hashdb_had:"


@dataclass
class Contents:
    """Compares vectors and pictures by their fingerprints, so that no stored one is read. Words are metadata too."""

    state: StoreState
    #: Where the relative paths of pictures start.
    folder: Path
    #: By column: every item's `id_keys`, sorted, and their fingerprints. They are read once there are many rows.
    _every: dict[str, tuple[NDArray[np.uint64], NDArray[np.int64]]] = field(default_factory=dict)

    def marked(self, batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
        """With the two columns for each of these modalities."""
        for name in names:
            column = VECTOR + name if VECTOR + name in batch.schema.names else CONTENT + name
            modality = self.state.context.modalities.get(name)
            of_pictures = (
                column in batch.schema.names and column == CONTENT + name and bool(modality and modality.has_pictures)
            )
            had, stored = self._stored(name, of_pictures, batch["id"])
            given = np.full(len(batch), -2, np.int64)
            if of_pictures:
                files = (cell and fingerprint(picture_file(cell, self.folder)) for cell in batch[column].to_pylist())
                given[:] = [own if isinstance(own, int) else -2 for own in files]
            elif column == VECTOR + name and modality:
                given[to_flags(batch[column].is_valid())] = fingerprints(to_matrix(batch[column], modality.width))
            batch = batch.append_column(SAME + name, pa.array(had & (given == stored))).append_column(
                HAD + name, pa.array(had)
            )
        return batch

    def _stored(self, name: str, of_pictures: bool, ids: pa.Array) -> tuple[Flags, NDArray[np.int64]]:
        if (found := self._every.get(name)) is None:
            few = ids.to_pylist() if len(ids) <= entries.LISTED_ARRIVALS else None
            with self.state.reading() as db:
                rows = features.fingerprints(db, name, of_pictures, few)
            order = np.argsort(keys := id_keys(whole(rows[0])))
            found = keys[order], to_numpy(rows[1], np.int64)[order]
            self._every |= {name: found} if few is None else {}
        (keys, stored), wanted = found, id_keys(ids)
        if not len(keys):
            return np.zeros(len(ids), np.bool_), np.zeros(len(ids), np.int64)
        places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
        return keys[places] == wanted, stored[places]


class Compared(NamedTuple):
    """Each array is by row, and its flags are false for a row whose id is not stored."""

    arrivals: Arrivals
    labels: Flags
    metadata: Flags
    #: By modality, whether its column of words or paths differs.
    originals: dict[str, Flags]


def compare(state: StoreState, spool: Spool, clash: conflicts.Clash, labels: bool, columns: list[str]) -> Compared:
    """The labels if asked, and these metadata columns, of which one that the rows lack counts as null."""
    stored, arrivals = state.require_store(), np.full(spool.rows, entries.ABSENT)
    arrivals[clash.stored_rows] = clash.stored_arrivals
    origins = {name: own.column for name, own in stored.modalities.items() if own.column in columns and own.column}
    flags = np.zeros((2 + len(origins), spool.rows), np.bool_)
    names = [name for name in ("labels", ABSENT, *columns) if name in spool.schema.names]

    def numbered() -> Iterator[pa.RecordBatch]:
        for rows, batch in spool.numbered(names):
            yield batch.append_column("hashdb_row", pa.array(rows)).append_column("arrival", pa.array(arrivals[rows]))

    if labels and not columns and spool.rows <= entries.LISTED_ARRIVALS:  # in a quarter of the time of a join
        with state.reading() as db:
            old = entries.columns_at(db, ["labels"], clash.stored_arrivals)[0].to_pylist()
        new = [own for batch in spool.batches(names) for own in batch.to_pylist()]
        for row, had in zip(clash.stored_rows, old, strict=True):
            flags[0, row] = {*new[row]["labels"]} != {*had} and "labels" not in new[row].get(ABSENT, ())
    elif len(clash.stored_rows) and (labels or columns):
        reader = pa.RecordBatchReader.from_batches(next(numbered()).schema, numbered())
        groups = [["labels"] * labels, columns, *([column] for column in origins.values())]
        with state.reading() as db:
            rows, *found = metadata.differences(db, stored.metadata, reader, groups, clash.stored_arrivals).columns
        flags[:, to_numpy(rows, np.int64)] = [*map(to_flags, found)]
    return Compared(arrivals, flags[0], flags[1], dict(zip(origins, flags[2:], strict=True)))


def without_identical(
    state: StoreState, source: Source, spool: Spool, resolution: conflicts.Resolution
) -> conflicts.Resolution:
    """A row that would replace an item by just the same is dropped instead."""
    stored, contents = state.require_store(), Contents(state, source.folder)
    given = prefixed(spool.schema, VECTOR) | prefixed(spool.schema, CONTENT)
    if not given.keys() <= stored.modalities.keys():
        return resolution
    columns = [*{**stored.metadata, **dict.fromkeys(metadata_names(spool.schema))}]
    found = compare(state, spool, conflicts.find(state, spool, last_wins=True), True, columns)
    same = (found.arrivals != entries.ABSENT) & ~found.labels & ~found.metadata
    for rows, batch in spool.numbered(["id", *given.values()]):
        batch = contents.marked(batch, [*stored.modalities])
        for name, modality in stored.modalities.items():
            has = to_flags(batch[given[name]].is_valid()) if name in given else False
            as_words = given.get(name) == CONTENT + name and not modality.has_pictures and name in found.originals
            same[rows] &= (has == to_flags(batch[HAD + name])) & (
                as_words | ~np.asarray(has) | to_flags(batch[SAME + name])
            )
    same[resolution.dropped_rows] = False
    dropped = np.union1d(resolution.dropped_rows, np.flatnonzero(same))
    return conflicts.Resolution(dropped, np.setdiff1d(resolution.replaced, found.arrivals[same]), int(same.sum()))
