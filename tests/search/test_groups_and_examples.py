"""Pages that fit together, `group_by`, and `like` and `unlike`."""

import numpy as np
import pyarrow as pa
import pytest
from samples import blobs, pairs

import hashdb

VECTORS, LABELS = blobs(9300)
STORED, QUERIES = 9000, VECTORS[9000:9003]
#: The first page has the 500 items nearest to the first query.
PAGES = np.arange(STORED) % 300 + 1
PAGES[np.argsort(-VECTORS[:STORED] @ QUERIES[0] / np.linalg.norm(VECTORS[:STORED], axis=1))[:500]] = 0
EXACT = [{"rank": "hamming"}, {"rank": "soft"}, {"rank": "cosine", "exact": True}, {"rank": "blend", "exact": True}]
INEXACT = [
    {"rank": "cosine", "effort": 0.01},
    {"rank": "blend", "effort": 0.01},
    {"rerank": 25},
    {"keywords": "w3 x5"},
    {"rank": "cosine", "keywords": "w3"},
]


@pytest.fixture(scope="module")
def store():
    rows = np.arange(STORED)
    words = [f"w{row % 7} x{row % 11} {'y ' * (row % 5)}" for row in rows]
    with hashdb.connect(":memory:") as opened:
        opened.ingest({"id": rows, "label": LABELS[rows], "image": VECTORS[rows], "page": PAGES, "note": words})
        yield opened


def ids(hits, query=0):
    return [hit["id"] for hit in hits.to_pylist() if hit["query"] == query]


@pytest.mark.parametrize("options", INEXACT, ids=str)
def test_pages_never_repeat_an_item_and_lose_no_more_than_one_long_search(store, options):
    pages = [store.search("image", QUERIES, offset=offset, **options) for offset in range(0, 100, 10)]
    long, true = (
        store.search("image", QUERIES, 100, **options),
        store.search("image", QUERIES, 100, rank="cosine", exact=True),
    )
    kept = []
    for query in range(3):
        found = [item for page in pages for item in ids(page, query)]
        assert len(set(found)) == 100
        kept.append([len({*hits} & {*ids(true, query)}) for hits in (found, ids(long, query))])
    assert options.get("rank") != "cosine" or "keywords" in options or np.sum(kept, axis=0) @ [1, -1] >= -3


@pytest.mark.parametrize("options", [*EXACT, {"rank": "hamming", "where": "page % 2 = 0"}], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_groups_are_those_of_the_whole_ranking(store, options, size):
    whole, grouped = store.search("image", QUERIES, STORED, **options), {"group_by": "page", "group_size": size}
    pages = [store.search("image", QUERIES, 4, offset=offset, **grouped, **options) for offset in (0, 4)]
    for query in range(3):
        groups = {}
        for item in ids(whole, query):
            groups.setdefault(PAGES[item], []).append(item)
        assert ids(pages[0], query) + ids(pages[1], query) == [
            item for own in [*groups.values()][:8] for item in own[:size]
        ]


@pytest.mark.parametrize("options", [*INEXACT, {"keywords": "w3", "alone": True}], ids=str)
def test_every_group_is_full_under_an_inexact_rank_too(store, options):
    query = () if (options := dict(options)).pop("alone", False) else ("image", QUERIES[0])
    pages = [store.search(*query, k=5, offset=offset, group_by="page", group_size=2, **options) for offset in (0, 5)]
    found = PAGES[ids(pages[0]) + ids(pages[1])]
    assert len(set(found)) == 10 and (found[::2] == found[1::2]).all()


def test_fewer_groups_than_k_give_them_all_and_an_unknown_column_is_named(store):
    assert sorted(LABELS[ids(store.search(id=5, k=20, group_by="labels"))]) == sorted(set(LABELS))
    with pytest.raises(hashdb.InputError, match="no column 'chapter' to group by"):
        store.search(id=5, group_by="chapter")


def test_zeros_are_one_group_and_so_are_nans():
    sizes = np.array([0.0, -0.0, np.nan, -np.nan, 1.0] * 4)
    with hashdb.connect(":memory:") as small:
        small.ingest({"id": range(20), "image": VECTORS[:20], "size": pa.array(sizes)})
        assert len(small.search("image", QUERIES[0], group_by="size")) == 3


@pytest.mark.parametrize("options", [{"rank": "cosine"}, {"rank": "soft"}, {"rerank": 50}], ids=str)
def test_three_examples_beat_one_and_are_left_out(store, options):
    def precision(count):
        found = []
        for label in sorted(set(LABELS)):
            for start in (0, 3, 6):
                like = np.flatnonzero(label == LABELS)[start : start + count].tolist()
                hits = ids(store.search("image", like=like, **options))
                assert len(hits) == 10 and not {*hits} & {*like}
                found.append(np.mean(LABELS[hits] == label))
        return np.mean(found)

    assert precision(3) > precision(1) + 0.03


def test_by_the_codes_the_distance_is_the_sum_of_those_to_the_examples(store):
    each = [dict(pairs(store.search(id=item, k=STORED))) for item in (4, 9)]
    assert all(far == each[0][item] + each[1][item] for item, far in pairs(store.search(like=[4, 9])))
    assert pairs(store.search(like=4)) == pairs(store.search(id=4))


def test_last_k_is_refused_where_the_examples_count_only_by_their_codes(store):
    with pytest.raises(hashdb.InputError, match="last_k needs a query"):
        store.search(like=[4, 9], last_k=2)
    for options in {"vectors": QUERIES[0]}, {"rank": "soft"}, {"rerank": 20}:
        assert len(store.search("image", like=[4, 9], last_k=2, **options)) == 10


@pytest.mark.parametrize("rank", ["hamming", "cosine", "blend"])
def test_unlike_steers_away_from_its_examples_with_a_query_or_without(store, rank):
    avoided = ids(store.search("image", QUERIES[1], 3, rank=rank))
    far = dict(pairs(store.search(like=avoided, k=STORED, rank=rank)))
    for given in {"vectors": QUERIES[1]}, {"like": ids(store.search("image", QUERIES[1], 1, offset=3, rank=rank))}:
        plain, steered = (
            ids(store.search("image", k=20, rank=rank, **given, **more)) for more in ({}, {"unlike": avoided})
        )
        assert not {*steered} & {*avoided}
        assert np.mean([far[item] for item in steered]) > np.mean([far[item] for item in plain if item in far])
    with pytest.raises(hashdb.InputError, match="needs a query or like"):
        store.search(unlike=[1])
