"""An existing store's codes beside those of a fresh store of its rows, to show whether `rebuild` is worth it."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from hashdb.errors import InputError
from hashdb.evaluation.results import is_ahead
from hashdb.evaluation.rounds import MAX_QUERIES
from hashdb.hash_function import Floats
from hashdb.scale import Lengths
from hashdb.settings import DEFAULT_K, Rank
from hashdb.store import Store, connect

COLUMNS = ["store", "rank", "modality", "queries", "p10"]


def compared(store: Store) -> pa.Table:
    """The queries are the vectors of labelled items, each of which is left out of its own hits."""
    info, rows, verdicts = store.info(), [], []
    if not (stored := store.searcher.catalog()).counts.labelled:
        raise InputError("No item has a label, so no result can be judged.")
    with tempfile.TemporaryDirectory(prefix="hashdb-") as folder:
        store.rebuild(path := Path(folder, "fresh.duckdb"))
        with connect(path, collection=store.searcher.database.collection, read_only=True) as fresh:
            searches: list[tuple[str, Rank, Store]] = [
                ("existing", "hamming", store),
                ("fresh", "hamming", fresh),
                ("either", "cosine", store),
            ]
            for modality in stored.modalities:
                if len(queries := _queries(modality, store, fresh)):
                    scores = {which: _precision(one, modality, queries, rank) for which, rank, one in searches}
                    rows += [(which, rank, modality, len(queries), scores[which].mean()) for which, rank, _ in searches]
                    gains = scores["fresh"] - scores["existing"]
                    verdicts.append(_verdict(modality, gains, info["rank"], stored.waiting))
    named = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    return pa.Table.from_pylist(named, metadata={"verdict": "\n".join(verdicts)})


def _queries(modality: str, store: Store, fresh: Store) -> pa.Table:
    """A store that does not normalise refuses a query on another scale, even one of its own items."""
    bounds = [(0.0, np.inf)]
    for stored in (store.searcher.catalog(), fresh.searcher.catalog()):
        if (usual := stored.lengths.get(modality)) and not stored.settings.options().get("normalize"):
            bounds.append(Lengths(*usual).bounds)
    query = f"""SELECT id, labels, vector FROM hashdb_entries JOIN hashdb_vectors USING (arrival)
        WHERE modality = ? AND len(labels) > 0 AND sqrt(list_dot_product(vector::DOUBLE[], vector)) BETWEEN ? AND ?
        ORDER BY hash(arrival) LIMIT {MAX_QUERIES}"""
    return store.sql(query, [modality, max(least for least, _ in bounds), min(most for _, most in bounds)])


def _precision(store: Store, modality: str, queries: pa.Table, rank: Rank) -> Floats:
    """Each query's share of its hits that have one of its labels. Only labelled items can be judged, or be hits."""
    vectors, wanted = np.stack(queries["vector"].to_numpy()), queries.select(["id", "labels"]).to_pylist()
    hits = store.search(modality, vectors, DEFAULT_K + 1, rank=rank, where="len(labels) > 0", columns="labels")
    right: list[list[bool]] = [[] for _ in wanted]
    for hit in hits.to_pylist():
        if hit["id"] != (query := wanted[hit["query"]])["id"]:
            right[hit["query"]].append(not set(query["labels"]).isdisjoint(hit["labels"]))
    return np.array([np.mean(own[:DEFAULT_K] or 0) for own in right])


def _verdict(modality: str, gains: Floats, rank: str, waiting: int) -> str:
    if not is_ahead(gains):
        return f"{modality} queries: a rebuild is not worth it, since a fresh store's codes do no better."
    unused = "" if rank in ("hamming", "soft") else f" But this store ranks by {rank}, which does not use the codes."
    untrained = " Run train first, since changes wait for it, and that may be enough." * bool(waiting)
    return f"{modality} queries: a rebuild would raise the codes' p10 by {gains.mean():.3f}.{unused}{untrained}"
