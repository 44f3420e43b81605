"""`classify`, `audit`, `suggest` and `duplicates`, each beside what one would use instead.

    python benchmarks/label_calls.py DATA [classify] [audit] [suggest] [duplicates] [--items N]

DATA holds banking77.parquet (label, test, minilm) and cifar100.parquet (label, superclass, test, resnet). Times are
CPU seconds on one thread. `audit` needs cleanlab.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from mixtures import Mixtures
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from tabulate import tabulate
from threadpoolctl import threadpool_limits

import hashdb

SEEDS = range(3)
RADIUS = 0.03


class Split(NamedTuple):
    vectors: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    truth: np.ndarray


def split(data: Path, name: str = "banking77", label: str = "label", column: str = "minilm") -> Split:
    table = pq.read_table(data / f"{name}.parquet", columns=[label, "test", column])
    vectors, labels = np.stack(table[column].to_numpy()).astype(np.float32), table[label].to_numpy()
    test = table["test"].to_numpy()
    return Split(vectors[~test], labels[~test], vectors[test], labels[test])


def store_of(vectors: np.ndarray, labels: np.ndarray) -> hashdb.Store:
    store = hashdb.connect(":memory:", threads=1)
    store.ingest({"id": np.arange(len(vectors)), "label": pa.array(labels, pa.string()), "vector": vectors})
    return store


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return call(*arguments), time.process_time() - start


def accuracy(store: hashdb.Store, rows: Split) -> float:
    return float(np.mean(store.classify("vector", rows.queries, 1)["label"].to_numpy() == rows.truth))


def classify(data: Path, items: int) -> Iterator[list[Any]]:
    yield ["Data", "Accuracy", "Best of 1, 5, 10, 20 neighbours", "Calibration error", "Novelty AUROC", "ms a query"]
    for name, label, column in (
        ("banking77", "label", "minilm"),
        ("cifar100", "superclass", "resnet"),
        ("cifar100", "label", "resnet"),
    ):
        rows = split(data, name, label, column)
        store = store_of(rows.vectors, rows.labels)
        store.classify("vector", rows.queries[0])
        best, seconds = timed(store.classify, "vector", rows.queries, 1)
        right, sure = best["label"].to_numpy() == rows.truth, best["probability"].to_numpy()
        error = np.mean([abs(right[part].mean() - sure[part].mean()) for part in np.array_split(sure.argsort(), 5)])
        votes = (KNeighborsClassifier(k, weights="distance", metric="cosine") for k in (1, 5, 10, 20))
        peer = max(vote.fit(rows.vectors, rows.labels).score(rows.queries, rows.truth) for vote in votes)
        unseen = np.unique(rows.labels)[::3]
        store.delete(np.flatnonzero(np.isin(rows.labels, unseen)))
        told = roc_auc_score(np.isin(rows.truth, unseen), store.classify("vector", rows.queries, 1)["novelty"])
        yield [f"{name} {label}", right.mean(), peer, error, told, 1000 * seconds / len(right)]


def by_cleanlab(vectors: np.ndarray, labels: np.ndarray, strength: float) -> np.ndarray:
    from cleanlab.filter import find_label_issues

    numbers = np.unique(labels, return_inverse=True)[1]
    chances = cross_val_predict(LogisticRegression(C=strength, max_iter=1000), vectors, numbers, method="predict_proba")
    return find_label_issues(numbers, chances, return_indices_ranked_by="self_confidence", n_jobs=1)


def audit(data: Path, items: int) -> Iterator[list[Any]]:
    yield ["", "Wrong among the first as many as are wrong", "Seconds"]
    rows, found = split(data), {}
    by_cleanlab(rows.vectors[:2000], rows.labels[:2000] < "d", 1)  # its imports are not timed
    for seed in SEEDS:
        random, labels = np.random.default_rng(seed), rows.labels.copy()
        shuffled = random.choice(len(labels), int(0.03 * len(labels)), replace=False)
        labels[shuffled] = labels[random.permutation(shuffled)]
        wrong = labels != rows.labels
        doubted, seconds = timed(store_of(rows.vectors, labels).audit, "vector", wrong.sum())
        found.setdefault("audit", []).append([wrong[doubted["id"].to_numpy()].sum() / wrong.sum(), seconds])
        for strength in 1, 10:
            doubted, seconds = timed(by_cleanlab, rows.vectors, labels, strength)
            found.setdefault(f"cleanlab, C={strength}", []).append([wrong[doubted[: wrong.sum()]].mean(), seconds])
    yield from ([name, *np.mean(figures, axis=0)] for name, figures in found.items())


def suggest(data: Path, items: int) -> Iterator[list[Any]]:
    yield ["Seed", "Accuracy at 1,000 labels, suggested", "At random"]
    rows = split(data)
    for seed in SEEDS:
        order = np.random.default_rng(seed).permutation(len(rows.labels))
        store = store_of(rows.vectors, np.where(np.isin(np.arange(len(order)), order[:200]), rows.labels, None))
        for _ in range(8):
            picks = store.suggest("vector", 100)["id"].to_numpy()
            store.update({"id": picks, "label": rows.labels[picks]})
        at_random = store_of(rows.vectors[order[:1000]], rows.labels[order[:1000]])
        yield [seed, accuracy(store, rows), accuracy(at_random, rows)]


def with_copies(mixtures: Mixtures, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Mixtures with noise. Of each hundred, the second is the first moved by up to `RADIUS`, toward another item."""
    (vectors, classes), random = mixtures.draw(count, seed), np.random.default_rng(seed)
    vectors += 0.4 * vectors.std() * random.standard_normal(vectors.shape, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    first, away = vectors[::100], vectors[2::100] - vectors[::100]
    away -= np.vecdot(away, first)[:, None] * first
    angles = np.arccos(1 - random.uniform(0, RADIUS - 0.001, (len(first), 1)))
    vectors[1::100] = np.cos(angles) * first + np.sin(angles) * away / np.linalg.norm(away, axis=1, keepdims=True)
    return vectors, classes


def duplicates(data: Path, items: int) -> Iterator[list[Any]]:
    yield ["Items", "Pairs", "Share of the planted pairs", "Seconds", "Peak MB"]
    mixtures, step = Mixtures(data, 384), items // 10
    with tempfile.TemporaryDirectory() as folder, hashdb.connect(Path(folder) / "s.duckdb", threads=1) as store:
        for parts, train in (range(1), "always"), (range(1, 10), "never"):
            tables = []
            for part in parts:
                vectors, classes = with_copies(mixtures, step, part)
                lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 384)
                tables.append(pa.table({"id": np.arange(step) + part * step, "label": classes, "vector": lists}))
            store.ingest(pa.concat_tables(tables), train=train)
            del tables
            pairs, seconds = timed(store.duplicates, "vector", RADIUS)
            tracemalloc.start()
            store.duplicates("vector", RADIUS)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            ids, others, count = pairs["id"].to_numpy(), pairs["other"].to_numpy(), parts.stop * step
            yield [
                count,
                len(pairs),
                np.sum((ids % 100 == 0) & (others == ids + 1)) / (count / 100),
                seconds,
                peak / 1e6,
            ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (classify, audit, suggest, duplicates)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--items", type=int, default=1_000_000, help="for duplicates")
    given = parser.parse_args()
    with threadpool_limits(1):
        for name in given.parts:
            print(tabulate(parts[name](given.data, given.items), "firstrow", "github", floatfmt=".3f"), end="\n\n")
