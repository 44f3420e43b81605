"""Search by cosine and by the blend, beside LanceDB, Faiss and USearch: speed, size and recall.

    python benchmarks/cosine_speed.py DATA WORK --release PYTHON [--only WORD...]

DATA holds cifar100.parquet and banking77.parquet. The stores and the peers' indexes are built in WORK, and kept there
for the next run. PYTHON has hashdb 0.1 installed. hashdb runs at its default effort, and each peer at its quickest
setting that finds 0.98 of the true top 10. The plot goes to docs/cosine.png, with USearch if its part has ever run.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow.parquet as pq
from neighbours import Faiss, Point, Search, Setting, USearch, curve, quickest, recall, true_neighbours
from rows import QUERIES, Row, faster, main, ms, slower
from shop import COLUMNS, LANCE_SETTINGS, RECALL, WIDTH, Shop
from timing import mean_each, seconds, side_by_side

import hashdb
from hashdb.arrays import to_matrix

EFFORTS = [(effort,) for effort in (0.05, 0.1, 0.25, 0.5, 1, 2, 4)]
#: The shares of the items that the filters keep.
SHARES = (0.5, 0.01, 0.0001)
#: What recall must reach under filters, deletes and drift, and its goal everywhere.
HARD_RECALL, GOAL_RECALL = 0.97, 0.995
#: An exact search reads every sketch, and the release's rerank takes seconds, so they are asked fewer queries.
SLOW_QUERIES = 20
PLOT = Path(__file__).parent.parent / "docs" / "cosine.png"
#: How long a rerank takes does not depend on how good the codes are, so only the first few rows train.
RELEASE_INGEST = """
import sys, hashdb, pyarrow.parquet as pq
with hashdb.connect(sys.argv[1], threads=1) as store:
    store.ingest(pq.read_table(sys.argv[2])[:5000])
    for file in sys.argv[2:]: store.ingest(file, train="never", on_conflict="skip")
"""
RELEASE_RERANK = """
import sys, time, numpy, hashdb
store, queries = hashdb.connect(sys.argv[1], read_only=True, threads=1), numpy.load(sys.argv[2])
for query in queries[:2]: store.search("image", query, rerank=200)
start = time.perf_counter()
for query in queries: store.search("image", query, rerank=200)
print((time.perf_counter() - start) / len(queries))
"""


def found(store: hashdb.Store, queries: np.ndarray, k: int = 10, **options: Any) -> list[np.ndarray]:
    hits = store.search("image", queries, k, **{"rank": "cosine"} | options)
    return np.split(hits["id"].to_numpy(), np.searchsorted(hits["query"].to_numpy(), range(1, len(queries))))


def recalled(measure: str, figure: float, must: float = HARD_RECALL, ours: str = "", peer: str = "") -> Row:
    return Row(f"Recall, {measure}", ours, peer, figure, must, GOAL_RECALL)


def compared(*searches: Any, count: int = QUERIES) -> list[float]:
    """Each takes a query's number."""
    return side_by_side(*(partial(mean_each, search, range(count)) for search in searches), turns=5)


class Table:
    PARTS = ("lance", "faiss", "usearch", "rerank", "build", "growth", "size", "recall", "drift", "plot")

    def __init__(self, data: Path, work: Path, items: int, release: Path) -> None:
        self.data, self.work, self.release, self.shop = data, work, release, Shop(data, work, items)
        self.queries = self.shop.queries[:QUERIES]

    @cached_property
    def store(self) -> hashdb.Store:
        return self.shop.store()

    def ours(self, number: int, **options: Any) -> Any:
        return self.store.search("image", self.queries[number], **{"rank": "cosine"} | options)

    def lance(self) -> Iterator[Row]:
        shop = self.shop
        theirs = shop.recall([shop.by_lance(query)["id"].to_numpy() for query in self.queries])
        yield recalled(
            "cosine, beside LanceDB", shop.recall(found(self.store, shop.queries)), RECALL, peer=f"{theirs:.3f}"
        )
        few = self.queries[: 5 * SLOW_QUERIES]
        blends = found(self.store, few, rank="blend"), np.array(found(self.store, few, rank="blend", exact=True))
        yield recalled("blend, of its own exact top 10", recall(*blends), RECALL)
        for rank, must, goal in (("cosine", 5, 20), ("blend", 3, 15)):
            ours = partial(self.ours, rank=rank, columns=COLUMNS)
            shop.check_columns(ours(0))
            times = compared(ours, lambda number: shop.by_lance(self.queries[number]))
            yield faster(f"{rank.title()}, with two columns, beside LanceDB", times, must, goal)

    def faiss(self) -> Iterator[Row]:
        return self.beside("Faiss", self.faiss_index())

    def usearch(self) -> Iterator[Row]:
        return self.beside("USearch", self.usearch_index())

    def beside(self, name: str, peer: Faiss | USearch) -> Iterator[Row]:
        """The targets are against the better peer, and so must hold against each."""
        _, reached, setting = quickest(self.curve(name, peer.search, peer.SETTINGS), RECALL)
        name = f"{name} at {', '.join(map(str, setting))} (recall {reached:.3f})"
        times = compared(self.ours, lambda number: peer.search(self.queries[number : number + 1], setting))
        yield faster(f"Cosine, ids only, beside {name}", times, 0.5, 1.5)
        store, queries = self.shop.store(threads=2), self.shop.queries
        batches = (lambda: store.search("image", queries, rank="cosine"), lambda: peer.search(queries, setting, 2))
        times = side_by_side(*(partial(seconds, batch) for batch in batches))
        faiss.omp_set_num_threads(1)
        yield faster(f"1,000 queries, 2 threads, beside {name}", times, 0.5, 1.5)

    def rerank(self) -> Iterator[Row]:
        path, queries = self.shop.folder / "release.duckdb", self.shop.folder / "release-queries.npy"

        def release(script: str, *arguments: Path) -> str:
            return subprocess.check_output([self.release, "-P", "-c", script, path, *arguments], text=True)

        self.shop.once("release", lambda: (path.unlink(missing_ok=True), release(RELEASE_INGEST, *self.shop.files)))
        np.save(queries, self.queries[:SLOW_QUERIES])
        [ours] = compared(partial(self.ours, rank="hamming", rerank=200))
        yield faster("rerank=200, beside 0.1", [ours, float(release(RELEASE_RERANK, queries))], 300, 300)

    def build(self) -> Iterator[Row]:
        assert self.store.info()["items"] == self.shop.lance.count_rows()
        ours, theirs = (float((self.shop.folder / f"{name}.seconds").read_text()) for name in ("hashdb", "lance"))
        measure = "From files to searchable, CPU time, beside LanceDB: times faster"
        yield Row(measure, f"{ours:,.1f} s", f"{theirs:,.1f} s", theirs / ours, 2, 5)

    def growth(self) -> Iterator[Row]:
        tenth = Shop(self.data, self.work, self.shop.items // 10).store()
        times = compared(self.ours, lambda number: tenth.search("image", self.queries[number], rank="cosine"))
        yield slower("Cosine, beside a tenth of the items", times, 4, 2)

    def size(self) -> Iterator[Row]:
        self.ours(0)
        ours, floats = self.store.info()["index"]["bytes"], 4 * WIDTH * self.shop.items
        shown = (f"{size / 1e6:,.0f} MB" for size in (ours, floats))
        yield Row("The index folder, as a share of the float32 features", *shown, ours / floats, 0.65, 0.35, True)

    def recall(self) -> Iterator[Row]:
        shop, file, halved = self.shop, self.shop.folder / "filtered.npy", self.shop.folder / "halved.duckdb"
        ordered = np.sort(shop.prices)
        prices = [ordered[max(round(share * shop.items), 1)] for share in SHARES]
        masks = np.array([shop.prices < price for price in (np.inf, *prices)])
        shop.once("filtered", lambda: np.save(file, true_neighbours(shop.vectors(), self.queries, 100, masks)))
        every, *filtered = np.load(file)
        for k in (1, 100):
            yield recalled(f"k = {k}", recall(found(self.store, self.queries, k), every[:, :k]))
        for share, price, true in zip(SHARES, prices, filtered, strict=True):
            hits = found(self.store, self.queries, where=f"price < {price:.17e}")
            yield recalled(f"a filter that keeps {100 * share:g}%", recall(hits, true[:, :10]))

        def delete() -> None:
            with hashdb.connect(shutil.copy(shop.folder / "shop.duckdb", halved), threads=1) as store:
                store.delete(np.flatnonzero(~masks[1]))

        shop.once("halved", delete)
        hits = found(hashdb.connect(halved, read_only=True, threads=1), self.queries)
        yield recalled("half the items deleted", recall(hits, filtered[0][:, :10]))

    def drift(self) -> Iterator[Row]:
        """Round 1 is sentences, and the others are the first file's pictures. Faiss is trained and tuned on round 1."""
        table = pq.read_table(self.data / "banking77.parquet", columns=["label", "test", "minilm"])
        sentences, test = np.stack(table["minilm"].to_numpy()).astype(np.float32), table["test"].to_numpy()
        first, asked = sentences[~test], sentences[test][:QUERIES]
        later = np.array_split(self.first_file(), 4)
        path = self.shop.folder / "drift.duckdb"

        def ingest() -> None:
            path.unlink(missing_ok=True)
            with hashdb.connect(path, threads=1) as store:
                store.ingest({"label": table["label"].to_numpy()[~test], "image": first, "id": np.arange(len(first))})
                for vectors in later:
                    ids = store.info()["items"] + np.arange(len(vectors))
                    store.ingest({"image": vectors, "id": ids}, train="never")

        def truth(batches: list[np.ndarray], queries: np.ndarray) -> np.ndarray:
            return true_neighbours(batches, queries, 10, np.ones((1, sum(map(len, batches))), bool))[0]

        self.shop.once("drift", ingest)
        peer = Faiss.trained(first, 256).add([first])
        setting = quickest(curve(peer.search, peer.SETTINGS, asked, truth([first], asked)), RECALL).setting
        true, store = truth([first, *later], self.queries), hashdb.connect(path, read_only=True, threads=1)
        [theirs] = curve(peer.add(later).search, [setting], self.queries, true)
        [ours] = curve(self.by_effort(store), [(1,)], self.queries, true)
        shown = ms(ours.seconds), f"{theirs.recall:.3f} in {ms(theirs.seconds)}"
        yield recalled("later rounds unlike the first, beside Faiss built on round 1", ours.recall, HARD_RECALL, *shown)

    def plot(self) -> Iterator[Row]:
        from matplotlib.figure import Figure

        def by_lance(queries: np.ndarray, setting: Setting) -> list[np.ndarray]:
            return [self.shop.by_lance(query, None, (), setting)["id"].to_numpy() for query in queries]

        curves = {
            "hashdb": curve(self.by_effort(self.store), EFFORTS, self.queries, self.shop.true_neighbours[:QUERIES]),
            "Faiss RR,IVF1024,RaBitQfs,RFlat": self.curve("Faiss", self.faiss_index().search, Faiss.SETTINGS),
            "LanceDB IVF_RQ": self.curve("LanceDB", by_lance, LANCE_SETTINGS),
        }
        if (self.shop.folder / "usearch.seconds").exists():
            curves["USearch HNSW, f16"] = self.curve("USearch", self.usearch_index().search, USearch.SETTINGS)
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        panel = figure.subplots()
        for name, points in curves.items():
            panel.plot(
                [point.recall for point in points], [1 / point.seconds for point in points], "o-", ms=4, label=name
            )
        panel.set(xlim=(0.8, 1.003), yscale="log", xlabel="Recall of the true top 10", ylabel="Queries a CPU second")
        panel.set_title(f"{self.shop.items:,} vectors of {WIDTH} values, one query at a time, ids only")
        panel.grid(alpha=0.3, which="both")
        panel.legend()
        figure.savefig(PLOT, dpi=120)
        yield from ()

    @staticmethod
    def by_effort(store: hashdb.Store) -> Search:
        def search(queries: np.ndarray, setting: Setting) -> np.ndarray:
            return store.search("image", queries, rank="cosine", effort=setting[0])["id"].to_numpy().reshape(-1, 10)

        return search

    def curve(self, name: str, search: Search, settings: Sequence[Setting]) -> list[Point]:
        file, true = self.shop.folder / f"{name}-curve.json", self.shop.true_neighbours[:QUERIES]
        self.shop.once(file.stem, lambda: file.write_text(json.dumps(curve(search, settings, self.queries, true))))
        return [Point(*point) for point in json.loads(file.read_text())]

    def first_file(self) -> np.ndarray:
        return to_matrix(pq.read_table(self.shop.files[0])["image"], WIDTH)

    def faiss_index(self) -> Faiss:
        file = str(self.shop.folder / "rabitq.faiss")

        def build() -> None:
            faiss.write_index(Faiss.trained(self.first_file()).add(self.shop.vectors()).index, file)

        self.shop.once("faiss", build)
        return Faiss(faiss.read_index(file))

    def usearch_index(self) -> USearch:
        file = self.shop.folder / "hnsw.usearch"
        self.shop.once("usearch", lambda: USearch.build(self.shop.vectors(), WIDTH, file))
        return USearch(file)


if __name__ == "__main__":
    main(Table, __doc__, ("faiss-cpu", "lancedb", "usearch", "duckdb"), 1_000_000, release=Path)
