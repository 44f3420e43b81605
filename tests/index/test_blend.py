"""The blend's pieces: the classes of rows, the chances of a query's classes, and the penalties that follow."""

import numpy as np
import pytest
from hashdb.index.cosine.class_codes import TUNING, ClassCodes, ClassSums

from hashdb.bits import pack
from hashdb.index.cosine import blend
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches

WORDS = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]], bool)


def labels_of(rows):
    return Labels(np.cumsum([0, *map(len, rows)]), np.array([c for row in rows for c in row], np.intp))


def as_lists(labels):
    return [part.tolist() for part in np.split(labels.classes, labels.starts[1:-1])]


def segment_of(vectors, rows):
    arrivals = np.arange(len(rows), dtype=np.uint32)
    sketches = Sketches.in_memory(build_sketches(arrivals, np.zeros(6), [(arrivals, vectors.astype(np.float32))]))
    return CosineSegment(sketches, None, LabelSets.in_memory(build_label_sets(sketches, labels_of(rows))))


def test_rows_with_the_same_labels_share_a_set():
    sets = segment_of(np.eye(6)[:4], [[0, 2], [1], [2, 0], [2]]).sets
    assert len(sets) == 3
    assert sets.table.summed(np.array([1.0, 10, 100]))[sets["row_sets"]].tolist() == [101, 10, 101, 100]


def test_sums_do_not_depend_on_how_rows_are_split():
    codes, rows = pack(WORDS[[0, 0, 1, 2]]), [[0], [], [0, 1], [2]]
    first, rest = (
        ClassCodes.of(codes[:2], labels_of(rows[:2]), 1, 6),
        ClassCodes.of(codes[2:], labels_of(rows[2:]), 3, 6),
    )
    both = first.plus(rest)
    assert (both.rows, both.counts.tolist()) == (3, [2, 1, 1])
    assert both.ones.tolist() == [[1, 1, 2, 2, 1, 1], [0, 0, 1, 1, 1, 1], [0] * 6]


def test_a_row_that_goes_is_taken_out_of_the_sums():
    codes, labels = pack(WORDS), labels_of([[0], [0, 2], [2]])
    left = ClassSums.of_changes([(codes, labels, 1), (codes[1:], labels.take(np.array([1, 2])), -1)], 3, 6).codes
    assert (left.rows, left.counts.tolist()) == (1, [1, 0, 0])
    assert left.ones.tolist() == [[1, 1, 1, 1, 0, 0], [0] * 6, [0] * 6]


def test_an_unlabelled_row_takes_the_class_whose_code_is_nearest():
    classes = ClassCodes.of(pack(WORDS), labels_of([[1], [2], [3]]), 4, 6)
    codes = pack(WORDS[[2, 1, 0, 0, 1]] ^ np.eye(6, dtype=bool)[2])
    assert as_lists(classes.completed(codes, labels_of([[], [], [3, 2], [], [1]]))) == [[3], [2], [3, 2], [1], [1]]


def test_without_class_scores_a_query_favours_the_class_whose_code_it_resembles():
    classes = ClassCodes.of(pack(WORDS), labels_of([[0], [1], [2]]), 4, 6)
    logits = np.array([blend.class_logits(word - 0.5, False, classes) for word in WORDS])
    assert logits.argmax(axis=1).tolist() == [0, 1, 2]
    assert (logits[:, 3] == -np.inf).all()


def test_a_class_that_came_after_the_function_is_not_ruled_out():
    classes = ClassCodes.of(pack(WORDS[[0, 1, 2, 2]]), labels_of([[0], [1], [2], [3]]), 4, 6)
    assert blend.class_logits(np.array([2.0, -1, -50]), True, classes).tolist() == [2, -1, 2, 2]


def test_one_label_a_row_multiplies_the_scores_by_the_neighbours_votes():
    rows = [[0], [1], [0]]
    segment = segment_of(np.eye(6)[:3], rows)
    votes = blend.votes([segment], CosineQuery(np.array([3, 2, 1, 0, 0, 0], np.float32), 1), 2, False)
    misses = blend.log_misses(np.log([1, 3]), votes, False)
    odds = np.array([1 + 1 / 3 + TUNING.prior_votes, 3 * (1 / 2 + TUNING.prior_votes)])
    expected = -0.1 * np.log(odds / odds.sum())
    assert blend.penalties(segment.sets.table, misses, 0.1)[segment.sets["row_sets"]] == pytest.approx(
        expected[[0, 1, 0]]
    )


def test_several_labels_a_row_pay_for_the_chance_of_sharing_none():
    rows = [[0], [0, 1], [1, 2]]
    segment, classes = segment_of(np.eye(6)[:3], rows), ClassCodes.of(pack(WORDS), labels_of(rows), 3, 6)
    misses = blend.log_misses(np.log([1, 1, 3]), np.zeros(3), True)
    assert blend.default_label_weight(classes) == TUNING.several_labels_weight
    assert blend.penalties(segment.sets.table, misses, 1)[segment.sets["row_sets"]] == pytest.approx(
        -np.log([0.5, 0.75, 0.875])
    )
