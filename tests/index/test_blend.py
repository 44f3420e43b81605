"""The class model against its formula, and the blend's kernel against its twin."""

import numpy as np
import pytest
from samples import blobs

from hashdb.index import native
from hashdb.index.cosine.blend import nearest_by_blend
from hashdb.index.cosine.class_model import TUNING, ClassModel, chances
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.schema import Calibration

VECTORS, NAMES = blobs(320)
CLASSES, QUERIES = np.unique(NAMES, return_inverse=True)[1], VECTORS[300:]
ONE = [[number] for number in CLASSES[:300]]
ROWS = {
    "one label": ONE,
    "some without": [row * (place % 3 == 0) for place, row in enumerate(ONE)],
    "several": [[*row, 8 + place % 3] * (place % 4 > 0) for place, row in enumerate(ONE)],
}


def labels_of(rows):
    return Labels(np.cumsum([0, *map(len, rows)]), np.array([c for row in rows for c in row], np.intp))


def segment_of(vectors, rows, first=0):
    arrivals, centre = np.arange(first, first + len(rows), dtype=np.uint32), np.zeros(vectors.shape[1])
    sketches = Sketches.in_memory(build_sketches(arrivals, centre, [(arrivals, vectors.astype(np.float32))]))
    return CosineSegment(sketches, None, LabelSets.in_memory(build_label_sets(sketches, labels_of(rows))))


def model_of(kind):
    rows = ROWS[kind]
    segments = [segment_of(VECTORS[:200], rows[:200]), segment_of(VECTORS[200:300], rows[200:], 200)]
    return ClassModel(segments, Calibration.usual(kind == "several", 11 if kind == "several" else 8))


def test_rows_with_the_same_labels_share_a_set():
    sets = segment_of(np.eye(6)[:4], [[0, 2], [1], [2, 0], [2]]).sets
    assert len(sets) == 3
    assert sets.table.summed(np.array([1.0, 10, 100]))[sets["row_sets"]].tolist() == [101, 10, 101, 100]


def test_scores_are_a_kernel_ridge_regression_on_the_nearest_labelled_items():
    units = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    squares = np.square(units[:, None] - units).sum(axis=2)
    for row, regression in enumerate(model_of("some without").regressions(QUERIES), 300):
        near = 3 * np.argsort(squares[row, :300:3])[: TUNING.neighbours]
        kernel = np.exp(-squares / (TUNING.reach * squares[row, near].mean()))
        weights = np.linalg.solve(kernel[near][:, near] + TUNING.ridge * np.eye(len(near)), np.eye(8)[CLASSES[near]])
        assert regression.scores == pytest.approx(kernel[row, near] @ weights, abs=0.01)


def test_the_chances_of_one_label_add_up_with_those_of_the_classes_that_are_not_near():
    *near, other = chances(np.array([0.8, 0.1, -0.2]), Calibration.usual(False, 10))
    assert sum(near) + 7 * other == pytest.approx(1) and near[0] > near[1] > near[2] == other


@pytest.mark.parametrize("kind", ROWS)
def test_every_kernel_gives_the_twins_hits(kind, monkeypatch):
    model, found = model_of(kind), {}
    for path in {*native.PATHS, "numpy"}:
        monkeypatch.setenv("HASHDB_KERNEL", path)
        queries = (CosineQuery(vector, 10) for vector in (*QUERIES, *VECTORS[:3], 0 * QUERIES[0]))
        found[path] = np.array([nearest_by_blend(model, model.segments, query, 0.05) for query in queries])
    for hits in found.values():
        assert hits[:, 1] == pytest.approx(found["numpy"][:, 1], abs=2e-4)
        assert np.mean(hits[:, 0] == found["numpy"][:, 0]) > 0.98
    assert found["numpy"][-4:-1, :, 0] == pytest.approx(np.array([[0, 0], [1, 0], [2, 0]]), abs=1e-5)


def test_an_item_pays_for_how_much_less_likely_its_class_is_than_the_likeliest():
    model, query = model_of("one label"), CosineQuery(QUERIES[0], 300)
    [regression] = model.regressions(QUERIES[:1])
    own = chances(regression.scores, model.calibration)
    arrivals, distances = nearest(model.segments, query)
    expected = distances[arrivals.argsort()] + 0.1 * np.log(own.max() / own[CLASSES[:300]])
    arrivals, distances = nearest_by_blend(model, model.segments, query, 0.1)
    assert distances[arrivals.argsort()] == pytest.approx(expected, abs=1e-3)
