"""A bounded load test of `hashdb serve` on loopback, with a `hashdb ingest` from a shell in the middle.

    python benchmarks/serve_load.py [--items 1000000] [--clients 16]

Each client sends its next search as soon as it has an answer. Every answer must equal the in-process result: the one
from before the new round until the ingest starts, the one from after it once the ingest has ended, and either of them
between. Any error or other answer fails the run. The items are synthetic, and the clients share the server's machine.
"""

import argparse
import asyncio
import http.client
import itertools
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from hashdb.arrays import to_arrow
from hashdb.settings import METHODS

WIDTH, CLASSES, QUERIES, K = 32, 100, 200, 10
ROUND_ROWS, TRAINED_ROWS, NEW_ROWS = 250_000, 20_000, 20_000
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, WIDTH))
HASHDB = [sys.executable, "-m", "hashdb.cli"]
#: Which of the answers, from before (0) and after (1) the new round, a search that began in each phase may give.
PHASES = {"before the ingest": {0}, "during the ingest": {0, 1}, "after the ingest": {1}}

Hits = list[dict[str, Any]]


def draw(first_id: int, rows: int) -> pa.Table:
    random = np.random.default_rng(first_id + 1)
    labels = random.integers(CLASSES, size=rows)
    vectors = (CENTRES[labels] + random.normal(size=(rows, WIDTH))).astype(np.float32)
    image = pa.FixedSizeListArray.from_arrays(to_arrow(vectors), WIDTH)
    return pa.table({"id": first_id + np.arange(rows), "label": labels, "image": image})


def build(path: Path, items: int, method: str) -> None:
    starts = [0, *range(TRAINED_ROWS, items, ROUND_ROWS), items]
    with hashdb.connect(path, method=method, keep_features=False) as store:
        for start, end in itertools.pairwise(starts):
            store.ingest(draw(start, end - start), train="never" if start else "always")


def in_process(path: Path, queries: list[list[float]]) -> tuple[list[Hits], list[float]]:
    """Each query's hits as the server should spell them, and the seconds that each warm search takes."""
    with hashdb.connect(path, read_only=True) as store:
        tables = [store.search("image", query, K) for query in queries]
        seconds = []
        for query in queries * 5:
            start = time.perf_counter()
            store.search("image", query, K)
            seconds.append(time.perf_counter() - start)
    return [[row | {"id": str(row["id"])} for row in table.to_pylist()] for table in tables], seconds


@contextmanager
def server(path: Path, python: str | Path = sys.executable) -> Iterator[int]:
    """Gives the port. What the server logs is shown at the end."""
    log = path.with_suffix(".log")
    command = [python, "-P", "-m", "hashdb.cli", "serve", "--db", path, "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as child:
        try:
            while not (port := re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text())):
                if child.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.05)
            yield int(port[1])
        finally:
            child.terminate()
            print(log.read_text(), end="", file=sys.stderr)


@dataclass(frozen=True)
class Call:
    query: int
    start: float
    end: float
    #: None if the search failed.
    hits: Hits | None


def searches(port: int, queries: list[list[float]], first: int) -> Iterator[Call]:
    """One client, on one connection."""
    bodies = [json.dumps({"modality": "image", "vectors": [query], "k": K}).encode() for query in queries]
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        for turn in itertools.count(first):
            query, start = turn % len(queries), time.perf_counter()
            connection.request("POST", "/search", bodies[query], {"Content-Type": "application/json"})
            text = connection.getresponse().read()
            yield Call(query, start, time.perf_counter(), json.loads(text).get("hits"))


def rate(
    port: int, queries: list[list[float]], distances: list[list[int]], clients: int = 16, each: int = 250
) -> float:
    """Searches a second. The clients are bare sockets on one thread, so that they leave the server a core."""
    bodies = [json.dumps({"modality": "image", "vectors": [query], "k": K}).encode() for query in queries]
    head = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"

    async def client(first: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in (turn % len(queries) for turn in range(first, first + each)):
            writer.write(head % len(bodies[number]) + bodies[number])
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            hits = json.loads(await reader.readexactly(int(length[1])))["hits"]
            assert [hit["distance"] for hit in hits] == distances[number], "the distances differ"
        writer.close()

    async def together() -> None:
        await asyncio.wait_for(asyncio.gather(*(client(13 * number) for number in range(clients))), 300)

    start = time.perf_counter()
    asyncio.run(together())
    return clients * each / (time.perf_counter() - start)


def load(
    port: int, queries: list[list[float]], clients: int, seconds: float, ingest: list[str]
) -> dict[str, list[Call]]:
    """The calls of each phase. One that overlaps the ingest at all counts as during it."""
    stop = threading.Event()

    def client(number: int) -> list[Call]:
        calls = []
        for call in searches(port, queries, number * len(queries) // clients):
            calls.append(call)
            if stop.is_set():
                break
        return calls

    with ThreadPoolExecutor(clients) as pool:
        running = pool.map(client, range(clients))
        try:
            time.sleep(seconds)
            began = time.perf_counter()
            subprocess.run(ingest, check=True, timeout=600, stdout=sys.stderr)
            ended = time.perf_counter()
            time.sleep(seconds)
        finally:
            stop.set()
        phases: dict[str, list[Call]] = {phase: [] for phase in PHASES}
        for call in itertools.chain.from_iterable(running):
            phases[list(PHASES)[(call.end > began) + (call.start > ended)]].append(call)
    return phases


def show(name: str, seconds: list[float], wrong: object) -> None:
    p50, p99, most = np.percentile(seconds, [50, 99, 100]) * 1000
    print(f"{name:<32}{len(seconds):>9,}{p50:>9.2f}{p99:>9.2f}{most:>10.2f}{wrong:>17}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=10, help="of load before the ingest, and again after it")
    parser.add_argument("--method", choices=METHODS, default=METHODS[0])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path, chunk = Path(folder, "load.duckdb"), Path(folder, "new.parquet")
        build(path, options.items, options.method)
        pq.write_table(new := draw(options.items, NEW_ROWS), chunk)
        # Queries from all through the new round, so that an answer from a part of it would differ from both.
        queries = new["image"].to_pylist()[:: NEW_ROWS // QUERIES]
        before, alone = in_process(path, queries)
        with server(path) as port:
            one_client = list(itertools.islice(searches(port, queries, 0), 6 * QUERIES))
            ingest = [*HASHDB, "ingest", str(chunk), "--db", str(path)]
            phases = load(port, queries, options.clients, options.seconds, ingest)
        expected = before, in_process(path, queries)[0]

    changed = sum(old != new for old, new in zip(*expected, strict=True))
    print(f"{options.items:,} items, {options.method}, k={K}. The new round changes {changed} of {QUERIES} answers.")
    print(f"{'':<32}{'searches':>9}{'p50 ms':>9}{'p99 ms':>9}{'most ms':>10}{'failed or wrong':>17}")
    show("in process", alone, "")
    rows = [("1 client, cold", one_client[:QUERIES], {0}), ("1 client", one_client[QUERIES:], {0})]
    rows += [(f"{options.clients} clients, {phase}", calls, PHASES[phase]) for phase, calls in phases.items()]
    faults = 0
    for name, calls, allowed in rows:
        if not calls:
            sys.exit(f"No search was answered in: {name}. Raise --seconds.")
        wrong = sum(all(call.hits != expected[state][call.query] for state in allowed) for call in calls)
        show(name, [call.end - call.start for call in calls], wrong)
        faults += wrong
    if faults or not changed:
        sys.exit(f"{faults:,} searches failed or were wrong." if faults else "The new round changed no answer.")


if __name__ == "__main__":
    main()
