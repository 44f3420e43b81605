"""Searches while `hashdb ingest` runs in another process: through `hashdb serve` on loopback, and in Python.

In `load`, each client sends its next search as soon as it has an answer. That must be the in-process answer: from
before the new round until the ingest starts, from after it once the ingest has ended, and either of them between.
`waiting` searches ten times the rows.
"""

import http.client
import json
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Mixtures, cached_store, clusters, code_store, next_round
from benchmarks.harness import HASHDB, Row, Run, Table, copy_of, timed

OPTIONS = {"rows": 1_000_000, "clients": 16, "seconds": 10}


class Answer(NamedTuple):
    query: int
    start: float
    end: float
    hits: list[Row]


@contextmanager
def serving(path: Path) -> Iterator[int]:
    """Gives the port."""
    log = path.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen([*HASHDB, "serve", "--db", path, "--port", "0"], stderr=file) as child:
        try:
            while not (port := re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text())):
                assert child.poll() is None, log.read_text()
                time.sleep(0.05)
            yield int(port[1])
        finally:
            child.terminate()


@contextmanager
def clients(port: int, queries: list[list[float]], number: int) -> Iterator[list[Answer]]:
    """They ask until the block ends, and then the list has their answers."""
    bodies = [json.dumps({"modality": "image", "vectors": [query]}).encode() for query in queries]
    stop, answers = threading.Event(), []

    def client(seed: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            order = cycle(np.random.default_rng(seed).permutation(len(queries)))
            while not stop.is_set():
                query, start = next(order), time.perf_counter()
                connection.request("POST", "/search", bodies[query], {"Content-Type": "application/json"})
                text = connection.getresponse().read()
                answers.append(Answer(query, start, time.perf_counter(), json.loads(text)["hits"]))

    with ThreadPoolExecutor(number) as pool:
        running = pool.map(client, range(number))
        try:
            yield answers
        finally:
            stop.set()
        list(running)  # which raises a client's error


def ingesting(path: Path, chunk: pa.Table) -> subprocess.Popen:
    pq.write_table(chunk, file := path.with_name("new.parquet"))
    return subprocess.Popen([*HASHDB, "ingest", file, "--db", path], stdout=subprocess.DEVNULL)


def percentiles(name: str, seconds: list[float]) -> Row:
    median, slow = 1000 * np.percentile(seconds, [50, 99])
    return {"A search": name, "Searches": len(seconds), "Median, ms": median, "99th percentile, ms": slow}


def load(run: Run) -> Table:
    rounds = np.split(np.arange(run.rows), range(run.rows // 50, run.rows, run.rows // 4))
    original, new = run.work / f"clusters-{run.rows}.duckdb", clusters(run.rows + np.arange(20_000), 32)
    cached_store(original, (clusters(ids, 32) for ids in rounds), later="never", keep_features=False)
    # Queries from all through the new round, so that an answer from a part of it would differ from both.
    queries = new["image"].to_pylist()[::100]
    with copy_of(run, original) as path, hashdb.connect(path, read_only=True) as store, serving(path) as port:

        def expected() -> list[list[Row]]:
            return [[hit | {"id": str(hit["id"])} for hit in store.search("image", one).to_pylist()] for one in queries]

        before = expected()
        yield percentiles("In process", [timed(store.search, "image", query)[1] for query in 5 * queries])
        with clients(port, queries, 1) as alone:
            time.sleep(run.seconds)
        with clients(port, queries, run.clients) as answers:
            time.sleep(run.seconds)
            began = time.perf_counter()
            assert ingesting(path, new).wait() == 0, "the ingest failed"
            ended = time.perf_counter()
            time.sleep(run.seconds)
        after = expected()
    assert before != after, "the new round changed no answer"
    for query, start, end, hits in chain(alone, answers):
        assert (hits == before[query] and start < ended) or (hits == after[query] and end > began), "a wrong answer"
    yield percentiles("1 client", [answer.end - answer.start for answer in alone])
    for phase, name in enumerate(("before", "during", "after")):
        seconds = [end - start for _, start, end, _ in answers if (end > began) + (start > ended) == phase]
        yield percentiles(f"{run.clients} clients, {name} the ingest", seconds)


def slowest(run: Run, original: Path, chunk: pa.Table, filtered: bool) -> float:
    with copy_of(run, original) as path, hashdb.connect(path, read_only=True, threads=1) as store:
        search, times = partial(store.search, "image", chunk["image"][0].values.to_numpy()), []
        search()
        with ingesting(path, chunk) as writer:
            while writer.poll() is None:
                times.append(timed(partial(search, where=f"id > {len(times)}" if filtered else None))[1])
    assert writer.returncode == 0, "the ingest failed"
    return max(times)


def waiting(run: Run) -> Table:
    many, wide, mixtures = 10 * run.rows, run.rows // 10, Mixtures(run.data, 512)
    kept = cached_store(run.work / "kept.duckdb", [mixtures.chunk(-np.arange(1, 10_001), 2)])
    cases = {
        f"10,000 x 96 into {many:,} items": (code_store(run, many), next_round(run, many)),
        f"{wide:,} x 512 into 10,000 items, features kept": (kept, mixtures.chunk(np.arange(wide), 1)),
    }
    for name, case in cases.items():
        warm, filtered = (slowest(run, *case, filtered) for filtered in (False, True))
        yield {"Round": name, "Slowest warm search, s": warm, "Slowest with a new filter, s": filtered}


PARTS = load, waiting
