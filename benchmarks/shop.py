"""An application's store, and LanceDB's table of the same rows: vectors of 384 values, a label, a title and a price."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from mixtures import Mixtures
from rows import QUERIES

import hashdb

WIDTH, FILES = 384, 4
COLUMNS = ("title", "price")
#: LanceDB is given the quickest of these settings, (nprobes, refine_factor), that finds this share of the true top 10.
LANCE_SETTINGS = [(probes, refine) for probes in (1, 2, 3, 5, 10, 20, 40, 80) for refine in (2, 5, 10, 20, 40)]
RECALL = 0.98

for variable in ("LANCE_CPU_THREADS", "RAYON_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


class Shop:
    """Each part is built once, and kept in the work folder with the CPU time that it took."""

    def __init__(self, data: Path, work: Path, items: int) -> None:
        self.items, self.folder, self.mixtures = items, work / f"shop-{items}", Mixtures(data, WIDTH)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.queries = self.mixtures.queries(1000)
        self.prices = np.random.default_rng(0).uniform(0, 100, items)

    def rows(self, ids: np.ndarray, seed: int) -> pa.Table:
        titles = pa.array([f"Product number {number}" for number in ids.tolist()])
        return (
            self.mixtures.chunk(ids, seed)
            .append_column("title", titles)
            .append_column("price", [self.prices[ids % self.items]])
        )

    @cached_property
    def files(self) -> list[Path]:
        files = [self.folder / f"{number}.parquet" for number in range(FILES)]

        def write() -> None:
            for number, ids in enumerate(np.array_split(np.arange(self.items), FILES)):
                pq.write_table(self.rows(ids, number), files[number], compression="none", use_dictionary=["label"])

        self.once("files", write)
        return files

    def vectors(self) -> Iterator[np.ndarray]:
        for file in self.files:
            for batch in pq.ParquetFile(file).iter_batches(columns=["image"]):
                yield batch[0].flatten().to_numpy().reshape(-1, WIDTH)

    def store(self, **options: Any) -> hashdb.Store:
        path, files = self.folder / "shop.duckdb", self.files

        def ingest() -> None:
            path.unlink(missing_ok=True)
            with hashdb.connect(path, threads=1) as store:
                for file in files:
                    store.ingest(file)

        self.once("hashdb", ingest)
        return hashdb.connect(path, **{"read_only": True, "threads": 1} | options)

    @cached_property
    def lance(self) -> Any:
        import lancedb
        from lancedb.index import BTree, IvfRq

        database, files = lancedb.connect(self.folder / "lance"), self.files

        def build() -> None:
            table = database.create_table("items", for_lance(pq.read_table(files[0])), mode="overwrite")
            for file in files[1:]:
                table.add(for_lance(pq.read_table(file)))
            table.create_index("vector", config=IvfRq(distance_type="cosine"))

        self.once("lance", build)
        self.once("lance-ids", lambda: database.open_table("items").create_index("id", config=BTree()))
        return database.open_table("items")

    def by_lance(
        self,
        query: np.ndarray,
        where: str | None = None,
        columns: Sequence[str] = COLUMNS,
        setting: Any = None,
        table: Any = None,
    ) -> pa.Table:
        probes, refine = setting or self.lance_setting
        search = (
            (self.lance if table is None else table)
            .search(query)
            .distance_type("cosine")
            .nprobes(probes)
            .refine_factor(refine)
        )
        search = search.where(where, prefilter=True) if where else search
        return search.select(["id", *columns, "_distance"]).limit(10).to_arrow()

    @cached_property
    def lance_setting(self) -> tuple[int, int]:
        def tune() -> None:
            times = {}
            for setting in LANCE_SETTINGS:
                if not any(all(a >= b for a, b in zip(setting, enough, strict=True)) for enough in times):
                    start = time.process_time()
                    found = [self.by_lance(query, setting=setting)["id"].to_numpy() for query in self.queries[:QUERIES]]
                    if self.recall(found) >= RECALL:
                        times[setting] = time.process_time() - start
            np.save(self.folder / "lance-setting.npy", min(times, key=times.get))

        self.once("lance-tuning", tune)
        return tuple(np.load(self.folder / "lance-setting.npy").tolist())

    @cached_property
    def true_neighbours(self) -> np.ndarray:
        """(queries, 10) ids, by cosine."""

        def scan() -> None:
            best, cosines, done = np.empty((len(self.queries), 0), int), np.empty((len(self.queries), 0)), 0
            for vectors in self.vectors():
                more = self.queries @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
                top = np.argpartition(-more, 10, axis=1)[:, :10]
                best, cosines = np.hstack([best, done + top]), np.hstack([cosines, np.take_along_axis(more, top, 1)])
                done += len(vectors)
            np.save(self.folder / "true.npy", np.take_along_axis(best, np.argsort(-cosines, axis=1)[:, :10], 1))

        self.once("true", scan)
        return np.load(self.folder / "true.npy")

    def recall(self, found: Sequence[np.ndarray]) -> float:
        """Of the ids found for the first queries."""
        return float(
            np.mean([np.isin(true, ids).mean() for true, ids in zip(self.true_neighbours, found, strict=False)])
        )

    def check_columns(self, hits: pa.Table) -> None:
        ids = hits["id"].to_pylist()
        assert hits["title"].to_pylist() == [f"Product number {number}" for number in ids] and len(ids) == 10
        assert hits["price"].to_pylist() == self.prices[ids].tolist()

    def once(self, name: str, build: Callable[[], object]) -> float:
        """The CPU seconds that building took."""
        if not (done := self.folder / f"{name}.seconds").exists():
            print(f"Building {name} in {self.folder}", file=sys.stderr, flush=True)
            start = time.process_time()
            build()
            done.write_text(str(time.process_time() - start))
        return float(done.read_text())


def for_lance(rows: pa.Table) -> pa.Table:
    return rows.append_column("vector", rows["image"].cast(pa.list_(pa.float32(), WIDTH))).drop_columns("image")
