"""The one function that builds the index, and the two ways in which it does: a new tail, or a fold into segments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from hashdb.bits import Codes
from hashdb.index import layers, snapshot
from hashdb.index.array_file import as_array
from hashdb.index.cosine.class_codes import ClassCodes, ClassSums, class_bits
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.folder import MANIFEST, Memory, Parts, new_name
from hashdb.index.index import merge_from
from hashdb.index.layers import Features, Functions, Layers
from hashdb.index.manifest import Manifest
from hashdb.index.segment import NO_ROWS, Removed, Rows, Segment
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
    base = _fold(db, stored, base, parts, keywords)
    rows.folded()
    nothing = _sums(stored, base.classes, ())
    tail = snapshot.laid_out(base, stored, None, NO_ROWS, base.sums and nothing, _Guides(base, nothing).blended)
    return Snapshot.of(base, tail, None)


def with_tail(stored: Catalog, old: Snapshot | Manifest, rows: TailRows) -> Snapshot | None:
    """The first half of `build`, which needs no file once the rows are known. None if it is time for a fold."""
    held, base = (old, old.manifest) if isinstance(old, Snapshot) else (None, old)
    if not (rows.is_small(stored) and snapshot.fits_tail(base.catalog, stored)):
        return None
    own = SegmentMaker(stored, base.schema, base.classes, Memory()).of_tail(rows, base.catalog.commit.change)
    gone = np.array([*(rows.deleted or ()), *rows.arrivals.tolist()], np.int64)
    gone = gone[gone < base.catalog.last.end]
    removed = [segment.live_rows_of(gone) if len(gone) else NO_ROWS for segment in base.segments]
    sums, blended = None, []
    if base.sums:
        leaving = [(segment, some, -1) for segment, some in zip(base.segments, removed, strict=True) if len(some)]
        sums = _sums(stored, base.classes, leaving + ([(own, np.arange(own.rows), 1)] if own else []))
        guides = _Guides(base, sums)
        if not all(map(guides.hold_for, base.segments)):
            return None
        own = rows.segment = own and guides.guessed(own, Memory())
        blended = guides.blended
    starts = np.cumsum([0, *map(len, base.segments)])
    numbered = np.concatenate([NO_ROWS, *map(np.add, removed, starts)])
    return Snapshot.of(base, snapshot.laid_out(base, stored, own, numbered, sums, blended), held)


def with_history(db: Transaction, now: Snapshot, as_of: int) -> Segment | None:
    """The items that have been relabelled since that round, as they were then. It is in memory."""
    base, source = now.manifest, history.items(db, now.catalog, as_of)
    maker = SegmentMaker(now.catalog, base.schema, base.classes, Memory())
    former = maker.of_source(replace(db, as_of=as_of), source, now.catalog.commit.change, changes.arrivals(db, source))
    if former and base.keywords:
        [former] = _with_terms([former], base.schema, Memory(), True)
    return _Guides(base, now.sums[1]).guessed(former, Memory()) if former and base.sums else former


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


def _fold(db: Transaction, stored: Catalog, base: Manifest | None, parts: Parts, keywords: bool) -> Manifest:
    since, old = (base.catalog.commit.change, base.segments) if base else (changes.START, [])
    arriving = changes.arrivals(db, changes.written(db, since))
    gone = np.concatenate([changes.deleted(db, since), arriving[arriving < base.catalog.last.end]]) if base else NO_ROWS
    segments = [replace(part, removed_in_tail=rows) if len(rows := part.live_rows_of(gone)) else part for part in old]
    if base and sum(part.live for part in segments) + len(arriving) != entries.count(db):  # its tables were edited
        return _fold(db, stored, None, parts, keywords)

    # Each reader would make its own copy of a segment that is in the folder, so those are merged only there.
    saved = sum(bool(part.keys.name) for part in segments) if isinstance(parts, Memory) else 0
    first = saved + merge_from(segments[saved:], len(arriving))
    if merged := old[first:]:
        arriving = changes.arrivals(db, changes.written(db, since := merged[0].since))
    classes = catalog.classes(db) if stored.settings.keep_features else []
    schema = changes.schema(db, stored)
    new = SegmentMaker(stored, schema, classes, parts).of_source(db, changes.written(db, since), since, arriving)

    sums = None
    if stored.settings.keep_features:
        moving = [(part, part.removed_in_tail, -1) for part in segments[:first]]
        moving += [(part, np.flatnonzero(part.is_allowed()), -1) for part in merged]
        total = _sums(stored, classes, moving + ([(new, np.arange(new.rows), 1)] if new else [])).codes
        total = total.plus(base.sums.codes) if base and base.sums else total
        sums = parts.save(ClassSums, ClassSums.laid_out(np.arange(len(classes)), total, len(classes)))
    segments = [_with_removals_saved(part, parts) for part in segments[:first]] + ([new] if new else [])
    segments = _with_terms(segments, schema, parts, keywords)

    if base and base.catalog.last.round == stored.last.round:
        usual, known = base.functions, base.known_classes
    else:
        records = {name: changes.versions(db, name, None, None) for name in stored.modalities}
        held = base.functions.values() if base else ()
        usual = {name: functions(db, own, name, held, parts) for name, own in records.items()}
        known = {name: own[-1].classes for name, own in records.items()}
    made = Manifest(stored, schema, segments, usual, known, classes, sums, keywords)
    guides = _Guides(made, _sums(stored, classes, ()))
    return replace(made, segments=[guides.guessed(part, parts) for part in segments]) if sums else made


def _with_removals_saved(segment: Segment, parts: Parts) -> Segment:
    if not len(segment.removed_in_tail):
        return segment
    return replace(segment, removed=parts.save(Removed, {"rows": segment.removed_rows}), removed_in_tail=NO_ROWS)


def _with_terms(segments: list[Segment], schema: pa.Schema, parts: Parts, wanted: bool) -> list[Segment]:
    if not wanted:
        return [replace(part, terms=None) if part.terms else part for part in segments]
    from hashdb.index.keywords.postings import build_terms

    return [part if part.terms else replace(part, terms=build_terms(part, schema, parts)) for part in segments]


def _sums(stored: Catalog, classes: list[str], moving: Iterable[tuple[Segment, Rows, int]]) -> ClassSums:
    """Of some rows of each segment, with a sign."""

    def read() -> Iterator[tuple[Codes, Labels, int]]:
        for segment, rows, sign in moving:
            if segment.labels and len(rows):
                yield segment.codes.of_rows(rows), segment.labels.table.take(rows), sign

    return ClassSums.of_changes(read(), len(classes), class_bits(stored.settings.bits, stored.settings.detail_bits))


class _Guides:
    """What the classes of unlabelled rows are guessed by, for the blend.

    It is the majority code of each class that a modality's newest function knows, among the live rows. That follows
    from the commit alone, so an index that is made again has the same guesses.
    """

    def __init__(self, base: Manifest, tail: ClassSums) -> None:
        self._base, self._tail = base, tail
        counts = base.sums.counts + tail.counts if base.sums else NO_ROWS
        #: The modalities that have anything to guess by.
        self.blended = [name for name, known in base.known_classes.items() if counts[:known].any()]

    @cached_property
    def _guides(self) -> dict[str, ClassCodes]:
        assert self._base.sums
        every = self._base.sums.codes.plus(self._tail.codes)
        return {name: every.first(known) for name, known in self._base.known_classes.items()}

    def _keys(self, segment: Segment) -> dict[str, str]:
        """By modality, the guide that its sets should name."""
        if segment.labels and segment.labels.complete:
            return dict.fromkeys(segment.sketches, "")
        return {name: self._guides[name].key for name in segment.sketches if name in self.blended}

    def hold_for(self, segment: Segment) -> bool:
        return self._keys(segment) == {name: sets.text("guide") for name, sets in segment.sets.items()}

    def guessed(self, segment: Segment, parts: Parts) -> Segment:
        if segment.labels is None or self.hold_for(segment):
            return segment
        sets = {}
        for name, key in self._keys(segment).items():
            sketches = segment.sketches[name]
            rows = segment.keys["arrivals"].searchsorted(sketches["row_arrivals"])
            labels = segment.labels.table.take(rows)
            if key:
                labels = self._guides[name].completed(segment.codes.of_rows(rows), labels)
            sets[name] = parts.save(LabelSets, build_label_sets(sketches, labels, key))
        return replace(segment, sets=sets)
