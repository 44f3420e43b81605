"""An existing store's codes beside those of a fresh store of its rows, to show whether `rebuild` is worth it."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from hashdb.errors import InputError
from hashdb.evaluation.results import SMALLEST_LEAD
from hashdb.evaluation.rounds import MAX_QUERIES
from hashdb.hash_function import Floats
from hashdb.settings import DEFAULT_K, Rank
from hashdb.store import Store, connect


def compared(store: Store) -> pa.Table:
    """The queries are the vectors of labelled items, each of which is left out of its own hits."""
    info, rows, verdicts = store.info(), [], []
    with store.searcher.database.reading() as (db, _):
        drawn = f"FROM {db}.hashdb_entries WHERE len(labels) > 0 ORDER BY hash(arrival) LIMIT {MAX_QUERIES}"
        ids = db.table(f"SELECT id {drawn}")[0]
    if not len(ids):
        raise InputError("No item has a label, so no result can be judged.")
    with tempfile.TemporaryDirectory(prefix="hashdb-") as folder:
        store.rebuild(path := Path(folder, "fresh.duckdb"))
        with connect(path, collection=store.searcher.database.collection, read_only=True) as fresh:
            for modality in info["modalities"]:
                if not len(queries := _queries(store, modality, ids)):
                    continue
                searches: dict[tuple[str, Rank], Store] = {
                    ("existing", "hamming"): store,
                    ("fresh", "hamming"): fresh,
                    ("either", "cosine"): store,
                }
                own = {key: _precision(one, modality, queries, key[1]) for key, one in searches.items()}
                rows += [
                    {
                        "store": which,
                        "rank": rank,
                        "modality": modality,
                        "queries": len(queries),
                        "p10": float(scores.mean()),
                    }
                    for (which, rank), scores in own.items()
                ]
                verdicts.append(_verdict(modality, own["fresh", "hamming"] - own["existing", "hamming"], info["rank"]))
    return pa.Table.from_pylist(rows, metadata={"verdict": "\n".join(verdicts)})


def _queries(store: Store, modality: str, ids: pa.ChunkedArray) -> pa.Table:
    query = """SELECT id, labels, vector FROM hashdb_entries JOIN hashdb_vectors USING (arrival)
        WHERE modality = ? AND id IN (SELECT unnest(?)) ORDER BY arrival"""
    return store.sql(query, [modality, ids.to_pylist()])


def _precision(store: Store, modality: str, queries: pa.Table, rank: Rank) -> Floats:
    """Each query's share of its hits that have one of its labels. Only labelled items can be judged, or be hits."""
    vectors, wanted = np.stack(queries["vector"].to_numpy()), queries.select(["id", "labels"]).to_pylist()
    hits = store.search(modality, vectors, DEFAULT_K + 1, rank=rank, where="len(labels) > 0", columns="labels")
    right: list[list[bool]] = [[] for _ in wanted]
    for hit in hits.to_pylist():
        if hit["id"] != (query := wanted[hit["query"]])["id"]:
            right[hit["query"]].append(not set(query["labels"]).isdisjoint(hit["labels"]))
    return np.array([np.mean(own[:DEFAULT_K] or 0) for own in right])


def _verdict(modality: str, gains: Floats, rank: str) -> str:
    if gains.mean() <= max(SMALLEST_LEAD, 2 * gains.std() / np.sqrt(len(gains))):
        return f"{modality} queries: a rebuild is not worth it, since a fresh store's codes do no better."
    unused = "" if rank in ("hamming", "soft") else f" But this store ranks by {rank}, which does not use the codes."
    return f"{modality} queries: a rebuild would raise the codes' p10 by {gains.mean():.3f}.{unused}"
