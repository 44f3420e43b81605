"""One state of a store as a search needs it, and how it catches up with the next."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_numpy
from hashdb.errors import InputError
from hashdb.index import columns, layers, segment
from hashdb.index.index import Index, merge_from
from hashdb.index.layers import Functions, Layers
from hashdb.index.parts import Memory, Parts
from hashdb.index.segment import Items, Segment
from hashdb.storage import changes, entries, history, versions
from hashdb.storage.catalog import Catalog
from hashdb.storage.changes import VersionRecord
from hashdb.storage.transaction import Transaction

if TYPE_CHECKING:
    from hashdb.index.keywords.bm25 import Bm25
    from hashdb.search.blending import Blend


class NeedsFile(Exception):
    """What was asked cannot be answered from the snapshot alone."""


@dataclass(frozen=True)
class Versions:
    """A store's hash functions, read on demand."""

    records: dict[str, list[VersionRecord]]
    #: Those that searches with default options use, by key.
    usual: dict[str, Layers] = field(default_factory=dict)
    #: Any others that have been read, and those that were in use before this snapshot.
    others: dict[str, Layers] = field(default_factory=dict)
    earlier: dict[str, Layers] = field(default_factory=dict)
    _chosen: dict[tuple[str, int | None, int | None], Functions] = field(default_factory=dict)

    def functions(self, db: Transaction | None, modality: str, last_k: int | None, as_of: int | None) -> Functions:
        """The last K versions that have a function for this modality."""
        if (chosen := self._chosen.get(choice := (modality, last_k, as_of))) is None:
            chosen = self._chosen[choice] = Functions(self.read(db, Memory(), self.others, *choice))
        return chosen

    def read(
        self,
        db: Transaction | None,
        parts: Parts,
        into: dict[str, Layers],
        name: str,
        last_k: int | None,
        as_of: int | None,
    ) -> list[tuple[Layers, Layers]]:
        if not (records := [record for record in self.records[name] if as_of is None or record.round <= as_of]):
            raise InputError(f"The modality {name!r} had not yet appeared in round {as_of}.")
        held, stored, pairs = self.earlier | self.usual | into, None, []
        for record in records[-(last_k or records[-1].last_k) :]:
            shared, own = f"{record.feature_map_key} features {name}", f"{record.key} {name}"
            if not held.keys() >= {shared, own}:
                if db is None:
                    raise NeedsFile
                stored = stored or versions.Functions().refreshed(db)
                function = stored.get(db, name, record.round)
                held[own] = Layers(parts.save("function", layers.of_function(function)))
                if shared not in held:
                    held[shared] = Layers(parts.save("features", layers.of_feature_map(function.feature_map)))
            into |= {shared: held[shared], own: held[own]}
            pairs.append((held[shared], held[own]))
        return pairs


@dataclass(frozen=True)
class Snapshot:
    """Its items never change. Searches in other threads go on using it while its successor is made."""

    catalog: Catalog
    index: Index
    versions: Versions
    #: Those that searches have prepared, by modality and round.
    blends: dict[tuple[str, int | None], "Blend | None"] = field(default_factory=dict)
    #: Empty until the first search by keywords.
    bm25: list["Bm25"] = field(default_factory=list)


def caught_up(db: Transaction, now: Catalog, old: Snapshot | None, parts: Parts) -> Snapshot:
    """Reads only what has changed, unless `old` is not from this store's history. New parts go into `parts`."""
    if old and old.catalog.commit == now.commit:
        return old
    segments: list[Segment] = []
    since, same_round = changes.START, False
    if old and changes.follows(db, now, old.catalog):
        same_round = old.catalog.last.round == now.last.round
        since, removed = old.catalog.commit.change, changes.removed(db, old.catalog)
        segments = [part.without(removed, parts) for part in old.index.segments]
    arriving = changes.count(db, changes.written(db, since))
    if sum(part.live for part in segments) + arriving != entries.count(db):  # someone has edited the store's tables
        return caught_up(db, now, None, parts)

    schema = changes.schema(db, now)
    # Each reader would make its own copy of a segment that is in the folder, so those are merged only there.
    saved = sum(bool(part.keys.name) for part in segments) if isinstance(parts, Memory) else 0
    if merged := segments[(first := saved + merge_from(segments[saved:], arriving)) :]:
        since, arriving = merged[0].since, changes.count(db, changes.written(db, merged[0].since))
    segments[first:] = (
        [_segment(db, now, changes.written(db, since), since, arriving, schema, parts)] if arriving else []
    )
    if arriving and now.settings.keep_features and not isinstance(parts, Memory):  # there they wait for a search
        from hashdb.search.sketching import sketch

        sketch(db, now, segments[first], parts)

    records = old.versions.records if old and same_round else changes.versions(db)
    functions = Versions(records, earlier=old.versions.usual.copy() if old else {})
    for name in now.modalities:
        functions.read(db, parts, functions.usual, name, None, None)
    functions.earlier.clear()
    return Snapshot(now, Index(segments, schema), functions)


def with_history(db: Transaction, now: Snapshot, as_of: int) -> Snapshot:
    """With one more segment, of the items that have been relabelled since that round, as they were then."""
    stored, index = now.catalog, now.index
    source = history.items(db, stored, as_of)
    count = changes.count(db, source)
    former = [_segment(db, stored, source, stored.commit.change, count, index.schema, Memory())] if count else []
    return Snapshot(stored, Index([*index.segments, *former], index.schema), now.versions)


class _Unsorted(Exception):
    pass


def _segment(
    db: Transaction, stored: Catalog, source: str, since: int, count: int, schema: pa.Schema, parts: Parts
) -> Segment:
    bits = stored.settings.bits

    def items(sort: bool) -> Iterator[Items]:
        last = np.array([-1])
        for batch in changes.rows(db, stored, source, columns.BATCH_ROWS, sort):
            arrivals = to_numpy(batch["arrival"], np.int64)
            if not sort and (np.diff(arrivals, prepend=last) < 0).any():
                raise _Unsorted
            last = arrivals[-1:]
            yield Items(arrivals, entries.codes_of(batch, bits), batch.select(schema.names))

    try:
        return segment.build(parts, since, count, schema, items(False), bits, _class_bits(stored, count))
    except _Unsorted:
        return segment.build(parts, since, count, schema, items(True), bits, _class_bits(stored, count))


def _class_bits(stored: Catalog, count: int) -> range | None:
    """None for so few codes that they are not worth sorting, which also spares importing the learners."""
    if count < segment.SORTED_ROWS:
        return None
    from hashdb.hashing.methods import learner_for

    return learner_for(stored.settings.method).class_bits(stored.settings)
