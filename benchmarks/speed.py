"""The speed table: hashdb's public API beside a peer, as ratios from one run. Distances are checked against Faiss's.

    python benchmarks/speed.py DATA WORK [--items N] [--only WORD...]

DATA holds cifar100.parquet. The stores are built in WORK, and kept there for the next run.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import faiss
import hashdb.cli
import numpy as np
import pyarrow.parquet as pq
from stores import Stores, query_codes, stored_codes
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from timing import machine, mean_each, seconds, side_by_side

import hashdb
from hashdb.bits import unpack
from hashdb.index.index import Index
from hashdb.index.scan import KERNELS
from hashdb.index.weights import summed

QUERIES = 200
#: Faiss takes the same time for every query, so fewer are timed.
FAISS_QUERIES = 40


class Row(NamedTuple):
    """`ratio` must be at least `must`, or at most that if `lower_is_better`."""

    measure: str
    ours: str
    peer: str
    ratio: float
    must: float
    goal: float
    lower_is_better: bool = False

    def verdict(self) -> str:
        def reached(target: float) -> bool:
            return self.ratio <= target if self.lower_is_better else self.ratio >= target

        return "goal met" if reached(self.goal) else "ok" if reached(self.must) else "MISSED"


def ms(time: float) -> str:
    return f"{time * 1e3:,.2f} ms"


def faster(measure: str, times: list[float], must: float, goal: float) -> Row:
    return Row(f"{measure}: times faster", ms(times[0]), ms(times[1]), times[1] / times[0], must, goal)


def slower(measure: str, times: list[float], must: float, goal: float) -> Row:
    return Row(f"{measure}: times as long", ms(times[0]), ms(times[1]), times[0] / times[1], must, goal, True)


def per_kernel(rows: Callable[[str], Row]) -> Iterator[Row]:
    """The targets are for the machine's best kernel. AVX2 is shown beside it."""
    yield rows("")
    if "avx2" in KERNELS[1:]:
        os.environ["HASHDB_KERNEL"] = "avx2"
        yield rows(", AVX2")._replace(must=float("nan"))
        del os.environ["HASHDB_KERNEL"]


class Pair:
    """A warm read-only store, and Faiss over the same codes."""

    def __init__(self, path: Path, queries: np.ndarray, versions: int = 1, threads: int = 1) -> None:
        self.store, self.queries, self.versions = (
            hashdb.connect(path, read_only=True, threads=threads),
            queries,
            versions,
        )
        self.ids, codes = stored_codes(path)
        self.codes = query_codes(path, queries, versions)
        self.flat = faiss.IndexBinaryFlat(128 * versions)
        self.flat.add(np.tile(codes, versions).view(np.uint8))

    def one_by_one(self, options: dict[str, Any] | None = None, parameters: Any = None) -> list[float]:
        def ours(number: int) -> np.ndarray:
            return self.store.search("image", self.queries[number], last_k=self.versions, **options or {})

        def theirs(number: int) -> np.ndarray:
            return self.flat.search(self.codes[number : number + 1], 10, params=parameters)[0][0]

        for number in range(FAISS_QUERIES):
            assert ours(number)["distance"].to_pylist() == theirs(number).tolist(), "the distances differ"
        return side_by_side(lambda: mean_each(ours, range(QUERIES)), lambda: mean_each(theirs, range(FAISS_QUERIES)))


class Table:
    def __init__(self, stores: Stores, items: int) -> None:
        self.stores, self.items = stores, items
        self.queries = stores.mixtures.queries(1000)

    @cached_property
    def labelled(self) -> Path:
        return self.stores.built(self.items)

    def single(self) -> Iterator[Row]:
        pair = Pair(self.labelled, self.queries)
        yield from per_kernel(lambda kernel: faster(f"One query, labelled, K=1{kernel}", pair.one_by_one(), 20, 50))
        for share in (1, 50):
            allowed = np.packbits(pair.ids % 200 < 2 * share, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(pair.ids), faiss.swig_ptr(allowed))
            times = pair.one_by_one({"where": f"id % 200 < {2 * share}"}, faiss.SearchParameters(sel=selector))
            yield faster(f"A repeated where that keeps {share}%", times, 3, 10)

    def unlabelled(self) -> Iterator[Row]:
        pair = Pair(self.stores.built(self.items, labelled=0.1), self.queries)
        yield from per_kernel(lambda kernel: faster(f"One query, 9 in 10 unlabelled{kernel}", pair.one_by_one(), 8, 20))

    def batch(self) -> Iterator[Row]:
        pair = Pair(self.labelled, self.queries, threads=2)
        calls = lambda: pair.store.search("image", self.queries, last_k=1), lambda: pair.flat.search(pair.codes, 10)
        faiss.omp_set_num_threads(2)
        with threadpool_limits(2):
            assert np.array_equal(calls[0]()["distance"], calls[1]()[0].ravel()), "the distances differ"
            measures = lambda: seconds(calls[0]), lambda: seconds(calls[1])
            yield from per_kernel(
                lambda kernel: faster(f"1,000 queries, 2 threads{kernel}", side_by_side(*measures), 10, 30)
            )
        faiss.omp_set_num_threads(1)

    def versions(self) -> Iterator[Row]:
        pair = Pair(self.labelled, self.queries[:QUERIES], versions=10)
        yield from per_kernel(lambda kernel: faster(f"One query, K=10{kernel}", pair.one_by_one(), 50, 200))

    def random(self) -> Iterator[Row]:
        """No learner makes random codes, so this row alone goes below the public API."""
        numbers = np.random.default_rng(0)
        codes = numbers.integers(0, 2**64, (self.items + 10, 2), np.uint64)
        queries = [summed(unpack(code, 128)[None, None]) for code in codes[self.items :]]
        plain = Index().extended(codes[: self.items], np.arange(self.items, dtype=np.uint32))
        indexes = plain.sorted(), plain
        assert all(np.array_equal(*(index.nearest(query, 10) for index in indexes)) for query in queries)
        measures = (lambda index=index: mean_each(lambda query: index.nearest(query, 10), queries) for index in indexes)
        yield slower("Random codes, beside our plain scan", side_by_side(*measures, turns=15), 1.15, 1.0)

    def sql(self) -> Iterator[Row]:
        path = self.stores.built(self.items, method="cph")
        with duckdb.connect(path, read_only=True, config={"threads": 1}) as connection:
            query = self.queries[0].tolist()
            calls = (
                lambda: connection.execute("FROM hashdb_search('image', ?, last_k := 10)", [query]).fetchall(),
                lambda: connection.execute(
                    "SELECT id, bit_count(xor(hashdb_word0, ?)) AS d FROM hashdb_entries ORDER BY d LIMIT 10",
                    [12345 << 40],
                ).fetchall(),
            )
            found = calls[0]()
            times = side_by_side(lambda: seconds(calls[0]), lambda: seconds(calls[1]), turns=9)
        hits = hashdb.connect(path, read_only=True).search("image", query, last_k=10).to_pydict()
        assert found == list(zip(hits["id"], hits["distance"], strict=True)), "SQL and Python differ"
        yield slower("hashdb_search, 64 bits, K=10, beside a bare top-k", times, 3.5, 2)

    def cold(self) -> Iterator[Row]:
        for package in (hashdb, hashdb.cli):  # as an install does
            compileall.compile_dir(package.__path__[0], quiet=1)
        np.save(query := self.stores.folder / "query.npy", self.queries[0])
        commands = (
            [
                Path(sys.executable).with_name("hashdb"),
                "query",
                "--image",
                query,
                "--db",
                self.stores.built(self.items // 10),
            ],
            [sys.executable, "-c", "import duckdb, numpy, pyarrow"],
        )
        measures = (lambda c=c: seconds(lambda: subprocess.run(c, check=True, capture_output=True)) for c in commands)
        yield slower("hashdb query from cold, beside the imports", side_by_side(*measures, turns=11), 2, 1.3)

    def bulk(self) -> Iterator[Row]:
        """A labelled row needs only its detail bits projected. An unlabelled one also needs the lift and scores."""
        file, first = self.stores.wide(self.items // 10)
        with hashdb.connect(first, read_only=True) as store:
            classes = store.info()["classes"]
            [function] = store.sql("FROM hashdb_functions").to_pylist()
        hidden, weights = (np.array(function[name], np.float32).T for name in ("hidden_weights", "weights"))
        detail = weights[:512, 64:].astype(np.float64)
        concepts = np.resize(weights, (len(weights), 64 + classes))

        def by_numpy(labelled: bool) -> None:
            # Read as hashdb reads it. PyArrow's defaults are slower, which would flatter us.
            for batch in pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(2048):
                vectors = batch["image"].flatten().to_numpy().reshape(len(batch), -1)
                vectors @ detail
                if not labelled:
                    np.hstack([vectors, np.maximum(vectors @ hidden, 0)]) @ concepts

        for kind, options in (("labelled", {}), ("unlabelled", {"metadata": "label"})):
            ours = partial(self.ingest, first, file, train="never", **options)
            times = side_by_side(ours, partial(seconds, partial(by_numpy, not options)), turns=1 if options else 5)
            yield slower(f"Ingest of {self.items // 10:,} x 512, {kind}, beside NumPy", times, 2, 1.3)

    def growth(self) -> Iterator[Row]:
        chunk = self.stores.next_chunk(self.items)
        paths = self.labelled, self.stores.built(10_000, rounds=1)
        times = side_by_side(*(lambda path=path: self.ingest(path, chunk) for path in paths), turns=5)
        yield slower("10,000 rows in, beside the same into 10,000 items", times, 1.5, 1.1)

        scratch = shutil.copy(self.labelled, self.stores.folder / "scratch.duckdb")
        with hashdb.connect(scratch, read_only=True, threads=1) as reader:
            load = sum(seconds(lambda: reader.search("image", self.queries[0])) for _ in range(2))
            hashdb.connect(scratch).ingest(chunk)
            after = sum(seconds(lambda: reader.search("image", self.queries[0])) for _ in range(2))
        yield slower("Two searches after that round, beside loading and sorting", [after, load], 0.1, 0.1)

    def size(self) -> Iterator[Row]:
        yield Row("File: bytes an item", "", "", self.labelled.stat().st_size / self.items, 32, 24, True)
        script = Path(__file__).with_name("memory.py")
        output = subprocess.run([sys.executable, script, self.labelled], check=True, capture_output=True).stdout
        warm, peak = (int(number) / self.items for number in output.split())
        yield Row("Memory, warm: bytes an item", "", "", warm, 48, 32, True)
        yield Row("Memory, peak: bytes an item", "", "", peak, 96, 64, True)

    def ingest(self, original: Path, chunk: Any, **options: Any) -> float:
        scratch = shutil.copy(original, self.stores.folder / "scratch.duckdb")
        os.sync()  # or the commit would wait for the copy to reach the disk
        return seconds(lambda: hashdb.connect(scratch, threads=1).ingest(chunk, **options))


PARTS = ("single", "unlabelled", "batch", "versions", "random", "sql", "cold", "bulk", "growth", "size")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--items", type=int, default=10_000_000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    table, rows = Table(Stores(arguments.data, arguments.work), arguments.items), []
    faiss.omp_set_num_threads(1)
    with threadpool_limits(1):
        for part in arguments.only:
            for row in getattr(table, part)():
                targets = ["", "", ""] if np.isnan(row.must) else [row.must, row.goal, row.verdict()]
                rows.append([row.measure, row.ours, row.peer, f"{row.ratio:.3g}", *targets])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(f"{machine('faiss-cpu', 'duckdb')}; kernel {KERNELS[0]}; {arguments.items:,} items")
    print(tabulate(rows, ["Measure", "hashdb", "Peer", "Figure", "Must", "Goal", ""], "github", disable_numparse=True))
    sys.exit(any(row[-1] == "MISSED" for row in rows))
