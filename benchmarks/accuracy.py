"""How good the hits are on real data: by rank, by method beside Faiss's codes, with keywords, and by picture model.

`--queries` is the most that a part asks. `pictures` downloads the `--models`, and encodes `--pictures` with each.
"""

import io
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import load, mean_ap, nearest, to_lists, unit
from benchmarks.harness import Row, Run, Table, cpu_timed, ratio, scratch, timed, versus

OPTIONS = {"queries": 1000, "pictures": 600, "models": ["facebook/dinov2-small", "google/siglip-base-patch16-224"]}
#: A store's settings, and the options of each search of it.
STORES = [
    ({}, [{}, {"rank": "soft"}, {"rerank": 200, "k": 10}]),
    ({"bits": 64, "detail_bits": 0}, [{}]),
    ({"method": "oh-els"}, [{}]),
    ({"method": "cph"}, [{}]),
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
        row = {"Codes": name, "Bytes an item": size, "mAP": mean_ap(same) if same.shape[1] == len(items) else None}
        return row | {"Same label in top 10": same[:, :10].mean(), "Same fine class": alike.mean()}

    for settings, searches in STORES:
        store = items.numbered().store(5, **settings)
        for options in searches:
            hits = store.search("image", asked.vectors, **{"k": len(items), "rank": "hamming"} | options)
            size = store.info()["bits"] // 8 + ("rerank" in options) * items.vectors[0].nbytes
            yield judged(str(settings | options), size, hits["id"].to_numpy(), hits["distance"].to_numpy())
    stored, queries = (unit(part.vectors - items.vectors.mean(axis=0)) for part in (items, asked))
    for recipe in "ITQ128,LSH", "PCAR128,PQ16np", "Flat":
        index = faiss.index_factory(stored.shape[1], recipe)
        index.train(stored)
        index.add(stored)
        yield judged(f"Faiss {recipe}", index.sa_code_size(), *reversed(index.search(queries, len(items))))


def keywords(run: Run) -> Table:
    """Each test sentence is a query, with its own words as the keywords. Both stores have every default."""
    import lancedb
    from lancedb.index import FTS

    every = load(run.data, "banking77", "label", "minilm")
    sentences = pq.read_table(run.data / "banking77.parquet")["sentence"].to_numpy()
    (items, asked), words, ids = every.split(), sentences[every.test], np.arange(np.sum(~every.test))
    rows = {"id": ids, "label": items.labels, "sentence": sentences[~every.test], "vector": to_lists(items.vectors)}
    rows = pa.table(rows | {"shelf": np.flatnonzero(~every.test) % 100})

    def ours(rank: str | None, with_words: bool, where: str | None, at: int) -> pa.Table:
        query = {"modality": "vector", "vectors": asked.vectors[at], "rank": rank} if rank else {}
        return store.search(**query, keywords=words[at] if with_words else None, where=where, columns="sentence")

    def theirs(rank: str | None, with_words: bool, where: str | None, at: int) -> pa.Table:
        if rank and with_words:
            query = table.search(query_type="hybrid").vector(asked.vectors[at]).text(words[at]).distance_type("cosine")
        else:
            query = table.search(asked.vectors[at]).distance_type("cosine") if rank else table.search(words[at])
        return (query.where(where) if where else query).select(["id", "sentence"]).limit(10).to_arrow()

    cases = {
        "Keywords alone": (None, True, None),
        "Keywords and cosine": ("cosine", True, None),
        "The same, filtered to a tenth": ("cosine", True, "shelf < 10"),
        "Keywords and blend": ("blend", True, None),
        "Cosine alone": ("cosine", False, None),
    }
    with scratch(run) as folder, hashdb.connect(folder / "store.duckdb") as store:
        store.ingest(rows)
        table = lancedb.connect(folder).create_table("items", rows)
        store.search(keywords="card")
        table.create_index("sentence", config=FTS())
        ours_took, theirs_took = np.median([keyword_indexing(run, np.tile(sentences, 8)) for _ in range(5)], axis=0)
        yield ratio(f"Indexing {8 * len(sentences):,} sentences, in CPU time", ours_took, "LanceDB", theirs_took)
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


def keyword_indexing(run: Run, sentences: np.ndarray) -> tuple[float, float]:
    """Ours is the time of the first search by keywords, which has the index made."""
    import lancedb
    from lancedb.index import FTS

    vectors = np.random.default_rng(0).random((len(sentences), 8), np.float32)
    rows = pa.table({"sentence": sentences, "vector": to_lists(vectors)})
    with scratch(run) as folder, hashdb.connect(folder / "store.duckdb") as store:
        store.ingest(rows)
        table = lancedb.connect(folder).create_table("items", rows)
        _, ours = cpu_timed(partial(store.search, keywords="card"))
        return ours, cpu_timed(partial(table.create_index, "sentence", config=FTS()))[1]


def altered(picture: bytes) -> bytes:
    """Laid on white, cropped by a tenth on two sides, mirrored, and saved as a poor JPEG."""
    from PIL import Image

    seen = Image.open(io.BytesIO(picture)).convert("RGBA")
    seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen).convert("RGB")
    seen = seen.crop((seen.width // 10, seen.height // 10, *seen.size)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    seen.save(file := io.BytesIO(), "JPEG", quality=40)
    return file.getvalue()


def pictures(run: Run) -> Table:
    """The stores get the clip art alone. Its folders and captions only judge the answers."""
    rows = pq.read_table(run.data / "clipart.parquet")[: run.pictures].to_pydict()
    images, folders = rows["image"], np.array([labels[0] for labels in rows["labels"]])
    ids, some = np.arange(len(images)), min(150, run.queries, len(images))
    names = np.array([name for name, count in Counter(folders).items() if count >= 10])
    chances = {
        "Same folder": np.mean(folders == folders[:, None]),
        "Folder's name, cosine": np.mean(folders == names[:, None]),
    }
    yield {"Model": "Chance", **chances, "Own caption in top 10": 10 / len(ids)}
    for model in run.models:
        store = hashdb.connect(":memory:")
        store.ingest({"id": ids[:1], "image": images[:1]}, encoder={"image": model})
        seconds, find = (
            timed(store.ingest, {"id": ids[1:], "image": images[1:]})[1],
            partial(nearest, store, rank="cosine"),
        )
        alike = store.search(id=ids, rank="cosine")["id"].to_numpy().reshape(len(ids), -1)
        row = {"Model": model, "Pictures a second": (len(ids) - 1) / seconds}
        row["Same folder"] = np.mean(folders[alike] == folders[:, None])
        row["Altered copy first"] = np.mean(find([*map(altered, images[:some])])[:, 0] == ids[:some])
        if store.info()["modalities"]["image"].get("takes_words"):
            words = [f"clip art of {name.replace('_', ' ')}" for name in names]
            for rank in "cosine", "hamming":
                row[f"Folder's name, {rank}"] = np.mean(folders[find(words, rank=rank)] == names[:, None])
            row["Own caption in top 10"] = (find(rows["text"][:some]) == ids[:some, None]).any(axis=1).mean()
        yield row


PARTS = rankings, methods, keywords, pictures
