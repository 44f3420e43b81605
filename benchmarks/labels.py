"""`classify`, `audit`, `suggest` and `duplicates`, each beside what one would use instead. Times are CPU seconds."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import hashdb
from benchmarks.data import Items, Mixtures, load, to_lists, unit
from benchmarks.harness import Run, Table, cpu_timed, scratch

OPTIONS = {"rows": 1_000_000, "seeds": [0, 1, 2]}
SENTENCES = "banking77", "label", "minilm"
RADIUS = 0.03


def classify(run: Run) -> Table:
    for columns in SENTENCES, ("cifar100", "superclass", "resnet"), ("cifar100", "label", "resnet"):
        items, asked = load(run.data, *columns).split()
        store = items.store(threads=1)
        store.classify("image", asked.vectors[0])  # which calibrates
        best, seconds = cpu_timed(store.classify, "image", asked.vectors, 1)
        right, sure = best["label"].to_numpy() == asked.labels, best["probability"].to_numpy()
        error = np.mean([abs(right[part].mean() - sure[part].mean()) for part in np.array_split(sure.argsort(), 5)])
        votes = (KNeighborsClassifier(k, weights="distance", metric="cosine") for k in (1, 5, 10, 20))
        peer = max(vote.fit(items.vectors, items.labels).score(asked.vectors, asked.labels) for vote in votes)
        unseen = np.unique(items.labels)[::3]
        store.delete(np.flatnonzero(np.isin(items.labels, unseen)))
        novelty = roc_auc_score(np.isin(asked.labels, unseen), store.classify("image", asked.vectors, 1)["novelty"])
        row = {"Data": " ".join(columns), "Accuracy": right.mean(), "Best vote of neighbours": peer}
        yield row | {"Calibration error": error, "Novelty, AUROC": novelty, "ms a query": 1000 * seconds / len(right)}


def audit(run: Run) -> Table:
    from cleanlab.filter import find_label_issues

    def by_cleanlab(labels: np.ndarray, strength: float) -> np.ndarray:
        numbers, model = np.unique(labels, return_inverse=True)[1], LogisticRegression(C=strength, max_iter=1000)
        chances = cross_val_predict(model, items.vectors, numbers, method="predict_proba")
        return find_label_issues(numbers, chances, return_indices_ranked_by="self_confidence", n_jobs=1)

    items, figures = load(run.data, *SENTENCES).split()[0], defaultdict(list)
    for seed in run.seeds:
        random, labels = np.random.default_rng(seed), items.labels.copy()
        shuffled = random.choice(len(labels), int(0.03 * len(labels)), replace=False)
        labels[shuffled] = labels[random.permutation(shuffled)]
        wrong = labels != items.labels
        doubted, seconds = cpu_timed(replace(items, labels=labels).store(threads=1).audit, "image", wrong.sum())
        found = {"audit": (doubted["id"].to_numpy(), seconds)}
        found |= {f"cleanlab, C={strength}": cpu_timed(by_cleanlab, labels, strength) for strength in (1, 10)}
        for name, (ids, seconds) in found.items():
            figures[name].append((wrong[ids[: wrong.sum()]].sum() / wrong.sum(), seconds))
    for name, by_seed in figures.items():
        share, seconds = np.mean(by_seed, axis=0)
        yield {"By": name, "Share of the wrong labels": share, "Seconds": seconds}


def suggest(run: Run) -> Table:
    def accuracy(store: hashdb.Store, asked: Items) -> float:
        return np.mean(store.classify("image", asked.vectors, 1)["label"].to_numpy() == asked.labels)

    items, asked = load(run.data, *SENTENCES).split()
    for seed in run.seeds:
        order = np.random.default_rng(seed).permutation(len(items))
        store = replace(items, labels=np.where(order.argsort() < 200, items.labels, None)).store()
        for _ in range(8):
            picks = store.suggest("image", 100)["id"].to_numpy()
            store.update({"id": picks, "label": items.labels[picks]})
        at_random = accuracy(items[order[:1000]].store(), asked)
        yield {"Seed": seed, "Accuracy at 1,000 labels, suggested": accuracy(store, asked), "At random": at_random}


def with_copies(mixtures: Mixtures, count: int, part: int) -> pa.Table:
    """Mixtures with noise. Of each hundred, the second is the first moved by up to `RADIUS`, toward another item."""
    (vectors, classes), random = mixtures.draw(count, part), np.random.default_rng(part)
    vectors = unit(vectors + 0.4 * vectors.std() * random.standard_normal(vectors.shape, np.float32))
    first, away = vectors[::100], vectors[2::100] - vectors[::100]
    away -= np.vecdot(away, first)[:, None] * first
    angles = np.arccos(1 - random.uniform(0, RADIUS - 0.001, (len(first), 1)))
    vectors[1::100] = np.cos(angles) * first + np.sin(angles) * unit(away)
    return pa.table({"id": np.arange(count) + part * count, "label": classes, "image": to_lists(vectors)})


def duplicates(run: Run) -> Table:
    mixtures = Mixtures(run.data, 384)
    with scratch(run) as folder, hashdb.connect(folder / "store.duckdb", threads=1) as store:
        for parts, train in (range(1), "always"), (range(1, 10), "never"):
            store.ingest(pa.concat_tables(with_copies(mixtures, run.rows // 10, part) for part in parts), train=train)
        pairs, seconds = cpu_timed(store.duplicates, "image", RADIUS)
    ids, others = pairs["id"].to_numpy(), pairs["other"].to_numpy()
    planted = np.sum((ids % 100 == 0) & (others == ids + 1)) / (run.rows / 100)
    yield {"Items": run.rows, "Share of the planted pairs": planted, "Seconds": seconds}


PARTS = classify, audit, suggest, duplicates
