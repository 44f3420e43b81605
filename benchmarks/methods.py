"""hashdb's methods beside Faiss's codes of the same size, on CIFAR-100's ResNet-18 vectors.

    python benchmarks/methods.py DATA

The 25,000 training rows arrive in five rounds with their 20 broad labels. The 100 fine classes are never given to any
method, so they measure whether the neighbours also look alike. Faiss trains on all the rows at once, without labels.
"""

import argparse
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
from sklearn.metrics import average_precision_score
from tabulate import tabulate

import hashdb

QUERIES = 500
STORES = {
    "codebook": ({}, {"": {}, ", --rank soft": {"rank": "soft"}, ", --rerank 200": {"rerank": 200, "k": 10}}),
    "codebook, --bits 64 --detail-bits 0": ({"bits": 64, "detail_bits": 0}, {"": {}}),
    "oh-els": ({"method": "oh-els"}, {"": {}}),
    "cph": ({"method": "cph"}, {"": {}}),
}
#: A name, its bytes an item, and the matrix of distances from each query to each item.
Ranking = tuple[str, int, np.ndarray]


def spread(places: np.ndarray, distances: np.ndarray, items: int) -> np.ndarray:
    matrix = np.full((QUERIES, items), np.inf)
    np.put_along_axis(matrix, places.reshape(QUERIES, -1), distances.reshape(QUERIES, -1), axis=1)
    return matrix


def by_hashdb(items: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> Iterator[Ranking]:
    for name, (settings, searches) in STORES.items():
        with hashdb.connect(":memory:", **settings) as store:
            for rows in np.array_split(np.arange(len(items)), 5):
                store.ingest({"id": rows, "label": labels[rows], "image": items[rows]})
            for suffix, options in searches.items():
                hits = store.search("image", queries, **{"k": len(items)} | options)
                size = store.info()["bits"] // 8 + ("rerank" in options) * items[0].nbytes
                yield name + suffix, size, spread(hits["id"].to_numpy(), hits["distance"].to_numpy(), len(items))


def by_faiss(items: np.ndarray, queries: np.ndarray) -> Iterator[Ranking]:
    """On centred unit vectors, so that the exact index ranks by cosine."""
    items, queries = (vectors - items.mean(axis=0) for vectors in (items, queries))
    faiss.normalize_L2(items)
    faiss.normalize_L2(queries)
    for recipe in ("ITQ128,LSH", "PCAR128,PQ16np", "Flat"):
        index = faiss.index_factory(items.shape[1], recipe)
        index.train(items)
        index.add(items)
        distances, places = index.search(queries, len(items))
        yield f"Faiss {recipe}", index.sa_code_size(), spread(places, distances, len(items))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    table = pq.read_table(parser.parse_args().data / "cifar100.parquet")
    vectors, test = np.stack(table["resnet"].to_numpy()).astype(np.float32), table["test"].to_numpy()
    broad, fine = (np.unique(table[name].to_numpy(), return_inverse=True)[1] for name in ("superclass", "label"))
    stored, asked = np.flatnonzero(~test), np.flatnonzero(test)[:QUERIES]
    shuffle, rows = np.random.default_rng(0).permutation(len(stored)), []
    for name, size, distances in chain(
        by_hashdb(vectors[stored], broad[stored], vectors[asked]), by_faiss(vectors[stored], vectors[asked])
    ):
        order = stored[shuffle[np.argsort(distances[:, shuffle], axis=1, kind="stable")]]  # ties in random order
        same, alike = (classes[order] == classes[asked, None] for classes in (broad, fine))
        whole = np.isfinite(distances).all()
        mean_ap = np.mean([average_precision_score(row, -np.arange(len(row))) for row in same]) if whole else None
        rows.append([name, size, mean_ap, same[:, :10].mean(), alike[:, :10].mean()])
    print(
        tabulate(
            rows, ["", "Bytes an item", "mAP", "Same label in top 10", "Same fine class"], "github", floatfmt=".3f"
        )
    )
