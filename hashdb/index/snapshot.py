"""One commit of a store as a search needs it: a manifest, and the tail of what has been written since.

The tail is one small array file, which each small write makes anew:

    manifest, token  text: the manifest that it goes with, and the commit that it is of
    state            JSON: what has changed in the catalog, and how many rows the tail has
    removed          int64: the manifest's rows that have gone, sorted, and numbered through its segments
    ranks            text: each modality's, for a search that names none, with a space between them
    keys, codes ...  array files: the parts of a segment, by their roles, unless the tail has no rows
"""

import json
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from hashdb.errors import Damaged
from hashdb.index.array_file import ArrayFile, as_array
from hashdb.index.folder import Folder, Stamp
from hashdb.index.index import Index
from hashdb.index.manifest import Manifest, from_roles, roles
from hashdb.index.segment import Rows, Segment
from hashdb.schema import Catalog, Commit, Counts
from hashdb.settings import MANY_LACK, CodeRank, Rank


class Snapshot:
    """It never changes. Searches in other threads go on using it while its successor is made."""

    def __init__(self, manifest: Manifest, tail: memoryview, arrays: dict[str, Any], held: "Snapshot | None") -> None:
        """`arrays` are the tail's. It shares with `held` what is the same."""
        self.manifest, self.tail = manifest, tail
        token, self._removed, ranks = (bytes(arrays.pop(name)) for name in ("token", "removed", "ranks"))
        change, rows, counts, last, fields = json.loads(bytes(arrays.pop("state")))
        base, commit = manifest.catalog, Commit(change, token.decode())
        self.catalog = replace(base, commit=commit, counts=Counts(*counts), last=base.last._replace(**last), **fields)
        #: By modality, the rank of a search that names none.
        self.ranks: dict[str, Any] = dict(zip(base.modalities, ranks.decode().split(), strict=True))
        same = held and held.manifest is manifest and held._removed == self._removed
        self._segments: list[Segment] = held._segments if held and same else _without(manifest, self._removed)
        own = [from_roles(base.commit.change, rows, arrays, operator.call, base)] if rows else []
        self.index = Index(self._segments + own, manifest.schema)

    @classmethod
    def of(cls, manifest: Manifest, tail: memoryview, held: "Snapshot | None") -> "Snapshot":
        arrays = ArrayFile(tail).unpacked()
        del arrays["manifest"]
        return cls(manifest, tail, arrays, held)

    @classmethod
    def read(cls, folder: Folder, held: "Snapshot | None") -> "tuple[Stamp, Snapshot]":
        """With the stamp that the folder was last known to be of. Raises `OSError` or `Damaged` if there is none."""
        stamp, tail = folder.read_tail()
        arrays = ArrayFile(tail).unpacked()
        name = str(arrays.pop("manifest"), "ascii")
        if held and held.manifest.name == name and held.catalog.commit.token == str(arrays["token"], "ascii"):
            return stamp, held
        manifest = held.manifest if held and held.manifest.name == name else Manifest.read(folder)
        if manifest.name != name:
            raise Damaged("its tail is another manifest's")
        return stamp, cls(manifest, tail, arrays, held)


def fits_tail(base: Catalog, now: Catalog) -> bool:
    """Whether a tail can say all that differs between the two."""
    last, fields = _changeable(base)
    return replace(now, commit=base.commit, counts=base.counts, last=now.last._replace(**last), **fields) == base


def ranks_of(stored: Catalog, segments: Sequence[Segment], rank: Rank) -> dict[str, Rank]:
    """Only the codes can find the items that lack a modality."""
    most = (1 - MANY_LACK) * sum(part.live for part in segments)
    by_vectors = rank not in get_args(CodeRank) and len(stored.modalities) > 1
    lacked = (by_vectors and 0 < most >= sum(part.having(name) for part in segments) for name in stored.modalities)
    return {name: "hamming" if many else rank for name, many in zip(stored.modalities, lacked, strict=True)}


def laid_out(manifest: Manifest, now: Catalog, own: Segment | None, removed: Rows) -> memoryview:
    segments = _without(manifest, removed.tobytes()) if len(now.modalities) > 1 else []
    ranks = ranks_of(now, [*segments, *filter(None, [own])], now.rank)
    texts = {"manifest": manifest.name, "token": now.commit.token, "ranks": " ".join(ranks.values())}
    texts["state"] = json.dumps([now.commit.change, own.rows if own else 0, now.counts, *_changeable(now)])
    arrays = {name: as_array(text) for name, text in texts.items()}
    files = {role: as_array(file.buffer) for role, file in (roles(own, now) if own else {}).items()}
    return ArrayFile.in_memory([*arrays.items(), ("removed", removed), *files.items()]).buffer


def _changeable(stored: Catalog) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of its last round, and its own."""
    last = {"rows": stored.last.rows, "codes_checksum": stored.last.codes_checksum}
    return last, {"waiting": stored.waiting, "relabelled_in": stored.relabelled_in}


def _without(manifest: Manifest, removed: bytes) -> list[Segment]:
    rows, start, segments = np.frombuffer(removed, np.int64), 0, []
    for segment in manifest.segments:
        own = rows[(rows >= start) & (rows < start + segment.rows)] - start
        segments.append(replace(segment, removed_in_tail=own) if len(own) else segment)
        start += segment.rows
    return segments
