"""A search request as the library's, and its rows as hits."""

import base64
from contextlib import suppress
from typing import Any, get_args

import pyarrow as pa
from anyio import CapacityLimiter, to_thread

from hashdb.arrays import to_python
from hashdb.errors import BusyError
from hashdb.query.request import Request
from hashdb.server import contents
from hashdb.server.answers import Hit, Hits
from hashdb.server.bodies import Search
from hashdb.settings import CodeRank
from hashdb.storage.filters import Condition
from hashdb.store import Store, backend

#: One query for up to this many hits takes less time than handing it to a thread would.
INSTANT_HITS = 100
#: Threads for searches that never wait. Those that do use the server's common ones, and may fill them all.
PROMPT_THREADS = 16
_SAME_IN_BOTH = ("id", "k", "radius", "as_of", "last_k", "rank", "effort", "exact", "label_weight", "rerank", "columns")


class Searches:
    def __init__(self, store: Store) -> None:
        self._store, self._prompt = store, CapacityLimiter(PROMPT_THREADS)

    async def answer(self, asked: Search) -> str:
        """As JSON."""
        # Not by cosine, whose time depends on the data: it may read every sketch, or first have to guess classes.
        one_query = asked.id is not None or len(asked.vectors or ()) == 1
        if (
            one_query
            and asked.k <= INSTANT_HITS
            and not (asked.rerank or asked.thumbnails)
            and asked.rank in get_args(CodeRank)
        ):
            found = backend(self._store).searcher.search_if_instant(_request(asked))
            if found is not None:
                return _as_json(found, None)
        if not asked.thumbnails:
            with suppress(BusyError):
                return await to_thread.run_sync(self._search, asked, False, limiter=self._prompt)
        return await to_thread.run_sync(self._search, asked, True)

    def _search(self, asked: Search, wait: bool) -> str:
        opened = backend(self._store)
        if asked.modality is not None and (asked.texts or asked.pictures):
            modality = opened.catalog(wait).modality(asked.modality)
            contents.require(asked.modality, modality, "text" if asked.texts else "pictures")
        found = opened.searcher.search(_request(asked), wait)
        return _as_json(found, self._store.thumbnails(found["id"]) if asked.thumbnails else None)


def _request(asked: Search) -> Request:
    return Request(
        asked.modality,
        # Always a list, since a lone string could name a .npy file.
        asked.vectors or asked.texts or asked.pictures,
        where=None,
        label=asked.labels or None,
        conditions=[Condition(given.column, given.operator, given.value) for given in asked.filters],
        **{name: getattr(asked, name) for name in _SAME_IN_BOTH},
    )


def _as_json(found: pa.Table, thumbnails: list[bytes | None] | None) -> str:
    names = found.column_names
    hits = [_hit(dict(zip(names, row, strict=True))) for row in zip(*map(to_python, found.columns), strict=True)]
    for hit, jpeg in zip(hits, thumbnails or (), strict=False):
        hit.thumbnail = base64.b64encode(jpeg).decode() if jpeg else None
    return Hits(hits=hits).model_dump_json(exclude_unset=True)


def _hit(row: dict[str, Any]) -> Hit:
    own = {name: row.pop(name) for name in ("query", "id", "distance", "labels", "round") if name in row}
    own["id"] = str(own["id"])
    return Hit(**own, metadata=row) if row else Hit(**own)
