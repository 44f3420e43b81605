"""Searches by cosine, blend and Hamming distance, beside other libraries: speed, recall and the time to build.

`--vectors` names `.npy` files of real vectors, in the data folder or anywhere. The mixtures come after them, unless
`--rows` is 0. Each peer has its quickest setting that finds 0.98 of the true top 10. `--peers` with no name leaves
them all out.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import hashdb
from benchmarks.data import RealShop, Shop, by_scan, nearest, recall, searching, unit
from benchmarks.harness import QUERIES, Call, Run, Table, timed, versus
from benchmarks.peers import PEERS, RECALL, Lance, Point, Setting, curve, frontier, quickest, seconds_at

OPTIONS = {"vectors": [Path("words.npy"), Path("sentences.npy")], "rows": 1_000_000, "peers": list(PEERS)}
EFFORTS = [(effort,) for effort in (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.5)]
#: Each query is timed once a turn, and its least time counts.
TURNS = 4


def shops(run: Run) -> Iterator[Shop]:
    yield from (RealShop(run, file) for file in run.vectors)
    if run.rows:
        yield Shop(run, run.rows)


def building(run: Run) -> Table:
    """From files to searchable. Each time is from the run that built that index in the work folder."""
    for shop in shops(run):
        size, seconds = shop.store().info()["index"]["bytes"], float(shop.path.with_suffix(".seconds").read_text())
        yield {"Vectors": shop.name, "Index": "hashdb", "CPU s": seconds, "Index folder, MB": size / 1e6}
        for peer in (PEERS[name](shop) for name in run.peers):
            yield {"Vectors": shop.name, "Index": peer.NAME, "CPU s": peer.build_seconds}


def by_effort(store: hashdb.Store, queries: np.ndarray, setting: Setting) -> np.ndarray:
    return nearest(store, queries, rank="cosine", effort=setting[0])


def curves(run: Run, shop: Shop) -> dict[str, list[Point]]:
    """One query a call, on one thread, ids only. The sides take turns, so that a busy moment falls on all alike."""
    store, each = shop.store(), list(shop.queries[:, None])
    calls: dict[tuple[str, float, Setting], tuple[Call, int]] = {}
    for setting in EFFORTS:
        reached = recall(by_effort(store, shop.queries, setting), shop.true())
        calls["hashdb", reached, setting] = searching(store, shop.queries, rank="cosine", effort=setting[0]), len(each)
    for peer in (PEERS[name](shop) for name in run.peers):
        for _, reached, own in (point for point in peer.points if point.recall > 0.88):
            calls[peer.NAME, reached, tuple(own)] = (
                lambda at, peer=peer, own=own: peer.search(each[at], own),
                peer.ASKED,
            )
    turns = [[[timed(call, at)[1] for at in range(count)] for call, count in calls.values()] for _ in range(TURNS)]
    times = [float(np.min(own, axis=0).mean()) for own in zip(*turns, strict=True)]
    points: dict[str, list[Point]] = {}
    for (name, *rest), seconds in zip(calls, times, strict=True):
        points.setdefault(name, []).append(Point(seconds, *rest))
    return {name: frontier(own) for name, own in points.items()}


def plot(run: Run) -> Table:
    """Also draws cosine.png in the work folder."""
    from matplotlib.figure import Figure

    count = len(run.vectors) + bool(run.rows)
    figure, colours = Figure(figsize=(4.2 * count, 4.2), layout="constrained"), ["hashdb"]
    colours += [peer.NAME for peer in PEERS.values()]
    for shop, panel in zip(shops(run), figure.subplots(1, count, squeeze=False)[0], strict=True):
        for name, points in curves(run, shop).items():
            seconds, reached, _ = zip(*points, strict=True)
            panel.plot(reached, 1000 * np.array(seconds), f"C{colours.index(name)}o-", ms=3, label=name)
            times = {f"ms at {wanted}": 1000 * seconds_at(points, wanted) for wanted in (0.95, RECALL, 0.99)}
            yield {"Vectors": shop.name, "Index": name} | times
        panel.set(xlim=(0.9, 1), yscale="log", xlabel="Recall of the true top 10", ylabel="ms a query")
        panel.set_title(f"{shop.name}: {shop.items:,} x {shop.width}")
        panel.grid(alpha=0.3, which="both")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(run.work / "cosine.png", dpi=110)


def batch(run: Run) -> Table:
    """All 1,000 queries in one call, on two threads."""
    for shop in shops(run):
        ours = partial(by_effort, shop.store(threads=2))
        sides = {"hashdb": (ours, curve(ours, EFFORTS, shop.queries, shop.true()))}
        for peer in (PEERS[name](shop) for name in run.peers if name != "lancedb"):
            sides[peer.NAME] = partial(peer.search, threads=2), peer.points
        calls = [partial(search, shop.queries, quickest(points)) for search, points in sides.values()]
        times = np.min([[timed(call)[1] for call in calls] for _ in range(2 * TURNS)], axis=0)
        for name, call, seconds in zip(sides, calls, times, strict=True):
            yield {"Vectors": shop.name, "Index": name, "Recall": recall(call(), shop.true()), "ms": 1000 * seconds}


def new_filter(run: Run) -> Table:
    """Each search has a filter not seen before, which keeps from 1% to 99%."""
    random = np.random.default_rng(0)

    def beside_lance(shop: Shop) -> Table:
        store, lance = shop.store(), Lance.if_wanted(run, shop)

        def ours(number: int) -> None:
            price = random.uniform(1, 99)
            found = nearest(store, shop.queries[number : number + 1], rank="cosine", where=f"price < {price}")
            assert found.size == 10 and (shop.prices[found] < price).all(), "a hit does not pass the filter"

        def theirs(number: int) -> None:
            lance.hits(shop.queries[number], where=f"price < {random.uniform(1, 99)}")

        yield versus(shop.name, ours, Lance.NAME, lance and theirs, 50)

    for shop in shops(run):
        yield from beside_lance(shop)


def columns(run: Run) -> Table:
    if not run.rows:
        return
    shop, random = Shop(run, run.rows), np.random.default_rng(0)
    store, ids = shop.store(), random.integers(0, shop.items, QUERIES).tolist()
    lance = Lance.if_wanted(run, shop)

    def by_vector(number: int) -> pa.Table:
        return lance.hits(shop.queries[number], shop.COLUMNS)

    def by_id(number: int) -> pa.Table:
        item = lance.index.search().where(f"id = {ids[number]}").select(["vector"]).limit(1).to_arrow()
        return lance.hits(item["vector"][0].values.to_numpy(), shop.COLUMNS)

    ranks = "cosine", "blend", "hamming"
    cases = {rank: (searching(store, shop.queries, rank=rank, columns=shop.COLUMNS), by_vector) for rank in ranks}
    cases["hamming by id"] = lambda number: store.search(id=ids[number], rank="hamming", columns=shop.COLUMNS), by_id
    for name, (ours, theirs) in cases.items():
        for number in range(20):
            shop.check_columns(ours(number))
        yield versus(f"{name}, with two columns", ours, Lance.NAME, lance and theirs)


def recalls(run: Run) -> Table:
    for shop in shops(run):
        yield {"Vectors": shop.name} | dict(hard_cases(shop))


def hard_cases(shop: Shop) -> Iterator[tuple[str, float]]:
    """The last three are in stores of up to 100,000 rows."""
    store, queries, prices = shop.store(), shop.queries, np.sort(shop.prices)
    found, every = partial(nearest, store, queries, rank="cosine"), np.ones(shop.items, bool)
    for k in 10, 1, 100:
        yield f"k = {k}", recall(found(k), shop.true(k))
    price = prices[shop.items // 100]
    yield "A filter that keeps 1%", recall(found(where=f"price < {price:.17e}"), shop.true(below=price))
    noise = np.random.default_rng(0).standard_normal((QUERIES, shop.width), np.float32)
    yield "Random queries", recall(nearest(store, noise, rank="cosine"), by_scan(shop.vectors(), noise, 10, every))

    some = next(shop.vectors())[:10_000]
    with hashdb.connect(":memory:", threads=1) as copies:
        copies.ingest({"id": np.arange(10 * len(some)), "image": np.tile(some, (10, 1))})
        hits = nearest(copies, queries, rank="cosine") % len(some)
    yield "Each row ten times", float(np.mean(hits == by_scan([some], queries, 1, every)))

    lengths = 100 ** np.random.default_rng(0).random((min(shop.items, 100_000), 1), np.float32)
    scaled = np.concatenate([*map(unit, shop.vectors())])[: len(lengths)] * lengths
    queries = unit(queries[:QUERIES]) * lengths[:QUERIES]
    dots = queries @ scaled.T
    with hashdb.connect(":memory:", threads=1) as varied:
        varied.ingest({"id": np.arange(len(scaled)), "image": scaled})
        for rank, distances in ("l2", lengths.T**2 / 2 - dots), ("dot", -dots):
            yield rank, recall(nearest(varied, queries, rank=rank), np.argpartition(distances, 10)[:, :10])


PARTS = building, plot, batch, new_filter, recalls, columns
