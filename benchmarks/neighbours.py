"""Approximate searches for the true nearest vectors, each with the settings that trade its time for recall."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

#: Faiss trains on this many rows a list.
TRAINING_ROWS = 64

Setting = tuple[float, ...]
#: Queries and a setting -> the ids of each query's top 10.
Search = Callable[[np.ndarray, Setting], np.ndarray]


class Point(NamedTuple):
    seconds: float
    recall: float
    setting: Setting


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def true_neighbours(batches: Iterable[np.ndarray], queries: np.ndarray, k: int, masks: np.ndarray) -> np.ndarray:
    """(masks, queries, k): the nearest rows that each mask keeps, nearest first, and then -1 if there are fewer."""
    shape, done = (len(masks), len(queries), k), 0
    best, cosines = np.full(shape, -1), np.full(shape, -np.inf)
    for vectors in batches:
        more = queries @ unit(vectors).T
        for number, mask in enumerate(masks):
            kept = np.flatnonzero(mask[done : done + len(vectors)])
            rows = np.hstack([best[number], np.broadcast_to(done + kept, (len(queries), len(kept)))])
            every = np.hstack([cosines[number], more[:, kept]])
            top = np.argpartition(-every, k - 1, axis=1)[:, :k]
            best[number], cosines[number] = np.take_along_axis(rows, top, 1), np.take_along_axis(every, top, 1)
        done += len(vectors)
    return np.take_along_axis(best, np.argsort(-cosines, axis=2), 2)


def recall(found: Sequence[np.ndarray], true: np.ndarray) -> float:
    return float(np.mean([np.isin(own[own >= 0], ids).mean() for own, ids in zip(true, found, strict=True)]))


def curve(search: Search, settings: Sequence[Setting], queries: np.ndarray, true: np.ndarray) -> list[Point]:
    """The settings that no other beats in both time and recall, quickest first, asking one query at a time."""
    points: list[Point] = []
    search(queries, settings[0])
    for setting in settings:
        # One that asks more of every knob than one that already finds nearly all can only be slower.
        if not any(point.recall >= 0.995 and min(np.subtract(setting, point.setting)) >= 0 for point in points):
            start = time.process_time()
            found = [search(query[None], setting)[0] for query in queries]
            points.append(Point((time.process_time() - start) / len(queries), recall(found, true), setting))
    points.sort()
    return [point for at, point in enumerate(points) if all(point.recall > other.recall for other in points[:at])]


def quickest(points: Sequence[Point], wanted: float) -> Point:
    """Of those with this recall, or else the one that comes nearest."""
    return next((point for point in points if point.recall >= wanted), points[-1])


class Faiss:
    """Inverted lists of RaBitQ codes, refined by the floats. A setting is `nprobe` and `k_factor`."""

    SETTINGS = tuple(product((2, 4, 8, 12, 16, 24, 32, 48, 64, 128), (3, 5, 10, 20, 40, 80)))

    def __init__(self, index: Any) -> None:
        self.index, self._lists = index, faiss.extract_index_ivf(index)

    @classmethod
    def trained(cls, sample: np.ndarray, lists: int = 1024) -> "Faiss":
        index = faiss.index_factory(sample.shape[1], f"RR,IVF{lists},RaBitQfs,RFlat")
        index.train(unit(sample[: TRAINING_ROWS * lists]))
        return cls(index)

    def add(self, batches: Iterable[np.ndarray]) -> "Faiss":
        for vectors in batches:
            self.index.add(unit(vectors))
        return self

    def search(self, queries: np.ndarray, setting: Setting, threads: int = 1) -> np.ndarray:
        faiss.omp_set_num_threads(threads)
        self._lists.nprobe, self.index.k_factor = setting
        return self.index.search(unit(queries), 10)[1]


class USearch:
    """HNSW with its default graph. A setting is `expansion_search`."""

    SETTINGS = tuple(product((10, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)))

    def __init__(self, file: Path) -> None:
        from usearch.index import Index

        self.index = Index.restore(str(file))

    @staticmethod
    def build(batches: Iterable[np.ndarray], width: int, file: Path) -> None:
        from usearch.index import Index

        index = Index(ndim=width, metric="cos", dtype="f16")
        for vectors in batches:
            index.add(len(index) + np.arange(len(vectors)), unit(vectors), threads=1)
        index.save(str(file))

    def search(self, queries: np.ndarray, setting: Setting, threads: int = 1) -> np.ndarray:
        (self.index.expansion_search,) = setting
        return self.index.search(unit(queries), 10, threads=threads).keys.reshape(len(queries), -1)
