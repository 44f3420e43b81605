"""The default learner where it is hard pressed: slips of scale, 10,000 classes, and finding an item by its own text.

    python benchmarks/learner_limits.py DATA [slips] [classes] [titles]

DATA holds cifar100.parquet, banking77.parquet and mirflickr.parquet, as for `label_calls.py` and `rankings.py`.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from label_calls import split, timed
from tabulate import tabulate

import hashdb


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def found(store: hashdb.Store, modality: str, queries: np.ndarray, k: int, **options: Any) -> np.ndarray:
    return store.search(modality, queries, k, **options)["id"].to_numpy().reshape(len(queries), k)


def slips(data: Path) -> Iterator[list[Any]]:
    yield ["What happened", "Precision at 10", "With normalize=False"]
    vectors, labels, queries, truth = split(data, "cifar100", "superclass", "resnet")
    vectors, queries, first = vectors[:6000], queries[:1000], np.arange(6000)[:, None] == 0
    cases = {
        "Nothing": (vectors, queries),
        "Only the queries have length one": (vectors, unit(queries)),
        "Vectors have length one from round 2 on": (np.vstack([vectors[:1500], unit(vectors[1500:])]), unit(queries)),
        "One row is a million times too large": (np.where(first, 1e6 * vectors, vectors), queries),
        "One row of -9999 among unit vectors": (np.where(first, -9999, unit(vectors)), unit(queries)),
    }
    for name, (stored, asked) in cases.items():
        figures = []
        for normalize in True, False:
            with hashdb.connect(":memory:", normalize=normalize) as store:
                for rows in np.split(np.arange(6000), 4):
                    store.ingest({"id": rows, "label": labels[rows], "image": stored[rows]})
                figures.append(np.mean(labels[found(store, "image", asked, 10)] == truth[:1000, None]))
        yield [name, *figures]


def classes(data: Path, count: int = 10_000) -> Iterator[list[Any]]:
    """Each class is a Banking77 sentence, and its items are that sentence's vector with noise."""
    yield ["", "Figure"]
    centres, random = split(data).vectors[:count], np.random.default_rng(0)

    def drawn(labels: np.ndarray) -> np.ndarray:
        return centres[labels] + 0.06 * random.standard_normal((len(labels), centres.shape[1]), np.float32)

    labels, truth = np.concatenate([np.arange(4 * count) % count, random.integers(count, size=4000)]), np.arange(500)
    with tempfile.TemporaryDirectory() as folder, hashdb.connect(path := Path(folder) / "s.duckdb") as store:
        sizes, seconds = [], []
        for rows in np.split(np.arange(len(labels)), range(4 * count, len(labels), 1000)):
            seconds.append(timed(store.ingest, {"id": rows, "label": labels[rows], "text": drawn(labels[rows])})[1])
            sizes.append(path.stat().st_size / 1e6)
        yield ["MB that each round of 1,000 adds", ", ".join(f"{size:.1f}" for size in np.diff(sizes))]
        yield ["CPU seconds for one", f"{np.mean(seconds[1:]):.1f}"]
        queries = drawn(truth)
        for rank in "hamming", "soft", "cosine", "blend":
            right = np.mean(labels[found(store, "text", queries, 4, rank=rank)] == truth[:, None])
            yield [f"Same class in the top 4, {rank}", f"{right:.3f}"]
        right = np.mean(store.classify("text", queries, 1)["label"].to_numpy() == truth.astype(str))
        yield ["Accuracy of classify", f"{right:.3f}"]
        store.verify()


def titles(data: Path) -> Iterator[list[Any]]:
    ranks = "hamming", "soft", "blend"
    yield ["Data", "detail_modality", *(f"{by}, {rank}" for by in ("Text", "Picture") for rank in ranks)]
    text, labels, *_ = split(data)
    pictures, kinds, *_ = split(data, "cifar100", "label", "resnet")
    # Each sentence gets a picture of the class that stands for its intent. Ten intents make one label.
    intents, image = np.unique(labels, return_inverse=True)[1], np.empty((len(text), pictures.shape[1]), np.float32)
    for intent, kind in zip(range(77), np.unique(kinds), strict=False):
        image[intents == intent] = pictures[kinds == kind][: np.sum(intents == intent)]
    flickr = pq.read_table(data / "mirflickr.parquet")[:10_000]
    tags, photos = (np.stack(flickr[name].to_numpy()).astype(np.float32) for name in ("text", "resnet"))
    sets = {
        "Sentences": {"label": intents // 10, "text": text, "image": image},
        "MIR Flickr": {"labels": flickr["labels"], "text": tags, "image": photos},
    }
    for name, columns in sets.items():
        for choice in "", "image", "text":
            with hashdb.connect(":memory:", detail_modality=choice) as store:
                store.ingest({"id": np.arange(len(columns["text"])), **columns})
                figures = []
                for vectors, modality in ((columns[own], own) for own in ("text", "image")):
                    for rank in ranks:
                        hits = found(store, modality, vectors[::25], 10, rank=rank)
                        figures.append((vectors[hits] == vectors[::25, None]).all(axis=2).any(axis=1).mean())
            yield [name, choice or "both", *figures]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (slips, classes, titles)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    given = parser.parse_args()
    logging.getLogger("hashdb").setLevel(logging.ERROR)
    for name in given.parts:
        print(tabulate(parts[name](given.data), "firstrow", "github", floatfmt=".3f"), end="\n\n", flush=True)
