import numpy as np
import pytest

from hashdb.index.cosine import near_pairs
from hashdb.index.cosine.rotation import rotate, unrotate


@pytest.mark.parametrize("block_cost", [0, 1e9], ids=["every pair", "tables"])
@pytest.mark.parametrize("offset", [0, 1.5])
def test_nearly_every_pair_within_the_radius_comes_once_and_no_other(monkeypatch, block_cost, offset):
    monkeypatch.setattr(near_pairs, "BLOCK_COST", block_cost)
    monkeypatch.setattr(near_pairs, "BATCH_PAIRS", 500)
    random = np.random.default_rng(0)
    points = np.tile(random.normal(size=(1500, 64)) + offset, (2, 1))
    points[1500:] += 0.24 * np.hypot(1, offset) * random.normal(size=(1500, 64))
    points[:40] = points[0]
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    distances = 1 - points.astype(float) @ points.T
    truth = set(zip(*np.nonzero(np.triu(distances <= 0.03, 1)), strict=True))

    first, second, found = map(np.concatenate, zip(*near_pairs.near_pairs(3000, points.__getitem__, 0.03), strict=True))
    pairs = set(zip(first, second, strict=True))
    assert len(pairs) == len(first) and (first < second).all()
    assert found == pytest.approx(distances[first, second], abs=1e-5) and found.max() <= 0.03
    assert len(truth) > 1400 and len(truth - pairs) <= (5 if block_cost else 0)


@pytest.mark.parametrize("width", [3, 64, 200])
def test_a_rotation_can_be_undone(width):
    vectors = np.random.default_rng(0).normal(size=(4, width))
    assert unrotate(rotate(vectors), width) == pytest.approx(vectors, abs=1e-5)
