"""The drift score, and when `train="auto"` trains."""

from dataclasses import replace

import numpy as np
import pytest
from feeding import Feed, World, hot

from hashdb.hashing.drift import SAMPLE_ROWS, ReferenceSet
from hashdb.hashing.likelihood import Anchors
from hashdb.settings import METHODS

FOUR = range(4)
CHEAP = {"bits": 32}


def trains(feed: Feed, items) -> bool:
    return bool(feed.ingest(items, "auto").version)


def shuffle_classes(world: World) -> None:
    world.centres["image"][:4] = np.roll(world.centres["image"][:4], 1, axis=0)


def test_a_score_is_average_precision_against_stored_codes():
    codes = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]], bool)
    references = ReferenceSet.of(
        np.arange(4, dtype=np.uint64), Anchors(2.0 * codes - 1, hot([(0,), (1,), (0,), (1,)], 4))
    )
    scores = references.scores(np.zeros((4, 3), bool), hot([(0,), (1,), (2,), (3,)], 4), known=3)
    np.testing.assert_allclose(scores, [(1 + 2 / 3) / 2, (1 / 2 + 2 / 4) / 2, np.nan, 0])


@pytest.mark.parametrize("method", METHODS)
def test_the_score_is_taken_before_training_and_falls_when_classes_move(method):
    world, feed = World(), Feed({"method": method})
    assert feed.ingest(world.draw(FOUR)).score is None
    assert feed.ingest(world.draw(FOUR)).score > 0.9
    assert feed.ingest(world.draw(FOUR).unlabelled()).score is None
    shuffle_classes(world)
    assert feed.ingest(world.draw(FOUR, 50)).score < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_auto_trains_for_new_classes_and_for_a_drop_only(method):
    world, feed = World(noise=0.5), Feed({"method": method})
    assert [trains(feed, world.draw(FOUR)) for _ in range(3)] == [True, False, False]
    assert not trains(feed, world.draw(FOUR).unlabelled())
    shuffle_classes(world)
    assert trains(feed, world.draw(FOUR))
    assert trains(feed, world.draw(range(5)))


def test_auto_trains_for_a_new_modality():
    world, feed = World({"image": 16, "text": 16}, noise=0.5), Feed(CHEAP)
    feed.ingest(world.draw(FOUR).only("image"))
    assert "text" in feed.ingest(world.draw(FOUR), "auto").version


def test_auto_trains_on_classes_that_arrived_untrained():
    world, feed = World(noise=0.5), Feed(CHEAP)
    feed.ingest(world.draw(FOUR, 100))
    feed.ingest(world.draw(range(8)), "never")
    assert trains(feed, world.draw(range(8)))


def test_auto_recovers_from_a_sudden_change_and_then_rests():
    world, feed = World(), Feed(CHEAP)
    feed.ingest(world.draw(FOUR, 200))
    shuffle_classes(world)
    outcomes = [feed.ingest(world.draw(FOUR, 100), "auto") for _ in range(6)]
    assert outcomes[0].version and not outcomes[-1].version and not outcomes[-2].version
    assert outcomes[-1].score > 0.9


def test_auto_rests_on_hard_but_steady_data():
    world, feed = World(noise=4.0), Feed(CHEAP)
    assert sum([trains(feed, world.draw(FOUR, 250)) for _ in range(12)][6:]) <= 1


def test_auto_keeps_training_under_steady_drift_though_the_score_is_level():
    world, feed, trained = World(noise=3.0), Feed(CHEAP), []
    for _ in range(12):
        centres = world.centres["image"]
        world.centres["image"] = 0.9 * centres + 0.44 * world.random.standard_normal(centres.shape)
        trained.append(trains(feed, world.draw(FOUR, 250)))
    assert sum(trained[6:]) >= 5


def test_rounds_too_small_to_show_a_drop_add_up():
    world, feed = World(noise=0.5), Feed(CHEAP)
    feed.ingest(world.draw(FOUR, 100))
    trained = []
    for _ in range(8):
        items = world.draw(FOUR, 2)
        trained.append(trains(feed, replace(items, labels=[(1,), (0,), *items.labels[2:]])))
    assert not trained[0] and any(trained)


def test_the_reference_set_is_bounded_and_seats_a_rare_class():
    world, feed = World(), Feed(CHEAP)
    feed.ingest(world.draw(FOUR, 300))
    feed.ingest(world.draw([4], 3), "never")
    seats = np.bincount(feed.state["drift.references.indices"])
    assert seats.sum() == SAMPLE_ROWS and seats[4] == 3
