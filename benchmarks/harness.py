"""What the commands share: timing, memory, and the work folder."""

import logging
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Run = Namespace
Row = dict[str, Any]
Table = Iterator[Row]
#: What is timed. It is given the number of a query.
Call = Callable[[int], object]

QUERIES = 200
#: A turn ends early after this long, so that a slow peer is asked fewer queries.
TURN_SECONDS = 2
HASHDB = [sys.executable, "-m", "hashdb.cli"]

# Here, so that child processes leave out the notes too.
logging.getLogger("hashdb").setLevel(logging.ERROR)


def timed(call: Callable[..., Any], *arguments: Any, clock: Any = time.perf_counter) -> tuple[Any, float]:
    """The call's result, and its seconds."""
    start = clock()
    return call(*arguments), clock() - start


def cpu_timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return timed(call, *arguments, clock=time.process_time)


def mean_seconds(call: Call, count: int) -> float:
    """Not the median, which would hide the queries that pruning helps least."""
    start, done = time.perf_counter(), 0
    while done < count and time.perf_counter() - start < TURN_SECONDS:
        call(done)
        done += 1
    return (time.perf_counter() - start) / done


def ratio(measure: str, ours: float, peer: str = "", theirs: float | None = None) -> Row:
    row = {"Measure": measure, "ms": 1000 * ours}
    return row if theirs is None else row | {"Beside": peer, "Its ms": 1000 * theirs, "Times as long": ours / theirs}


def versus(measure: str, ours: Call, peer: str, theirs: Call | None, count: int = QUERIES, turns: int = 5) -> Row:
    """Each side's median over the turns. They alternate, so that a busy moment falls on both alike."""
    times = [[mean_seconds(call, count) for call in (ours, theirs) if call] for _ in range(turns)]
    our_time, *their_time = map(statistics.median, zip(*times, strict=True))
    return ratio(measure, our_time, peer, *their_time)


def memory_mb(field: str = "VmHWM", pid: int | str = "self") -> float:
    """By default, the most that this process has had resident."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def once(folder: Path, name: str, build: Callable[[], object]) -> float:
    """Builds something unless an earlier run has, and gives the CPU seconds that it took."""
    if not (done := folder / f"{name}.seconds").exists():
        print(f"Building {name} in {folder}", file=sys.stderr, flush=True)
        done.write_text(str(cpu_timed(build)[1]))
    return float(done.read_text())


@contextmanager
def scratch(run: Run) -> Iterator[Path]:
    with TemporaryDirectory(dir=run.work.resolve(), prefix="scratch-") as folder:
        yield Path(folder)


@contextmanager
def copy_of(run: Run, store: Path) -> Iterator[Path]:
    """With its index."""
    with scratch(run) as folder:
        if Path(f"{store}.index").exists():
            shutil.copytree(f"{store}.index", folder / f"{store.name}.index")
        shutil.copy(store, folder)
        os.sync()  # or the first commits would wait for the copy to reach the disk
        yield folder / store.name
