"""A search or a get as the library's call, and its rows as JSON."""

import base64
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar, get_args

import pyarrow as pa
from anyio import CapacityLimiter, to_thread

from hashdb.arrays import to_python
from hashdb.errors import BusyError
from hashdb.schema import Catalog
from hashdb.search.request import Request
from hashdb.server import contents
from hashdb.server.answers import Hit, Hits, Items, Stored
from hashdb.server.bodies import Filter, Get, Search
from hashdb.settings import CodeRank
from hashdb.storage.filters import Condition
from hashdb.store import Store

#: One query for up to this many hits takes less time than handing it to a thread would.
INSTANT_HITS = 100
#: Threads for searches that never wait. Those that do use the server's common ones, and may fill them all.
PROMPT_THREADS = 16
_SAME_IN_BOTH = Search.model_fields.keys() & Request.__annotations__.keys() - {"vectors"}

Row = TypeVar("Row", bound=Stored)


class Searches:
    def __init__(self, store: Store) -> None:
        self._store, self._prompt = store, CapacityLimiter(PROMPT_THREADS)

    async def answer(self, asked: Search) -> str:
        """As JSON."""
        # Not by cosine, whose time depends on the data: it may read every sketch, or first have to guess classes.
        small = asked.queries == 1 and asked.k + asked.offset <= INSTANT_HITS and asked.rank in get_args(CodeRank)
        plain = asked.keywords is None and not (asked.texts or asked.pictures or asked.rerank or asked.thumbnails)
        if small and plain:
            found = self._store.searcher.search_if_instant(_request(asked))
            if found is not None:
                return _as_json(found, (), None)
        if not asked.thumbnails:
            with suppress(BusyError):
                return await to_thread.run_sync(self._search, asked, False, limiter=self._prompt)
        return await to_thread.run_sync(self._search, asked, True)

    def _search(self, asked: Search, wait: bool) -> str:
        searcher = self._store.searcher
        if asked.modality is not None and (asked.texts or asked.pictures):
            modality = searcher.catalog(wait).modality(asked.modality)
            contents.require_of_query(asked.modality, modality, "text" if asked.texts else "pictures")
        found = searcher.search(_request(asked), wait)
        modalities = _modalities(searcher.catalog(wait)) if asked.columns else ()
        return _as_json(found, modalities, self._store.thumbnails(found["id"]) if asked.thumbnails else None)


def get(store: Store, asked: Get) -> str:
    found = store.get(asked.ids, columns=asked.columns, missing=asked.missing)
    thumbnails = store.thumbnails(found["id"]) if asked.thumbnails else None
    items = described(Stored, found, _modalities(store.searcher.catalog()), thumbnails)
    return Items(items=items).model_dump_json(exclude_unset=True)


def conditions(filters: Iterable[Filter]) -> list[Condition]:
    return [Condition(given.column, given.operator, given.value) for given in filters]


def described(
    kind: type[Row], found: pa.Table, modalities: Collection[str], thumbnails: list[bytes | None] | None
) -> list[Row]:
    rows = [kind(**fields) for fields in _fields(found, modalities)]
    for row, jpeg in zip(rows, thumbnails or (), strict=False):
        row.thumbnail = base64.b64encode(jpeg).decode() if jpeg else None
    return rows


def _request(asked: Search) -> Request:
    return Request(
        vectors=contents.query(asked),
        label=asked.labels or None,
        conditions=conditions(asked.filters),
        **{name: getattr(asked, name) for name in _SAME_IN_BOTH},
    )


def _modalities(stored: Catalog) -> set[str]:
    """The names in `columns` that give vectors."""
    return stored.modalities.keys() - stored.metadata.keys()


def _as_json(found: pa.Table, modalities: Collection[str], thumbnails: list[bytes | None] | None) -> str:
    return Hits(hits=described(Hit, found, modalities, thumbnails)).model_dump_json(exclude_unset=True)


def _fields(found: pa.Table, modalities: Collection[str]) -> Iterator[dict[str, Any]]:
    """Of each row's answer."""
    names = found.column_names
    for values in zip(*map(to_python, found.columns), strict=True):
        fields: dict[str, Any] = {}
        for name, value in zip(names, values, strict=True):
            if name in ("query", "id", "distance", "labels", "round"):
                fields[name] = str(value) if name == "id" else value
            else:
                fields.setdefault("vectors" if name in modalities else "metadata", {})[name] = value
        yield fields
