"""Searches of the shop by cosine, blend and Hamming distance, beside LanceDB, Faiss and USearch: speed and recall.

Each peer has its quickest setting that finds 0.98 of the true top 10. `--peers` with no name leaves them all out.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hashdb
from benchmarks.data import Shop, by_scan, cached_store, load, nearest, recall, searching, to_matrix, unit
from benchmarks.harness import QUERIES, Run, Table, copy_of, versus
from benchmarks.peers import PEERS, Faiss, Lance, curve, faiss_index, faiss_search, quickest

OPTIONS = {"rows": 1_000_000, "peers": list(PEERS)}


def columns(run: Run) -> Table:
    shop, random = Shop(run, run.rows), np.random.default_rng(0)
    store, ids = shop.store(), random.integers(0, shop.items, QUERIES).tolist()
    lance = Lance(shop) if "lancedb" in run.peers else None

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

    def filtered(number: int) -> None:
        price = random.uniform(1, 99)
        found = nearest(store, shop.queries[number : number + 1], rank="hamming", where=f"price < {price:.17e}")
        assert found.size == 10 and (shop.prices[found] < price).all(), "a hit does not pass the filter"

    def theirs(number: int) -> None:
        lance.hits(shop.queries[number], where=f"price < {random.uniform(1, 99)}")

    yield versus("hamming, with a filter not seen before", filtered, Lance.NAME, lance and theirs, 30)


def ids_only(run: Run) -> Table:
    shop = Shop(run, run.rows)
    ours = searching(shop.store(), shop.queries, rank="cosine")
    batch = partial(shop.store(threads=2).search, "image", rank="cosine")

    def beside(peer: Faiss | None) -> Table:
        name, search = (peer.NAME, partial(peer.search, setting=peer.setting)) if peer else ("", None)
        yield versus("cosine", ours, name, peer and (lambda number: search(shop.queries[number : number + 1])))
        theirs = peer and (lambda _: search(shop.queries, threads=2))
        yield versus("1,000 queries on 2 threads", lambda _: batch(shop.queries), name, theirs, 1)

    for name in [name for name in run.peers if name != "lancedb"] or [None]:
        yield from beside(name and PEERS[name](shop))


def growth(run: Run) -> Table:
    shops = Shop(run, run.rows), Shop(run, run.rows // 10)
    ours, tenth = (searching(shop.store(), shop.queries, rank="cosine") for shop in shops)
    yield versus("cosine", ours, "A tenth of the items", tenth)


def recalls(run: Run) -> Table:
    shop = Shop(run, run.rows)
    queries, prices = shop.queries[:QUERIES], np.sort(shop.prices)
    found = partial(nearest, shop.store(), queries, rank="cosine")
    for k in 10, 1, 100:
        yield {"Case": f"k = {k}", "Recall": recall(found(k), shop.true(k))}
    for share in 0.5, 0.01, 0.0001:
        price = prices[max(round(share * shop.items), 1)]
        hits = found(where=f"price < {price:.17e}")
        yield {"Case": f"A filter that keeps {100 * share:g}%", "Recall": recall(hits, shop.true(below=price))}
    with copy_of(run, shop.path) as path, hashdb.connect(path, threads=1) as store:
        median = prices[round(shop.items / 2)]
        store.delete(np.flatnonzero(shop.prices >= median))
        hits = nearest(store, queries, rank="cosine")
    yield {"Case": "Half of the items deleted", "Recall": recall(hits, shop.true(below=median))}
    blends = found(rank="blend"), found(rank="blend", exact=True)
    yield {"Case": "blend, beside its own exact answer", "Recall": recall(*blends)}


def drift(run: Run) -> Table:
    """Round 1 is sentences, and the others are a quarter of the shop. Faiss is trained and tuned on round 1."""
    shop, (first, asked) = Shop(run, run.rows), load(run.data, "banking77", "label", "minilm").split()
    later, queries = to_matrix(pq.read_table(shop.files[0])["image"]), shop.queries[:QUERIES]
    rounds = [{"id": len(first) + rows, "image": later[rows]} for rows in np.array_split(np.arange(len(later)), 4)]
    path = cached_store(shop.folder / "drift.duckdb", [first.chunk(np.arange(len(first))), *rounds], later="never")
    store, every = hashdb.connect(path, read_only=True, threads=1), np.ones(len(first) + len(later), bool)
    sides = {"hashdb": (lambda some, _: nearest(store, some, rank="cosine"), ())}
    if "faiss" in run.peers:
        index, tuning = faiss_index(first.vectors, [first.vectors], 256), asked.vectors[:QUERIES]
        search = partial(faiss_search, index)
        sides["Faiss"] = (
            search,
            quickest(curve(search, Faiss.SETTINGS, tuning, by_scan([first.vectors], tuning, 10, every))),
        )
        index.add(unit(later))
    true = by_scan([first.vectors, later], queries, 10, every)
    for name, (search, setting) in sides.items():
        [point] = curve(search, [setting], queries, true)
        yield {"Index": name, "Recall": point.recall, "ms": 1000 * point.seconds}


def plot(run: Run) -> Table:
    """Draws cosine.png in the work folder. Every curve is measured anew, so that all are from one run."""
    from matplotlib.figure import Figure

    shop, efforts = Shop(run, run.rows), [(effort,) for effort in (0.05, 0.1, 0.25, 0.5, 1, 2, 4)]
    ours = partial(nearest, shop.store(), rank="cosine")
    curves = {
        "hashdb": curve(lambda some, own: ours(some, effort=own[0]), efforts, shop.queries[:QUERIES], shop.true())
    }
    curves |= {PEERS[name].NAME: PEERS[name](shop).curve() for name in run.peers}
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    panel = figure.subplots()
    for name, points in curves.items():
        panel.plot([point.recall for point in points], [1 / point.seconds for point in points], "o-", ms=4, label=name)
        for seconds, reached, setting in points:
            yield {"Index": name, "Setting": setting, "Recall": reached, "ms": 1000 * seconds}
    panel.set(xlim=(0.8, 1.003), yscale="log", xlabel="Recall of the true top 10", ylabel="Queries a CPU second")
    panel.set_title(f"{shop.items:,} vectors of {shop.WIDTH} values, one query at a time, ids only")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    figure.savefig(run.work / "cosine.png", dpi=120)


PARTS = columns, ids_only, growth, recalls, drift, plot
