"""The rows and the settings that `release_program.py` works with."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CLASSES = ["ant", "bee", "cat", "dog", "eel"]
CENTRES = np.random.default_rng(0).normal(size=(2, len(CLASSES), 12))
QUERIES = (CENTRES[0, :3] + 0.3).astype(np.float32)
CPH = {"method": "cph", "alpha": 2.0, "beta": 0.1, "hidden": 32, "last_k": 2, "references": 8}
OH_ELS = {"method": "oh-els", "alpha": 50.0, "hidden": 32, "iterations": 3, "lam": 0.1, "regularise": False}
OH_ELS |= {"new_anchors": 20, "old_anchors": 20, "replay": False}
COMMON = {"bits": 40, "detail_bits": 0, "seed": 3, "keep_features": True}
STORES = {
    "default": {},
    "shop": {"method": "oh-els", "hidden": 32},  # whose learning is its paper's, in every release
    "strings": COMMON | {"method": "codebook", "detail_bits": 8, "ridge": 1.0, "forget": False, "keep_features": False},
    "cph": COMMON | CPH,
    "oh-els": COMMON | OH_ELS,
}
#: The keywords and the flags for the columns of `odd`.
ROLES = {"id_column": "sku", "label_column": "kinds", "multi_hot": True, "metadata": "sizes"}
FLAGS = "--id-column sku --label-column kinds --multi-hot --metadata sizes"
PHOTO = {"image": "photo"}


def named(store, numbers):
    return [f"é-{number}" if store == "strings" else number for number in numbers]


def chunk(first, classes=3, store="shop", rows=40):
    random, numbers = np.random.default_rng(first), np.arange(rows) % classes
    image, text = (CENTRES[:, numbers] + random.normal(size=(2, rows, 12))).astype(np.float32)
    columns = {
        "id": named(store, range(first, first + rows)),
        "label": [CLASSES[number] for number in numbers],
        "image": list(image),
        "year": random.integers(2000, 2020, rows),
        "title": [f"=item {first + row}" if row % 7 else None for row in range(rows)],
    }
    return pa.table(columns | ({} if store == "cph" else {"text": list(text)}))


def odd(first, shift=0):
    """Columns whose roles are not found by themselves."""
    rows, kinds = chunk(first), np.eye(4, dtype=int)[(np.arange(40) + shift) % 4]
    return pa.table({"sku": rows["id"], "kinds": list(kinds), "photo": rows["image"], "sizes": rows["text"]})


def save_files():
    tables = {"a": chunk(200), "b": chunk(300, 5), "c": chunk(400), "odd": odd(0), "odd2": odd(100), "fix": odd(0, 1)}
    for name, table in tables.items():
        pq.write_table(table.drop("photo") if name == "fix" else table, f"{name}.parquet")
    np.save("q.npy", QUERIES)


def drawn(folder, first):
    """A folder of pictures with a corrupt one, and a chunk of the rest with captions."""
    from PIL import Image, ImageDraw

    rows = []
    for number in range(first, first + 4):
        label, colour = (("ant", "red"), ("cat", "blue"))[number % 2]
        path, picture = Path(folder, label, f"{number}.png"), Image.new("RGB", (200, 180), "white")
        ImageDraw.Draw(picture).ellipse((10, 10, 60 + 9 * number, 150), colour)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
        row = {"id": f"p{number}", "label": label, "year": 2005 + number}
        rows.append(row | {"image": path.read_bytes(), "text": f"{number} {colour} circles"})
    Path(folder, "cat", "corrupt.png").write_bytes(b"no picture")
    return pa.Table.from_pylist(rows)
