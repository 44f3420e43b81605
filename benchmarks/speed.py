"""The speed table: hashdb's public API beside a peer, as ratios from one run. Distances are checked against Faiss's.

    python benchmarks/speed.py DATA WORK [--items N] [--only WORD...]

DATA holds cifar100.parquet. The stores are built in WORK, and kept there for the next run.
"""

import compileall
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import duckdb
import faiss
import hashdb.cli
import numpy as np
import pyarrow.parquet as pq
from rows import QUERIES, Pair, Row, faster, main, per_kernel, slower
from stores import Stores, copy_store
from threadpoolctl import threadpool_limits
from timing import mean_each, seconds, side_by_side

import hashdb
from hashdb.bits import unpack
from hashdb.index import code_blocks, scan
from hashdb.index.weights import summed


class Table:
    PARTS = ("filters", "batch", "versions", "random", "sql", "cold", "bulk", "growth", "size")

    def __init__(self, data: Path, work: Path, items: int) -> None:
        self.stores, self.items = Stores(data, work), items
        self.queries = self.stores.mixtures.queries(1000)

    @cached_property
    def labelled(self) -> Path:
        return self.stores.built(self.items)

    def filters(self) -> Iterator[Row]:
        pair = Pair(self.labelled, self.queries)
        for share in (1, 50):
            allowed = np.packbits(pair.ids % 200 < 2 * share, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(pair.ids), faiss.swig_ptr(allowed))
            times = pair.one_by_one({"where": f"id % 200 < {2 * share}"}, faiss.SearchParameters(sel=selector))
            yield faster(f"A repeated where that keeps {share}%", times, 3, 10)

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
        sides = [(code_blocks.in_memory(codes[: self.items], class_bits),) for class_bits in (range(64), None)]
        assert all(np.array_equal(*(scan.nearest(side, query, 10)[0] for side in sides)) for query in queries)
        measures = (lambda side=side: mean_each(lambda query: scan.nearest(side, query, 10), queries) for side in sides)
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

        scratch = copy_store(self.labelled, self.stores.folder / "scratch.duckdb")
        shutil.rmtree(f"{scratch}.index")
        with hashdb.connect(scratch, read_only=True, threads=1) as reader:
            load = sum(seconds(lambda: reader.search("image", self.queries[0])) for _ in range(2))
            hashdb.connect(scratch).ingest(chunk)
            after = sum(seconds(lambda: reader.search("image", self.queries[0])) for _ in range(2))
        yield slower("Two searches after that round, beside making the index", [after, load], 0.1, 0.1)

    def size(self) -> Iterator[Row]:
        yield Row("File: bytes an item", "", "", self.labelled.stat().st_size / self.items, 32, 24, True)
        index = hashdb.connect(self.labelled, read_only=True).info()["index"]["bytes"]
        yield Row("Index folder: bytes an item", "", "", index / self.items, np.nan, np.nan)
        script = Path(__file__).with_name("memory.py")
        output = subprocess.run([sys.executable, script, self.labelled], check=True, capture_output=True).stdout
        warm, peak = (int(number) / self.items for number in output.split())
        yield Row("Memory, warm: bytes an item", "", "", warm, 48, 32, True)
        yield Row("Memory, peak: bytes an item", "", "", peak, 96, 64, True)

    def ingest(self, original: Path, chunk: Any, **options: Any) -> float:
        scratch = copy_store(original, self.stores.folder / "scratch.duckdb")
        os.sync()  # or the commit would wait for the copy to reach the disk
        return seconds(lambda: hashdb.connect(scratch, threads=1).ingest(chunk, **options))


if __name__ == "__main__":
    main(Table, __doc__, ("faiss-cpu", "duckdb"))
