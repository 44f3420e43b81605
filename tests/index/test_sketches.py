"""Building a segment's sketches, and reading vectors back from them."""

import numpy as np
import pytest

from hashdb.index import native, rerank
from hashdb.index.cosine import partitions
from hashdb.index.cosine.rotation import rotate, rotate_in_numpy
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches


def sketched(vectors, centre=None):
    arrivals = 3 * np.arange(len(vectors), dtype=np.uint32) + 5
    centre = np.zeros(vectors.shape[1]) if centre is None else centre
    return Sketches.in_memory(build_sketches(arrivals, centre, [(arrivals, vectors)]))


def normal(count, width, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


@pytest.mark.parametrize("width", [1, 64, 100, 384, 8192])
def test_rotating_keeps_angles_and_spreads_a_single_value(width):
    spikes = np.eye(min(width, 50), width)
    rotated = rotate(spikes)
    assert np.allclose(rotated @ rotated.T, spikes @ spikes.T, atol=1e-5)
    assert np.allclose(rotated, rotate_in_numpy(spikes), atol=1e-6)
    assert np.abs(rotated).max() < 6 / np.sqrt(rotated.shape[1])


@pytest.mark.parametrize("kernel", native.KERNELS)
def test_a_point_is_routed_to_the_centroid_that_points_most_nearly_its_way(kernel, monkeypatch):
    monkeypatch.setenv("HASHDB_KERNEL", kernel)
    points, centroids = normal(501, 128), normal(150, 128, seed=1) * np.arange(1, 151, dtype=np.float32)[:, None]
    along = points @ centroids.T / np.linalg.norm(centroids, axis=1)
    assert (along[np.arange(501), partitions.Router(centroids)(points)] > along.max(axis=1) - 0.05).all()


@pytest.mark.parametrize("count", [100, 9000])
def test_the_order_of_batches_changes_no_row(count):
    vectors, arrivals = normal(count, 24), np.arange(count, dtype=np.uint32)
    shuffled = [(arrivals[rows], vectors[rows]) for rows in np.array_split(np.argsort(vectors[:, 0]), 7)]
    one, other = (build_sketches(arrivals, np.zeros(24), batches) for batches in ([(arrivals, vectors)], shuffled))
    assert all(np.array_equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("count", [100, 9000])
def test_batches_that_lack_a_row_are_refused(count):
    arrivals = np.arange(count, dtype=np.uint32)
    with pytest.raises(ValueError, match="each of the segment's rows"):
        build_sketches(arrivals, np.zeros(4), [(arrivals[1:], normal(count - 1, 4))])


def test_the_arrays_take_under_half_the_room_of_the_floats():
    vectors = normal(2000, 384)
    assert len(sketched(vectors).buffer) < 0.45 * vectors.nbytes


@pytest.mark.parametrize(("count", "width"), [(1, 3), (500, 384), (9000, 16)])
def test_a_reconstructed_vector_is_within_its_error_bound(count, width):
    vectors = normal(count, width) * 7
    sketches, lengths = sketched(vectors), np.linalg.norm(vectors.astype(np.float64), axis=1)
    positions = sketches["positions"]
    units, errors = sketches.units(positions), sketches.factors[2, positions]
    assert np.allclose(sketches["lengths"][positions], lengths)
    assert (np.linalg.norm(units - rotate(vectors / lengths[:, None]), axis=1) <= errors).all()
    assert errors.max() < 1e-3


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1, 1e30), (1, 1e-30), (100, 1)])
def test_centred_distances_are_those_of_reranking(offset, scale):
    vectors = (normal(301, 96) + offset) * np.float32(scale)
    mean = vectors.mean(axis=0, dtype=np.float64)
    vectors[0] = 0
    query, vectors = vectors[-1], vectors[:-1]
    sketches = sketched(vectors, mean)
    distances, error = sketches.centred_distances(sketches["positions"], query), sketches["centred_error"][0]
    assert np.abs(distances - rerank.by_cosine(query, vectors, mean)).max() <= error < 1e-3
    vectors[1] = mean
    assert sketched(vectors, mean)["centred_error"][0] > 1e-3


def test_rows_are_found_by_arrival_and_by_fingerprint():
    vectors = normal(9000, 8)
    vectors[[70, 8000]] = vectors[3]
    sketches = sketched(vectors)
    indices, positions = sketches.find(np.array([8, 6, 5, 10**6, 0]))
    assert (indices.tolist(), sketches["arrivals"][positions].tolist()) == ([0, 2], [8, 5])
    assert sketches["arrivals"][sketches.copies(rerank.fingerprints(vectors[3:4])[0])].tolist() == [14, 215, 24005]
    assert not len(sketches.copies(rerank.fingerprints(vectors[3:4] + 1)[0]))
