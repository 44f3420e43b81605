"""Small labelled chunks, and ways to read a store that do not go through hashdb."""

import os
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

WIDTH = 12
CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]
CENTRES = np.random.default_rng(0).normal(size=(len(CLASSES), WIDTH)) * 2


def chunk(first_id=0, rows=40, classes=3, **columns):
    """Rows near their class's centre. The same arguments give the same rows."""
    random = np.random.default_rng(first_id)
    numbers = np.arange(rows) % classes
    vectors = (CENTRES[numbers] + random.normal(size=(rows, WIDTH))).astype(np.float32)
    made = {
        "id": np.arange(first_id, first_id + rows),
        "label": [CLASSES[number] for number in numbers],
        "image": pa.array(list(vectors), pa.list_(pa.float32())),
        "year": random.integers(2000, 2020, rows),
    }
    return pa.table({name: values for name, values in (made | columns).items() if values is not None})


def matrix(table, column="image"):
    return np.array(table[column].to_pylist(), np.float32)


def saved(table, path):
    pq.write_table(table, path)
    return path


def bare(path, query, *parameters):
    """Rows from a plain DuckDB connection."""
    with duckdb.connect(path, read_only=True) as connection:
        return connection.execute(query, parameters).fetchall()


def contents(path):
    """All that a user can see of a store, apart from its rounds' times and sources."""
    return {
        "columns": [row[:2] for row in bare(path, "DESCRIBE hashdb_items")],
        "items": bare(path, "FROM hashdb_items ORDER BY id"),
        "labels": bare(path, "FROM hashdb_labels ORDER BY ALL"),
        "codes": bare(path, "FROM hashdb_codes ORDER BY id"),
        "features": bare(path, "FROM hashdb_features ORDER BY id, modality"),
        "rounds": bare(path, "SELECT round, rows, new_classes, trained FROM hashdb_rounds ORDER BY round"),
    }


@contextmanager
def read_only(folder):
    """Gives the start of a command that cannot write there. Root ignores permissions until it gives up the right to."""
    folder.chmod(0o555)
    try:
        yield ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    finally:
        folder.chmod(0o755)


def pairs(hits):
    return list(zip(hits["id"].to_pylist(), hits["distance"].to_pylist(), strict=True))


def blobs(rows, classes=8, seed=0, width=24, spread=1.0):
    """Vectors, and labels that their nearest neighbours often lack, so that learning helps. Every seed has one set of
    classes, which differ in a third of the values.
    """
    centres = np.random.default_rng(99).normal(size=(classes, width)) * (np.arange(width) < width // 3)
    random = np.random.default_rng(seed)
    numbers = random.permutation(rows) % classes
    vectors = (centres[numbers] + spread * random.normal(size=(rows, width))).astype(np.float32)
    return vectors, np.array([f"class {number}" for number in numbers], object)


def by_words(texts):
    """An encoder: a random direction for each word, summed."""
    return [sum(np.random.default_rng([*word.encode()]).normal(size=16) for word in text.split()) for text in texts]


def by_letters(texts):
    """Another, of another width."""
    return [np.bincount([ord(letter) % 20 for letter in text], minlength=20) - len(text) / 20 for text in texts]


def sentences(rows, first=0):
    topics = [("card", "pin", "chip"), ("flight", "hotel", "trip"), ("loan", "rate", "debt")]
    words = [f"{topics[row % 3][row % 2]} {topics[row % 3][2]} n{row}" for row in range(first, first + rows)]
    return {
        "id": [*range(first, first + rows)],
        "label": [topics[row % 3][0] for row in range(first, first + rows)],
        "text": words,
    }
