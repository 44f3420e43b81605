"""Kills ingests at random moments, and checks that each leaves a whole round or none, and that a retry works.

    python benchmarks/crashes.py [--kills 200]

Half of the kills fall anywhere in an ingest, and half between the start of its commit and its end.
"""

import argparse
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import hashdb

ROWS = 3000
STATE = "FROM hashdb_codes JOIN hashdb_labels USING (id) JOIN hashdb_items USING (id, round)"


def ingest(path: Path, first_id: int) -> None:
    """Later chunks replace half of the one before, so a round deletes as well as adds."""
    numbers = np.random.default_rng(first_id)
    labels = numbers.integers(0, 5 + first_id // 500, ROWS)
    chunk = {"id": np.arange(first_id, first_id + ROWS), "label": labels, "n": np.full(ROWS, first_id)}
    with hashdb.connect(path, threads=1) as store:
        store.ingest(chunk | {"image": numbers.normal(size=(ROWS, 32)) + labels[:, None]}, on_conflict="replace")


def state(path: Path) -> object:
    with hashdb.connect(path, read_only=True) as store:
        store.verify()
        return store.sql(f"{STATE} ORDER BY id").to_pydict(), store.sql("FROM hashdb_state ORDER BY name").to_pydict()


def run(path: Path, after: float | None, from_commit: bool) -> tuple[float, bool]:
    """Starts the second round and kills it `after` seconds. Gives how long it ran, and whether it was killed."""
    process = CONTEXT.Process(target=ingest, args=(path, ROWS // 2))
    process.start()
    while from_commit and process.is_alive() and not Path(f"{path}.staging", "gate").exists():
        time.sleep(0.001)
    start = time.perf_counter()
    process.join(after)
    process.kill()
    process.join()
    return time.perf_counter() - start, process.exitcode == -signal.SIGKILL


CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["hashdb.store", "hashdb.write.append", "hashdb.hashing.codebook", "pyarrow.dataset"])

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills, dice, outcomes = parser.parse_args().kills, random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as folder:
        first, path = Path(folder, "first.duckdb"), Path(folder, "store.duckdb")
        ingest(first, 0)
        before, lengths = state(first), {}
        for from_commit in (True, False):
            shutil.copy(first, path)
            lengths[from_commit] = run(path, None, from_commit)[0]
        after = state(path)
        while outcomes.total() < kills:
            shutil.copy(first, path)
            from_commit = outcomes.total() % 2 == 0
            if not run(path, dice.uniform(0, lengths[from_commit]), from_commit)[1]:
                assert state(path) == after, "an ingest that was not killed failed"
                continue
            found = state(path)
            assert found in (before, after), "a kill left half a round"
            outcomes["left no round" if found == before else "left the whole round"] += 1
            if found == before:
                ingest(path, ROWS // 2)
                assert state(path) == after, "the retry gave another store"
            else:
                hashdb.connect(path).delete(0)
    print(
        f"{kills} kills: {', '.join(f'{count} {what}' for what, count in outcomes.items())}. No half round, "
        "no failed retry."
    )
