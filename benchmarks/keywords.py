"""Keyword and hybrid search on Banking77's sentences, beside LanceDB's.

    LANCEDB_LOG=error python benchmarks/keywords.py banking77.parquet

Each test sentence is a query, with its own words as the keywords. A hit is right if it has the query's intent.
Both stores have every default, and return the sentence with each hit.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from lancedb.index import FTS
from timing import machine, mean_each, seconds, side_by_side

import hashdb

K = 10
WHERE = "shelf < 10"
Search = Callable[[int], pa.Table]


def searches(items: pa.Table, vectors: np.ndarray, words: list[str], folder: Path) -> dict[str, tuple[Search, Search]]:
    store, table = hashdb.connect(folder / "store.duckdb"), lancedb.connect(folder).create_table("items", items)
    store.ingest(items)
    ours = seconds(lambda: store.search(keywords="card"))
    theirs = seconds(lambda: table.create_index("sentence", config=FTS()))
    print(f"Making the keyword index: hashdb {ours:.2f} s, LanceDB {theirs:.2f} s")

    def hashdb_hybrid(row: int, rank: str = "cosine", where: str | None = None) -> pa.Table:
        options = {"keywords": words[row], "rank": rank, "where": where, "columns": "sentence"}
        return store.search("vector", vectors[row], K, **options)

    def hits(query: Any, *more: str) -> pa.Table:
        return query.select(["id", "sentence", *more]).limit(K).to_arrow()

    def lancedb_hybrid(row: int, where: str | None = None) -> pa.Table:
        query = table.search(query_type="hybrid").vector(vectors[row]).text(words[row]).distance_type("cosine")
        return hits(query.where(where) if where else query)

    return {
        "keywords alone": (
            lambda row: store.search(keywords=words[row], k=K, columns="sentence"),
            lambda row: hits(table.search(words[row], query_type="fts"), "_score"),
        ),
        "cosine alone": (
            lambda row: store.search("vector", vectors[row], K, rank="cosine", columns="sentence"),
            lambda row: hits(table.search(vectors[row]).distance_type("cosine"), "_distance"),
        ),
        "keywords and cosine": (hashdb_hybrid, lancedb_hybrid),
        "the same, filtered to 10%": (
            partial(hashdb_hybrid, where=WHERE),
            partial(lancedb_hybrid, where=WHERE),
        ),
        "keywords and blend": (partial(hashdb_hybrid, rank="blend"), lancedb_hybrid),
    }


def quality(search: Search, wanted: list[str], label_of: dict[int, str]) -> str:
    right = np.zeros((len(wanted), K))
    for row, label in enumerate(wanted):
        found = [label_of[hit] == label for hit in search(row)["id"].to_pylist()]
        right[row, : len(found)] = found
    return f"{right[:, 0].mean():.3f} | {right.mean():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="with the columns id, label, test, sentence and minilm, in random order")
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--timed", type=int, default=100, help="how many of them are timed")
    arguments = parser.parse_args()
    rows = pq.read_table(arguments.file)
    matrix = np.array(rows["minilm"].to_pylist(), np.float32)
    rows = rows.append_column("vector", pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]))
    rows = rows.append_column("shelf", pa.array(np.arange(len(rows)) % 100))
    items = rows.filter(pc.invert(rows["test"])).select(["id", "label", "sentence", "shelf", "vector"])
    queries = rows.filter(rows["test"])[: arguments.queries]
    vectors, words = np.array(queries["vector"].to_pylist(), np.float32), queries["sentence"].to_pylist()
    label_of = dict(zip(items["id"].to_pylist(), items["label"].to_pylist(), strict=True))

    judged = cache(lambda search: quality(search, queries["label"].to_pylist(), label_of))
    print(machine("tantivy", "lancedb"))
    with tempfile.TemporaryDirectory() as folder:
        compared = searches(items, vectors, words, Path(folder))
        print("| Search | P@1 | P@10 | LanceDB's P@1 | P@10 | ms | LanceDB's ms | Times as fast |")
        for name, both in compared.items():
            scores = [*map(judged, both)]
            ours, theirs = side_by_side(*(partial(mean_each, search, range(arguments.timed)) for search in both))
            times = f"{1000 * ours:.1f} | {1000 * theirs:.1f} | {theirs / ours:.1f}"
            print(f"| {name} | {' | '.join(scores)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
