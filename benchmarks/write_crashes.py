"""Kills a process that adds, deletes, trains and compacts, and checks that no write that had returned is lost.

    python benchmarks/write_crashes.py [--kills 200]

One store lives through all the kills. They fall in turn during adds, a training and a compaction, held and not.
"""

import argparse
import itertools
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import hashdb
from hashdb.search.indexer import FOLDER_ITEMS

CALLS = ("add", "train", "compact")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["hashdb.store", "hashdb.write.add", "hashdb.hashing.codebook", "pyarrow.dataset"])


def row(number: int) -> dict:
    return {"id": number, "label": number % 5, "image": np.random.default_rng(number).normal(size=16) + number % 5}


def work(path: Path, hold: bool, call: str, first: int, told: Connection) -> None:
    """Says what it is about to do, and what has returned."""
    with hashdb.connect(path, hold=hold, threads=1) as store:
        for number in itertools.count(first):
            told.send(("add", number, False))
            store.add(row(number))
            told.send(("add", number, True))
            if number % 3 == 0:
                told.send(("delete", number, False))
                store.delete(number)
                told.send(("delete", number, True))
            if call != "add":
                told.send((call, None, False))
                getattr(store, call)()
                told.send((call, None, True))


def killed(path: Path, hold: bool, call: str, first: int, share: float) -> list[tuple[str, int | None, bool]]:
    """What the worker said before it was killed, at about that `share` of the way through its third such call."""
    heard, told = CONTEXT.Pipe(duplex=False)
    process, said, starts = CONTEXT.Process(target=work, args=(path, hold, call, first, told)), [], []
    process.start()
    told.close()
    while len(starts) < 5:
        said.append(heard.recv())
        starts += [time.perf_counter()] * (said[-1][0] == call)
    time.sleep(share * (starts[3] - starts[2]))
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL, "the worker failed"
    try:
        while True:
            said.append(heard.recv())
    except EOFError:
        return said


def main(path: Path, kills: int) -> None:
    with hashdb.connect(path) as store:
        store.add([row(number) for number in range(FOLDER_ITEMS)])
    expected, first, dice, during = set(range(FOLDER_ITEMS)), FOLDER_ITEMS, random.Random(0), Counter()
    for kill in range(kills):
        said = killed(path, kill % 2 == 0, CALLS[kill % 3], first, dice.random())
        for call, number, returned in said:
            if returned and number is not None:
                (expected.add if call == "add" else expected.remove)(number)
        call, unsure, returned = said[-1]
        during["no call" if returned else call] += 1
        first = 1 + max(number for _, number, _ in said if number is not None)
        with hashdb.connect(path, read_only=True) as store:
            store.verify()
            stored = set(store.sql("SELECT id FROM hashdb_items")["id"].to_pylist())
            assert stored ^ expected <= (set() if returned else {unsure}), "a write that had returned was lost"
            found = store.search("image", row(0)["image"], 2 * first)["id"].to_pylist()
            assert sorted(found) == sorted(stored), "a search and SQL differ"
        expected = stored
    print(f"{kills} kills, during: {dict(during)}. None of {first - FOLDER_ITEMS} adds was lost.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "store.duckdb"), parser.parse_args().kills)
