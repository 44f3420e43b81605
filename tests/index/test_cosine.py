"""Search by cosine, l2 and dot on every kernel path, against brute force in float64 and against the NumPy twin."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from hashdb.errors import Damaged
from hashdb.index import native
from hashdb.index.cosine.blend import Penalties, nearest_by_blend
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.cosine.nearest import METRICS, CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.schema import Calibration


@pytest.fixture(params=native.KERNELS, autouse=True)
def kernel(request, monkeypatch):
    monkeypatch.setenv("HASHDB_KERNEL", request.param)
    return request.param


def arrays_of(vectors, first=0):
    arrivals = first + np.arange(len(vectors), dtype=np.uint32)
    return build_sketches(arrivals, np.zeros(vectors.shape[1]), [(arrivals, vectors)])


def sketched(vectors, first=0):
    return Sketches.in_memory(arrays_of(vectors, first))


def one_label_each(sketches, classes):
    return build_label_sets(sketches, Labels(np.arange(len(classes) + 1), classes))


def allowed(sketches, keep):
    flags = np.zeros(-(-len(keep) // 32) * 32, bool)
    flags[sketches["positions"][keep]] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def unit(vectors):
    vectors = vectors.astype(np.float64)
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def brute_force(vectors, queries, metric="cosine"):
    if metric == "l2":
        return np.array([np.linalg.norm(vectors - query, axis=1) for query in queries.astype(np.float64)])
    if metric == "dot":
        return -queries.astype(np.float64) @ vectors.T
    return 1 - unit(queries) @ unit(vectors).T


@cache
def store():
    """Overlapping clusters in three segments, one with partitions. Also each row's cluster, and 30 queries."""
    random = np.random.default_rng(0)
    clusters = random.integers(0, 40, 42_030)
    latent = random.normal(size=(40, 16))[clusters] + random.normal(size=(len(clusters), 16))
    vectors = (latent @ random.normal(size=(16, 48)) + random.normal(size=(len(clusters), 48))).astype(np.float32)
    spans = [slice(0, 40_000), slice(40_000, 41_999), slice(41_999, 42_000)]
    parts = [(sketched(vectors[span], span.start), span) for span in spans]
    return parts, clusters[:-30], vectors[-30:], brute_force(vectors[:-30], vectors[-30:])


def recall(segments, queries, truth, k, search=nearest, **options):
    found = wanted = 0
    for query, row in zip(queries, truth, strict=True):
        arrivals, distances = search(segments, CosineQuery(query, k, **options))
        count = min(k, np.isfinite(row).sum())
        assert len(set(arrivals)) == len(arrivals) == count
        assert np.abs(distances - row[arrivals]).max() < 1e-3
        assert (np.diff(distances) >= 0).all()
        found, wanted = found + np.sum(row[arrivals] <= np.sort(row)[count - 1] + 1e-4), wanted + count
    return found / wanted


@pytest.mark.parametrize("k", [1, 10, 100])
@pytest.mark.parametrize("share", [1, 0.5, 0.01, 0.0005])
def test_a_filter_does_not_lower_recall(k, share):
    parts, _, queries, truth = store()
    keep = np.random.default_rng(1).random(truth.shape[1]) < share
    segments = [CosineSegment(sketches, allowed(sketches, keep[span])) for sketches, span in parts]
    assert recall(segments, queries, np.where(keep, truth, np.inf), k) >= 0.98


def test_a_filter_far_from_the_query_does_not_lower_recall():
    parts, clusters, queries, truth = store()
    segments = [CosineSegment(sketches, allowed(sketches, clusters[span] < 4)) for sketches, span in parts]
    assert recall(segments, queries, np.where(clusters < 4, truth, np.inf), 10) >= 0.98


def share_found(segments, vectors, queries, metric="cosine"):
    truth = brute_force(vectors, queries, metric)
    tenths = np.partition(truth, 9)[:, 9]
    found = [
        row[nearest(segments, CosineQuery(query, 10, metric=metric))[0]]
        for query, row in zip(queries, truth, strict=True)
    ]
    return np.mean(np.array(found) <= (tenths + 1e-9 * np.abs(tenths))[:, None])


@cache
def hard_case(kind):
    random = np.random.default_rng(5)
    vectors, queries = np.split(random.normal(size=(20_300, 64)), [20_000])
    if "copies" in kind:
        vectors = np.tile(vectors[:2000], (10, 1)) + (kind == "near copies") * 0.1 * vectors
    if kind == "unlike queries":
        vectors = random.normal(size=(100, 64))[random.integers(0, 100, len(vectors))] + 0.3 * vectors + 1
    vectors = vectors.astype(np.float32)
    return [CosineSegment(sketched(vectors))], vectors, queries.astype(np.float32)


@pytest.mark.parametrize("kind", ["noise", "copies", "near copies", "unlike queries"])
def test_recall_holds_where_partitions_say_little(kind, kernel):
    if kernel != native.KERNELS[0]:
        pytest.skip("every path reads the same partitions")
    assert share_found(*hard_case(kind)) >= 0.98


def test_a_segment_reaches_only_as_far_as_its_rows_need():
    assert varied_case(2, 100)[0][0].sketches["reach"] < 0.2 * hard_case("noise")[0][0].sketches["reach"]


@cache
def varied_case(width, spread):
    """Lengths that differ by up to `spread` times, and a few zero vectors. The last two queries are a row, and zero."""
    random = np.random.default_rng(width)
    vectors = random.normal(size=(30, width))[random.integers(0, 30, 9012)] + random.normal(size=(9012, width))
    vectors = (unit(vectors) * spread ** random.random((9012, 1))).astype(np.float32)
    vectors[[7, 8000, -1]], vectors[-2] = 0, vectors[0]
    return [CosineSegment(sketched(vectors[:9000]))], vectors[:9000], vectors[9000:]


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize(("width", "spread"), [(2, 100), (8, 2), (96, 1.2), (96, 100)])
def test_lengths_count_by_l2_and_dot(metric, width, spread):
    segments, vectors, queries = varied_case(width, spread)
    assert share_found(segments, vectors, queries, metric) >= 0.98
    keep, lengths = np.arange(len(vectors)) % 100 == 7, np.linalg.norm(vectors, axis=1)
    some = [segments[0]._replace(allowed=allowed(segments[0].sketches, keep))]
    for query, row in list(zip(queries, brute_force(vectors, queries, metric), strict=True))[-5:]:
        asked, tolerance = (
            CosineQuery(query, 10, metric=metric),
            5e-4 * lengths * (metric == "l2" or np.linalg.norm(query)),
        )
        arrivals, distances = nearest(some, asked._replace(k=100))
        assert sorted(arrivals) == np.flatnonzero(keep).tolist()
        assert (np.abs(distances - row[arrivals]) <= tolerance[arrivals] + 1e-5).all()
        assert (np.diff(distances) >= 0).all()
        arrivals, lowest = nearest(segments, asked._replace(exact=True))
        assert set(np.argsort(row, kind="stable")[:10]) <= set(arrivals)
        assert (lowest <= row[arrivals]).all()
        radius = float(np.float32(np.sort(row)[30]))
        arrivals, distances = nearest(segments, asked._replace(k=10**6, radius=radius, effort=4))
        assert set(np.flatnonzero(row + tolerance < radius)) <= set(arrivals)
        assert distances.max() <= radius


@pytest.mark.parametrize(("width", "spread"), [(8, 2), (96, 100)])
def test_a_copy_is_at_distance_zero(width, spread):
    segments, vectors, _ = varied_case(width, spread)
    for row in range(100, 9000, 700):
        for query, metric in (vectors[row] * np.float32(3.3), "cosine"), (vectors[row], "l2"):
            arrivals, distances = nearest(segments, CosineQuery(query, 10, 0.0, metric=metric))
            assert (arrivals.tolist(), distances.tolist()) == ([row], [0])


@pytest.mark.parametrize("count", [1, 5])
def test_a_copy_is_at_distance_zero_in_a_segment_that_has_nothing_else(count):
    for vector in np.random.default_rng(7).normal(size=(10, 100)).astype(np.float32):
        segments = [CosineSegment(sketched(np.tile(vector, (count, 1))))]
        for query, metric in (vector * np.float32(0.7), "cosine"), (vector, "l2"):
            assert nearest(segments, CosineQuery(query, 10, 0.0, metric=metric))[1].tolist() == [0] * count


def test_distances_that_are_all_tiny_are_kept_apart():
    vectors = (np.random.default_rng(6).normal(size=(310, 32)) + 1e5).astype(np.float32)
    segments, truth = [CosineSegment(sketched(vectors[:300]))], brute_force(vectors[:300], vectors[300:])
    for query, row in zip(vectors[300:], truth, strict=True):
        arrivals, distances = nearest(segments, CosineQuery(query, 10))
        assert row.max() < 1e-9
        assert np.allclose(distances, row[arrivals], rtol=0.02, atol=0)


def test_less_effort_reads_less(kernel):
    parts, _, queries, truth = store()
    segments = [CosineSegment(sketches) for sketches, _ in parts]
    assert recall(segments, queries, truth, 10, effort=100) == 1
    assert (recall(segments, queries, truth, 10, effort=1e-4) < 1) == (kernel != "numpy")


def test_every_row_comes_back_as_the_twin_has_it(monkeypatch):
    parts, _, queries, truth = store()
    segments, query = [CosineSegment(sketches) for sketches, _ in parts], CosineQuery(queries[0], 2**31)
    arrivals, distances = nearest(segments, query._replace(k=10**30))
    monkeypatch.setenv("HASHDB_KERNEL", "numpy")
    in_order, twins = nearest(segments, query)
    twins = twins[np.argsort(in_order)]
    assert sorted(arrivals) == list(range(truth.shape[1]))
    assert np.abs(distances - twins[arrivals]).max() < 2e-6


def test_a_radius_keeps_the_rows_within_it():
    parts, _, queries, truth = store()
    segments = [CosineSegment(sketches) for sketches, _ in parts]
    radius = np.sort(truth[0])[30]
    arrivals, distances = nearest(segments, CosineQuery(queries[0], 1000, radius))
    assert distances.max() <= radius
    assert set(np.flatnonzero(truth[0] < radius - 1e-3)) <= set(arrivals)
    assert not len(nearest(segments, CosineQuery(queries[0], 10, -1.0))[0])


def test_nothing_to_search_gives_no_hits():
    parts, _, queries, _ = store()
    nothing = [CosineSegment(sketches, allowed(sketches, np.zeros(len(sketches), bool))) for sketches, _ in parts]
    assert not len(nearest(nothing, CosineQuery(queries[0], 10))[0])
    assert not len(nearest([], CosineQuery(queries[0], 10))[0])


@pytest.mark.parametrize("follows_the_vectors", [True, False])
def test_penalties_join_the_first_scan(follows_the_vectors):
    parts, clusters, queries, truth = store()
    classes = clusters if follows_the_vectors else np.random.default_rng(2).permutation(clusters)
    segments = [
        CosineSegment(own, None, LabelSets.in_memory(one_label_each(own, classes[span]))) for own, span in parts
    ]
    model, each_class = ClassModel(segments, Calibration.usual(False, 40)), Labels(np.arange(41), np.arange(40))

    def blended(exact):
        each = (Penalties(own, model.calibration) for own in model.regressions(queries, exact=exact))
        return truth + 0.3 * np.array([own.of_labels(each_class) for own in each])[:, classes]

    def search(segments, query):
        return nearest_by_blend(model, segments, query, 0.3)

    expected = blended(False)
    assert (expected.argmin(axis=1) != truth.argmin(axis=1)).any()
    assert recall(segments, queries, expected, 10, search) >= 0.98
    for query, row in zip(queries[:5], blended(True), strict=False):
        assert set(np.argsort(row)[:10]) <= set(search(segments, CosineQuery(query, 10, exact=True))[0])


def awkward(kind, random, count, width):
    vectors = random.normal(size=(count, width))
    if kind == "any length":
        vectors *= 10.0 ** random.uniform(-36, 36, (count, 1)) * (random.random((count, 1)) < 0.9)
    if kind == "offset":
        vectors += 1000
    if kind == "sparse":
        vectors *= random.random((count, width)) < 2 / width
    if kind == "one outlier":
        vectors = (vectors + 30) * np.where(np.arange(count) % 200, 1, -1)[:, None]
    if kind == "copies":
        vectors = vectors[random.integers(0, 5, count)]
    return vectors.astype(np.float32)


@cache
def awkward_case(kind, count, width):
    vectors = awkward(kind, np.random.default_rng(count), count + 4, width)
    vectors, queries = vectors[:count], np.vstack([vectors[count - 1 :], -vectors[:1]])
    return [CosineSegment(sketched(vectors))], queries, brute_force(vectors, queries)


@pytest.mark.parametrize("kind", ["plain", "any length", "offset", "sparse", "one outlier", "copies"])
@pytest.mark.parametrize(("count", "width"), [(1, 5), (70, 1), (300, 2), (9000, 20), (300, 384), (40, 8192)])
def test_distances_hold_and_exact_misses_nothing(kind, count, width):
    segments, queries, truth = awkward_case(kind, count, width)
    assert recall(segments, queries, truth, count) == 1
    assert recall(segments, queries, truth, 10) >= 0.95
    for query, row in zip(queries, truth, strict=True):
        arrivals, lowest = nearest(segments, CosineQuery(query, 10, exact=True))
        assert set(np.argsort(row, kind="stable")[:10]) <= set(arrivals)
        assert (lowest <= row[arrivals] + 1e-12).all()


def test_exact_leaves_few_rows_to_rescore():
    parts, _, queries, truth = store()
    segments = [CosineSegment(sketches) for sketches, _ in parts]
    for query, row in zip(queries, truth, strict=True):
        arrivals, _ = nearest(segments, CosineQuery(query, 10, exact=True))
        assert set(np.argsort(row)[:10]) <= set(arrivals)
        assert len(arrivals) < 20


def test_ties_go_by_arrival_and_a_zero_vector_is_at_distance_one():
    vectors = np.array([[0, 0], [3, 4], [-3, -4], [3, 4], [0, 0], [6, 8]], np.float32)
    segments = [CosineSegment(sketched(vectors, 2**32 - 7))]
    arrivals, distances = nearest(segments, CosineQuery(vectors[1], 5))
    assert (arrivals - (2**32 - 7)).tolist() == [1, 3, 5, 0, 4]
    assert distances.tolist() == [0, 0, 0, 1, 1]
    arrivals, distances = nearest(segments, CosineQuery(vectors[0], 3))
    assert ((arrivals - (2**32 - 7)).tolist(), distances.tolist()) == ([0, 1, 2], [1, 1, 1])


def test_threads_get_the_same_hits():
    parts, _, queries, _ = store()
    segments = [CosineSegment(sketches) for sketches, _ in parts]

    def hits(query):
        return nearest(segments, CosineQuery(query, 10))[0].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(hits, queries)) == list(map(hits, queries))


def test_garbage_is_refused_or_searched_but_never_crashes(kernel):
    if kernel == "numpy":
        pytest.skip("NumPy checks its own indices")
    random = np.random.default_rng(4)
    vectors = random.normal(size=(8200, 8)).astype(np.float32)
    sound = arrays_of(vectors)
    sound |= one_label_each(Sketches.in_memory(sound), random.integers(0, 5, len(vectors)))
    refused = 0
    for trial in range(200):
        arrays = dict(sound)
        for name in random.choice(list(arrays), 2):
            raw = arrays[name].copy().reshape(-1).view(np.uint8)
            spoiled = random.random(len(raw)) < random.choice([0.01, 1])
            raw[spoiled] = random.choice([random.integers(0, 256, len(raw)), np.full(len(raw), 255)])[spoiled]
            arrays[name] = raw.view(arrays[name].dtype)[trial % 10 == 0 :]
        try:
            segments = [CosineSegment(Sketches.in_memory(arrays), None, LabelSets.in_memory(arrays))]
            query = CosineQuery(vectors[trial], 20, exact=trial % 3 == 0, metric=[*METRICS][trial // 3 % 3])
            if query.metric == "cosine":
                arrivals, _ = nearest_by_blend(ClassModel(segments, Calibration.usual(False, 5)), segments, query, 1)
            else:
                arrivals, _ = nearest(segments, query)
            assert len(arrivals) <= len(vectors)
        except (Damaged, ValueError):  # the second for a mean of another width
            refused += 1
    assert 0 < refused < 100
