from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from hashdb.evaluation.scorer import Ties, figures


def test_a_ranking_worked_out_on_paper():
    relevant = np.array([True, False, True, False, False, True])
    assert figures(np.arange(6.0), relevant) == pytest.approx(((1 + 2 / 3 + 3 / 6) / 3, 3 / 6, 1))


def test_a_tie_worked_out_on_paper():
    """The second relevant item is in place 2, 3 or 4 with equal chance."""
    ties = Ties.of(np.array([5.0, 0, 5, 5]), np.array([False, True, False, True]))
    assert ties.average_precision() == pytest.approx((1 + (2 / 2 + 2 / 3 + 2 / 4) / 3) / 2)
    assert ties.precision(2) == pytest.approx((1 + 1 / 3) / 2)


@pytest.mark.parametrize(("items", "top"), [(100, 1), (101, 2), (2500, 25)])
def test_without_ties_the_figures_are_scikit_learns_and_a_plain_count(items, top):
    random = np.random.default_rng(items)
    relevant = random.random(items) < 0.3
    distances = random.normal(size=items) - relevant
    ranked = relevant[np.argsort(distances)]
    expected = average_precision_score(relevant, -distances), ranked[:10].mean(), ranked[:top].mean()
    assert figures(distances, relevant) == pytest.approx(expected)


@given(
    st.lists(st.tuples(st.sampled_from([-1, 0, 2, np.inf]), st.booleans()), min_size=1, max_size=5).filter(
        lambda items: any(hit for _, hit in items)
    )
)
def test_ties_give_the_mean_over_every_order_of_arrival(items):
    ranked = np.array([[hit for _, hit in sorted(order, key=lambda item: item[0])] for order in permutations(items)])
    precisions = ranked.cumsum(axis=1) / np.arange(1, len(items) + 1)
    ties = Ties.of(*map(np.array, zip(*items, strict=True)))
    assert ties.average_precision() == pytest.approx(precisions[ranked].mean())
    assert [ties.precision(k + 1) for k in range(len(items))] == pytest.approx(precisions.mean(axis=0))


def test_a_ranking_that_is_one_tie_scores_chance_though_the_relevant_items_came_first():
    relevant = np.arange(1_000_000) < 250_000
    assert figures(np.zeros(len(relevant), np.float32), relevant) == pytest.approx((0.25,) * 3, abs=1e-4)
