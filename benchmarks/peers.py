"""Other libraries' indexes of the shop, each with the settings that trade its time for recall.

A library is imported only when its index is used, so a peer that is left out need not be installed.
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import Shop, recall, unit
from benchmarks.harness import QUERIES, Run, cpu_timed, once, scratch

#: A peer is given its quickest setting that finds this share of the true top 10.
RECALL = 0.98

Setting = Sequence[float]
#: Queries and a setting -> the ids of each query's top 10.
Search = Callable[[np.ndarray, Setting], Sequence[np.ndarray]]


class Point(NamedTuple):
    seconds: float
    recall: float
    setting: Setting


def curve(search: Search, settings: Sequence[Setting], queries: np.ndarray, true: np.ndarray) -> list[Point]:
    """The settings that no other beats in both time and recall, quickest first, asking one query at a time."""
    points: list[Point] = []
    search(queries, settings[0])
    for setting in settings:
        # One that asks more of every knob than one that already finds nearly all can only be slower.
        if not any(point.recall >= 0.992 and min(np.subtract(setting, point.setting)) >= 0 for point in points):
            found, seconds = cpu_timed(list, (search(query[None], setting)[0] for query in queries))
            points.append(Point(seconds / len(queries), recall(found, true[: len(queries)]), setting))
    return frontier(points)


def frontier(points: Iterable[Point]) -> list[Point]:
    points = sorted(points)
    return [point for at, point in enumerate(points) if all(point.recall > other.recall for other in points[:at])]


def seconds_at(points: Sequence[Point], wanted: float) -> float:
    """Between two points of a frontier, log time is taken to follow log misses. NaN beyond the last."""
    found, times = -np.log([1.0001 - point.recall for point in points]), np.log([point.seconds for point in points])
    return math.exp(np.interp(-math.log(1.0001 - wanted), found, times, right=math.nan))


def quickest(points: Sequence[Point]) -> Setting:
    """Of those that reach `RECALL`, or else the one that comes nearest."""
    return next((point for point in points if point.recall >= RECALL), points[-1]).setting


class Peer:
    """A subclass has `NAME`, `SETTINGS`, `build`, `index` and `search`."""

    #: How many of the shop's queries it is asked.
    ASKED = 1000

    def __init__(self, shop: Shop) -> None:
        self.shop, self.path = shop, shop.folder / type(self).__name__.lower()
        self.build_seconds = once(shop.folder, self.path.name, self.build)

    @cached_property
    def points(self) -> list[Point]:
        """Its best settings, as they were when it was first tuned."""
        file, queries = self.shop.folder / f"{type(self).__name__.lower()}-tuning.json", self.shop.queries[: self.ASKED]

        def tune() -> None:
            file.write_text(json.dumps(curve(self.search, self.SETTINGS, queries, self.shop.true())))

        once(file.parent, file.stem, tune)
        return [Point(*point) for point in json.loads(file.read_text())]

    @cached_property
    def setting(self) -> Setting:
        return quickest(self.points)

    def units(self) -> np.ndarray:
        return np.concatenate([*map(unit, self.shop.vectors())])


class Scann(Peer):
    NAME = "ScaNN with SOAR"
    SETTINGS = tuple(product((4, 8, 16, 32, 48, 72, 110, 160, 240, 360, 540), (20, 35, 60, 120)))  # leaves, reordered

    def build(self) -> None:
        import scann

        leaves = int(3 * math.sqrt(self.shop.items))
        builder = scann.scann_ops_pybind.builder(self.units(), 10, "dot_product").set_n_training_threads(1)
        builder.tree(leaves, 1, spherical=True, quantize_centroids=True, soar_lambda=1.5, overretrieve_factor=2)
        self.path.mkdir(exist_ok=True)
        builder.score_ah(2, 0.2, 30_000).reorder(100).build().serialize(str(self.path.resolve()))

    @cached_property
    def index(self) -> Any:
        import scann

        index = scann.scann_ops_pybind.load_searcher(str(self.path.resolve()))
        index.set_num_threads(1)  # beside the caller's, in a batch
        return index

    def search(self, queries: np.ndarray, setting: Setting, threads: int = 1) -> Sequence[np.ndarray]:
        leaves, reordered = setting
        if threads > 1:
            return self.index.search_batched_parallel(queries, 10, reordered, leaves, 64)[0]
        return [self.index.search(query, 10, reordered, leaves)[0] for query in queries]


class RabitqIvf(Peer):
    NAME = "rabitqlib IVF"
    SETTINGS = tuple(product((8, 16, 32, 64, 100, 150, 220, 330, 500, 750, 1100)))  # nprobe

    def build(self) -> None:
        from rabitqlib import IvfIndex

        index = IvfIndex(self.shop.width, int(3 * math.sqrt(self.shop.items)), nbits=32, metric="cosine", seed=0)
        index.add(self.units(), num_threads=1)
        index.save(self.path)

    @cached_property
    def index(self) -> Any:
        from rabitqlib import IvfIndex

        return IvfIndex.load(self.path)

    def search(self, queries: np.ndarray, setting: Setting, threads: int = 1) -> np.ndarray:
        return self.index.search(queries, 10, setting[0], num_threads=threads)[0]


class Symphony(RabitqIvf):
    NAME = "SymphonyQG"
    SETTINGS = tuple(product((10, 15, 22, 33, 50, 75, 110, 160, 240, 360, 540, 800, 1200)))  # ef_search

    def build(self) -> None:
        from rabitqlib import SymqgIndex

        index = SymqgIndex(self.shop.width, max_degree=64, metric="cosine", seed=0)
        index.add(self.units(), num_threads=1)
        index.save(self.path)

    @cached_property
    def index(self) -> Any:
        from rabitqlib import SymqgIndex

        return SymqgIndex.load(self.path)


class Lance(Peer):
    NAME, ASKED = "LanceDB IVF_RQ", QUERIES
    SETTINGS = tuple(product((2, 5, 10, 20, 40, 80), (3, 8, 20)))  # nprobes, refine_factor

    @classmethod
    def if_wanted(cls, run: Run, shop: Shop) -> Self | None:
        return cls(shop) if "lancedb" in run.peers else None

    @staticmethod
    def rows(rows: pa.Table) -> pa.Table:
        vectors = rows["image"].cast(pa.list_(pa.float32(), len(rows["image"][0])))
        return rows.append_column("vector", vectors).drop_columns("image")

    def build(self) -> None:
        import lancedb
        from lancedb.index import BTree, IvfRq

        chunks = (self.rows(pq.read_table(file)) for file in self.shop.files)
        table = lancedb.connect(self.path).create_table("items", next(chunks), mode="overwrite")
        for chunk in chunks:
            table.add(chunk)
        table.create_index("vector", config=IvfRq(distance_type="cosine"))
        table.create_index("id", config=BTree())

    @cached_property
    def index(self) -> Any:
        import lancedb

        return lancedb.connect(self.path).open_table("items")

    def hits(self, query: np.ndarray, columns: Sequence[str] = (), where: str = "", setting: Setting = ()) -> pa.Table:
        probes, refine = setting or self.setting
        search = self.index.search(query).distance_type("cosine").nprobes(probes).refine_factor(refine)
        search = search.where(where, prefilter=True) if where else search
        return search.select(["id", *columns, "_distance"]).limit(10).to_arrow()

    def search(self, queries: np.ndarray, setting: Setting) -> list[np.ndarray]:
        return [self.hits(query, setting=setting)["id"].to_numpy() for query in queries]


@contextmanager
def copied_lance(run: Run, shop: Shop) -> Iterator[Lance | None]:
    """One to write to, unless that peer is left out. Its files never change, so links will do."""
    with scratch(run) as folder:
        if lance := Lance.if_wanted(run, shop):
            lance.setting = Lance(shop).setting  # tuned on the original, before any write
            lance.path = shutil.copytree(lance.path, folder / "lance", copy_function=os.link)
        yield lance


PEERS = {"scann": Scann, "rabitq": RabitqIvf, "symphony": Symphony, "lancedb": Lance}
