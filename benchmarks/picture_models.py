"""Picture encoders on the clip art: finding look-alikes, and finding pictures by words.

    python benchmarks/picture_models.py clipart.parquet --pictures 600

The stores get the pictures alone, with no label or caption. The file's folders and titles only judge the answers.
"""

import argparse
import io
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from timing import machine, seconds

import hashdb
from hashdb.embeddings.pictures import upright

MODELS = ("facebook/dinov2-small", "google/siglip-base-patch16-224")
K = 10


def altered(picture: bytes) -> bytes:
    """Cropped by a tenth on two sides, mirrored, and saved as a poor JPEG."""
    seen = upright(picture)
    seen = seen.crop((seen.width // 10, seen.height // 10, *seen.size)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    seen.save(file := io.BytesIO(), "JPEG", quality=40)
    return file.getvalue()


def ranked(hits: pa.Table) -> np.ndarray:
    return hits["id"].to_numpy().reshape(-1, K)


def measure(model: str, rows: pa.Table, copies: int) -> dict[str, float]:
    pictures, folders = rows["image"].to_pylist(), np.array([labels[0] for labels in rows["labels"].to_pylist()])
    own = np.arange(len(rows))
    with hashdb.connect(":memory:") as store:
        store.ingest({"id": own[:1], "image": pictures[:1]}, encoder={"image": model})
        taken = seconds(lambda: store.ingest({"id": own[1:], "image": pictures[1:]}))

        def find(queries: list, rank: str = "cosine") -> np.ndarray:
            return ranked(store.search("image", queries, K, rank=rank))

        found = {
            "pictures a second": (len(rows) - 1) / taken,
            "same folder": np.mean(folders[ranked(store.search(id=own, k=K, rank="cosine"))] == folders[:, None]),
            "same folder by chance": statistics.fmean(np.mean(folders == folder) for folder in folders),
            "altered copy first": np.mean(find([*map(altered, pictures[:copies])])[:, 0] == own[:copies]),
        }
        if store.info()["modalities"]["image"].get("takes_words"):
            names = np.array([name for name, count in Counter(folders).items() if count >= K])
            words, captions = [f"clip art of {name.replace('_', ' ')}" for name in names], rows["text"].to_pylist()
            found["folders"] = len(names)
            found["folder's name by chance"] = statistics.fmean(np.mean(folders == name) for name in names)
            for rank in ("cosine", "hamming"):
                found[f"folder's name, {rank}"] = np.mean(folders[find(words, rank)] == names[:, None])
            found["own caption in top 10"] = np.mean((find(captions[:copies]) == own[:copies, None]).any(axis=1))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="with the columns image, labels and text, in random order")
    parser.add_argument("--pictures", type=int, default=600)
    parser.add_argument("--queries", type=int, default=150, help="how many altered copies, and how many captions")
    arguments = parser.parse_args()
    rows = pq.read_table(arguments.file)[: arguments.pictures]
    print(machine("torch", "transformers"))
    for model in MODELS:
        print(model)
        for name, value in measure(model, rows, arguments.queries).items():
            print(f"  {name:28}{value:8.3f}", flush=True)


if __name__ == "__main__":
    main()
