"""The stores that the speed benchmarks search. Each is built once, and then kept in a work folder.

It uses only public names, so that a release can run it too.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from mixtures import Mixtures

import hashdb


class Stores:
    def __init__(self, data: Path, folder: Path) -> None:
        self.data, self.folder, self.mixtures = data, folder, Mixtures(data)
        folder.mkdir(parents=True, exist_ok=True)

    def built(self, items: int, labelled: float = 1.0, rounds: int = 20, **settings: Any) -> Path:
        """Ids are shuffled even numbers, so that the odd ones can arrive later from all over the range."""
        path = self.folder / ("-".join(map(str, [items, labelled, rounds, *settings.values()])) + ".duckdb")
        if not path.exists():
            print(f"Building {path.name}", file=sys.stderr, flush=True)
            draft = path.with_suffix(".draft")
            draft.unlink(missing_ok=True)
            with hashdb.connect(draft, threads=os.cpu_count(), keep_features=False, **settings) as store:
                for number, ids in enumerate(np.array_split(self.ids(items), rounds)):
                    store.ingest(self.mixtures.chunk(ids, number, labelled))
            if Path(f"{draft}.index").exists():
                shutil.move(f"{draft}.index", f"{path}.index")
            draft.rename(path)
        return path

    @staticmethod
    def ids(items: int) -> np.ndarray:
        return np.random.default_rng(0).permutation(items) * 2

    def next_chunk(self, items: int) -> pa.Table:
        return self.mixtures.chunk(np.random.default_rng(1).choice(items, 10_000, replace=False) * 2 + 1, 999)

    def wide(self, rows: int) -> tuple[Path, Path]:
        """A Parquet file of 512-wide rows, and a store that has had one round like them."""
        file, path = self.folder / f"wide-{rows}.parquet", self.folder / f"wide-{rows}.duckdb"
        if not path.exists():
            mixtures = Mixtures(self.data, 512)
            first = mixtures.chunk(-np.arange(1, 10_001), 999)
            with pq.ParquetWriter(file, first.schema, use_dictionary=["label"]) as writer:
                for number, ids in enumerate(np.array_split(self.ids(rows), 20)):
                    writer.write_table(mixtures.chunk(ids, number))
            hashdb.connect(path, keep_features=False).ingest(first)
        return file, path


def copy_store(source: Path, path: Path) -> Path:
    """With its index."""
    shutil.rmtree(f"{path}.index", ignore_errors=True)
    if Path(f"{source}.index").exists():
        shutil.copytree(f"{source}.index", f"{path}.index")
    return shutil.copy(source, path)
