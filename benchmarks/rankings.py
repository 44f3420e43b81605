"""What each ranking is for, on real data: the top 10 by the learned codes, by cosine and by the blend.

    python benchmarks/rankings.py DATA

DATA holds cifar100.parquet (superclass, test, resnet), banking77.parquet (label, test, minilm) and mirflickr.parquet
(labels, gist). Each set's items arrive in five rounds, and every setting is the default.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tabulate import tabulate

import hashdb

QUERIES, ROUNDS = 500, 5
#: The file, its labels and its vectors.
SETS = [("cifar100", "superclass", "resnet"), ("banking77", "label", "minilm"), ("mirflickr", "labels", "gist")]
RANKS = ("hamming", "cosine", "blend")


def figures(table: pa.Table, label_column: str, vector_column: str) -> Iterator[list[float]]:
    """For each rank, the share of hits that share a label with the query, and that are true neighbours."""
    vectors = np.stack(table[vector_column].to_numpy()).astype(np.float32)
    labels = [own if isinstance(own, list) else [own] for own in table[label_column].to_pylist()]
    test = table["test"].to_numpy() if "test" in table.column_names else np.arange(len(table)) < QUERIES
    stored, asked = np.flatnonzero(~test), np.flatnonzero(test)[:QUERIES]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = units[asked] @ units.T
    tenth = np.partition(cosines[:, stored], -10, axis=1)[:, [-10]]
    with hashdb.connect(":memory:") as store:
        for rows in np.array_split(stored, ROUNDS):
            store.ingest({"id": rows, "labels": [labels[row] for row in rows], "vector": vectors[rows]})
        for rank in RANKS:
            found = store.search("vector", vectors[asked], rank=rank)["id"].to_numpy().reshape(len(asked), 10)
            pairs = zip(asked.repeat(10), found.ravel(), strict=True)
            same = np.mean([not set(labels[query]).isdisjoint(labels[hit]) for query, hit in pairs])
            yield [same, np.mean(np.take_along_axis(cosines, found, 1) >= tenth - 1e-6)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    rows = [
        [name, rank, *own]
        for name, *columns in SETS
        for rank, own in zip(RANKS, figures(pq.read_table(data / f"{name}.parquet"), *columns), strict=True)
    ]
    print(tabulate(rows, ["Data", "Rank", "Same label", "True neighbours"], "github", floatfmt=".3f"))
