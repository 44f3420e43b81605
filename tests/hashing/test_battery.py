"""What every learner must do. Four equal classes put chance at a precision of 0.25."""

from copy import deepcopy

import numpy as np
import pytest
from feeding import Feed, World

from hashdb.limits import MAX_BITS, MIN_BITS
from hashdb.settings import METHODS

FOUR = range(4)


@pytest.fixture(scope="module", params=METHODS)
def options(request):
    """oh-els gets few hidden units, since a round's time grows as their square."""
    return {"method": request.param} | ({"hidden": 128} if request.param == "oh-els" else {})


@pytest.fixture(scope="module")
def first_round(options):
    world, feed = World(), Feed(options)
    feed.ingest(world.draw(FOUR))
    return world, feed


@pytest.fixture
def trained(first_round):
    """A world, and a feed that has had one round of its first four classes."""
    return deepcopy(first_round)


def mixed_stream(feed: Feed) -> np.ndarray:
    """Three rounds with a new class, rows with two labels and rows with none. Gives every code."""
    world = World()
    feed.ingest(world.draw(FOUR).unlabelled(100))
    feed.ingest(world.draw([0, 1, (1, 2), 4]))
    feed.ingest(world.draw([2, 3, (0, 4), 5]).unlabelled(90))
    return np.concatenate(feed.codes)


@pytest.fixture(scope="module")
def plain_codes(options):
    return mixed_stream(Feed(options))


def test_the_same_seed_gives_the_same_codes(options, plain_codes):
    assert np.array_equal(mixed_stream(Feed(options)), plain_codes)


def test_another_seed_gives_other_codes(options, plain_codes):
    assert not np.array_equal(mixed_stream(Feed(options | {"seed": 1})), plain_codes)


def test_saving_and_restoring_between_rounds_changes_nothing(options, plain_codes):
    assert np.array_equal(mixed_stream(Feed(options, reload=True)), plain_codes)


def test_batching_and_row_order_change_nothing_but_rounding(options, plain_codes):
    assert np.mean(mixed_stream(Feed(options, batch=17)) != plain_codes) < 0.001


def test_batches_of_one_row_work_even_when_it_has_no_label(options):
    items = World().draw(FOUR, each=3).unlabelled(9)
    whole, split = Feed(options), Feed(options, batch=1)
    whole.ingest(items)
    split.ingest(items)
    assert np.mean(whole.codes[0] != split.codes[0]) < 0.02


@pytest.mark.parametrize("bits", [MIN_BITS, 37, MAX_BITS])
def test_any_code_length_works(options, bits):
    world, feed = World(), Feed(options | {"bits": bits})
    for _ in range(2):
        feed.ingest(world.draw(FOUR))
    assert feed.codes[1].shape == (120, bits)
    assert feed.precision(world.draw(FOUR, each=10)) > 0.8


def test_new_classes_are_found_and_the_old_ones_still_are(trained):
    world, feed = trained
    for _ in range(2):
        feed.ingest(world.draw(range(7)))
    assert feed.precision(world.draw([4, 5, 6], each=10)) > 0.9
    assert feed.precision(world.draw(FOUR, each=10)) > 0.9


def test_a_class_that_stops_arriving_is_still_found(trained):
    world, feed = trained
    for classes in (FOUR, range(3), range(3)):
        feed.ingest(world.draw(classes))
    assert feed.precision(world.draw([3], each=20)) > 0.85


def test_rows_with_several_labels_are_found_by_each(options):
    world, feed = World(), Feed(options)
    for _ in range(2):
        feed.ingest(world.draw([0, 1, 2, 3, 4, 5, (0, 1), (2, 3), (4, 5)], each=20))
    assert feed.precision(world.draw(range(6), each=10)) > 0.8


@pytest.mark.parametrize("each", [30, 1], ids=["one class", "one row"])
def test_a_first_round_of_one_class_does_not_stop_later_learning(options, each):
    world, feed = World(), Feed(options)
    assert list(feed.ingest(world.draw([0], each)).version) == ["image"]
    for _ in range(3):
        feed.ingest(world.draw(FOUR))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.8


@pytest.mark.parametrize(("classes", "each"), [([0], 30), ([0], 1), ([1, 2], 1)], ids=["one class", "one row", "two"])
def test_thin_rounds_do_not_undo_what_was_learned(trained, classes, each):
    world, feed = trained
    for _ in range(4):
        feed.ingest(world.draw(classes, each))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.9


def test_fewer_rows_than_dimensions(options):
    world, feed = World({"image": 200}), Feed(options)
    for _ in range(2):
        feed.ingest(world.draw(FOUR, each=5))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.9


@pytest.mark.parametrize("value", [0.0, 3.3])
def test_constant_features_give_finite_functions_and_do_not_stop_later_learning(options, value):
    feed, constant = Feed({"method": options["method"]}), World(scale=0.0, shift=value)
    for _ in range(2):
        feed.ingest(constant.draw(FOUR, each=2))
        projection = feed.functions["image"].projection
        assert np.isfinite(projection.weights).all() and np.isfinite(projection.bias).all()
    world = World(shift=value)
    for _ in range(3):
        feed.ingest(world.draw(FOUR))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.6


@pytest.mark.parametrize("change", [{"scale": 1e6}, {"scale": 1e-6}, {"shift": 1e3}], ids=str)
def test_the_scale_and_origin_of_the_features_do_not_matter(options, change):
    world, feed = World(**change), Feed(options)
    for _ in range(2):
        feed.ingest(world.draw(FOUR))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.95


def test_unlabelled_rows_land_among_their_class(options):
    world, feed = World(), Feed(options)
    feed.ingest(world.draw(FOUR).unlabelled(60))
    feed.ingest(world.draw(FOUR).unlabelled())
    assert feed.precision(world.draw(FOUR, each=10)) > 0.9


def test_a_store_with_no_labels_finds_look_alikes(options):
    world, feed = World(), Feed(options)
    feed.ingest(world.draw(FOUR).unlabelled())
    assert feed.precision(world.draw(FOUR, each=10)) > 0.7


def test_items_stored_before_any_label_are_still_found_once_labels_come(options):
    world, feed = World(), Feed(options)
    feed.ingest(world.draw(FOUR, each=60).unlabelled())
    feed.ingest(world.draw(FOUR))
    assert feed.precision(world.draw(FOUR, each=10)) > 0.85


def test_train_never_writes_a_version_only_in_the_first_round(options):
    world, feed = World(), Feed(options)
    assert list(feed.ingest(world.draw(FOUR), "never").version) == ["image"]
    assert feed.ingest(world.draw(FOUR), "never").version == {}
    assert feed.precision(world.draw(FOUR, each=10)) > 0.9


def test_a_class_first_seen_without_training_is_learned_later(trained):
    world, feed = trained
    feed.ingest(world.draw([4], each=2), "never")
    for _ in range(2):
        feed.ingest(world.draw(range(6)))
    assert feed.precision(world.draw([4], each=20)) > 0.85


def test_versions_share_their_feature_map(trained):
    world, feed = trained
    first, second = feed.functions["image"], feed.ingest(world.draw(FOUR)).version["image"]
    assert first.feature_map is second.feature_map
