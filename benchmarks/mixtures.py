"""Any number of realistic labelled items: each is a mix of two real CIFAR-100 rows of one class."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hashdb.arrays import to_lists

WIDTH = 96


class Mixtures:
    """Items come from the data's training rows and queries from its test rows, so no query is in the store."""

    def __init__(self, data: Path, width: int = WIDTH) -> None:
        table = pq.read_table(data / "cifar100.parquet", columns=["label", "test", "resnet"])
        vectors = np.stack(table["resnet"].to_numpy()).astype(np.float32)
        vectors -= vectors.mean(axis=0)
        if width < vectors.shape[1]:
            vectors = vectors @ np.linalg.eigh(vectors.T @ vectors)[1][:, -width:]
        self._vectors = vectors
        self._names, self._classes = np.unique(table["label"].to_numpy(), return_inverse=True)
        self._test = table["test"].to_numpy()

    def draw(self, count: int, seed: int, test: bool = False) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Vectors, and their class numbers."""
        random, pool = np.random.default_rng([seed, test]), np.flatnonzero(self._test == test)
        pool = pool[np.argsort(self._classes[pool], kind="stable")]
        sizes = np.bincount(self._classes[pool])
        classes = random.integers(0, len(sizes), count)
        first, second = pool[(np.cumsum(sizes) - sizes)[classes] + random.integers(0, sizes[classes], (2, count))]
        share = random.random((count, 1), np.float32)
        return share * self._vectors[first] + (1 - share) * self._vectors[second], classes

    def queries(self, count: int) -> NDArray[np.float32]:
        return self.draw(count, 0, test=True)[0]

    def chunk(self, ids: NDArray[np.int64], seed: int, labelled: float = 1.0) -> pa.Table:
        vectors, classes = self.draw(len(ids), seed)
        hidden = np.random.default_rng(seed).random(len(ids)) >= labelled
        labels = pa.array(self._names.tolist()).take(pa.array(classes, mask=hidden))
        return pa.table({"id": ids, "label": labels, "image": to_lists(vectors)})
