"""Kills a writing process at random moments, `--kills` times in each part, and checks what is left. It reads no data.

`ingests`: a kill leaves a whole round or none, and a retry gives the same store. `small-writes`: one store lives
through kills during adds, trainings and compactions, held and not, and loses no write that had returned.
"""

import multiprocessing
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import hashdb
from benchmarks.data import clusters
from benchmarks.harness import Run, Table, copy_of, scratch, timed

OPTIONS = {"kills": 200, "rows": 10_000}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "hashdb.store", "scipy.linalg", "scipy.sparse", "pyarrow.dataset"])
VIEWS = "hashdb_codes", "hashdb_labels", "hashdb_items", "hashdb_features", "hashdb_functions"


@contextmanager
def killed_after(work: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Runs `work` in a process until the block ends. It takes the other end of the pipe that is given."""
    heard, told = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=work, args=(*arguments, told))
    process.start()
    told.close()
    try:
        yield heard
    finally:
        process.kill()
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL), "the writer failed"


def ingest(path: Path, ids: np.ndarray, told: Connection | None = None) -> None:
    chunk = clusters(ids, 32, classes=8 if ids[0] else 5).append_column("first", [np.full(len(ids), ids[0])])
    with hashdb.connect(path, threads=1) as store:
        store.ingest(chunk, on_conflict="replace")
    if told:
        told.send("returned")


def contents(path: Path) -> list[object]:
    with hashdb.connect(path, read_only=True) as store:
        store.verify()
        return [store.sql(f"FROM {view} ORDER BY ALL") for view in VIEWS]


def ingests(run: Run) -> Table:
    """The round replaces half of the items, so it deletes as well as adds.

    Half of the kills fall anywhere. The others gather at the commit: one that comes before it moves the next later.
    """
    dice, outcomes, ids = random.Random(0), Counter(), np.arange(run.rows) + run.rows // 2
    with scratch(run) as folder:
        ingest(first := folder / "store.duckdb", np.arange(run.rows))
        with copy_of(run, first) as path:
            with killed_after(ingest, path, ids) as heard:
                commit = length = timed(heard.recv)[1]
            before, after = contents(first), contents(path)
        while (kill := outcomes.total()) < run.kills:
            with copy_of(run, first) as path:
                with killed_after(ingest, path, ids) as heard:
                    time.sleep(dice.uniform(0, length) if kill % 2 else commit * dice.uniform(0.95, 1.05))
                returned, found = received(heard), contents(path)
                assert found == after or (found == before and not returned), "a kill left half a round, or lost one"
                if returned:  # too late to count
                    commit *= 0.8
                    continue
                outcomes["whole round" if found == after else "no round"] += 1
                if kill % 2 == 0:
                    commit *= 0.95 if found == after else 1.05
                if found == before:
                    ingest(path, ids)
                    assert contents(path) == after, "the retry gave another store"
                else:
                    assert hashdb.connect(path).delete(0) == 1, "the store takes no write"
    yield from ({"Outcome": outcome, "Kills": kills} for outcome, kills in outcomes.items())


def received(heard: Connection) -> list[Any]:
    """What is left in the pipe of a process that has ended."""
    said = []
    with suppress(EOFError):
        while True:
            said.append(heard.recv())
    return said


def write_forever(path: Path, hold: bool, upkeep: str, first: int, told: Connection) -> None:
    """Says what it is about to do, and what has returned."""
    with hashdb.connect(path, hold=hold, threads=1) as store:
        for number in count(first):
            calls = {"add": [clusters(np.array([number]), 16, 5)]} | ({} if number % 3 else {"delete": [number]})
            for call, arguments in ({upkeep: []} | calls).items():
                told.send((call, number, False))
                getattr(store, call)(*arguments)
                told.send((call, number, True))


def small_writes(run: Run) -> Table:
    expected, first, dice, during = set(range(run.rows)), run.rows, random.Random(0), Counter()
    with scratch(run) as folder:
        hashdb.connect(path := folder / "store.duckdb").ingest(clusters(np.arange(run.rows), 16, 5))
        for kill in range(run.kills):
            target, said, times = ("add", "train", "compact")[kill % 3], [], []
            with killed_after(write_forever, path, kill % 2 == 0, target, first) as heard:
                while len(times) < 5:  # until the third such call starts
                    said.append(heard.recv())
                    times += [time.perf_counter()] * (said[-1][0] == target)
                time.sleep(dice.random() * (times[3] - times[2]))
            said += received(heard)
            expected |= {number for call, number, returned in said if returned and call == "add"}
            expected -= {number for call, number, returned in said if returned and call == "delete"}
            call, last, returned = said[-1]
            with hashdb.connect(path, read_only=True) as store:
                store.verify()
                stored = set(store.sql("SELECT id FROM hashdb_items")["id"].to_pylist())
                found = store.search("image", np.ones(16), last + 1, rank="hamming")["id"].to_pylist()
            assert stored ^ expected <= (set() if returned else {last}), "a write that had returned was lost"
            assert sorted(found) == sorted(stored), "a search and SQL differ"
            during["no call" if returned else call] += 1
            expected, first = stored, last + 1
    yield from ({"Killed during": call, "Kills": kills} for call, kills in during.items())


PARTS = ingests, small_writes
