"""The default learner on the labels that real users have, and what `--train auto` saves and costs.

    python benchmarks/labels.py FOLDER [--seed N]

FOLDER holds these, each shuffled, with features as lists of numbers:

    cifar100.parquet   label, superclass, test, gist, resnet
    cifar10.parquet    label, test, gist
    mirflickr.parquet  labels, text (0/1 tags)
    clipart.parquet    labels, image (PNG bytes, which need Pillow)
"""

import argparse
import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate

import hashdb
from hashdb.hashing.linear import itq

ITEMS, ROUND, QUERIES = 10_000, 2000, 1000


@dataclass(frozen=True)
class Items:
    vectors: np.ndarray
    classes: np.ndarray  # (n, classes) booleans
    told: np.ndarray  # (n,) whether the store is given the row's labels

    @classmethod
    def of(cls, vectors: np.ndarray, labels: Sequence[Any]) -> "Items":
        rows = [row if isinstance(row, list) else [row] for row in labels]
        names = sorted({name for row in rows for name in row})
        classes = np.array([[name in row for name in names] for row in rows])
        return cls(vectors.astype(np.float32), classes, np.ones(len(rows), bool))

    def __getitem__(self, which: Any) -> "Items":
        return Items(self.vectors[which], self.classes[which], self.told[which])

    def __len__(self) -> int:
        return len(self.told)

    def rounds(self) -> list["Items"]:
        return [self[start : start + ROUND] for start in range(0, len(self), ROUND)]

    def table(self, first_id: int) -> pa.Table:
        labels = [np.flatnonzero(row).tolist() for row in self.classes & self.told[:, None]]
        vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), self.vectors.shape[1])
        return pa.table(
            {"id": first_id + np.arange(len(self)), "labels": pa.array(labels, pa.list_(pa.int64())), "image": vectors}
        )


def joined(rounds: Sequence[Items]) -> Items:
    return Items(*(np.concatenate([vars(part)[name] for part in rounds]) for name in ("vectors", "classes", "told")))


def matrix(table: pa.Table, column: str) -> np.ndarray:
    return np.stack(table[column].to_numpy())


@contextmanager
def fresh_store(seed: int) -> Iterator[hashdb.Store]:
    with tempfile.TemporaryDirectory() as folder, hashdb.connect(Path(folder) / "s.duckdb", seed=seed) as store:
        yield store


def nearest(store: hashdb.Store, vectors: np.ndarray, k: int) -> np.ndarray:
    """(queries, k) ids, which are positions in order of arrival."""
    return store.search("image", vectors, k=k)["id"].to_numpy().reshape(len(vectors), k)


def relevance(order: np.ndarray, queries: Items, items: Items) -> np.ndarray:
    return np.take_along_axis(queries.classes.astype(np.float32) @ items.classes.T > 0, order, axis=1)


def measure(rounds: Sequence[Items], queries: Items, seed: int) -> list[float]:
    """Precision at 10 for the store, 64-bit ITQ and exact cosine, then how often an item is in its own top 10."""
    items = joined(rounds)
    own = np.linspace(0, len(items) - 1, QUERIES).astype(int)
    with fresh_store(seed) as store:
        for number, chunk in enumerate(rounds):
            store.ingest(chunk.table(sum(map(len, rounds[:number]))))
        orders = [nearest(store, queries.vectors, 10)]
        finds_itself = (nearest(store, items.vectors[own], 10) == own[:, None]).any(axis=1).mean()

    centre = items.vectors[:ROUND].mean(axis=0)
    stored, asked = items.vectors - centre, queries.vectors - centre
    stored /= np.linalg.norm(stored, axis=1, keepdims=True)
    directions = itq(stored[:ROUND], 64, np.random.default_rng(seed)).T
    for likeness in np.sign(asked @ directions) @ np.sign(stored @ directions).T, asked @ stored.T:
        orders.append(np.argsort(-likeness, axis=1, kind="stable")[:, :10])
    return [*(relevance(order, queries, items).mean() for order in orders), finds_itself]


def label_cases(pool: Items, queries: Items, random: np.random.Generator) -> Iterator[tuple[str, list[Items], Items]]:
    items, position = pool[:ITEMS], np.arange(ITEMS)
    label, asked = pool.classes.argmax(axis=1), queries.classes.argmax(axis=1)
    yield "every row labelled", items.rounds(), queries
    yield "a tenth labelled", replace(items, told=random.random(ITEMS) < 0.1).rounds(), queries
    yield "no labels", replace(items, told=position < 0).rounds(), queries
    yield "labels start in round 3", replace(items, told=position >= 2 * ROUND).rounds(), queries
    yield "first chunk: 20 rows of one class", [pool[label == 0][-20:], *items.rounds()], queries

    stopped = [items[:ROUND], *pool[ROUND:][label[ROUND:] >= 10][: ITEMS - ROUND].rounds()]
    yield "half the classes stop after round 1; their queries", stopped, queries[asked < 10]
    # The data has too few rows of one class, so eleven are merged into the large one.
    merged = [np.column_stack([part.classes[:, :11].any(axis=1), part.classes[:, 11:]]) for part in (pool, queries)]
    picked = np.concatenate([np.flatnonzero(label < 11)[: ITEMS * 9 // 10], np.flatnonzero(label >= 11)[: ITEMS // 10]])
    lopsided = replace(pool, classes=merged[0])[random.permutation(picked)]
    yield (
        "one class holds 90%; the others' queries",
        lopsided.rounds(),
        replace(queries, classes=merged[1])[asked >= 11],
    )


def feature_cases(folder: Path, pool: Items, queries: Items) -> Iterator[tuple[str, list[Items], Items]]:
    centred = pool.vectors[:ROUND] - pool.vectors[:ROUND].mean(axis=0)
    axes = np.linalg.svd(centred, full_matrices=False)[2][:8].T
    items = pool[:ITEMS]
    for name, change in {
        "unit-length embeddings, 512 wide": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
        "principal components, 8 wide": lambda x: x @ axes,
    }.items():
        changed = [replace(part, vectors=change(part.vectors)) for part in (items, queries)]
        yield name, changed[0].rounds(), changed[1]

    flickr = pq.read_table(folder / "mirflickr.parquet")[: ITEMS + QUERIES]
    tags = Items.of(matrix(flickr, "text"), flickr["labels"].to_pylist())
    yield "0/1 tags, 1,386 wide, several labels", tags[QUERIES:].rounds(), tags[:QUERIES]
    art = pq.read_table(folder / "clipart.parquet")
    pictures = [Image.open(io.BytesIO(png)).convert("L").resize((64, 64)) for png in art["image"].to_pylist()]
    pixels = Items.of(np.array(pictures).reshape(len(art), -1), art["labels"].to_pylist())
    yield "raw pixels, 4,096 wide", pixels[QUERIES:].rounds(), pixels[:QUERIES]


def auto_case(
    data: Items, test: np.ndarray, weights: Sequence[np.ndarray], train: str, seed: int
) -> tuple[float, list[bool]]:
    """Mean average precision over the rounds, and which of them trained. Each draws 1,000 rows by its weights."""
    random = np.random.default_rng(seed)
    rounds, precisions, trained = [], [], []
    with fresh_store(seed) as store:
        for weight in weights:
            chunk, queries = (
                data[random.choice(len(data), size, replace=False, p=weight * part / (weight * part).sum())]
                for size, part in ((1000, ~test), (200, test))
            )
            trained.append(store.ingest(chunk.table(sum(map(len, rounds))), train=train).trained)
            rounds.append(chunk)
            items = joined(rounds)
            ranked = relevance(nearest(store, queries.vectors, len(items)), queries, items)
            precision = np.cumsum(ranked, axis=1) / np.arange(1, len(items) + 1)
            precisions.append(np.mean(np.sum(precision, axis=1, where=ranked) / ranked.sum(axis=1)))
    return float(np.mean(precisions)), trained


def auto_rows(folder: Path, seed: int) -> Iterator[list[Any]]:
    table = pq.read_table(folder / "cifar100.parquet")
    fine, coarse = table["label"].to_numpy(), table["superclass"].to_numpy()
    peak = np.zeros(len(table))
    for name in np.unique(coarse):
        peak[coarse == name] = 5 * np.unique(fine[coarse == name], return_inverse=True)[1]
    drifting = [np.exp(-0.5 * ((step - peak) / 2.5) ** 2) for step in range(21)]
    streams = {"each class moves through five sub-classes": (table, coarse, drifting)}

    table = pq.read_table(folder / "cifar10.parquet")
    label = np.unique(table["label"].to_numpy(), return_inverse=True)[1]
    growing = [1.0 * (label < (5 if step < 6 else 10)) for step in range(21)]
    streams["five classes, five more from round 7"] = table, label, growing

    for name, (table, labels, weights) in streams.items():
        data, test = Items.of(matrix(table, "gist"), labels.tolist()), table["test"].to_numpy()
        always, _ = auto_case(data, test, weights, "always", seed)
        auto, trained = auto_case(data, test, weights, "auto", seed)
        yield [name, always, auto, sum(trained), sum(trained[-12:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    table = pq.read_table(args.folder / "cifar100.parquet")
    data, test = Items.of(matrix(table, "resnet"), table["superclass"].to_pylist()), table["test"].to_numpy()
    pool, queries = data[~test], data[test][:QUERIES]
    cases = *label_cases(pool, queries, np.random.default_rng(args.seed)), *feature_cases(args.folder, pool, queries)
    rows = [[name, *measure(rounds, asked, args.seed)] for name, rounds, asked in cases]
    print(tabulate(rows, ["Case", "codebook", "ITQ, 64 bits", "cosine", "Finds itself"], "github", ".3f"), flush=True)
    headers = ["Stream", "mAP, always", "mAP, auto", "Rounds trained, of 21", "Of the last 12"]
    print("\n" + tabulate(auto_rows(args.folder, args.seed), headers, "github", ".3f"))


if __name__ == "__main__":
    main()
