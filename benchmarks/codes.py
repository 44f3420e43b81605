"""Exact search of the learned codes, beside Faiss over the same codes; and what a large store costs to open and keep.

Faiss is given the queries already encoded. `small` uses a hundredth of the rows, and `ivf` a tenth.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np

import hashdb
from benchmarks.data import Mixtures, cached_store, code_store, next_round, to_matrix, unit
from benchmarks.harness import QUERIES, Row, Run, Table, copy_of, in_new_process, memory_mb, once, ratio, timed, versus

OPTIONS = {"rows": 10_000_000}


def encode(function: dict[str, Any], vectors: np.ndarray) -> np.ndarray:
    """A row of the view `hashdb_functions`, applied as docs/format.md says. It gives packed bytes."""
    x = unit(vectors.astype(float)) if function["normalize"] else vectors.astype(float)
    x = (np.sign(x) * np.sqrt(np.abs(x)) if function["root"] else x) - function["center"]
    x = unit(x) if function["unit"] else x
    if function["hidden_weights"]:
        x = np.hstack([x, np.maximum(x @ np.transpose(function["hidden_weights"]) + function["hidden_bias"], 0)])
    return np.packbits(x @ np.transpose(function["weights"]) + function["bias"] > 0, axis=1, bitorder="little")


class Pair:
    """A store, and Faiss's flat index of its codes. For several versions, Faiss has each code that many times over."""

    def __init__(self, path: Path, queries: np.ndarray, versions: int = 1, threads: int = 1) -> None:
        store = hashdb.connect(path, read_only=True, threads=threads)
        stored, functions = store.sql("FROM hashdb_codes"), store.sql("FROM hashdb_functions ORDER BY round")
        self.search, self.queries = partial(store.search, "image", rank="hamming", last_k=versions), queries
        self.ids, self.stored = stored["id"].to_numpy(), np.tile(to_matrix(stored["code"]), versions).view(np.uint8)
        self.codes = np.hstack([encode(function, queries) for function in functions[-versions:].to_pylist()])
        self.flat = faiss.IndexBinaryFlat(8 * self.codes.shape[1])
        self.flat.add(self.stored)

    def row(self, measure: str, where: str | None = None, parameters: Any = None, index: Any = None) -> Row:
        """Checks the distances against the flat index, and then times that one or another."""
        true = self.flat.search(self.codes[:40], 10, params=parameters)[0].ravel()
        assert np.array_equal(self.search(self.queries[:40], where=where)["distance"], true), "the distances differ"
        index = index or self.flat
        return versus(
            measure,
            lambda number: self.search(self.queries[number], where=where),
            f"Faiss {type(index).__name__}",
            lambda number: index.search(self.codes[number : number + 1], 10, params=parameters),
        )


def queries(run: Run) -> np.ndarray:
    return Mixtures(run.data, 96).queries()


def flat(run: Run) -> Table:
    pair = Pair(code_store(run, run.rows), queries(run))
    yield pair.row("Labelled items")
    allowed = np.packbits(pair.ids % 200 < 2, bitorder="little")
    selector = faiss.IDSelectorBitmap(len(allowed), faiss.swig_ptr(allowed))
    yield pair.row("A filter seen before, which keeps 1%", "id % 200 < 2", faiss.SearchParameters(sel=selector))
    yield Pair(code_store(run, run.rows), pair.queries, versions=10).row("last_k=10")


def batch(run: Run) -> Table:
    pair = Pair(code_store(run, run.rows), queries(run), threads=2)
    ours, theirs = lambda _: pair.search(pair.queries), lambda _: pair.flat.search(pair.codes, 10)
    faiss.omp_set_num_threads(2)
    assert np.array_equal(ours(0)["distance"], theirs(0)[0].ravel()), "the distances differ"
    yield versus("1,000 queries on 2 threads", ours, "Faiss IndexBinaryFlat", theirs, 1, 3)
    faiss.omp_set_num_threads(1)


def unlabelled(run: Run) -> Table:
    yield Pair(code_store(run, run.rows, labelled=0.1), queries(run)).row("Nine in ten unlabelled")


def small(run: Run) -> Table:
    yield Pair(code_store(run, run.rows // 100, rounds=2), queries(run)).row(f"{run.rows // 100:,} items")


def ivf(run: Run) -> Table:
    """Faiss probes the fewest lists at which its recall rounds to 1.000."""
    items = run.rows // 10
    pair, lists, file = Pair(code_store(run, items), queries(run)), 4 * int(items**0.5), run.work / f"ivf-{items}"

    def build() -> None:
        index = faiss.index_binary_factory(128, f"BIVF{lists}")
        index.train(pair.stored[: 40 * lists])
        index.add(pair.stored)
        faiss.write_index_binary(index, str(file))

    once(run.work, file.name, build)
    index, codes = faiss.read_index_binary(str(file)), pair.codes[:QUERIES]
    tenth = pair.flat.search(codes, 10)[0][:, -1:]
    while np.mean(index.search(codes, 10)[0] <= tenth) < 0.9995:
        index.nprobe = max(index.nprobe + 1, index.nprobe * 5 // 4)
    yield pair.row(f"{items:,} items, beside nprobe {index.nprobe}", index=index)


def random(run: Run) -> Table:
    """Vectors of pure noise get random codes, among which nothing can be skipped."""
    noise = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    asked, rounds = noise((QUERIES, 64)), np.array_split(np.arange(run.rows), 20)
    chunks = ({"id": ids, "image": noise((len(ids), 64))} for ids in rounds)
    path = run.work / f"random-{run.rows}.duckdb"
    cached_store(path, chunks, later="never", bits=64, detail_bits=64, keep_features=False)
    yield Pair(path, asked).row("Random 64-bit codes")


def searcher(path: Path, asked: np.ndarray) -> tuple[float, float, float]:
    """In a new process: the seconds to open and search, and the MB, shared and its own, that more searches leave."""
    connect, fields = hashdb.connect, ("RssFile", "RssAnon")  # the first use of that name imports the store
    before = [*map(memory_mb, fields)]
    store, opening = timed(partial(connect, path, read_only=True, threads=1))
    times = [timed(store.search, "image", query)[1] for query in asked]
    return opening + times[0], *np.subtract([*map(memory_mb, fields)], before)


def costs(run: Run) -> Table:
    path, asked = code_store(run, run.rows), queries(run)[:QUERIES]
    opening, shared, own = np.median([in_new_process(searcher, path, asked) for _ in range(3)], axis=0)
    with copy_of(run, path) as copy:
        shutil.rmtree(f"{copy}.index")
        rebuilding = in_new_process(searcher, copy, asked[:1])[0]
    figures = {
        "Opening the store, and its first search, ms": 1000 * opening,
        "Making the index again, s": rebuilding,
        "The file, bytes an item": path.stat().st_size / run.rows,
        "The index folder, bytes an item": hashdb.connect(path, read_only=True).info()["index"]["bytes"] / run.rows,
        "A searching process's shared memory, bytes an item": 1e6 * shared / run.rows,
        "Its own memory, MB": own,
    }
    yield from ({"Measure": name, "Figure": figure} for name, figure in figures.items())


def growth(run: Run) -> Table:
    def seconds(original: Path) -> float:
        with copy_of(run, original) as path, hashdb.connect(path, threads=1) as store:
            return timed(store.ingest, chunk)[1]

    chunk, paths = next_round(run, run.rows), (code_store(run, run.rows), code_store(run, 10_000, rounds=1))
    large, little = np.median([[*map(seconds, paths)] for _ in range(5)], axis=0)
    yield ratio(f"10,000 rows into {run.rows:,} items", large, "Into 10,000", little)


PARTS = flat, batch, unlabelled, small, ivf, random, costs, growth
