"""A LangChain `VectorStore` on a hashdb store. It needs the `langchain` extra."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa

from hashdb.errors import InputError, NoStoreError, missing_extra
from hashdb.store import connect

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ModuleNotFoundError as error:
    raise missing_extra("langchain", "hashdb.langchain", error) from error

__all__ = ["HashDB"]

_MODALITY, _COLUMNS = "embedding", ["text", "metadata"]


class HashDB(VectorStore):
    """Each document is an item with the modality `embedding`, and the columns `text` and `metadata`, which is JSON.

    `options` go to `hashdb.connect`, and `store` is what that returned. A search takes `filter`, a dict of the
    values that the metadata must have, and the options of `Store.search`, such as `keywords` and `where`.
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

    def delete(self, ids: list[str] | None = None, **options: Any) -> bool:
        """By ids, or by `where`."""
        with suppress(NoStoreError):
            self.store.delete(ids, missing="skip", **options)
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
        chosen = maximal_marginal_relevance(np.array(embedding), [hit[_MODALITY] for hit in hits], lambda_mult, k)
        return [_document(hits[place]) for place in chosen]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return lambda distance: max(1 - distance, 0)

    def _hits(
        self, vector: list[float], k: int, columns: list[str], filter: Mapping[str, Any] | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        options = {"rank": "cosine"} | options | (_as_where(filter, options) if filter else {})
        with suppress(NoStoreError):
            hits: pa.Table = self.store.search(_MODALITY, vector, k, columns=columns, **options)
            return list(hits.to_pylist())
        return []


def _as_where(wanted: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Keys and values are bound, and never become SQL."""
    if not isinstance(wanted, Mapping) or options.get("where") is not None:
        raise InputError("Give either filter, a dict of the values that the metadata must have, or where, in SQL.")
    tests, parameters = [], []
    for key, value in wanted.items():
        if not isinstance(value, str | int | float):
            raise InputError(f"filter takes a string, number or boolean for {key!r}. For {value!r}, use where.")
        tests.append("json_extract(metadata, ?) = json(?)")
        parameters += ["/" + str(key).replace("~", "~0").replace("/", "~1"), _as_json(value)]
    return {"where": " AND ".join(tests), "parameters": parameters}


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"A document's metadata is kept as JSON, which cannot hold {value!r:.200}: {error}") from error


def _document(row: Mapping[str, Any]) -> Document:
    return Document(id=str(row["id"]), page_content=row["text"] or "", metadata=json.loads(row["metadata"] or "{}"))
