"""hashdb beside the approximate indexes a user might pick instead, on the same learned codes. One thread, top 10.

    python benchmarks/peers.py DATA WORK [--items N]

Recall is the share of a peer's ten hits that are no farther than the true tenth, so a tie costs it nothing.
Each peer is shown at several settings of its search. Build times are on every core.
"""

import argparse
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import faiss
import numpy as np
import pyarrow as pa
from stored_codes import query_codes, stored_codes
from stores import Stores
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from timing import machine, mean_each, seconds
from usearch.index import Index as USearch

import hashdb
from hashdb.arrays import to_lists

QUERIES = 200
#: A name, the distances of a query's hits by its number, the seconds to build, and the bytes held.
Peer = tuple[str, Callable[[int], np.ndarray], float, int]


def by_hashdb(path: Path, queries: np.ndarray) -> Iterator[Peer]:
    shutil.rmtree(f"{path}.index", ignore_errors=True)
    store = hashdb.connect(path, read_only=True, threads=1)
    built, held = seconds(lambda: store.search("image", queries[0])), store.info()["index"]["bytes"]
    yield "hashdb, with encoding the query", lambda n: store.search("image", queries[n])["distance"], built, held


def by_faiss(codes: np.ndarray, queries: np.ndarray) -> Iterator[Peer]:
    lists = 4 * int(np.sqrt(len(codes)))
    for name, index, setting, values in (
        ("IndexBinaryFlat", faiss.IndexBinaryFlat(128), "", [""]),
        (f"IndexBinaryIVF, {lists} lists", faiss.index_binary_factory(128, f"BIVF{lists}"), "nprobe", [8, 32, 128]),
        ("IndexBinaryHNSW, M=16", faiss.IndexBinaryHNSW(128, 16), "efSearch", [16, 64, 256]),
        ("IndexBinaryMultiHash, 8 x 16 bits", faiss.IndexBinaryMultiHash(128, 8, 16), "nflip", [0, 1]),
    ):
        faiss.omp_set_num_threads(os.cpu_count())
        built = seconds(lambda index=index: (index.train(codes[: 40 * lists]), index.add(codes)))
        faiss.omp_set_num_threads(1)
        held = faiss.serialize_index_binary(index).nbytes
        for value in values:
            if setting:
                setattr(getattr(index, "hnsw", index), setting, value)
            title = f"Faiss {name}" + (f", {setting}={value}" if setting else "")
            yield title, lambda n, index=index: index.search(queries[n : n + 1], 10)[0][0], built, held


def by_usearch(codes: np.ndarray, queries: np.ndarray) -> Iterator[Peer]:
    index = USearch(ndim=128, metric="hamming", dtype="b1")
    built = seconds(lambda: index.add(np.arange(len(codes)), codes))
    for expansion in (16, 64, 256):
        index.expansion_search = expansion
        search = lambda n: index.search(queries[n], 10, threads=1).distances  # noqa: E731
        yield f"USearch, expansion={expansion}", search, built, index.serialized_length


def by_cosine(stores: Stores, items: int, queries: np.ndarray) -> list[object]:
    """Exact on the floats, which is another ranking: recall does not apply."""
    vectors = np.concatenate([stores.mixtures.draw(items // 20, number)[0] for number in range(20)])
    with duckdb.connect(config={"threads": 1}) as connection:
        kind = f"FLOAT[{vectors.shape[1]}]"
        connection.register("given", pa.table({"id": np.arange(len(vectors)), "vector": to_lists(vectors)}))
        built = seconds(
            lambda: connection.execute(f"CREATE TABLE items AS SELECT id, vector::{kind} AS vector FROM given")
        )
        search = f"SELECT id FROM items ORDER BY array_cosine_distance(vector, ?::{kind}) LIMIT 10"
        taken = mean_each(lambda query: connection.execute(search, [query.tolist()]).fetchall(), queries[:10])
    return ["DuckDB array_cosine_distance, on the floats", None, taken * 1e3, built, vectors[0].nbytes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    stores = Stores(arguments.data, arguments.work)
    path, queries = stores.built(arguments.items), stores.mixtures.queries(QUERIES)
    codes, asked = stored_codes(path)[1].view(np.uint8), query_codes(path, queries, 1)
    tenth, rows = faiss.knn_hamming(asked, codes, 10)[0][:, -1], []
    for peers in (by_hashdb(path, queries), by_faiss(codes, asked), by_usearch(codes, asked)):
        for name, search, built, held in peers:
            with threadpool_limits(1):
                recall = np.mean([np.sum(np.asarray(search(n)) <= tenth[n]) / 10 for n in range(QUERIES)])
                rows.append([name, recall, mean_each(search, range(QUERIES)) * 1e3, built, held // len(codes)])
    rows.append(by_cosine(stores, arguments.items, queries))
    print(f"{machine('faiss-cpu', 'usearch', 'duckdb')}; {arguments.items:,} items")
    headers = ["", "Recall", "Query, ms", "Build, s", "Bytes an item"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".3f", ".3f", ".1f"]))
