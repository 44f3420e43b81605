"""The default learner where it is hard pressed: slips of scale, several modalities, many classes, the labels and
features that real users have, and what `--train auto` saves and costs. `--rows` is the size of a store."""

import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Items, draw, load, mean_ap, memberships, nearest, unit
from benchmarks.harness import Run, Table, scratch
from hashdb.hashing.linear import itq

OPTIONS = {"rows": 10_000}
QUERIES = 1000


def scale(run: Run) -> Table:
    items, asked = load(run.data, "cifar100", "superclass", "resnet").split()
    items, asked = items[: 6 * run.rows // 10], asked[:QUERIES]
    vectors, queries, row = items.vectors, asked.vectors, np.arange(len(items))[:, None]
    cases = {
        "Nothing": (vectors, queries),
        "Only the queries have length one": (vectors, unit(queries)),
        "Length one from round 2 on": (np.where(row < len(items) // 4, vectors, unit(vectors)), unit(queries)),
        "One row is a million times too large": (np.where(row == 0, 1e6 * vectors, vectors), queries),
        "One row of -9999 among unit vectors": (np.where(row == 0, -9999, unit(vectors)), unit(queries)),
    }
    for name, (stored, given) in cases.items():
        found = nearest(replace(items, vectors=stored).store(4), given, rank="hamming")
        yield {"What happened": name, "Precision at 10": items.relevant(asked, found).mean()}


def modalities(run: Run) -> Table:
    """How often a stored vector finds itself, or a copy, in the top 10."""
    sentences = load(run.data, "banking77", "label", "minilm").split()[0]
    pictures = load(run.data, "cifar100", "label", "resnet").split()[0]
    # Each sentence gets a picture of the class that stands for its intent. Ten intents make one label.
    intents, image = sentences.classes.argmax(axis=1), np.empty((len(sentences), 512), np.float32)
    for intent, members in enumerate(sentences.classes.T):
        image[members] = pictures.vectors[pictures.classes[:, intent]][: members.sum()]
    tags, photos = (load(run.data, "mirflickr", "labels", column) for column in ("text", "resnet"))
    sets = {
        "Sentences": {"label": intents // 10, "text": sentences.vectors, "image": image},
        "MIR Flickr": {"label": tags.labels.tolist(), "text": tags.vectors, "image": photos.vectors},
    }
    for name, choice in product(sets, ("", "image", "text")):
        columns = {column: values[: run.rows] for column, values in sets[name].items()}
        store, row = hashdb.connect(":memory:", detail_modality=choice), {"Data": name, "detail_modality": choice}
        store.ingest({"id": np.arange(len(columns["text"])), **columns})
        for rank, by in product(("hamming", "blend"), ("text", "image")):
            queries = columns[by][::25]
            hits = columns[by][nearest(store, queries, modality=by, rank=rank)]
            row[f"By {by}, {rank}"] = (hits == queries[:, None]).all(axis=2).any(axis=1).mean()
        yield row


def classes(run: Run) -> Table:
    """As many classes as rows. Each is a Banking77 sentence, and its items are that sentence's vector with noise."""
    centres, random = load(run.data, "banking77", "label", "minilm").split()[0].vectors, np.random.default_rng(0)

    def drawn(labels: np.ndarray) -> np.ndarray:
        return centres[labels] + 0.06 * random.standard_normal((len(labels), centres.shape[1]), np.float32)

    labels = np.concatenate([np.arange(4 * run.rows) % run.rows, random.integers(run.rows, size=4000)])
    with scratch(run) as folder, hashdb.connect(path := folder / "store.duckdb") as store:
        sizes, truth = [], np.arange(500)
        for ids in np.split(np.arange(len(labels)), range(4 * run.rows, len(labels), 1000)):
            store.ingest({"id": ids, "label": labels[ids], "image": drawn(labels[ids])})
            sizes.append(path.stat().st_size / 1e6)
        queries, ranks = drawn(truth), ("hamming", "soft", "cosine", "blend")
        row = {rank: np.mean(labels[nearest(store, queries, 4, rank=rank)] == truth[:, None]) for rank in ranks}
        row["classify"] = np.mean(store.classify("image", queries, 1)["label"].to_numpy() == truth.astype(str))
        yield row | {"MB that each round of 1,000 adds": np.diff(sizes).round(1).tolist()}


def label_cases(run: Run) -> Iterator[tuple[str, Items, Items]]:
    pool, asked = load(run.data, "cifar100", "superclass", "resnet").numbered().split()
    asked, items, size = asked[:QUERIES], pool[: run.rows], run.rows // 5
    label, wanted, position = pool.classes.argmax(axis=1), asked.classes.argmax(axis=1), np.arange(len(pool))
    random = np.random.default_rng(0)
    for name, told in {
        "every row labelled": True,
        "a tenth labelled": random.random(run.rows) < 0.1,
        "no labels": False,
        "labels start in round 3": position[: run.rows] >= 2 * size,
    }.items():
        yield name, replace(items, labels=np.where(told, items.labels, None)), asked
    yield "first chunk: 20 rows of one class", pool[np.r_[position[label == 0][-20:], : run.rows]], asked
    stopped = pool[(position < size) | (label >= 10)][: run.rows]
    yield "half the classes stop after round 1; their queries", stopped, asked[wanted < 10]
    # The data has too few rows of one class, so eleven are merged into the large one.
    picked = random.permutation(np.r_[position[label < 11][: run.rows * 9 // 10], position[label >= 11][: size // 2]])
    lopsided = replace(pool, labels=np.maximum(label - 10, 0))[picked]
    yield "one class holds 90%; the others' queries", lopsided, asked[wanted >= 11]

    axes = np.linalg.svd(pool.vectors[:size] - pool.vectors[:size].mean(axis=0), full_matrices=False)[2][:8].T
    for name, change in {"unit-length embeddings": unit, "principal components, 8 wide": lambda x: x @ axes}.items():
        yield name, *(replace(part, vectors=change(part.vectors)) for part in (items, asked))
    tags = load(run.data, "mirflickr", "labels", "text")
    for name, rows in ("0/1 tags, several labels", tags), ("raw pixels", pixels(run)):
        yield name, rows.numbered()[QUERIES:][: run.rows], rows[:QUERIES]


def pixels(run: Run) -> Items:
    from PIL import Image

    art = pq.read_table(run.data / "clipart.parquet")
    pictures = [Image.open(io.BytesIO(png)).convert("L").resize((64, 64)) for png in art["image"].to_pylist()]
    labels, vectors = art["labels"].to_numpy(), np.array(pictures, np.float32).reshape(len(art), -1)
    return Items(vectors, labels, memberships(labels), np.zeros(len(art), bool))


def cases(run: Run) -> Table:
    """Precision at 10 in five rounds, beside ITQ and cosine, which are centred and fitted on the first."""
    size = run.rows // 5
    for name, items, asked in label_cases(run):
        store = items.store(range(max(len(items) - run.rows, 0) or size, len(items), size))
        row = {"Case": name, "codebook": items.relevant(asked, nearest(store, asked.vectors, rank="hamming")).mean()}
        stored, queries = (part.vectors - items.vectors[:size].mean(axis=0) for part in (items, asked))
        directions = itq(unit(stored[:size]), 64, np.random.default_rng(0)).T
        signs = np.sign(queries @ directions) @ np.sign(stored @ directions).T
        for peer, likeness in ("ITQ, 64 bits", signs), ("cosine", queries @ unit(stored).T):
            row[peer] = items.relevant(asked, np.argsort(-likeness, axis=1, kind="stable")[:, :10]).mean()
        own = np.linspace(0, len(items) - 1, QUERIES).astype(int)
        found = nearest(store, items.vectors[own], rank="hamming")
        yield row | {"Finds itself": (found == own[:, None]).any(axis=1).mean()}


def follow(data: Items, weights: list[np.ndarray], size: int, train: str) -> tuple[float, list[bool]]:
    """The mean mAP over the rounds, and which of them trained. Each draws its rows and queries by its weights."""
    random, store, scores, trained = np.random.default_rng(0), hashdb.connect(":memory:"), [], []
    stored = np.zeros(0, int)
    for weight in weights:
        stored = np.append(stored, draw(random, weight * ~data.test, size))
        items, asked = data[stored], data[draw(random, weight * data.test, 200)]
        trained.append(store.ingest(items.chunk(np.arange(len(items))[-size:]), train=train).trained)
        scores.append(mean_ap(items.relevant(asked, nearest(store, asked.vectors, len(items), rank="hamming"))))
    return float(np.mean(scores)), trained


def auto(run: Run) -> Table:
    """21 rounds, each of a tenth of the rows."""
    broad, ten = load(run.data, "cifar100", "superclass", "gist"), load(run.data, "cifar10", "label", "gist")
    fine, peak = load(run.data, "cifar100", "label", "gist").labels, np.zeros(len(broad))
    for members in broad.classes.T:
        peak[members] = 5 * np.unique(fine[members], return_inverse=True)[1]
    drifting = [np.exp(-0.5 * ((step - peak) / 2.5) ** 2) for step in range(21)]
    growing = [ten.classes[:, : 5 if step < 6 else 10].sum(axis=1) for step in range(21)]
    streams = ("drift through five sub-classes", broad.numbered(), drifting), ("new classes", ten.numbered(), growing)
    for name, data, weights in streams:
        (always, _), (own, trained) = (follow(data, weights, run.rows // 10, train) for train in ("always", "auto"))
        row = {"Stream": name, "mAP, always": always, "mAP, auto": own}
        yield row | {"Rounds trained": sum(trained), "Of the last 12": sum(trained[-12:])}


PARTS = scale, modalities, classes, cases, auto
