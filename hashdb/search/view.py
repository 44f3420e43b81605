"""A snapshot, with what searches have worked out from it: filters' masks, class models, and its earlier rounds."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import duckdb

from hashdb.errors import InputError, Option, missing_extra
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.folder import Memory
from hashdb.index.index import Index
from hashdb.index.layers import Functions
from hashdb.index.snapshot import Snapshot, ranks_of
from hashdb.settings import Rank
from hashdb.storage import catalog, changes, expressions, filters, history
from hashdb.storage.expressions import Definitions, Depends, Expression
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Connection, Transaction
from hashdb.write import snapshots

#: How many filters' answers are remembered. Each costs two bits an item.
REMEMBERED = 16


class View:
    """It lasts for as long as the database's macros are known not to change."""

    def __init__(self, snapshot: Snapshot, watched: bool, rank: Rank | None, before: "View | None" = None) -> None:
        """A file is `watched` for changes. An application's connection is not, and has settings of its own."""
        self.snapshot, self.catalog, self.index = snapshot, snapshot.catalog, snapshot.index
        self._watched, self._rank = watched, rank
        #: In an earlier round's view, SQL for the items as they were.
        self._source: str | None = None
        #: The hash functions that were read, each with the key of the modality's newest at that time.
        self._read: dict[tuple[str, int | None, int | None], tuple[str, Functions]] = before._read if before else {}
        #: By modality, that of a search that names none.
        self.ranks = ranks_of(self.catalog, snapshot.index.segments, rank) if rank else snapshot.ranks
        self._definitions: Definitions | None = None
        self.remembered: dict[Filter, Index] = {}
        #: By round, and then by modality.
        self.models: dict[int | None, dict[str, ClassModel]] = {}
        #: By column, a number for each row's value.
        self.groups: dict[str, Any] = {}
        #: The last round asked for that has its own view.
        self.earlier: dict[int, View] = {}
        #: Once there has been a search by keywords.
        self.bm25: Any = None

    def as_of(self, number: int, db: Transaction) -> "View":
        """For a round after which some item was relabelled. It has one more segment, of those items as they were."""
        then = View(self.snapshot, self._watched, self._rank, self)
        former = snapshots.with_history(db, self.snapshot, number)
        then.index = Index([*self.index.segments, *filter(None, [former])], self.index.schema)
        then._source = history.with_current(db, self.catalog, number)
        self.earlier = {number: then}
        return then

    def functions(
        self, modality: str, last_k: int | None, as_of: int | None, db: Transaction | None = None
    ) -> Functions | None:
        """Those that `last_k` and `as_of` choose. The index has only the default ones, so others need `db` at first."""
        usual = self.snapshot.manifest.functions[modality]
        if as_of is None and (last_k or 0) <= len(usual.pairs):
            return usual if last_k in (None, len(usual.pairs)) else Functions(usual.pairs[-(last_k or 0) :])
        newest, key, read = usual.pairs[-1][1].text("key"), (modality, last_k, as_of), self._read
        if key in read and read[key][0] == newest:
            return read[key][1]
        if db is None:
            return None
        if not (records := changes.versions(db, self.catalog, modality, last_k, as_of)):
            raise InputError(f"The modality {modality!r} had not yet appeared in round {as_of}.")
        found = snapshots.functions(db, records, modality, [usual, *(own for _, own in read.values())], Memory())
        self._read = dict([*read.items(), (key, (newest, found))][-REMEMBERED:])
        return found

    def require_text(self) -> None:
        """For a search by keywords, before their index is built."""
        try:
            from hashdb.index.keywords import bm25, texts  # noqa: F401 - the first needs the extra
        except ModuleNotFoundError as error:
            raise missing_extra("keywords", "A search by keywords", error) from error
        if not texts.text_fields(self.index.schema):
            raise InputError(Option("keywords"), " are looked for in text metadata, and this store has none.")

    def class_models(self, as_of: int | None = None, db: Transaction | None = None) -> dict[str, ClassModel]:
        """With `as_of`, the first call needs `db`."""
        if as_of not in self.models:
            index, manifest = self.index, self.snapshot.manifest
            if as_of and db:
                index, then = self.filtered(Filter(None, None, as_of), db), catalog.calibrations(db, as_of)
                manifest = replace(manifest, catalog=replace(self.catalog, calibrations=then))
            names = self.catalog.modalities
            self.models[as_of] = {name: ClassModel(index.sketches(name), manifest.calibration(name)) for name in names}
        return self.models[as_of]

    def filtered_without_file(self, wanted: Filter) -> Index | None:
        """None unless the filter is remembered, or is known to read only columns that the index has."""
        if (index := self.remembered.get(wanted)) is not None or not self._watched:
            return index
        from hashdb.search import simple_filters

        if (keep := simple_filters.passing(self.index, self.snapshot.manifest.classes, wanted)) is not None:
            return self._remember(wanted, self.index.restricted(keep))
        with _scratch(os.getpid()).cursor() as scratch:
            if self._depends(scratch, expression := _parsed(scratch, wanted)) != Depends.ON_THE_ROW:
                return None
            read = {*expression.names, "labels" * bool(wanted.labels), "round" * bool(wanted.as_of)}
            columns = self.index.table([name for name in self.index.schema.names if name.lower() in read] or ["round"])
            keep = filters.passing_rows(scratch, columns, wanted)
        return None if keep is None else self._remember(wanted, self.index.restricted(keep))

    def filtered(self, wanted: Filter, db: Transaction) -> Index:
        if (index := self.remembered.get(wanted)) is not None:
            return index
        with _scratch(os.getpid()).cursor() as scratch:
            if (expression := _parsed(scratch, wanted)).calls and self._watched and self._definitions is None:
                self._definitions = expressions.definitions(db)
            lasts = self._depends(scratch, expression) < Depends.ON_MORE
        index = self.index.restricted(filters.passing(db, self.catalog, wanted, self._source)[self.index.arrivals()])
        return self._remember(wanted, index) if lasts else index

    def _remember(self, wanted: Filter, index: Index) -> Index:
        # A new dict each time, so that other threads need no lock.
        self.remembered = dict([*self.remembered.items(), (wanted, index)][-REMEMBERED:])
        return index

    def _depends(self, parser: Connection, expression: Expression) -> Depends:
        if expression.calls and self._definitions is None:
            return Depends.ON_MORE
        return expressions.depends(parser, expression, self.index.schema.names, self._definitions or {})


def _parsed(parser: Connection, wanted: Filter) -> Expression:
    nothing = Expression(True, frozenset(), frozenset())
    return nothing if wanted.where is None else expressions.parsed(parser, wanted.where)


@cache
def _scratch(process: int) -> Connection:
    """An empty database for each process. On one thread it keeps the rows' order."""
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


os.register_at_fork(before=_scratch.cache_clear)  # closing it in a child, which lacks its I/O threads, would crash
