"""The index as each filter sees it."""

import os
from functools import cache

import duckdb

from hashdb.index.index import Index
from hashdb.search.snapshot import NeedsFile, Snapshot, with_history
from hashdb.storage import expressions, filters, history
from hashdb.storage.expressions import Definitions, Depends, Expression
from hashdb.storage.filters import Filter
from hashdb.storage.transaction import Connection, Transaction

#: How many filters' answers are remembered. Each costs two bits an item.
REMEMBERED = 16


class Filters:
    """For one snapshot, and for as long as the database's macros are known not to change."""

    def __init__(self, snapshot: Snapshot, watched: bool, source: str | None = None) -> None:
        """A file is `watched` for changes. An application's connection is not, and has settings of its own."""
        self.snapshot, self._watched, self._source = snapshot, watched, source
        self._definitions: Definitions | None = None
        self.remembered: dict[Filter, Index] = {}
        self._earlier: dict[int, Filters] = {}

    def as_of(self, number: int, db: Transaction | None) -> "Filters":
        """For a round after which some item was relabelled."""
        if (then := self._earlier.get(number)) is None:
            if db is None:
                raise NeedsFile
            both = history.with_current(db, self.snapshot.catalog, number)
            then = Filters(with_history(db, self.snapshot, number), self._watched, both)
            self._earlier = {number: then}
        return then

    def index(self, wanted: Filter, db: Transaction | None) -> Index:
        if (index := self.remembered.get(wanted)) is not None:
            return index
        whole, keep = self.snapshot.index, None
        with _scratch(os.getpid()).cursor() as scratch:
            expression = Expression(True, frozenset(), frozenset())
            if wanted.where is not None:
                expression = expressions.parsed(scratch, wanted.where)
            depends = self._depends(scratch, expression, db)
            if depends == Depends.ON_THE_ROW and self._watched:
                read = {*expression.names, "labels" * bool(wanted.labels), "round" * bool(wanted.as_of)}
                columns = whole.table([name for name in whole.schema.names if name.lower() in read] or ["round"])
                keep = filters.passing_rows(scratch, columns, wanted)
        if keep is None:
            if db is None:
                raise NeedsFile
            keep = filters.passing(db, self.snapshot.catalog, wanted, self._source)[whole.arrivals()]
        index = whole.restricted(keep)
        if depends < Depends.ON_MORE:
            # A new dict each time, so that other threads need no lock.
            self.remembered = dict([*self.remembered.items(), (wanted, index)][-REMEMBERED:])
        return index

    def _depends(self, parser: Connection, expression: Expression, db: Transaction | None) -> Depends:
        if expression.calls and not self._watched:
            return Depends.ON_MORE
        if expression.calls and self._definitions is None:
            if db is None:
                raise NeedsFile
            self._definitions = expressions.definitions(db)
        return expressions.depends(parser, expression, self.snapshot.index.schema.names, self._definitions or {})


@cache
def _scratch(process: int) -> Connection:
    """An empty database for each process. On one thread it keeps the rows' order."""
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


os.register_at_fork(before=_scratch.cache_clear)  # closing it in a child, which lacks its I/O threads, would crash
