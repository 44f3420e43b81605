"""Whether `add` and then `train` learns as well as `ingest`: precision at 10 on real data.

    python benchmarks/train_later.py DATA

DATA is as for rankings.py. The first of five chunks is ingested on both sides. Each later one is ingested on one side,
and on the other is added 50 rows at a time and then trained on. In the late order, each chunk brings new classes.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from rankings import QUERIES, ROUNDS, SETS
from tabulate import tabulate

import hashdb

ADDED_ROWS = 50


def precision(vectors: np.ndarray, labels: np.ndarray, stored: np.ndarray, asked: np.ndarray, later: bool) -> float:
    def chunk(rows: np.ndarray) -> dict:
        return {"id": rows, "label": labels[rows].tolist(), "vector": vectors[rows]}

    with hashdb.connect(":memory:") as store:
        for number, rows in enumerate(np.array_split(stored, ROUNDS)):
            if later and number:
                for some in np.split(rows, range(ADDED_ROWS, len(rows), ADDED_ROWS)):
                    store.add(chunk(some))
                store.train()
            else:
                store.ingest(chunk(rows))
        found = store.search("vector", vectors[asked])["id"].to_numpy().reshape(len(asked), 10)
    return float(np.mean(labels[found] == labels[asked, None]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data, rows, dice = parser.parse_args().data, [], np.random.default_rng(0)
    for name, label_column, vector_column in SETS[:2]:
        table = pq.read_table(data / f"{name}.parquet")
        vectors, labels = np.stack(table[vector_column].to_numpy()).astype(np.float32), table[label_column].to_numpy()
        test = table["test"].to_numpy()
        shuffled, asked = dice.permutation(np.flatnonzero(~test)), dice.permutation(np.flatnonzero(test))[: 4 * QUERIES]
        for order, stored in ("shuffled", shuffled), ("late", shuffled[np.argsort(labels[shuffled], kind="stable")]):
            rows.append([name, order, *(precision(vectors, labels, stored, asked, later) for later in (False, True))])
    print(tabulate(rows, ["Data", "Order", "Ingested", "Added, then trained"], "github", floatfmt=".3f"))
