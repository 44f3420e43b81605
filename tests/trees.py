"""Twelve items of three classes, to be saved in many ways, and what a store should then hold."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import hashdb
from hashdb.io import files, frames
from hashdb.io.batches import checked
from hashdb.io.hints import Hints

VECTORS = np.random.default_rng(0).normal(size=(12, 8)).round(3)
NAMES = ["ash", "elm", "oak"]
NUMBERS = np.arange(12) % 3
LABELS = [NAMES[number] for number in NUMBERS]
ROWS = [{"id": row, "label": LABELS[row], "image": VECTORS[row].tolist()} for row in range(12)]
FRAME = pd.DataFrame(ROWS)
WIDE = pd.concat([FRAME[["id", "label"]], pd.DataFrame(VECTORS).add_prefix("image_")], axis=1)
CSV = FRAME.to_csv(index=False)


def new_store(path=":memory:"):
    """One whose rounds take little time."""
    return hashdb.connect(path, method="cph", bits=16, hidden=16)


def stocked():
    store = new_store()
    store.ingest(FRAME.assign(stock=range(10, 22), note=[f"n{row}" for row in range(12)]))
    return store


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def printed(form, column="vec"):
    return FRAME[["id", "label"]].assign(**{column: [form(vector) for vector in VECTORS.tolist()]})


def joined(separator, start="", end=""):
    return lambda vector: start + separator.join(map(str, vector)) + end


def column(store, name):
    return store.sql(f'SELECT "{name}" FROM hashdb_items ORDER BY id')[0].to_pylist()


def as_read(given, **options):
    """The checked rows that a new store is given. Reading them takes a small part of the time that making one does."""
    hints = Hints(**options)
    source = files.open_file(given, hints) if isinstance(given, Path) else frames.open_frame(given)
    return pa.Table.from_batches(checked(source, hints.asked, hints.context)[1])


def assert_reads(file, labels=LABELS, vectors=VECTORS, **options):
    """Gives the metadata, by column."""
    read = as_read(file, **options).to_pydict()
    assert read.pop("id") == list(range(12))
    assert read.pop("labels") == ([[label] for label in labels] if labels else [[]] * 12)
    assert read.popitem()[1] == np.float32(vectors).tolist()
    return read


def assert_holds(store, labels=LABELS, vectors=VECTORS, ids=range(12)):
    """`labels` has a name, a list or None for each item, or is None."""
    [modality] = store.info()["modalities"]
    items = store.get(ids, columns=["labels", modality])
    assert store.info()["items"] == len(items)
    expected = [[label] if isinstance(label, str) else label or [] for label in labels or [None] * len(items)]
    assert items["labels"].to_pylist() == expected
    assert items[modality].to_pylist() == np.float32(vectors).tolist()
