"""The one function that builds the index, and the two ways in which it does: a new tail, or a fold into segments."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hashdb.index import layers, snapshot
from hashdb.index.array_file import as_array
from hashdb.index.folder import MANIFEST, Memory, Parts, new_name
from hashdb.index.index import merge_from
from hashdb.index.layers import Features, Functions, Layers
from hashdb.index.manifest import Manifest
from hashdb.index.segment import NO_ROWS, Removed, Segment
from hashdb.index.snapshot import Snapshot
from hashdb.schema import Catalog
from hashdb.storage import catalog, changes, entries, history, versions
from hashdb.storage.transaction import Transaction
from hashdb.write.segments import SegmentMaker
from hashdb.write.tail import TailRows

Earlier = Snapshot | Manifest | None


def build(db: Transaction, stored: Catalog, old: Earlier, parts: Parts, keywords: bool, rows: TailRows) -> Snapshot:
    """The index of what `db` sees. It reads only what has been written since `old`, which is of this store's history.

    New segments and functions go into `parts`. The caller publishes the tail, and the manifest if it is a new one.
    """
    base = old.manifest if isinstance(old, Snapshot) else old
    if base and base.keywords != keywords:
        # The tail is not folded for this, since that would change the last digits of its rows' distances.
        segments = _with_terms(base.segments, base.schema, parts, keywords)
        old = base = replace(base, segments=segments, keywords=keywords, name=new_name(MANIFEST))
    if base and snapshot.fits_tail(base.catalog, stored):
        rows.read(db, stored, base.catalog.commit.change)
        if made := with_tail(stored, old or base, rows):
            return made
    rows.folding(base.catalog if base else None, stored)
    base = _fold(db, stored, base, parts, keywords, rows)
    return Snapshot.of(base, snapshot.laid_out(base, stored, None, NO_ROWS), None)


def with_tail(stored: Catalog, old: Snapshot | Manifest, rows: TailRows) -> Snapshot | None:
    """The first half of `build`, which needs no file once the rows are known. None if it is time for a fold."""
    held, base = (old, old.manifest) if isinstance(old, Snapshot) else (None, old)
    if not (rows.is_small(stored) and snapshot.fits_tail(base.catalog, stored)):
        return None
    own = SegmentMaker(stored, base.schema, base.classes, Memory()).of_tail(rows, base.catalog.commit.change)
    gone = np.array([*(rows.deleted or ()), *rows.arrivals.tolist()], np.int64)
    gone = gone[gone < base.catalog.last.end]
    removed = [segment.live_rows_of(gone) if len(gone) else NO_ROWS for segment in base.segments]
    starts = np.cumsum([0, *map(len, base.segments)])
    numbered = np.concatenate([NO_ROWS, *map(np.add, removed, starts)])
    return Snapshot.of(base, snapshot.laid_out(base, stored, own, numbered), held)


def with_history(db: Transaction, now: Snapshot, as_of: int) -> Segment | None:
    """The items that have been relabelled since that round, as they were then. It is in memory."""
    base, source = now.manifest, history.items(db, now.catalog, as_of)
    maker = SegmentMaker(now.catalog, base.schema, base.classes, Memory())
    arrivals = changes.arrivals(db, source)
    former = maker.of_source(replace(db, as_of=as_of), source, now.catalog.commit.change, arrivals, TailRows())
    if former and base.keywords:
        [former] = _with_terms([former], base.schema, Memory(), True)
    return former


def functions(
    db: Transaction, records: Sequence[changes.VersionRecord], modality: str, held: Iterable[Functions], parts: Parts
) -> Functions:
    """Only those versions are read that are not among the `held`."""
    every = [pair for earlier in held for pair in earlier.pairs]
    maps, owns = {one.text("key"): one for one, _ in every}, {one.text("key"): one for _, one in every}
    stored = None
    for record in records:
        if record.key not in owns or record.feature_map_key not in maps:
            stored = stored or versions.Functions().refreshed(db)
            function = stored.get(db, modality, record.round)
            owns[record.key] = parts.save(Layers, {"key": as_array(record.key), **layers.of_function(function)})
            if (key := record.feature_map_key) not in maps:
                maps[key] = parts.save(Features, {"key": as_array(key), **layers.of_feature_map(function.feature_map)})
    return Functions([(maps[record.feature_map_key], owns[record.key]) for record in records])


def _fold(
    db: Transaction, stored: Catalog, base: Manifest | None, parts: Parts, keywords: bool, tail: TailRows
) -> Manifest:
    since, old = (base.catalog.commit.change, base.segments) if base else (changes.START, [])
    arriving = changes.arrivals(db, changes.written(db, since))
    gone = np.concatenate([changes.deleted(db, since), arriving[arriving < base.catalog.last.end]]) if base else NO_ROWS
    segments = [replace(part, removed_in_tail=rows) if len(rows := part.live_rows_of(gone)) else part for part in old]
    if base and sum(part.live for part in segments) + len(arriving) != entries.count(db):  # its tables were edited
        return _fold(db, stored, None, parts, keywords, TailRows())

    # Each reader would make its own copy of a segment that is in the folder, so those are merged only there.
    saved = sum(bool(part.keys.name) for part in segments) if isinstance(parts, Memory) else 0
    first = saved + merge_from(segments[saved:], len(arriving))
    if merged := old[first:]:
        arriving = changes.arrivals(db, changes.written(db, since := merged[0].since))
    maker = SegmentMaker(stored, changes.schema(db, stored), catalog.classes(db), parts)
    segments = [_with_removals_saved(part, parts) for part in segments[:first]]
    if base and not (
        base.catalog.altered_at == stored.altered_at and base.catalog.metadata.items() <= stored.metadata.items()
    ):
        segments = [maker.with_new_columns(db, part) for part in segments]
    segments += filter(None, [maker.of_source(db, changes.written(db, since), since, arriving, tail)])

    if base and base.catalog.last.round == stored.last.round:
        usual = base.functions
    else:
        held = base.functions.values() if base else ()
        records = {name: changes.versions(db, stored, name, None, None) for name in stored.modalities}
        usual = {name: functions(db, own, name, held, parts) for name, own in records.items()}
    return Manifest(
        stored, maker.schema, _with_terms(segments, maker.schema, parts, keywords), usual, maker.classes, keywords
    )


def _with_removals_saved(segment: Segment, parts: Parts) -> Segment:
    if not len(segment.removed_in_tail):
        return segment
    return replace(segment, removed=parts.save(Removed, {"rows": segment.removed_rows}), removed_in_tail=NO_ROWS)


def _with_terms(segments: list[Segment], schema: pa.Schema, parts: Parts, wanted: bool) -> list[Segment]:
    if not wanted:
        return [replace(part, terms=None) if part.terms else part for part in segments]
    from hashdb.index.keywords.postings import build_terms

    return [part if part.terms else replace(part, terms=build_terms(part, schema, parts)) for part in segments]
