"""Every kernel path, pruned or not, against the distance written out bit by bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashdb.bits import pack, unpack
from hashdb.hash_function import Layer
from hashdb.index import scan, segment
from hashdb.index.index import Index
from hashdb.index.weights import Weights, soft, summed


@pytest.fixture(params=scan.KERNELS, scope="module", autouse=True)
def kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HASHDB_KERNEL", request.param)
        yield request.param


def literal(distances, k, keep=None, radius=None):
    """(query, arrival, distance) rows, from a full matrix of distances."""
    rows = []
    for query, row in enumerate(distances):
        passing = [a for a in range(len(row)) if (keep is None or keep[a]) and (radius is None or row[a] <= radius)]
        rows += [(query, a, row[a]) for a in sorted(passing, key=lambda a: (row[a], a))[:k]]
    return rows


def as_rows(hits):
    return list(zip(*(column.tolist() for column in hits), strict=True))


def clustered(random, count, bits, centres, noise):
    return (random.random((centres, bits)) < 0.5)[random.integers(0, centres, count)] ^ (
        random.random((count, bits)) < noise
    )


def test_the_c_kernel_was_built():
    assert "portable" in scan.KERNELS


def test_bit_b_is_bit_b_of_its_word():
    bits = np.zeros(70, bool)
    bits[[0, 63, 65]] = True
    assert pack(bits).tolist() == [2**63 + 1, 2]
    assert unpack(pack(bits), 70).tolist() == bits.tolist()


@pytest.mark.parametrize("bits", [8, 63, 64, 65, 128, 200, 512])
@pytest.mark.parametrize("count", [1, 63, 64, 65, 257])
@pytest.mark.parametrize("versions", [1, 2, 7, 10])
def test_one_weighted_scan_is_the_sum_of_k_hamming_distances(bits, count, versions):
    random = np.random.default_rng([bits, count, versions])
    codes, queries = random.random((count, bits)) < 0.5, random.random((versions, 3, bits)) < 0.5
    expected = (queries[:, :, None, :] != codes).sum(axis=(0, 3))
    index = Index().extended(pack(codes), np.arange(count, dtype=np.uint32))
    assert as_rows(index.nearest(summed(queries), 20)) == literal(expected, 20)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    bits=st.sampled_from([8, 40, 64, 128, 130]),
    sizes=st.lists(st.integers(1, 500), min_size=1, max_size=3),
    fill=st.sampled_from([1, 2, 5, 16]),
    noise=st.sampled_from([0, 0.02, 0.2]),
    k=st.integers(1, 1600) | st.integers(1, 12) | st.just(10**12),
    share=st.sampled_from([1, 0.5, 0.02]),
    as_of=st.floats(0.1, 2),
    use_soft=st.booleans(),
    near=st.none() | st.floats(0, 1),
)
def test_pruned_search_equals_the_plain_sum(seed, bits, sizes, fill, noise, k, share, as_of, use_soft, near):
    random, count = np.random.default_rng(seed), sum(sizes)
    every = clustered(random, count + 6, bits, 4, noise)
    codes, queries = every[:count], every[count:].reshape(3, 2, bits)
    if use_soft:
        weights = soft(np.where(queries[0], 1, -1) * random.random((2, bits)))
        expected = ((weights.signed[:, None] > 0) != codes) @ np.abs(weights.signed.astype(int))[:, :, None]
        expected = expected[:, :, 0]
    else:
        weights, expected = summed(queries), (queries[:, :, None, :] != codes).sum(axis=(0, 3))
    parts = np.split(random.permutation(count).astype(np.uint32), np.cumsum(sizes)[:-1])
    unsorted = [segment.plain(pack(codes[part]), part) for part in parts]
    index = Index([segment.sort([part], range(bits // 2), fill) for part in unsorted[:2]] + unsorted[2:])
    alive = random.random(count) < 0.9
    passing = (random.random(count) < share) & (np.arange(count) < as_of * count)
    radius = None if near is None else int(np.quantile(expected, near))
    hits = index.restricted(alive).restricted(passing).nearest(weights, k, radius)
    assert as_rows(hits) == literal(expected, k, alive & passing, radius)


@pytest.mark.parametrize("queries", [1, 2, 40])
@pytest.mark.parametrize("pruned", [False, True])
def test_threads_change_nothing(monkeypatch, queries, pruned):
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(1)
    codes = clustered(random, 4500 + queries, 64, 5, 0.05)
    unsorted = segment.plain(pack(codes[queries:]), np.arange(4500, dtype=np.uint32))
    index = Index([segment.sort([unsorted], range(64), 1) if pruned else unsorted])
    expected = (codes[:queries, None] != codes[queries:]).sum(axis=2)
    assert as_rows(index.nearest(summed(codes[None, :queries]), 7, threads=3)) == literal(expected, 7)


def test_pruning_skips_most_blocks_even_when_all_of_a_class_ties(kernel):
    if kernel == "numpy":
        pytest.skip("the twin prunes nothing")
    codes = clustered(np.random.default_rng(2), 100_000, 64, 10, 0)
    index = Index().extended(pack(codes), np.arange(len(codes), dtype=np.uint32)).sorted()
    hits = index.nearest(summed(codes[None, :1]), 10)
    assert hits.arrivals.tolist() == np.flatnonzero((codes == codes[0]).all(axis=1))[:10].tolist()
    assert index.blocks_read < len(codes) / segment.BLOCK / 20


def test_a_small_addition_leaves_the_large_segment_in_place():
    codes = pack(np.random.default_rng(3).random((3000, 64)) < 0.5)
    arrivals = np.arange(3000, dtype=np.uint32)
    large = Index().extended(codes[:2500], arrivals[:2500]).sorted()
    grown = large.extended(codes[2500:], arrivals[2500:]).sorted()
    assert grown.segments[0] is large.segments[0]
    everything = grown.nearest(Weights(np.zeros((1, 64), np.int16), np.zeros(1, np.int64)), 10**6)
    assert everything.arrivals.tolist() == arrivals.tolist()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_search_that_gives_up_pruning_misses_nothing_and_repeats_nothing(monkeypatch, threads):
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(4)
    codes = random.integers(0, 2**64, (170_001, 2), np.uint64)
    index = Index([segment.sort([segment.plain(codes[1:], np.arange(170_000, dtype=np.uint32))], range(64), 4)])
    expected = np.bitwise_count(codes[1:] ^ codes[0]).sum(axis=1)
    hits = index.nearest(summed(unpack(codes[:1], 128)[None]), 2000, threads=threads)
    assert hits.arrivals.tolist() == np.argsort(expected, kind="stable")[:2000].tolist()


def classed(random, count, classes, bits=128):
    """Half class bits and half detail bits. Every fifth item has some of its first class bits from another class."""
    words, half = random.random((classes, bits // 2)) < 0.5, bits // 2
    own, other = words[random.integers(0, classes, (2, count))]
    taken = np.arange(half) < random.integers(0, half // 2, (count, 1)) * (random.random((count, 1)) < 0.2)
    return np.hstack([np.where(taken, other, own), clustered(random, count, bits - half, 50, 0.1)])


def sorted_segment(codes, class_bits, fill=segment.BLOCK):
    return segment.sort([segment.plain(pack(codes), np.arange(len(codes), dtype=np.uint32))], class_bits, fill)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    ("bits", "class_bits"),
    [(8, range(4)), (64, range(32)), (128, range(64)), (128, range(64, 128)), (128, range(0)), (512, range(256))],
)
def test_many_groups_of_classes_and_strays_are_searched_exactly(monkeypatch, bits, class_bits, compiled):
    monkeypatch.setattr(segment, "COMPILED", compiled)
    monkeypatch.setattr(segment, "BAND_ITEMS", 20)
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(bits)
    every = classed(random, 6004, 7, bits)
    codes, asked = every[4:], np.where(every[:4] ^ (random.random((4, bits)) < 0.2), 1, -1)
    index = Index([sorted_segment(codes, class_bits, 1)])
    # Plain; no weight on word 0; none on the others; every plane.
    sizes = [np.ones(bits), np.arange(bits) >= 64, np.arange(bits) < 64, random.integers(0, 2**15, bits)]
    signed = (asked * sizes).astype(np.int16)
    expected = (((signed[:, None] > 0) != codes) * np.abs(signed[:, None])).sum(axis=2)
    for threads in (1, 5):
        assert as_rows(index.nearest(Weights(signed, np.zeros(4, np.int64)), 10, threads=threads)) == literal(
            expected, 10
        )


def test_sorting_keeps_each_allowed_item_once_with_its_code():
    random = np.random.default_rng(5)
    codes, keep = pack(classed(random, 90_000, 20)), random.random(90_000) < 0.9
    whole = segment.sort([segment.plain(codes, np.arange(90_000, dtype=np.uint32)).restricted(keep)], range(64))
    assert np.array_equal(np.sort(whole.arrivals[whole.is_allowed()]), np.flatnonzero(keep))
    assert np.array_equal(whole.codes, codes.T[:, whole.arrivals])
    assert sum(array.nbytes for array in whole) < 24 * keep.sum()


@pytest.mark.parametrize("strays_differ_in", ["low bits", "any bits"])
def test_a_query_of_one_class_skips_most_strays_of_the_others(kernel, strays_differ_in):
    if kernel == "numpy":
        pytest.skip("the twin prunes nothing")
    random = np.random.default_rng(6)
    codes = classed(random, 60_020, 20)
    if strays_differ_in == "any bits":
        codes[:, :64] = codes[:, random.permutation(64)]
    index = Index([sorted_segment(codes[20:], range(64))])
    index.nearest(summed(codes[None, :20]), 10)
    assert index.blocks_read < 60_000 * (1 / 20 + 1 / 5 / 2) / segment.BLOCK


@pytest.mark.parametrize("name", segment.Segment._fields)
@pytest.mark.parametrize("bits", [64, 128])
def test_garbage_in_an_array_is_never_followed_out_of_the_segment(name, bits):
    """Each array is copied to memory of its exact size, so that under `make sanitize` a stray read fails."""
    random = np.random.default_rng(7)
    codes = classed(random, 3000, 30, bits)
    whole = sorted_segment(codes, range(bits // 2), 1)
    sound = getattr(whole, name)
    for most in (1, len(whole.allowed) + 70, np.iinfo(sound.dtype).max):
        garbage = random.integers(0, most, sound.shape, sound.dtype, endpoint=True)
        index = Index([segment.Segment(*(array.copy() for array in whole._replace(**{name: garbage})))])
        for k in (1, 5000):
            assert len(index.nearest(summed(codes[None, :1]), k).arrivals) <= k


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100])
def test_one_query_is_projected_as_a_batch_is(width):
    random = np.random.default_rng(width)
    weights = random.normal(size=(9, width)) * (np.arange(width) < random.integers(0, width + 1, (9, 1)))
    layer, inputs = Layer(weights, random.normal(size=9)), random.normal(size=(1, width))
    np.testing.assert_allclose(scan.applied(layer, inputs), inputs @ layer.weights.T + layer.bias, atol=1e-13)
