"""How good the hits are on real data: by rank, by method beside Faiss's codes, by examples, keywords and pictures.

`--queries` is the most that a part asks. `pictures` downloads the `--models`, and encodes `--pictures` with each.
"""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import load, nearest, to_lists, unit
from benchmarks.harness import Row, Run, Table, cpu_timed, ratio, scratch, versus

OPTIONS = {"queries": 1000, "pictures": 600, "models": ["facebook/dinov2-small", "google/siglip-base-patch16-224"]}
#: A store's settings, and the ranks that search it.
STORES = [
    ({}, ["hamming", "soft"]),
    ({"bits": 64, "detail_bits": 0}, ["hamming"]),
    ({"method": "oh-els"}, ["hamming"]),
    ({"method": "cph"}, ["hamming"]),
]


def rankings(run: Run) -> Table:
    sets = ("cifar100", "superclass", "resnet"), ("banking77", "label", "minilm"), ("mirflickr", "labels", "gist")
    for columns in sets:
        items, asked = load(run.data, *columns).split()
        store, asked = items.store(5), asked[: min(500, run.queries)]
        cosines = unit(asked.vectors) @ unit(items.vectors).T
        tenth = np.partition(cosines, -10, axis=1)[:, [-10]]
        for rank in "hamming", "cosine", "blend":
            found = nearest(store, asked.vectors, rank=rank)
            same, true = items.relevant(asked, found), np.take_along_axis(cosines, found, 1) >= tenth - 1e-6
            yield {"Data": columns[0], "Rank": rank, "Same label": same.mean(), "True neighbours": true.mean()}


def mean_ap(relevant: np.ndarray) -> float:
    """Of whole rankings, as (queries, items) booleans."""
    precision = np.cumsum(relevant, axis=1) / np.arange(1, relevant.shape[1] + 1)
    return float(np.mean(np.sum(precision, axis=1, where=relevant) / relevant.sum(axis=1)))


def methods(run: Run) -> Table:
    """No method is told the fine classes. Faiss trains on all the rows at once, centred and of length one."""
    import faiss

    (items, asked), fine = (load(run.data, "cifar100", label, "resnet").split() for label in ("superclass", "label"))
    asked = asked[: min(500, run.queries)]
    ties = np.random.default_rng(0).permutation(len(items)).argsort()

    def judged(name: str, size: int, found: np.ndarray, distances: np.ndarray) -> Row:
        found, distances = found.reshape(len(asked), -1), distances.reshape(len(asked), -1)
        found = np.take_along_axis(found, np.lexsort((ties[found], distances)), 1)
        same, alike = items.relevant(asked, found), fine[0].relevant(fine[1][: len(asked)], found[:, :10])
        row = {"Codes": name, "Bytes an item": size, "mAP": mean_ap(same)}
        return row | {"Same label in top 10": same[:, :10].mean(), "Same fine class": alike.mean()}

    for settings, ranks in STORES:
        store = items.numbered().store(5, **settings)
        for rank in ranks:
            hits, size = store.search("image", asked.vectors, len(items), rank=rank), store.info()["bits"] // 8
            yield judged(f"{rank}, {settings}", size, hits["id"].to_numpy(), hits["distance"].to_numpy())
    stored, queries = (unit(part.vectors - items.vectors.mean(axis=0)) for part in (items, asked))
    for recipe in "PCAR128,PQ16np", "Flat":
        index = faiss.index_factory(stored.shape[1], recipe)
        index.train(stored)
        index.add(stored)
        yield judged(f"Faiss {recipe}", index.sa_code_size(), *reversed(index.search(queries, len(items))))


def examples(run: Run) -> Table:
    """The share of the top 10 that has the examples' label, in a store that is told no labels."""
    for name, vector in ("cifar100", "resnet"), ("banking77", "minilm"):
        items, random = load(run.data, name, "label", vector), np.random.default_rng(0)
        (store := hashdb.connect(":memory:")).ingest({"id": np.arange(len(items)), "image": items.vectors})
        like = [random.choice(np.flatnonzero(own), 3, replace=False).tolist() for own in items.classes.T.repeat(5, 0)]
        row = {"Data": name}
        for title, count in ("One example", 1), ("Three", 3):
            found = np.array([store.search("image", like=ids[:count])["id"] for ids in like])
            row[title] = np.mean(items.labels[found] == items.labels[np.array(like)[:, :1]])
        yield row


@contextmanager
def with_keywords(run: Run, rows: pa.Table) -> Iterator[tuple[hashdb.Store, Any, tuple[float, float]]]:
    """A store and a LanceDB table with every default, and the CPU seconds in which each indexed the words."""
    import lancedb
    from lancedb.index import FTS

    with scratch(run) as folder, hashdb.connect(folder / "store.duckdb") as store:
        store.ingest(rows)
        table = lancedb.connect(folder).create_table("items", rows)
        _, ours = cpu_timed(partial(store.search, keywords="card"))  # the first such search has the index made
        _, theirs = cpu_timed(partial(table.create_index, "sentence", config=FTS()))
        yield store, table, (ours, theirs)


def keywords(run: Run) -> Table:
    """Each test sentence is a query, with its own words as the keywords."""
    every = load(run.data, "banking77", "label", "minilm")
    sentences = pq.read_table(run.data / "banking77.parquet")["sentence"].to_numpy()
    (items, asked), words, ids = every.split(), sentences[every.test], np.arange(np.sum(~every.test))
    rows = {"id": ids, "label": items.labels, "sentence": sentences[~every.test], "vector": to_lists(items.vectors)}

    def ours(with_vector: bool, with_words: bool, at: int) -> pa.Table:
        query = {"modality": "vector", "vectors": asked.vectors[at], "rank": "cosine"} if with_vector else {}
        return store.search(**query, keywords=words[at] if with_words else None, columns="sentence")

    def theirs(with_vector: bool, with_words: bool, at: int) -> pa.Table:
        vector, text = asked.vectors[at], words[at]
        if with_vector and with_words:
            query = table.search(query_type="hybrid").vector(vector).text(text).distance_type("cosine")
        else:
            query = table.search(vector).distance_type("cosine") if with_vector else table.search(text)
        return query.select(["id", "sentence"]).limit(10).to_arrow()

    cases = {"Keywords alone": (False, True), "Keywords and cosine": (True, True), "Cosine alone": (True, False)}
    with with_keywords(run, pa.table(rows)) as (store, table, _):
        for name, case in cases.items():
            sides = {"": partial(ours, *case), "Its ": partial(theirs, *case)}
            row = versus(name, sides[""], "LanceDB", sides["Its "], min(50, run.queries), 3)
            for whose, search in sides.items():
                right = np.zeros((run.queries, 10))
                for at in range(run.queries):
                    found = search(at)["id"].to_numpy()
                    right[at, : len(found)] = items.labels[found] == asked.labels[at]
                row |= {f"{whose}P@1": right[:, 0].mean(), f"{whose}P@10": right.mean()}
            yield row


def keyword_indexing(run: Run) -> Table:
    sentences, times = np.tile(pq.read_table(run.data / "banking77.parquet")["sentence"].to_numpy(), 8), []
    vectors = np.random.default_rng(0).random((len(sentences), 8), np.float32)
    for _ in range(5):
        with with_keywords(run, pa.table({"sentence": sentences, "vector": to_lists(vectors)})) as (_, _, seconds):
            times.append(seconds)
    ours, theirs = np.median(times, axis=0)
    yield ratio(f"Indexing {len(sentences):,} sentences, in CPU time", ours, "LanceDB", theirs)


def altered(picture: bytes) -> bytes:
    """Laid on white, cropped by a tenth on two sides, mirrored, and saved as a poor JPEG."""
    from PIL import Image

    seen = Image.open(io.BytesIO(picture)).convert("RGBA")
    seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen).convert("RGB")
    seen = seen.crop((seen.width // 10, seen.height // 10, *seen.size)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    seen.save(file := io.BytesIO(), "JPEG", quality=40)
    return file.getvalue()


def pictures(run: Run) -> Table:
    """The stores get the clip art alone. Its folders only judge the answers."""
    rows = pq.read_table(run.data / "clipart.parquet")[: run.pictures].to_pydict()
    images, folders = rows["image"], np.array([labels[0] for labels in rows["labels"]])
    ids, some = np.arange(len(images)), min(150, run.queries, len(images))
    names = np.array([name for name, count in Counter(folders).items() if count >= 10])

    def shares(alike: np.ndarray, named: np.ndarray | None) -> Row:
        """Of the pictures found by each picture, and by each folder's name, those in that folder."""
        by_name = None if named is None else np.mean(folders[named] == names[:, None])
        return {"Same folder": np.mean(folders[alike] == folders[:, None]), "By the folder's name": by_name}

    yield {"Model": "Chance"} | shares(ids, ids)
    for model in run.models:
        store = hashdb.connect(":memory:")
        store.ingest({"id": ids, "image": images}, encoder={"image": model})
        alike = store.search(id=ids, rank="cosine")["id"].to_numpy().reshape(len(ids), -1)
        words, named = [f"clip art of {name.replace('_', ' ')}" for name in names], None
        if store.info()["modalities"]["image"].get("takes_words"):
            named = nearest(store, words, rank="cosine")
        first = nearest(store, [*map(altered, images[:some])], rank="cosine")[:, 0]
        yield {"Model": model, "Altered copy first": np.mean(first == ids[:some])} | shares(alike, named)


PARTS = rankings, methods, examples, keywords, keyword_indexing, pictures
