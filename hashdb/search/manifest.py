"""A snapshot to and from the index folder. The manifest says which commit it is of, and names its parts."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.index.code_blocks import CodeBlocks
from hashdb.index.columns import Columns
from hashdb.index.cosine.sketched import Sketched
from hashdb.index.index import Index
from hashdb.index.layers import Layers
from hashdb.index.parts import MANIFEST, Folder, Memory, keywords_name
from hashdb.index.segment import Segment, Slot
from hashdb.schema import Encoder, Modality
from hashdb.search.snapshot import Snapshot, Versions
from hashdb.settings import Settings
from hashdb.storage import changes
from hashdb.storage.catalog import Catalog, Commit, RoundRecord


class Manifest:
    """Reading it, or its parts, raises `OSError` or `Damaged` if they are missing or not as they were written."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._file = folder, folder.manifest()
        self._fields = json.loads(self._file["json"].tobytes())
        self.catalog = _catalog(**self._fields["catalog"])
        self.parts = _parts(self._fields)

    def is_of(self, stamp: Hashable) -> bool:
        """Whether the store's file is just as it was when it was last seen to be at this commit."""
        return stamp is not None and repr(stamp) == self._fields["stamp"]

    def has_keywords(self) -> bool:
        """Whether anyone has searched this index by keywords."""
        return any(map(self._folder.has, _keyword_parts(self._fields)))

    def snapshot(self, held: Snapshot | None) -> Snapshot:
        """It shares with `held` the parts that are the same."""
        segments = {part.keys.name: part for part in held.index.segments} if held else {}
        layers = {own.arrays.name: own for own in held.versions.usual.values()} if held else {}
        opened = [self._segment(segments.get(names["keys"]), **names) for names in self._fields["segments"]]
        usual = {
            key: layers.get(name) or Layers(self._folder.open(name)) for key, name in self._fields["usual"].items()
        }
        records = {
            name: [changes.VersionRecord(*row) for row in rows] for name, rows in self._fields["versions"].items()
        }
        schema = pa.ipc.read_schema(pa.py_buffer(self._file["schema"]))
        return Snapshot(
            self.catalog, Index(opened, changes.in_local_zone(schema, self.catalog)), Versions(records, usual)
        )

    def _segment(
        self,
        held: Segment | None,
        since: int,
        keys: str,
        columns: str,
        codes: str,
        removed: str,
        labels: str,
        sketches: dict[str, str],
    ) -> Segment:
        gone = self._folder.open(removed).verified() if removed else None
        if held:
            return held if held.removed is gone else replace(held, removed=gone)
        contents = self._folder.open(keys)
        stream = Columns(self._folder.open_bytes(columns), contents)
        blocks, slot = CodeBlocks(self._folder.open(codes)), Slot(self._folder)
        if labels:
            files = {modality: self._folder.open(name) for modality, name in sketches.items()}
            slot.sketched = Sketched(self._folder.open(labels), files, contents["arrivals"], blocks)
        return Segment(since, contents, stream, blocks, gone, slot=slot)


def publish(folder: Folder, snapshot: Snapshot, stamp: Hashable) -> None:
    """Swaps the manifest, and then removes the parts that it no longer names."""
    fields = {
        "stamp": repr(stamp),
        "catalog": asdict(snapshot.catalog),
        "versions": snapshot.versions.records,
        "usual": {key: own.arrays.name for key, own in snapshot.versions.usual.items()},
        "segments": [_names(part) for part in snapshot.index.segments],
    }
    text, schema = json.dumps(fields, default=datetime.isoformat).encode(), snapshot.index.schema.serialize()
    outline = "".join(f"{field}\0" for field in _outline(snapshot)).encode()
    arrays = {"json": text, "schema": schema, "outline": outline}
    folder.publish({name: np.frombuffer(content, np.uint8) for name, content in arrays.items()})
    folder.keep_only(_parts(fields))


def _outline(snapshot: Snapshot) -> Iterator[str | int]:
    """What a reader without JSON needs, each list after its length. `extension/src/folder.c` reads it."""
    stored, settings, versions = snapshot.catalog, snapshot.catalog.settings, snapshot.versions
    yield from (stored.commit.token, stored.commit.change, stored.last.end, stored.last.round)
    yield from (settings.bits, settings.detail_bits, int(settings.keep_features), len(stored.modalities))
    for name in stored.modalities:
        pairs = versions.read(None, Memory(), {}, name, None, None)
        yield from (name, versions.records[name][-1].classes, len(pairs))
        yield from (layers.arrays.name for pair in pairs for layers in pair)
    yield len(snapshot.index.segments)
    for names in map(_names, snapshot.index.segments):
        yield from (names["keys"], names["codes"], names["removed"], names["labels"], len(names["sketches"]))
        yield from chain.from_iterable(names["sketches"].items())


def _names(part: Segment) -> dict[str, Any]:
    names = {"keys": part.keys.name, "columns": part.columns.name, "codes": part.codes.arrays.name}
    names["removed"] = part.removed.name if part.removed else ""
    names["labels"] = sketched.labels.name if (sketched := part.slot.sketched) else ""
    sketches = {modality: file.name for modality, file in sketched.sketches.items()} if sketched else {}
    return {"since": part.since, **names, "sketches": sketches}


def _parts(fields: dict[str, Any]) -> set[str]:
    named = (name for names in fields["segments"] for name in names.values() if isinstance(name, str) and name)
    sketches = (name for names in fields["segments"] for name in names["sketches"].values())
    return {MANIFEST, *fields["usual"].values(), *named, *sketches, *_keyword_parts(fields)}


def _keyword_parts(fields: dict[str, Any]) -> list[str]:
    return [keywords_name(names["keys"]) for names in fields["segments"]]


def _catalog(commit: Any, settings: Any, modalities: Any, last: Any, **plain: Any) -> Catalog:
    return Catalog(
        commit=Commit(*commit),
        settings=Settings(**settings),
        modalities={name: Modality(width, made and Encoder(*made)) for name, (width, made) in modalities.items()},
        last=RoundRecord(last[0], datetime.fromisoformat(last[1]), *last[2:]),
        **plain,
    )
