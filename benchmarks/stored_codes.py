"""A store's codes, and its queries', for a peer to search."""

from pathlib import Path

import numpy as np

import hashdb
from hashdb.arrays import to_numpy
from hashdb.bits import pack
from hashdb.storage import changes
from hashdb.storage.versions import Functions
from hashdb.store import backend


def stored_codes(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Ids, and codes as (n, words)."""
    table = hashdb.connect(path, read_only=True).sql("SELECT id, code FROM hashdb_codes")
    words = table["code"].combine_chunks().flatten()
    return to_numpy(table["id"], np.int64), to_numpy(words, np.uint64).reshape(len(table), -1)


def query_codes(path: Path, queries: np.ndarray, versions: int) -> np.ndarray:
    """As Faiss takes them: each query's codes under the last versions, side by side."""
    with backend(hashdb.connect(path, read_only=True)).database.reading() as (db, _):
        stored = Functions().refreshed(db)
        functions = [stored.get(db, "image", record.round) for record in changes.versions(db)["image"][-versions:]]
    return np.hstack([pack(function.encode(queries)) for function in functions]).view(np.uint8)
