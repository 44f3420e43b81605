"""Every kernel path, pruned or not, against the distance written out bit by bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashdb.bits import pack, unpack
from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.index import layers, native, scan
from hashdb.index.codes import BLOCK, CodeBlocks, Searched, in_memory, laid_out
from hashdb.index.weights import Weights, soft, summed


@pytest.fixture(params=native.KERNELS, scope="module", autouse=True)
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


def nearest(segments, *options, **more):
    return as_rows(scan.nearest(tuple(segments), *options, blocks=1, **more)[0])


def some_of(codes, arrivals, class_bits, fill, keep):
    """A segment of these arrivals, in which only those that `keep` has may be found."""
    arrays = laid_out(pack(codes[arrivals]).T, arrivals.astype(np.uint32), class_bits, fill)
    allowed = np.zeros(len(arrays["arrivals"]), bool)
    allowed[arrays["positions"]] = keep[arrivals]
    return Searched(CodeBlocks.in_memory(arrays), np.packbits(allowed, bitorder="little"))


def clustered(random, count, bits, centres, noise):
    return (random.random((centres, bits)) < 0.5)[random.integers(0, centres, count)] ^ (
        random.random((count, bits)) < noise
    )


def test_the_c_kernel_was_built():
    assert "portable" in native.KERNELS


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
    assert nearest([in_memory(pack(codes))], summed(queries), 20) == literal(expected, 20)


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
    keep = (random.random(count) < 0.9 * share) & (np.arange(count) < as_of * count)
    segments = [some_of(codes, part, range(bits // 2) if at < 2 else None, fill, keep) for at, part in enumerate(parts)]
    radius = None if near is None else int(np.quantile(expected, near))
    assert nearest(segments, weights, k, radius) == literal(expected, k, keep, radius)


@pytest.mark.parametrize("queries", [1, 2, 40])
@pytest.mark.parametrize("pruned", [False, True])
def test_threads_change_nothing(monkeypatch, queries, pruned):
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(1)
    codes = clustered(random, 4500 + queries, 64, 5, 0.05)
    blocks = in_memory(pack(codes[queries:]), range(64) if pruned else None, 1)
    expected = (codes[:queries, None] != codes[queries:]).sum(axis=2)
    assert nearest([blocks], summed(codes[None, :queries]), 7, threads=3) == literal(expected, 7)


def test_pruning_skips_most_blocks_even_when_all_of_a_class_ties(kernel):
    if kernel == "numpy":
        pytest.skip("the twin prunes nothing")
    codes = clustered(np.random.default_rng(2), 100_000, 64, 10, 0)
    hits, blocks_read = scan.nearest((in_memory(pack(codes), range(64)),), summed(codes[None, :1]), 10)
    assert hits.arrivals.tolist() == np.flatnonzero((codes == codes[0]).all(axis=1))[:10].tolist()
    assert blocks_read < len(codes) / BLOCK / 20


@pytest.mark.parametrize("threads", [1, 2])
def test_a_search_that_gives_up_pruning_misses_nothing_and_repeats_nothing(monkeypatch, threads):
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(4)
    codes = random.integers(0, 2**64, (170_001, 2), np.uint64)
    blocks = in_memory(codes[1:], range(64), 4)
    expected = np.bitwise_count(codes[1:] ^ codes[0]).sum(axis=1)
    hits, _ = scan.nearest((blocks,), summed(unpack(codes[:1], 128)[None]), 2000, threads=threads)
    assert hits.arrivals.tolist() == np.argsort(expected, kind="stable")[:2000].tolist()


def classed(random, count, classes, bits=128):
    """Half class bits and half detail bits. Every fifth item has some of its first class bits from another class."""
    words, half = random.random((classes, bits // 2)) < 0.5, bits // 2
    own, other = words[random.integers(0, classes, (2, count))]
    taken = np.arange(half) < random.integers(0, half // 2, (count, 1)) * (random.random((count, 1)) < 0.2)
    return np.hstack([np.where(taken, other, own), clustered(random, count, bits - half, 50, 0.1)])


@pytest.mark.parametrize(
    ("bits", "class_bits"),
    [(8, range(4)), (64, range(32)), (128, range(64)), (128, range(64, 128)), (128, range(0)), (512, range(256))],
)
def test_many_groups_of_classes_and_strays_are_searched_exactly(monkeypatch, bits, class_bits):
    monkeypatch.setattr("hashdb.index.codes.BAND_ITEMS", 20)
    monkeypatch.setattr(scan, "BLOCKS_A_THREAD", 1)
    random = np.random.default_rng(bits)
    every = classed(random, 6004, 7, bits)
    codes, asked = every[4:], np.where(every[:4] ^ (random.random((4, bits)) < 0.2), 1, -1)
    blocks = in_memory(pack(codes), class_bits, 1)
    # Plain; no weight on word 0; none on the others; every plane.
    sizes = [np.ones(bits), np.arange(bits) >= 64, np.arange(bits) < 64, random.integers(0, 2**15, bits)]
    signed = (asked * sizes).astype(np.int16)
    expected = (((signed[:, None] > 0) != codes) * np.abs(signed[:, None])).sum(axis=2)
    for threads in (1, 5):
        assert nearest([blocks], Weights(signed, np.zeros(4, np.int64)), 10, threads=threads) == literal(expected, 10)


def test_sorting_keeps_each_item_once_with_its_code():
    codes = pack(classed(np.random.default_rng(5), 90_000, 20))
    blocks = in_memory(codes, range(64)).blocks
    arrivals, present = blocks["arrivals"], blocks["present"].view(np.uint8)
    assert np.array_equal(np.sort(arrivals[np.unpackbits(present, bitorder="little") == 1]), np.arange(90_000))
    assert np.array_equal(blocks.words, codes.T[:, arrivals])
    assert np.array_equal(blocks.of_rows(np.arange(90_000)), codes)
    assert blocks.buffer.nbytes < 28 * len(codes)


@pytest.mark.parametrize("strays_differ_in", ["low bits", "any bits"])
def test_a_query_of_one_class_skips_most_strays_of_the_others(kernel, strays_differ_in):
    if kernel == "numpy":
        pytest.skip("the twin prunes nothing")
    random = np.random.default_rng(6)
    codes = classed(random, 60_020, 20)
    if strays_differ_in == "any bits":
        codes[:, :64] = codes[:, random.permutation(64)]
    blocks = in_memory(pack(codes[20:]), range(64))
    _, blocks_read = scan.nearest((blocks,), summed(codes[None, :20]), 10)
    blocks_read /= 20
    assert blocks_read < 60_000 * (1 / 20 + 1 / 5 / 2) / BLOCK


@pytest.mark.parametrize("width", [1, 31, 33, 100])
@pytest.mark.parametrize(
    ("root", "unit", "normalize", "hidden", "classes", "prototypes"),
    [(0, 0, 0, 0, 0, False), (1, 1, 1, 70, 5, False), (0, 1, 0, 32, 40, False), (0, 1, 1, 32, 40, True)],
)
def test_a_query_is_weighed_as_its_functions_say(width, root, unit, normalize, hidden, classes, prototypes):
    random, bits = np.random.default_rng(width), 37

    def layer(outputs, inputs):
        weights = random.normal(size=(outputs, inputs))
        weights[32:, inputs // 2 :] = 0
        return Layer(weights, random.normal(size=outputs)) if outputs and inputs else None

    maps = [FeatureMap(random.normal(size=width), root, unit, layer(hidden, width), normalize) for _ in range(2)]
    scored = width if prototypes else width + hidden
    functions = [
        HashFunction(feature_map, layer(bits, width + hidden), 1, layer(classes, scored), layer(bits, classes))
        for feature_map in (maps[0], maps[0], maps[1])
    ]
    held = {feature_map: layers.Features.in_memory(layers.of_feature_map(feature_map)) for feature_map in maps}
    laid = layers.Functions([(held[f.feature_map], layers.Layers.in_memory(layers.of_function(f))) for f in functions])
    vectors = np.vstack([random.normal(size=(4, width)), maps[0].center, np.zeros(width)]).astype(np.float32)

    ones = sum(function.encode(vectors).astype(int) for function in functions)
    plain = laid.weigh(vectors, False)
    assert (plain.signed.tolist(), plain.base.tolist()) == (
        (2 * ones - 3).tolist(),
        np.minimum(ones, 3 - ones).sum(1).tolist(),
    )
    sure = sum(function.confidence(function.feature_map(vectors)) for function in functions)
    assert (
        laid.weigh(vectors, True).signed.tolist() == np.rint(127 * sure / np.abs(sure).max(1, keepdims=True)).tolist()
    )
