"""What the tables of ratios share: their rows, a store beside Faiss, and the command that prints one."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from stored_codes import query_codes, stored_codes
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from timing import machine, mean_each, side_by_side

import hashdb
from hashdb.index.native import KERNELS

QUERIES = 200
#: Faiss takes the same time for every query, so fewer are timed.
FAISS_QUERIES = 40


class Row(NamedTuple):
    """`ratio` must be at least `must`, or at most that if `lower_is_better`."""

    measure: str
    ours: str
    peer: str
    ratio: float
    must: float
    goal: float
    lower_is_better: bool = False

    def verdict(self) -> str:
        def reached(target: float) -> bool:
            return self.ratio <= target if self.lower_is_better else self.ratio >= target

        return "goal met" if reached(self.goal) else "ok" if reached(self.must) else "MISSED"


def ms(time: float) -> str:
    return f"{time * 1e3:,.3f} ms"


def faster(measure: str, times: list[float], must: float, goal: float) -> Row:
    return Row(f"{measure}: times faster", ms(times[0]), ms(times[1]), times[1] / times[0], must, goal)


def slower(measure: str, times: list[float], must: float, goal: float) -> Row:
    return Row(f"{measure}: times as long", ms(times[0]), ms(times[1]), times[0] / times[1], must, goal, True)


def per_kernel(rows: Callable[[str], Row]) -> Iterator[Row]:
    """The targets are for the machine's best kernel. AVX2 is shown beside it."""
    yield rows("")
    if "avx2" in KERNELS[1:]:
        os.environ["HASHDB_KERNEL"] = "avx2"
        yield rows(", AVX2")._replace(must=float("nan"))
        del os.environ["HASHDB_KERNEL"]


class Pair:
    """A warm read-only store, and Faiss over the same codes."""

    def __init__(self, path: Path, queries: np.ndarray, versions: int = 1, threads: int = 1) -> None:
        self.store, self.queries, self.versions = (
            hashdb.connect(path, read_only=True, threads=threads),
            queries,
            versions,
        )
        self.ids, codes = stored_codes(path)
        self.codes = query_codes(path, queries, versions)
        self.flat = faiss.IndexBinaryFlat(128 * versions)
        self.flat.add(np.tile(codes, versions).view(np.uint8))

    def one_by_one(self, options: dict[str, Any] | None = None, parameters: Any = None) -> list[float]:
        def ours(number: int) -> np.ndarray:
            return self.store.search("image", self.queries[number], last_k=self.versions, **options or {})

        def theirs(number: int) -> np.ndarray:
            return self.flat.search(self.codes[number : number + 1], 10, params=parameters)[0][0]

        for number in range(FAISS_QUERIES):
            assert ours(number)["distance"].to_pylist() == theirs(number).tolist(), "the distances differ"
        return side_by_side(lambda: mean_each(ours, range(QUERIES)), lambda: mean_each(theirs, range(FAISS_QUERIES)))


def main(table: type, description: str, packages: tuple[str, ...], items: int = 10_000_000, **required: type) -> None:
    """Prints the rows of each of the table's `PARTS`, on one thread, and fails if any misses what it must reach."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--items", type=int, default=items)
    parser.add_argument("--only", nargs="+", choices=table.PARTS, default=table.PARTS)
    for name, kind in required.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    arguments, rows = vars(parser.parse_args()), []
    parts, measured = arguments.pop("only"), table(**arguments)
    faiss.omp_set_num_threads(1)
    with threadpool_limits(1):
        for part in parts:
            for row in getattr(measured, part)():
                targets = ["", "", ""] if np.isnan(row.must) else [row.must, row.goal, row.verdict()]
                figure = f"{row.ratio:,.0f}" if row.ratio >= 1000 else f"{row.ratio:.3g}"
                rows.append([row.measure, row.ours, row.peer, figure, *targets])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(f"{machine(*packages)}; kernel {KERNELS[0]}; {arguments['items']:,} items")
    print(tabulate(rows, ["Measure", "hashdb", "Peer", "Figure", "Must", "Goal", ""], "github", disable_numparse=True))
    sys.exit(any(row[-1] == "MISSED" for row in rows))
