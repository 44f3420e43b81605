"""A LangChain `VectorStore` on a hashdb store. It needs the `langchain` extra."""

import json
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import duckdb
import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, NoStoreError, missing_extra
from hashdb.search.request import Request
from hashdb.store import connect

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.runnables.config import run_in_executor
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ModuleNotFoundError as error:
    raise missing_extra("langchain", "hashdb.langchain", error) from error

__all__ = ["HashDB"]

_MODALITY, _COLUMNS = "embedding", ["text", "metadata"]
_ORDERS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<=", "$like": "LIKE", "$ilike": "ILIKE"}
_OPPOSITES = {"$ne": "$eq", "$neq": "$eq", "$nin": "$in", "$nor": "$or", "$not_contains": "$contains", "$not": "$or"}


class HashDB(VectorStore):
    """Each document is an item with the modality `embedding`, and the columns `text` and `metadata`, which is JSON.

    `options` go to `hashdb.connect`, and `store` is what that returned. A search takes a `filter` on the metadata,
    a `score_threshold` for the relevance, and the options of `Store.search`, such as `keywords` and `where`.
    """

    def __init__(
        self,
        embedding: Embeddings,
        database: str | os.PathLike[str] | duckdb.DuckDBPyConnection = ":memory:",
        **options: Any,
    ) -> None:
        self._embedding, self.store = embedding, connect(database, **options)

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **options: Any,
    ) -> Self:
        made = cls(embedding, **options)
        made.add_texts(texts, metadatas, ids=ids)
        return made

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **_: Any,  # such as the `batch_size` of LangChain's indexing
    ) -> list[str]:
        """A document replaces any that has its id."""
        texts = list(texts)
        metadatas, ids = metadatas or [{}] * len(texts), ids or [None] * len(texts)
        if not len(texts) == len(metadatas) == len(ids):
            raise InputError(f"There are {len(texts)} texts, {len(metadatas)} metadatas and {len(ids)} ids.")
        names = [str(uuid.uuid4() if given is None else given) for given in ids]
        if texts:
            rows = {"id": names, "text": texts, "metadata": [_as_json(metadata or {}) for metadata in metadatas]}
            self.store.add(
                rows | {_MODALITY: self._embedding.embed_documents(texts)},
                on_conflict="replace",
                modality={_MODALITY: _MODALITY},
                metadata=_COLUMNS,
            )
        return names

    def delete(self, ids: list[str] | None = None, filter: Mapping[str, Any] | None = None, **options: Any) -> bool:
        """By ids, `filter` or both, or by `where`. True once none of those is left, and False if none was named."""
        if not (len(ids) if ids is not None else filter or options):
            return False
        if filter:
            options = _filtered(filter, options)
            if ids is not None:
                options["where"] += " AND list_contains(json_extract_string(?, '$[*]'), id::VARCHAR)"
                options["parameters"].append(_as_json([ids] if isinstance(ids, str) else [*map(str, ids)]))
        with suppress(NoStoreError):
            self.store.delete(None if filter else ids, missing="skip", **options)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        with suppress(NoStoreError):
            return [*map(_document, self.store.get(ids, columns=_COLUMNS, missing="skip").to_pylist())]
        return []

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **options)

    def similarity_search_by_vector(self, embedding: list[float], k: int = 4, **options: Any) -> list[Document]:
        return [*map(_document, self._hits(embedding, k, _COLUMNS, **options))]

    def similarity_search_with_score(self, query: str, k: int = 4, **options: Any) -> list[tuple[Document, float]]:
        """The score is the search's distance, so less is better."""
        hits = self._hits(self._embedding.embed_query(query), k, _COLUMNS, **options)
        return [(_document(hit), hit["distance"]) for hit in hits]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        hits = self._hits(embedding, fetch_k, [*_COLUMNS, _MODALITY], **options)
        vectors = [hit[_MODALITY] for hit in hits]
        if options.get("keywords") is None:
            chosen = maximal_marginal_relevance(np.array(embedding), vectors, lambda_mult, k)
        else:
            chosen = _varied(np.array([hit["relevance"] for hit in hits]), np.array(vectors), lambda_mult, k)
        return [_document(hits[place]) for place in chosen]

    def _similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        hits = self._hits(self._embedding.embed_query(query), k, _COLUMNS, **options)
        return [(_document(hit), hit["relevance"]) for hit in hits]

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        return await run_in_executor(None, self._similarity_search_with_relevance_scores, query, k, **options)

    def _hits(self, vector: list[float], k: int, columns: list[str], **options: Any) -> list[dict[str, Any]]:
        options.pop("fetch_k", None)  # how many to filter, where a store filters after the top k
        least, wanted = options.pop("score_threshold", None) or 0, options.pop("filter", None)
        options = _filtered(wanted, options) if wanted else options
        with suppress(NoStoreError):
            request = Request(modality=_MODALITY, vectors=vector, k=k, columns=columns, **options)
            plan, found = self.store.searcher.planned(request)
            rank = "fused" if plan.is_fused else "cosine" if plan.name == "rerank" else str(plan.request.rank)
            hits = [hit | {"relevance": _relevance(hit["distance"], rank)} for hit in found.to_pylist()]
            return [hit for hit in hits if hit["relevance"] >= least]
        return []


def _relevance(distance: float, rank: str) -> float:
    """From 0 to 1, in the order of the hits."""
    if rank == "dot":
        return (1 - distance / (1 + abs(distance))) / 2
    distance = max(distance, 0.0)
    return max(1 - distance, 0.0) if rank in ("cosine", "blend", "fused") else 1 / (1 + distance)


def _varied(relevance: NDArray[np.float64], vectors: NDArray[np.float64], weight: float, k: int) -> list[int]:
    """Maximal marginal relevance. LangChain's takes the cosine for the relevance, and so drops what keywords found.

    Where the query and the keywords agree on nothing, their best hits tie for first, and both are kept.
    """
    chosen: list[int] = []
    likeness = np.full(len(vectors), -1.0)
    for _ in range(min(k, len(vectors))):
        gains = np.where(relevance == relevance[0], np.inf, weight * relevance - (1 - weight) * likeness)
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(vectors[best])
        likeness = np.maximum(likeness, vectors @ vectors[best] / np.where(lengths, lengths, 1))
    return chosen


def _filtered(wanted: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with the filter as their `where`."""
    if not isinstance(wanted, Mapping) or options.get("where") is not None:
        raise InputError("Give either filter, a dict of conditions on the metadata, or where, in SQL.")
    return {**options, "where": (made := _Where()).of("", wanted), "parameters": made.parameters}


class _Where:
    """A filter as SQL that is never null. Keys and values are bound, and never become SQL."""

    def __init__(self) -> None:
        self.parameters: list[Any] = []

    def of(self, path: str, wanted: Any) -> str:
        """`path` is a JSON pointer into the metadata."""
        if isinstance(wanted, list | tuple | set):  # any of them, or that very list
            return self._test(path, "$in", [*wanted, [*wanted]])
        if not (wanted and isinstance(wanted, Mapping)):
            return self._test(path, "$eq", wanted)
        tests = (
            self._test(path, key, value)
            if key.startswith("$")
            else self.of(f"{path}/{key.replace('~', '~0').replace('/', '~1')}", value)
            for key, value in zip(map(str, wanted), wanted.values(), strict=True)
        )
        return f"({' AND '.join(tests)})"

    def _test(self, path: str, operator: str, value: Any) -> str:
        is_list = isinstance(value, list | tuple | set)
        if operator in _OPPOSITES:
            return f"NOT {self._test(path, _OPPOSITES[operator], value)}"
        if operator in ("$and", "$or") and value and (is_list or isinstance(value, Mapping)):
            tests = [self.of(path, one) for one in (value if is_list else [value])]
            return f"({f' {operator[1:]} '.join(tests)})"
        if not path:
            raise InputError(
                f"filter needs a key of the metadata here, or $and, $or or $not of conditions, and not {value!r:.80}."
            )
        if operator == "$eq" or (operator == "$in" and is_list):
            choices = self._choices(value if operator == "$in" else [value])
            return f"list_contains({choices}, coalesce({self._at(path)}, 'null'))"
        if operator == "$contains" and not is_list:
            return f"coalesce(list_has_any({self._choices([value])}, json_extract({self._at(path)}, '$[*]')), false)"
        if operator == "$exists" and isinstance(value, bool):
            return f"({self._at(path)} IS {'NOT ' * value}NULL)"
        if operator == "$between" and isinstance(value, list | tuple) and len(value) == 2:
            return self.of(path, {"$gte": value[0], "$lte": value[1]})
        if operator in _ORDERS and (
            isinstance(value, str) or (isinstance(value, int | float) and "like" not in operator)
        ):
            # Integers are compared as such, since a DOUBLE cannot tell large ones apart.
            kinds = ["VARCHAR"] if isinstance(value, str) else ["DOUBLE", "BIGINT", "UBIGINT"]
            cases = (
                f"WHEN json_type({self._at(path)}) = '{kind}' "
                f"THEN ({self._at(path)} ->> '$')::{kind} {_ORDERS[operator]} {self._bound(value)}"
                for kind in kinds
            )
            return f"(CASE {' '.join(cases)} ELSE false END)"
        known = ", ".join(sorted({*_ORDERS, *_OPPOSITES, *_OPPOSITES.values(), "$between", "$exists"}))
        raise InputError(
            f"filter cannot test {path[1:]!r} by {operator} with {value!r:.80}. Its operators are {known}."
        )

    def _choices(self, values: Iterable[Any]) -> str:
        """In JSON, 10 and 10.0 differ."""
        numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
        others = [
            kind(value) for value in json.loads(_as_json(numbers)) for kind in (int, float) if kind(value) == value
        ]
        return f"json_extract({self._bound(_as_json([*values, *others]))}, '$[*]')"

    def _at(self, path: str) -> str:
        return f"json_extract(metadata, {self._bound(path)})"

    def _bound(self, value: Any) -> str:
        self.parameters.append(value)
        return "?"


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"A document's metadata is kept as JSON, which cannot hold {value!r:.200}: {error}") from error


def _document(row: Mapping[str, Any]) -> Document:
    return Document(id=str(row["id"]), page_content=row["text"] or "", metadata=json.loads(row["metadata"] or "{}"))
