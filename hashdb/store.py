"""The public `Store`. It checks arguments and calls the parts, each imported only when it is used."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import duckdb
import pyarrow as pa

from hashdb.admin import info, user_sql
from hashdb.checks import check_where, given_only, keyed_by_name, one_of, several, whole_number
from hashdb.errors import InputError, Option, StoreError
from hashdb.interrupts import landing, warn
from hashdb.io.hints import ColumnOptions, TextFormat
from hashdb.report import Report
from hashdb.search.query_vectors import own_encoders
from hashdb.search.request import Request
from hashdb.search.searcher import Searcher
from hashdb.settings import (
    DEFAULT_CLASSES,
    DEFAULT_ENCODING,
    DEFAULT_ITEMS,
    DEFAULT_K,
    DEFAULT_RADIUS,
    DEFAULT_TIMEOUT,
    DecimalMark,
    Missing,
    OnConflict,
    Rank,
    Train,
    TrainOrWait,
)
from hashdb.storage import features
from hashdb.storage.backends import Borrowed, File
from hashdb.storage.database import Access, Database
from hashdb.storage.filters import Filter, Parameters
from hashdb.write import delete
from hashdb.write.indexer import Indexer

if TYPE_CHECKING:
    from hashdb.labels import Questions
    from hashdb.notebook import View
    from hashdb.write.add import Adder
    from hashdb.write.pipeline import Writer
    from hashdb.write.state import StoreState

Id = int | str
#: For the `?` or `$name` in SQL.
Values = Sequence[Any] | Mapping[str, Any] | None


def connect(
    database: str | os.PathLike[str] | duckdb.DuckDBPyConnection,
    *,
    collection: str | None = None,
    read_only: bool = False,
    hold: bool = False,
    threads: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    encoder: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Store":
    """Opens the store in a DuckDB file, or in an open DuckDB connection. The first `ingest` creates it.

    A file can hold several stores, each a `collection` in the DuckDB schema of that name. The default is `main`, or
    an open connection's current schema. With `hold`, the file stays open between calls, which makes small writes
    fast, until another hashdb process asks for it or it has been idle for a second.

    `settings` are `method`, `bits`, `detail_bits`, `seed`, `keep_features` and the method's own, such as `alpha`. The
    first round fixes them, and a later value that differs is an error. `rank` is that of a search that names none, and
    the next write pins it. `timeout` is how many seconds a call waits for
    another process. `threads` defaults to every core. `encoder` maps modalities to the functions or model objects that
    make their vectors, which a store cannot keep as it keeps a model's name.
    """
    threads = None if threads is None else whole_number("threads", threads, 1)
    if not isinstance(timeout, Real) or not timeout >= 0:
        raise InputError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    if collection is not None and not (isinstance(collection, str) and _is_schema_name(collection)):
        raise InputError(
            Option("collection"), f" must be a name that DuckDB can give a new schema, not {collection!r}."
        )
    access = Access(read_only, threads, timeout, bool(hold))
    opened: Database
    if isinstance(database, duckdb.DuckDBPyConnection):
        opened = Borrowed(database, collection, access)
    elif database == ":memory:":
        opened = Borrowed(duckdb.connect(), collection, access)
    elif isinstance(database, str | os.PathLike):
        opened = File(database, collection, access)
        opened.check_not_emptied(read_only)
    else:
        raise InputError(f"connect takes a path or a DuckDB connection, not a {type(database).__name__}.")
    return Store(opened, given_only(settings), own_encoders(encoder))


def _is_schema_name(name: str) -> bool:
    return name.isprintable() and name.strip().lower() not in ("", "information_schema", "pg_catalog")


def _filter(where: str | None, parameters: Values) -> Filter | None:
    check_where(where, parameters)
    return None if where is None else Filter(where, parameters=Parameters.of(parameters))


class Store:
    """Made by `connect`. It is safe to share between threads."""

    def __init__(self, database: Database, asked: Mapping[str, object], encoders: dict[str, Any]) -> None:
        """Refuses a newer format, and other settings than the store's."""
        self._asked, indexer = dict(asked), Indexer(database)
        self._open: tuple[Indexer, Searcher] | None = indexer, Searcher(database, indexer, encoders)
        current = (found := indexer.mapped()) and found.stamp == database.stamp()
        settings = found.snapshot.catalog.settings if found and current else database.stored_settings()
        if asked:
            from hashdb.hashing.methods import resolve_settings

            rank = resolve_settings(asked, settings).rank
            self.searcher.rank = rank if rank and "rank" in asked else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _repr_html_(self) -> str | None:
        """A notebook's summary. None, for the usual text, if the store is closed or cannot be read."""
        from hashdb.notebook import summary

        with suppress(StoreError):
            return summary(self.info()).html
        return None

    def close(self) -> None:
        """Lets go of the index and of a held file. A connection that was passed to `connect` stays open."""
        opened, self._open = self._open, None
        for part in ("writer", "_adder", "_questions"):
            vars(self).pop(part, None)
        if opened:
            opened[0].database.release()

    def ingest(
        self,
        chunk: Any = None,
        *,
        sql: str | None = None,
        with_: Any = None,
        dry_run: bool = False,
        train: Train = "always",
        on_conflict: OnConflict = "error",
        id_column: str | None = None,
        label_column: str | None = None,
        multi_hot: bool = False,
        modality: Mapping[str, str] | None = None,
        metadata: str | Sequence[str] = (),
        encoder: Mapping[str, Any] | None = None,
        query_prefix: Mapping[str, str] | None = None,
        document_prefix: Mapping[str, str] | None = None,
        skip_unreadable: bool = False,
        encoding: str = DEFAULT_ENCODING,
        decimal: DecimalMark | None = None,
    ) -> Report:
        """Adds one round, whole or not at all.

        `chunk` is a file, a folder of pictures, an Arrow table or reader, a pandas or Polars frame, a DuckDB relation
        or a dict of columns. Or give `sql`, a SELECT over the store's own database. `modality` maps names to columns,
        and `encoder` maps them to models: a name, a folder, a function or an object. For ready-made vectors, it names
        the model that made them. The two prefixes, also by modality, go before each query and each stored text.
        `with_` is another chunk, or a list of them, whose columns are added row by row. A `dry_run` reads and checks
        the chunk, and writes nothing. `encoding` is that of a text file, such as "cp1252", and `decimal` the mark
        before its numbers' fractions.
        """
        from hashdb.write import sources
        from hashdb.write.append import IngestOptions, prepare
        from hashdb.write.encoders import EncoderOptions

        if (chunk is None) == (sql is None):
            raise InputError("Give either a chunk or sql, and not both.")
        one_of("train", train, Train)
        one_of("on_conflict", on_conflict, OnConflict)
        columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
        encoders = EncoderOptions.of(encoder, query_prefix, document_prefix, self.searcher.encoders)
        text = TextFormat(encoding, decimal)
        options = IngestOptions(train, on_conflict, columns, encoders, skip_unreadable, text, dry_run)
        given = sources.of(chunk, sql, with_)
        if dry_run:
            return self.writer.dry_run(partial(prepare, given, options))
        report = self.writer.write(partial(prepare, given, options), train)
        self.searcher.encoders.update(encoders.own)
        return report

    def add(
        self,
        rows: Any,
        *,
        on_conflict: OnConflict = "error",
        id_column: str | None = None,
        label_column: str | None = None,
        multi_hot: bool = False,
        modality: Mapping[str, str] | None = None,
        metadata: str | Sequence[str] = (),
        encoder: Mapping[str, Any] | None = None,
        query_prefix: Mapping[str, str] | None = None,
        document_prefix: Mapping[str, str] | None = None,
        skip_unreadable: bool = False,
        encoding: str = DEFAULT_ENCODING,
        decimal: DecimalMark | None = None,
    ) -> Report:
        """Stores a few rows without training. They are durable and searchable on return, and wait for `train`.

        `rows` is one row as a dict, a list of such, or any chunk that `ingest` takes. The report has their `ids`.
        """
        from hashdb.write.append import IngestOptions
        from hashdb.write.encoders import EncoderOptions

        one_of("on_conflict", on_conflict, OnConflict)
        columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
        encoders = EncoderOptions.of(encoder, query_prefix, document_prefix, self.searcher.encoders)
        options = IngestOptions("later", on_conflict, columns, encoders, skip_unreadable, TextFormat(encoding, decimal))
        report = self._adder.add(rows, options)
        self.searcher.encoders.update(encoders.own)
        return report

    def train(self) -> Report:
        """Learns from the added rows that wait, and forgets the items that have left. No stored code changes."""
        from hashdb.write.train import prepare

        return self.writer.write(prepare, "always")

    def search(
        self,
        modality: str | None = None,
        vectors: Any = None,
        k: int = DEFAULT_K,
        *,
        id: Id | Iterable[Id] | None = None,
        like: Id | Iterable[Id] | None = None,
        unlike: Id | Iterable[Id] | None = None,
        keywords: str | Sequence[str] | None = None,
        offset: int = 0,
        group_by: str | None = None,
        group_size: int = 1,
        last_k: int | None = None,
        where: str | None = None,
        parameters: Values = None,
        label: Any = None,
        radius: float | None = None,
        as_of: int | None = None,
        rank: Rank | None = None,
        effort: float = 1.0,
        exact: bool = False,
        label_weight: float | None = None,
        rerank: int | None = None,
        columns: str | Sequence[str] = (),
        explain: bool = False,
    ) -> pa.Table:
        """The k nearest items to each query: `query`, `id` and `distance`, by distance and then by arrival.

        `vectors` is (d,), (n, d) or a `Path`; or, where the modality has an encoder, words, a picture, or a list of
        either. Or give `id` for more like a stored item, or each of several. `like` and `unlike` are ids of examples,
        which make one query, alone or with each that is given. `where`, `label` (one or any of several), `radius` and
        `as_of` apply before the top k, and `offset` passes over that many hits. With `group_by`, k and `offset` count
        that column's values, each with up to `group_size` hits. `columns` adds `labels`, `round` or metadata, "*" adds
        them all, and a modality's name adds its vectors.

        `rank` is "hamming" or "soft" for the learned codes, "cosine" for 1 - cosine of the vectors as given, "blend"
        for that plus `label_weight` times how unlikely the item's class is for the query, "l2" for Euclidean distance,
        or "dot" for minus the inner product. The last four may miss a neighbour: more `effort` misses fewer, and
        `exact` none. The default is the store's own, which `info` shows.

        `keywords` ranks the text in the metadata by BM25: alone, or fused with the ranking of a query or an id. It is
        a string, or a list with one for each query.

        With `explain`, the search is made, and what comes back is a dict: its `plan`, and what it read.
        """
        request = Request(
            modality=modality,
            vectors=vectors,
            id=id,
            like=like,
            unlike=unlike,
            keywords=keywords,
            group_by=group_by,
            group_size=group_size,
            k=k,
            offset=offset,
            columns=columns,
            where=where,
            parameters=parameters,
            label=label,
            radius=radius,
            as_of=as_of,
            rank=rank,
            last_k=last_k,
            rerank=rerank,
            effort=effort,
            exact=exact,
            label_weight=label_weight,
        )
        return self.searcher.explain(request) if explain else self.searcher.search(request)

    def get(
        self, ids: Id | Iterable[Id], *, columns: str | Sequence[str] = "*", missing: Missing = "error"
    ) -> pa.Table:
        """These items, in the order asked: `id`, and `columns` as in `search`."""
        one_of("missing", missing, Missing)
        return self.searcher.get(several(ids), [] if columns is None else several(columns), missing)

    def classify(self, modality: str, vectors: Any, k: int = DEFAULT_CLASSES) -> pa.Table:
        """The k likeliest labels of each query, the likeliest first: `query`, `label`, `probability` and `novelty`.

        `vectors` is as in `search`. `novelty` is the share of the labelled items that fit in better than the query
        does, so a query near 1 may belong to no known class.
        """
        return self._questions.classify(modality, vectors, k)

    def duplicates(self, modality: str, radius: float = DEFAULT_RADIUS) -> pa.Table:
        """Pairs of items whose 1 - cosine is at most `radius`, the nearest first: `id`, `other` and `distance`.

        Each pair comes once, with the item that arrived first as `id`. In a large store about 1 in 200 may be missed.
        """
        return self._questions.duplicates(modality, radius)

    def audit(self, modality: str, k: int = DEFAULT_ITEMS) -> pa.Table:
        """Up to k labels that look wrong, the worst first: `id`, `label`, `suggested` and its `probability`.

        Each item is judged by the other items' labels alone.
        """
        return self._questions.audit(modality, k)

    def suggest(self, modality: str, k: int = DEFAULT_ITEMS) -> pa.Table:
        """The k unlabelled items most worth labelling: `id`, the `suggested` label and its `probability`.

        Until the store has two classes, they are typical items of all kinds, and those two columns are null.
        """
        return self._questions.suggest(modality, k)

    def sql(self, query: str, parameters: Values = None) -> pa.Table:
        """Runs SQL on the store's database, and returns the last statement's rows."""
        rows, altered = user_sql.run(self._database, query, parameters, self.searcher.encoders)
        if altered and user_sql.broke_views(self._database):
            self.upgrade()
        return rows

    def info(self) -> dict[str, Any]:
        """Counts, modalities, settings, the index's state, and the scan kernel in use."""
        return info.info(self._database, self._indexer, self.searcher.rank)

    def rounds(self) -> pa.Table:
        """The view `hashdb_rounds`, in order."""
        return info.rounds(self._database)

    def verify(self) -> None:
        """Raises `StoreError`, naming the round, unless the checksums hold, and the tables and the index agree."""
        info.check(self._database, self._indexer)

    def thumbnails(self, ids: Id | Iterable[Id]) -> list[bytes | None]:
        """A small JPEG for each id, or None where no picture was ingested under it."""
        with self._database.reading() as (db, stored):
            return features.first_thumbnails(db, stored, several(ids))

    def show(self, hits: pa.Table) -> "View":
        """For a notebook: a table with an `id` column as a grid of thumbnails, or else as a table."""
        from hashdb import notebook

        if not (isinstance(hits, pa.Table) and "id" in hits.column_names):
            raise InputError("show takes a table with an id column, as search and get return.")
        return notebook.items(hits, self.thumbnails(hits["id"][: notebook.MOST_ROWS]))

    def delete(
        self,
        ids: Id | Iterable[Id] | None = None,
        *,
        where: str | None = None,
        parameters: Values = None,
        missing: Missing = "error",
    ) -> int:
        """Deletes these items, or those that meet `where`, and says how many. If an id is unknown, none is deleted."""
        one_of("missing", missing, Missing)
        which = _filter(where, parameters)
        if (ids is None) == (which is None):
            raise InputError("Give either ids or ", Option("where"), ", and not both.")
        with landing():
            deleted = delete.delete(self._indexer, which or several(ids), missing)
            if deleted.emptied_a_class:
                from hashdb.write.live_rows import is_due

                self._train_if(lambda state: is_due(state.require_store()))
        return deleted.items

    def update(
        self,
        changes: Any = None,
        *,
        where: str | None = None,
        set: Mapping[str, Any] | None = None,
        parameters: Values = None,
        missing: Missing = "error",
        train: TrainOrWait = "always",
        id_column: str | None = None,
        label_column: str | None = None,
        multi_hot: bool = False,
        modality: Mapping[str, str] | None = None,
        metadata: str | Sequence[str] = (),
        encoding: str = DEFAULT_ENCODING,
        decimal: DecimalMark | None = None,
        clear_blanks: bool = False,
    ) -> Report:
        """Sets what `changes` has columns for. Items whose labels, words, pictures or vectors change arrive again.

        Or give `where` and `set`, which maps columns to SQL expressions. No other write comes between reading their
        values and setting them. With `train="later"`, such items join the added rows instead of making a round.
        """
        from hashdb.write.append import IngestOptions
        from hashdb.write.assignments import Assignments
        from hashdb.write.encoders import EncoderOptions
        from hashdb.write.update import prepare

        one_of("train", train, TrainOrWait)
        one_of("missing", missing, Missing)
        which = _filter(where, parameters)
        if (which is None) != (set is None) or (changes is None) == (which is None):
            raise InputError("Give either changes, or both ", Option("where"), " and ", Option("set"), ".")
        columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
        given = Assignments(which, set) if which and set is not None else changes
        encoders, text = EncoderOptions(known=self.searcher.encoders), TextFormat(encoding, decimal, clear_blanks)
        options = IngestOptions(train, columns=columns, encoders=encoders, skip_unreadable=None, format=text)
        return self.writer.write(partial(prepare, given, options, missing), train, small=True)

    def sync(
        self,
        source: Any = None,
        *,
        sql: str | None = None,
        with_: Any = None,
        where: str | None = None,
        parameters: Values = None,
        force: bool = False,
        dry_run: bool = False,
        id_column: str | None = None,
        label_column: str | None = None,
        multi_hot: bool = False,
        modality: Mapping[str, str] | None = None,
        metadata: str | Sequence[str] = (),
        encoder: Mapping[str, Any] | None = None,
        query_prefix: Mapping[str, str] | None = None,
        document_prefix: Mapping[str, str] | None = None,
        skip_unreadable: bool = False,
        encoding: str = DEFAULT_ENCODING,
        decimal: DecimalMark | None = None,
    ) -> Report:
        """Makes the store equal to a source, by id, in one commit. With no source, it is the last file or query again.

        A source and its options are as for `ingest`. Labels and columns that it lacks stay as they are. Only items
        that meet `where` may be deleted. A source that is empty, or lacks more than half of them, needs `force`. The
        report has how many `rows` are new, and how many items are `updated`, `deleted` and `unchanged`.
        """
        from hashdb.write import sync
        from hashdb.write.append import IngestOptions
        from hashdb.write.encoders import EncoderOptions

        if source is not None and sql is not None:
            raise InputError("Give either a source or sql, and not both.")
        columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
        encoders = EncoderOptions.of(encoder, query_prefix, document_prefix, self.searcher.encoders)
        text = TextFormat(encoding, decimal)
        options = IngestOptions("always", "error", columns, encoders, skip_unreadable, text, dry_run)
        others = with_ if isinstance(with_, list | tuple) else [] if with_ is None else [with_]
        prepare = partial(sync.prepare, sync.Sync(source, sql, others, options, _filter(where, parameters), force))
        if dry_run:
            return self.writer.dry_run(prepare)
        with landing():
            report = self.writer.write(prepare, "always")
            self.searcher.encoders.update(encoders.own)
            if (report.round or report.deleted) and not report.trained:
                trained = self._train_if(lambda state: bool(report.new_classes) or sync.has_enough(state, 0))
                report = replace(report, trained=trained.trained, train_seconds=trained.train_seconds)
        return report

    def rename_label(self, old: Any, new: Any, *, train: TrainOrWait = "always") -> Report:
        """Renames a label. If items have the `new` one, the two are merged. None takes the label off every item."""
        from hashdb.write.alter import prepare_label

        one_of("train", train, TrainOrWait)
        return self.writer.write(partial(prepare_label, old, new), train)

    def alter(
        self,
        *,
        rename: Mapping[str, str] | None = None,
        drop: str | Sequence[str] = (),
        types: Mapping[str, str] | None = None,
        rank: Rank | None = None,
    ) -> Report:
        """Renames or drops metadata columns and modalities, gives columns other SQL `types`, and pins the store's rank.

        All are by the present names, and in one commit. A type that would change a value is refused.
        """
        from hashdb.write.alter import Alteration, prepare
        from hashdb.write.pipeline import Writer

        asked = Alteration(keyed_by_name("rename", rename), several(drop), keyed_by_name("types", types))
        writer = Writer(self._database, self._indexer, self._asked | given_only({"rank": rank}))
        report, encoders = writer.write(partial(prepare, asked), "never"), self.searcher.encoders
        encoders.update({new: encoders.pop(old) for old, new in asked.rename.items() if old in encoders})
        if rank:
            self._asked.pop("rank", None)
            self.searcher.rank = None
        return report

    def reembed(
        self,
        modality: str,
        source: Any,
        *,
        column: str | None = None,
        query_prefix: str | None = None,
        document_prefix: str | None = None,
        id_column: str | None = None,
    ) -> Report:
        """Moves a modality to another model, of any width, in one commit. No stored code changes.

        `source` is a model, as `ingest` takes for an encoder, which embeds the stored words or the pictures' files.
        `column` names another column of those. Or it is rows of id and vector, for every item that has the modality.
        """
        from hashdb.write import reembed
        from hashdb.write.append import IngestOptions
        from hashdb.write.encoders import EncoderOptions

        is_model = reembed.is_model(source)
        given = (source if is_model else None, query_prefix, document_prefix)
        model, *prefixes = ({} if value is None else {modality: value} for value in given)
        encoders = EncoderOptions.of(model, prefixes[0], prefixes[1], {})
        options = IngestOptions(columns=ColumnOptions(id_column), encoders=encoders)
        move = reembed.Move(modality, encoders.models.get(modality), None if is_model else source, options, column)
        with landing():
            report = self.writer.write(partial(reembed.prepare, move), "always")
            self.searcher.encoders.pop(modality, None)
            self.searcher.encoders.update(encoders.own)
            reembed.forget_saved(self._database)
        return report

    def compact(self) -> None:
        """Writes the file anew, which gives back the space of deleted items and erases their data. No code changes."""
        from hashdb.admin.upkeep import compact

        compact(self._database, self._indexer)

    def upgrade(self) -> bool:
        """Brings a store in an older format to the current one, as any write does. Says whether it had to.

        It also makes the index folder, if that is missing or out of date.
        """
        from hashdb.admin.upkeep import upgrade

        upgraded = upgrade(self._database, self._indexer)
        with self.searcher.reading():
            return upgraded

    def backup(self, path: str | os.PathLike[str]) -> Path:
        """Writes a verified copy of the whole database, as it is at one moment, to a new file."""
        from hashdb.admin.upkeep import backup

        return backup(self._database, Path(path))

    def rebuild(self, path: str | os.PathLike[str], **settings: Any) -> Report:
        """Trains a new store at `path` on the live items, with this one's settings unless others are given."""
        from hashdb.admin.rebuild import rebuild

        database = self._database
        file = File(path, database.collection, Access(threads=database.threads, timeout=database.timeout))
        return rebuild(database, file, given_only(settings))

    def export(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the live items and their codes as one Parquet file a round, which `ingest` takes back."""
        from hashdb.admin.export import export

        return export(self._database, Path(folder))

    def _train_if(self, is_due: "Callable[[StoreState], bool]") -> Report:
        """After a write that has landed, and that is a success whatever becomes of this."""
        try:
            return self.train() if is_due(self.writer.state()) else Report("")
        except StoreError as error:
            warn(f"The write has landed, but was not trained on: {error}")
            return Report("")

    # The one search path and the one write path, for the server and Spark. They are not for programs, and may change.

    @property
    def searcher(self) -> Searcher:
        return self._parts[1]

    @cached_property
    def writer(self) -> "Writer":
        from hashdb.write.pipeline import Writer

        return Writer(self._database, self._indexer, self._asked)

    @property
    def _parts(self) -> tuple[Indexer, Searcher]:
        if self._open is None:
            raise StoreError("This store is closed. Connect again.")
        return self._open

    @property
    def _indexer(self) -> Indexer:
        return self._parts[0]

    @property
    def _database(self) -> Database:
        return self._indexer.database

    @cached_property
    def _adder(self) -> "Adder":
        from hashdb.write.add import Adder

        return Adder(self.writer)

    @cached_property
    def _questions(self) -> "Questions":
        from hashdb.labels import Questions

        return Questions(self.searcher)
