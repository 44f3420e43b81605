"""The data sets: real items from the data folder, and as many synthetic ones as a measurement needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import hashdb
from benchmarks.harness import Call, Run, copy_of, once


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def to_lists(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def to_matrix(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.list_flatten(column).to_numpy().reshape(len(column), -1)


def nearest(store: hashdb.Store, queries: Any, k: int = 10, **options: Any) -> np.ndarray:
    """(queries, k) ids."""
    return store.search("image", queries, k, **options)["id"].to_numpy().reshape(len(queries), -1)


def searching(store: hashdb.Store, queries: np.ndarray, **options: Any) -> Call:
    return lambda number: store.search("image", queries[number], **options)


@dataclass(frozen=True)
class Items:
    vectors: np.ndarray
    labels: np.ndarray  # what a store is told of each row: a name, a list of names, or None
    classes: np.ndarray  # (rows, classes) booleans, by which answers are judged
    test: np.ndarray  # true for the rows that make queries

    def __getitem__(self, which: Any) -> Self:
        return type(self)(*(column[which] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.vectors)

    def split(self) -> tuple[Self, Self]:
        return self[~self.test], self[self.test]

    def numbered(self) -> Self:
        """With class numbers for labels. A store deals out its codewords by name, so this moves a figure a little."""
        return replace(self, labels=np.fromiter((np.flatnonzero(row).tolist() for row in self.classes), object))

    def store(self, rounds: int = 1, **settings: Any) -> hashdb.Store:
        """An item's id is its position."""
        store = hashdb.connect(":memory:", **settings)
        for ids in np.array_split(np.arange(len(self)), rounds):
            store.ingest({"id": ids, "label": self.labels[ids].tolist(), "image": self.vectors[ids]})
        return store

    def relevant(self, queries: Self, found: np.ndarray) -> np.ndarray:
        """For each query's hits, whether they share a label with it."""
        return np.take_along_axis(queries.classes.astype(np.float32) @ self.classes.T > 0, found, axis=1)


@cache
def load(data: Path, name: str, label: str, vector: str) -> Items:
    """A file without a `test` column holds out its first 500 rows."""
    table = pq.read_table(data / f"{name}.parquet")
    test = table["test"].to_numpy() if "test" in table.column_names else np.arange(len(table)) < 500
    labels = table[label].to_numpy()
    rows = [np.atleast_1d(row).tolist() for row in labels]
    names = sorted({name for row in rows for name in row})
    classes = np.array([[name in row for name in names] for row in rows])
    return Items(to_matrix(table[vector]).astype(np.float32), labels, classes, test)


def clusters(ids: np.ndarray, width: int, classes: int = 100, spread: float = 1) -> pa.Table:
    """Rows that need no data: a Gaussian cloud for each class."""
    centres = np.random.default_rng(0).standard_normal((classes, width), np.float32)
    random = np.random.default_rng(ids[0] + 1)
    labels = random.integers(classes, size=len(ids))
    vectors = centres[labels] + spread * random.standard_normal((len(ids), width), np.float32)
    return pa.table({"id": ids, "label": labels, "image": to_lists(vectors)})


class Mixtures:
    """Realistic labelled items: each is a mix of two CIFAR-100 rows of one class. Queries come from the test rows."""

    def __init__(self, data: Path, width: int) -> None:
        items = load(data, "cifar100", "label", "resnet")
        self._vectors, self._test = items.vectors - items.vectors.mean(axis=0), items.test
        if width < self._vectors.shape[1]:
            self._vectors = self._vectors @ np.linalg.eigh(self._vectors.T @ self._vectors)[1][:, -width:]
        self._names, self._classes = np.unique(items.labels, return_inverse=True)

    def draw(self, count: int, seed: int, test: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and their class numbers."""
        random, pool = np.random.default_rng([seed, test]), np.flatnonzero(self._test == test)
        pool = pool[np.argsort(self._classes[pool], kind="stable")]
        sizes = np.bincount(self._classes[pool])
        classes = random.integers(0, len(sizes), count)
        first, second = pool[(np.cumsum(sizes) - sizes)[classes] + random.integers(0, sizes[classes], (2, count))]
        share = random.random((count, 1), np.float32)
        return share * self._vectors[first] + (1 - share) * self._vectors[second], classes

    def queries(self, count: int = 1000) -> np.ndarray:
        return self.draw(count, 0, test=True)[0]

    def chunk(self, ids: np.ndarray, seed: int, labelled: float = 1.0) -> pa.Table:
        vectors, classes = self.draw(len(ids), seed)
        hidden = np.random.default_rng(seed).random(len(ids)) >= labelled
        labels = pa.array(self._names.tolist()).take(pa.array(classes, mask=hidden))
        return pa.table({"id": ids, "label": labels, "image": to_lists(vectors)})


def cached_store(path: Path, chunks: Iterable[Any], later: str = "always", **settings: Any) -> Path:
    """Ingests the chunks, unless an earlier run has. `later` is `train` for all but the first."""

    def ingest() -> None:
        path.unlink(missing_ok=True)
        with hashdb.connect(path, threads=1, **settings) as store:
            for number, chunk in enumerate(chunks):
                store.ingest(chunk, train=later if number else "always")

    once(path.parent, path.stem, ingest)
    return path


def code_store(run: Run, items: int, labelled: float = 1.0, rounds: int = 20) -> Path:
    """96 values a vector, and no kept features. Ids are shuffled even numbers, so odd ones can arrive later."""
    mixtures, ids = Mixtures(run.data, 96), np.random.default_rng(0).permutation(items) * 2
    chunks = (mixtures.chunk(some, seed, labelled) for seed, some in enumerate(np.array_split(ids, rounds)))
    return cached_store(run.work / f"codes-{items}-{labelled:.0%}-{rounds}.duckdb", chunks, keep_features=False)


def next_round(run: Run, items: int) -> pa.Table:
    """10,000 rows for a code store, with ids from all over its range."""
    return Mixtures(run.data, 96).chunk(np.random.default_rng(1).choice(items, 10_000, replace=False) * 2 + 1, 999)


class Shop:
    """An application's rows: vectors of 384 values, a label, a title and a price."""

    WIDTH, COLUMNS = 384, ("title", "price")

    def __init__(self, run: Run, items: int) -> None:
        self.name, self.mixtures = "mixtures", Mixtures(run.data, self.WIDTH)
        self._stock(run.work / f"shop-{items}", items, self.mixtures.queries())

    def _stock(self, folder: Path, items: int, queries: np.ndarray) -> None:
        self.folder, self.items, self.queries, self.width = folder, items, queries, queries.shape[1]
        self.prices = np.random.default_rng(0).uniform(0, 100, items)
        self.files = [folder / f"{number}.parquet" for number in range(4)]
        folder.mkdir(exist_ok=True)
        once(folder, "files", self._write)

    def _chunk(self, ids: np.ndarray, seed: int) -> pa.Table:
        return self.mixtures.chunk(ids, seed)

    def _write(self) -> None:
        for seed, ids in enumerate(np.array_split(np.arange(self.items), len(self.files))):
            pq.write_table(self.rows(ids, seed), self.files[seed], compression="none", use_dictionary=["label"])

    def rows(self, ids: np.ndarray, seed: int) -> pa.Table:
        rows = self._chunk(ids, seed).append_column("title", [[f"Product number {id}" for id in ids.tolist()]])
        return rows.append_column("price", [self.prices[ids % self.items]])

    def vectors(self) -> Iterator[np.ndarray]:
        for file in self.files:
            yield from (to_matrix(batch[0]) for batch in pq.ParquetFile(file).iter_batches(columns=["image"]))

    @cached_property
    def path(self) -> Path:
        return cached_store(self.folder / "shop.duckdb", self.files)

    def store(self, threads: int = 1) -> hashdb.Store:
        return hashdb.connect(self.path, read_only=True, threads=threads)

    @contextmanager
    def copy(self, run: Run, hold: bool = False) -> Iterator[hashdb.Store]:
        """A store to write to."""
        with copy_of(run, self.path) as path, hashdb.connect(path, threads=1, hold=hold) as store:
            yield store

    def true(self, k: int = 10, below: float = np.inf) -> np.ndarray:
        """The queries' true neighbours, among the items below a price."""
        file, queries = self.folder / f"neighbours-{below:g}.npy", self.queries
        once(self.folder, file.stem, lambda: np.save(file, by_scan(self.vectors(), queries, 100, self.prices < below)))
        return np.load(file)[:, :k]

    def check_columns(self, hits: pa.Table) -> None:
        ids = hits["id"].to_pylist()
        assert len(ids) == 10 and hits["title"].to_pylist() == [f"Product number {id}" for id in ids], "wrong titles"
        assert hits["price"].to_pylist() == self.prices[ids].tolist(), "wrong prices"


class RealShop(Shop):
    """The same of a `.npy` file's vectors, in one round and without labels. A thousand are held out as queries."""

    def __init__(self, run: Run, file: Path) -> None:
        vectors = np.load(run.data / file).astype(np.float32)
        vectors = np.random.default_rng(0).permutation(vectors[vectors.any(axis=1)])
        vectors = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % 8)))  # as LanceDB needs
        self.name, self.matrix = file.stem, vectors[1000:]
        self._stock(run.work / file.stem, len(self.matrix), vectors[:1000])

    def _chunk(self, ids: np.ndarray, seed: int) -> pa.Table:
        return pa.table({"id": ids, "image": to_lists(self.matrix[ids])})

    @cached_property
    def path(self) -> Path:
        return cached_store(self.folder / "shop.duckdb", [pa.concat_tables(map(pq.read_table, self.files))])


def by_scan(batches: Iterable[np.ndarray], queries: np.ndarray, k: int, keep: np.ndarray) -> np.ndarray:
    """The positions of each query's k nearest kept rows by cosine, nearest first."""
    best, cosines, done = np.empty((len(queries), 0), int), np.empty((len(queries), 0), np.float32), 0
    for vectors in batches:
        kept = np.flatnonzero(keep[done : done + len(vectors)])
        best = np.hstack([best, np.broadcast_to(done + kept, (len(queries), len(kept)))])
        cosines = np.hstack([cosines, queries @ unit(vectors[kept]).T])
        if best.shape[1] > k:
            top = np.argpartition(-cosines, k, axis=1)[:, :k]
            best, cosines = np.take_along_axis(best, top, 1), np.take_along_axis(cosines, top, 1)
        done += len(vectors)
    return np.take_along_axis(best, np.argsort(-cosines, axis=1), 1)


def recall(found: Sequence[np.ndarray], true: np.ndarray) -> float:
    return float(np.mean([np.isin(own, ids).mean() for own, ids in zip(true, found, strict=True)]))
