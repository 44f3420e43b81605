"""A search, a get or a listing as the library's call, and its rows as JSON."""

import base64
import zlib
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
import pyarrow.compute as pc
from anyio import CapacityLimiter, to_thread

from hashdb.arrays import to_python
from hashdb.errors import BusyError, InputError
from hashdb.labels import Questions
from hashdb.schema import Catalog, Content, Modality, normalize_label
from hashdb.search.fetch import check_size
from hashdb.search.request import Request
from hashdb.server.answers import Answer, Hits, Items, Label, Listing, Original, Plan, Spelling
from hashdb.server.bodies import MAX_ANSWER_BYTES, MAX_PAIRS, Browse, Classify, Duplicates, Get, ItemFile, Search, Spell
from hashdb.settings import CodeRank
from hashdb.storage import catalog, entries, features, filters, history
from hashdb.storage.filters import Filter, all_of
from hashdb.storage.transaction import Transaction, literal, quoted
from hashdb.store import Store

#: One query for up to this many hits takes less time than handing it to a thread would.
INSTANT_HITS = 100
#: Threads for searches that never wait. Those that do use the server's common ones, and may fill them all.
PROMPT_THREADS = 16
#: What a thumbnail counts toward an answer's size. Few are larger.
THUMBNAIL_BYTES = 2**14
#: The share of their letters that two labels have in common, from which one may be a slip for the other.
NEAR = 0.75
_SAME_IN_BOTH = Search.model_fields.keys() & Request.__annotations__.keys() - {"vectors"}


class Searches:
    """`Store.search` waits if it needs the file, so a search is first tried in the two ways that never do."""

    def __init__(self, store: Store) -> None:
        self._store, self._prompt = store, CapacityLimiter(PROMPT_THREADS)

    async def answer(self, asked: Search) -> str:
        if not (asked.thumbnails or asked.explain):
            if _is_small(asked) and (found := self._store.searcher.search_if_instant(_request(asked))) is not None:
                return _as_json(Hits(hits=_rows(found)))
            with suppress(BusyError):
                return await to_thread.run_sync(self._without_waiting, asked, limiter=self._prompt)
        return await to_thread.run_sync(self._search, asked)

    def _without_waiting(self, asked: Search) -> str:
        searcher = self._store.searcher
        check_queries(stored := searcher.catalog(wait=False), asked)
        return _as_json(Hits(hits=_rows(searcher.search(_request(asked), wait=False), _vectors(stored))))

    def _search(self, asked: Search) -> str:
        searcher = self._store.searcher
        check_queries(searcher.catalog(), asked)
        if asked.explain:
            return _as_json(Plan(**searcher.explain(_request(asked))))
        return _as_json(Hits(hits=_described(self._store, searcher.search(_request(asked)), asked.thumbnails)))


def _is_small(asked: Search) -> bool:
    few = asked.queries == 1 and asked.k + asked.offset <= INSTANT_HITS
    plain = asked.keywords is None and not (
        asked.texts or asked.pictures or asked.rerank or asked.group_by or asked.like or asked.unlike
    )
    return few and plain and asked.rank in (None, *get_args(CodeRank))


def _request(asked: Search) -> Request:
    same = {name: getattr(asked, name) for name in _SAME_IN_BOTH}
    label, conditions = asked.labels or None, asked.conditions
    return Request(**same, vectors=asked.query, label=label, conditions=conditions, most_bytes=MAX_ANSWER_BYTES)


def check_queries(stored: Catalog, asked: Search | Classify) -> None:
    if asked.modality is not None and (asked.texts or asked.pictures):
        content: Content = "text" if asked.texts else "pictures"
        modality = stored.modality(asked.modality)
        if not (modality.encoder and modality.encoder.takes(content)):
            require_content(asked.modality, modality, content)


def require_content(name: str, modality: Modality, content: Content) -> None:
    """Keeps a request's strings away from any modality that would read them as paths."""
    if (own := modality.encoder and modality.encoder.content) != content:
        raise InputError(f"The modality {name!r} takes vectors{f' or {own}' if own else ''}, not {content}.")


def get(store: Store, asked: Get) -> str:
    found = store.searcher.get(asked.ids, asked.columns, asked.missing, MAX_ANSWER_BYTES)
    return _as_json(Items(items=_described(store, found, asked.thumbnails)))


def duplicates(store: Store, asked: Duplicates) -> pa.Table:
    """`Store.duplicates` would gather a hundred times as many pairs before it refused."""
    ids = store.searcher.ask(lambda view: view.index.table(["id"])[0])
    longest = pc.max(pc.binary_length(ids.cast(pa.string()))).as_py() or 1
    most = min(MAX_PAIRS, MAX_ANSWER_BYTES // (2 * longest))
    return Questions(store.searcher).duplicates(asked.modality, asked.radius, most)


def browse(store: Store, asked: Browse) -> str:
    """The first k to arrive of the items that pass, and how many pass."""
    with store.searcher.database.reading() as (db, stored):
        named = asked.name and f"contains(lower(id::VARCHAR), lower({literal(asked.name)}))"
        labelled = asked.label and Filter(None, (asked.label,)).sql()
        where = " AND ".join(filter(None, [all_of(asked.conditions, stored), named, labelled]))
        wanted = Filter(where or None, tuple(map(str, asked.labels)) or None, asked.as_of)
        columns = {name: quoted(name) for name in ("arrival", "id", "labels", "round", *stored.metadata)}
        with filters.selected(db, stored, wanted, columns, _entries(db, stored, asked.as_of)) as rows:
            [(total,)] = rows.count("*").fetchall()
            found = rows.order("arrival").limit(asked.k).to_arrow_table().drop_columns("arrival")
    return _as_json(Listing(items=_described(store, found, thumbnails=True), total=total))


def labels(store: Store, as_of: int | None) -> list[Label]:
    with store.searcher.database.reading() as (db, stored):
        until = Filter(None, as_of=as_of).sql() or "true"
        each = f"SELECT id, unnest(labels) AS label FROM {_entries(db, stored, as_of)} WHERE {until}"
        counts = "SELECT label, count(*) AS items, min(id)::VARCHAR AS example"
        found = db.table(f"{counts} FROM ({each}) GROUP BY label ORDER BY label")
    check_size(found.nbytes, MAX_ANSWER_BYTES)
    return [Label(**row) for row in found.to_pylist()]


def spelling(store: Store, asked: Spell) -> Spelling:
    with store.searcher.database.reading() as (db, _):
        label, counts = normalize_label(asked.text), catalog.label_counts(db)
    if label is None or label in counts:
        return Spelling(label=label, items=counts.get(label or "", 0), near=None)
    typed, others = label.casefold(), {own.casefold(): own for own in counts if own != asked.besides}
    near = get_close_matches(typed, others, 1, NEAR) or [own for own in others if sorted(own) == sorted(typed)]
    return Spelling(label=label, items=0, near=others[near[0]] if near else None)


def original(store: Store, asked: ItemFile) -> Original:
    """The file that an item's first picture came from. It is sent only while its bytes are those that were ingested."""
    with store.searcher.database.reading() as (db, stored):
        arrivals = entries.arrivals_of(db, stored.id_type, [asked.id])
        each = (features.pictures(db, name, arrivals, "path, fingerprint").to_pylist()[0] for name in stored.modalities)
        found = next((own for own in each if own["path"]), None)
    if not (found and asked.picture):
        return Original(path=found["path"] if found else None, picture=None)
    with suppress(OSError):
        if (file := Path(found["path"])).is_file():
            check_size(file.stat().st_size, MAX_ANSWER_BYTES)
            if zlib.crc32(content := file.read_bytes()) == found["fingerprint"]:
                return Original(path=found["path"], picture=base64.b64encode(content).decode())
    raise InputError("The file has been moved or changed since it was ingested.")


def _entries(db: Transaction, stored: Catalog, as_of: int | None) -> str:
    """With the labels that they had in that round."""
    if as_of is None or as_of >= stored.relabelled_in:
        return f"{db}.hashdb_entries"
    return history.with_current(db, stored, as_of)


def _vectors(stored: Catalog) -> set[str]:
    """The names in `columns` that give vectors."""
    return stored.modalities.keys() - stored.metadata.keys()


def _described(store: Store, found: pa.Table, thumbnails: bool) -> list[Any]:
    stored = store.searcher.catalog()
    pictured = thumbnails and any(own.has_pictures for own in stored.modalities.values())
    check_size(found.nbytes + pictured * THUMBNAIL_BYTES * len(found), MAX_ANSWER_BYTES)
    rows = _rows(found, _vectors(stored))
    for row, jpeg in zip(rows, store.thumbnails(found["id"]) if thumbnails else (), strict=False):
        row["thumbnail"] = base64.b64encode(jpeg).decode() if jpeg else None
    return rows


def _rows(found: pa.Table, vectors: Collection[str] = ()) -> list[Any]:
    names, rows = found.column_names, []
    for values in zip(*map(to_python, found.columns), strict=True):
        fields: dict[str, Any] = {}
        for name, value in zip(names, values, strict=True):
            if name in ("query", "id", "distance", "labels", "round"):
                fields[name] = str(value) if name == "id" else value
            else:
                fields.setdefault("vectors" if name in vectors else "metadata", {})[name] = value
        rows.append(fields)
    return rows


def _as_json(answer: Answer) -> str:
    """Without the fields that were not asked for."""
    return answer.model_dump_json(exclude_unset=True)
