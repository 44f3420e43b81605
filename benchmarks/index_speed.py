"""What the index folder is for: columns, new filters, opening at once, and leading at every size.

    python benchmarks/index_speed.py DATA WORK --release PYTHON [--only WORD...]

DATA holds cifar100.parquet. The stores and the peers' indexes are built in WORK, and kept there for the next run.
PYTHON has hashdb 0.1 installed, with its server, and makes the stores that it is measured on in WORK/release.
Every answer is checked, against the peer's or against SQL's.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import serve_load
from rows import QUERIES, Pair, Row, faster, main, ms, per_kernel
from shop import COLUMNS, Shop
from stores import Stores
from timing import mean_each, side_by_side

import hashdb

SIZES = (5_000, 10_000, 20_000, 30_000, 50_000, 100_000, 200_000)
#: Prints how long opening and the first searches took, and after more searches, the process's private memory.
SEARCHER = """
import re, sys, time, numpy, pyarrow
from hashdb import connect
def private(): return 1024 * int(re.search(r"Anonymous: *(\\d+)", open("/proc/self/smaps_rollup").read())[1])
queries, before, start = numpy.load(sys.argv[2]), private(), time.perf_counter()
store = connect(sys.argv[1], read_only=True, threads=1)
first = [store.search("image", queries[0])["distance"].to_pylist() for _ in range(int(sys.argv[3]))]
taken = time.perf_counter() - start
for query in queries: store.search("image", query)
print(taken, private() - before, sum(first[0]), flush=True)
sys.stdin.read()
"""


class Table:
    PARTS = ("columns", "filters", "opening", "flat", "ivf", "sizes", "memory", "server")

    def __init__(self, data: Path, work: Path, items: int, release: Path) -> None:
        self.stores, self.items, self.release = Stores(data, work), items, release
        self.queries = self.stores.mixtures.queries(QUERIES)
        np.save(work / "queries.npy", self.queries)

    @cached_property
    def shop(self) -> Shop:
        return Shop(self.stores.data, self.stores.folder, self.items // 10)

    def columns(self) -> Iterator[Row]:
        shop, store = self.shop, self.shop.store()
        ids = np.random.default_rng(0).integers(0, shop.items, QUERIES).tolist()

        def by_vector(number: int) -> Any:
            return store.search("image", shop.queries[number], columns=COLUMNS)

        def by_id(number: int) -> Any:
            return store.search(id=ids[number], columns=COLUMNS)

        def lance_by_id(number: int) -> Any:
            item = shop.lance.search().where(f"id = {ids[number]}").select(["vector"]).limit(1).to_arrow()
            return shop.by_lance(item["vector"][0].values.to_numpy())

        for name, ours, theirs in (
            ("Two columns", by_vector, lambda number: shop.by_lance(shop.queries[number])),
            ("By id, with two columns", by_id, lance_by_id),
        ):
            for number in range(20):
                shop.check_columns(ours(number)), shop.check_columns(theirs(number))
            yield faster(f"{name}, beside LanceDB", self.compared(ours, theirs), 10, 25)

    def filters(self) -> Iterator[Row]:
        """Each filter is new, and keeps from 1% to 99% of the items."""
        shop, store, prices = self.shop, self.shop.store(), np.random.default_rng(0)

        def ours(number: int) -> None:
            price = prices.uniform(1, 99)
            hits = store.search("image", shop.queries[number], where=f"price < {price}")
            assert len(hits) == 10 and (shop.prices[hits["id"].to_numpy()] < price).all()

        def theirs(number: int) -> None:
            shop.by_lance(shop.queries[number], f"price < {prices.uniform(1, 99)}", ())

        exact = """SELECT id, distance FROM hashdb_distances('image', ?) JOIN hashdb_items USING (id)
            WHERE price < 7.5 ORDER BY distance, arrival LIMIT 10"""
        hits = store.search("image", shop.queries[0], where="price < 7.5")
        assert hits.drop_columns("query") == store.sql(exact, [shop.queries[0].tolist()]), "SQL and Python differ"
        yield faster("A new filter on one column, beside LanceDB", self.compared(ours, theirs, 30), 1.5, 5)

    def opening(self) -> Iterator[Row]:
        """The release loads in its first search, and sorts in its second."""
        times = side_by_side(*(lambda side=side: self.searchers(side, 1)[0][0] for side in (0, 1)))
        yield faster("Open and first search, beside 0.1's load and sort", times, 50, 200)

    def flat(self) -> Iterator[Row]:
        def rows(name: str, labelled: float, must: float) -> Iterator[Row]:
            pair, title = Pair(self.stores.built(self.items, labelled), self.queries), f"One query, {name}"
            return per_kernel(
                lambda kernel: faster(f"{title}{kernel}, beside Faiss flat", pair.one_by_one(), must, 2 * must)
            )

        yield from rows("labelled", 1.0, 30)
        yield from rows("9 in 10 unlabelled", 0.1, 15)

    def ivf(self) -> Iterator[Row]:
        """Faiss probes the fewest lists at which its recall rounds to 1.000. Its time leaves out encoding the query."""
        pair, lists = Pair(self.stores.built(self.items // 10), self.queries), 4 * int((self.items // 10) ** 0.5)
        codes, file = pair.flat.reconstruct_n(0, pair.flat.ntotal), self.stores.folder / f"ivf-{self.items}.faiss"
        if not file.exists():
            index = faiss.index_binary_factory(128, f"BIVF{lists}")
            index.train(codes[: 40 * lists]), index.add(codes), faiss.write_index_binary(index, str(file))
        index, true = faiss.read_index_binary(str(file)), pair.flat.search(pair.codes, 10)[0]
        while np.mean(index.search(pair.codes, 10)[0] <= true[:, -1:]) < 0.9995:
            index.nprobe = max(index.nprobe + 1, index.nprobe * 5 // 4)
        assert pair.store.search("image", self.queries)["distance"].to_pylist() == true.ravel().tolist()

        def row(kernel: str) -> Row:
            times = self.compared(
                lambda number: pair.store.search("image", self.queries[number]),
                lambda number: index.search(pair.codes[number : number + 1], 10),
            )
            return faster(
                f"One query of {len(codes):,}{kernel}, beside Faiss IVF, nprobe {index.nprobe}", times, 1.5, 3
            )

        yield from per_kernel(row)

    def sizes(self) -> Iterator[Row]:
        times = {size: Pair(self.stores.built(size, rounds=2), self.queries).one_by_one() for size in SIZES}
        behind = max((size for size, (ours, theirs) in times.items() if ours >= theirs), default=0)
        size = next((size for size in SIZES if size > behind), None)
        shown = map(ms, times[size or behind])
        yield Row("The size from which we beat Faiss flat", *shown, size or np.inf, 50_000, 10_000, True)

    def memory(self) -> Iterator[Row]:
        ours, theirs = (np.mean([private for _, private, _ in self.searchers(side, 4)]) for side in (0, 1))
        sizes = f"{ours / 1e6:,.1f} MB", f"{theirs / 1e6:,.1f} MB"
        yield Row(
            "Private memory of each of four processes, as a share of 0.1's", *sizes, ours / theirs, 0.25, 0.1, True
        )

    def server(self) -> Iterator[Row]:
        pythons, paths = (
            (sys.executable, self.release),
            (self.upgraded(self.items // 10), self.released(self.items // 10)),
        )
        with hashdb.connect(paths[0], read_only=True) as store:
            expected = [store.search("image", query)["distance"].to_pylist() for query in self.queries]
        with ExitStack() as stack:
            ports = [stack.enter_context(serve_load.server(*side)) for side in zip(paths, pythons, strict=True)]
            rates = side_by_side(
                *(lambda port=port: serve_load.rate(port, self.queries.tolist(), expected) for port in ports)
            )
        shown = (f"{rate:,.0f} a second" for rate in rates)
        yield Row("POST /search, 16 clients, beside 0.1: times as many", *shown, rates[0] / rates[1], 3, 10)

    def released(self, items: int) -> Path:
        """A store that the release made."""
        script = "import sys; from pathlib import Path; from stores import Stores\n"
        script += "print(Stores(*map(Path, sys.argv[1:3])).built(int(sys.argv[3])))"
        command = [
            self.release,
            "-c",
            script,
            self.stores.data.resolve(),
            self.stores.folder.resolve() / "release",
            str(items),
        ]
        return Path(subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip())

    def upgraded(self, items: int) -> Path:
        """A copy of that, so that both sides search the same codes."""
        if not (path := self.stores.folder / f"upgraded-{items}.duckdb").exists():
            shutil.copy(self.released(items), path)
        hashdb.connect(path).search("image", self.queries[0])
        return path

    def searchers(self, side: int, count: int) -> list[tuple[float, ...]]:
        """What so many processes print, ours on side 0 and the release's on side 1, while they all run."""
        path = self.released(self.items) if side else self.upgraded(self.items)
        command = [
            self.release if side else sys.executable,
            "-P",
            "-c",
            SEARCHER,
            path,
            self.stores.folder / "queries.npy",
        ]
        with ExitStack() as stack:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            running = [stack.enter_context(subprocess.Popen([*command, str(1 + side)], **pipes)) for _ in range(count)]
            printed = [tuple(map(float, process.stdout.readline().split())) for process in running]
        first = hashdb.connect(self.upgraded(self.items), read_only=True).search("image", self.queries[0])
        assert {total for *_, total in printed} == {sum(first["distance"].to_pylist())}, "the distances differ"
        return printed

    @staticmethod
    def compared(ours: Callable[[int], object], theirs: Callable[[int], object], count: int = QUERIES) -> list[float]:
        return side_by_side(lambda: mean_each(ours, range(count)), lambda: mean_each(theirs, range(count)), turns=5)


if __name__ == "__main__":
    main(Table, __doc__, ("faiss-cpu", "lancedb", "duckdb"), release=Path)
