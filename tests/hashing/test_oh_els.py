import math

import numpy as np
import pytest
from feeding import Feed, World, hot

from hashdb.errors import InputError
from hashdb.hashing import likelihood, linear, oh_els
from hashdb.hashing.likelihood import (
    Anchors,
    LabelSetCoder,
    Likelihood,
    agreement,
    b_step,
    classifier_error,
    default_lambda,
    pair_gradient,
    similarity,
)
from hashdb.hashing.linear import batch_sums, hash_projection
from hashdb.hashing.methods import resolve_settings
from hashdb.hashing.oh_els import start_codes, w_step
from hashdb.hashing.rows import covering, distinct

OH_ELS = {"method": "oh-els", "hidden": 0}
BOTH = {"image": 32, "text": 20}
FOUR = range(4)

BITS, CLASSES = 6, 4
LIKELIHOOD = Likelihood(slope=4 / BITS, offset=-0.4)
random = np.random.default_rng(0)
SETS = [(0,), (1,), (2,), (3,), (0, 1), (1, 3), (2,), (0, 2, 3), (3,), (1,)]
ANCHOR_SETS = SETS[::-1] * 3
LABELS, CODES = hot(SETS, CLASSES), random.choice([-1.0, 1.0], (len(SETS), BITS))
ANCHORS = Anchors(random.choice([-1.0, 1.0], (len(ANCHOR_SETS), BITS)), hot(ANCHOR_SETS, CLASSES))
CLASSIFIER = 0.6 * random.standard_normal((CLASSES, BITS))


def pairs(codes):
    """(row, anchor, S, Theta) for every pair."""
    for i, labels in enumerate(SETS):
        for j, others in enumerate(ANCHOR_SETS):
            inner = sum(codes[i, bit] * ANCHORS.codes[j, bit] for bit in range(BITS))
            yield i, j, float(bool(set(labels) & set(others))), LIKELIHOOD.slope * inner + LIKELIHOOD.offset


def log_likelihood(codes):
    """Eq. 3."""
    return sum(s * theta - math.log(1 + math.exp(theta)) for _, _, s, theta in pairs(codes))


def classifier_loss(classifier, codes):
    """Eq. 4, a term for each row."""
    return ((codes @ classifier.T - LABELS.toarray()) ** 2).sum(1)


def finite_differences(objective, at):
    steps = 1e-5 * np.eye(at.size).reshape(-1, *at.shape)
    return np.array([objective(at + step) - objective(at - step) for step in steps]).reshape(at.shape) / 2e-5


def literal_step(with_classifier):
    codes = CODES.copy()
    for bit in range(BITS):
        gradient = np.zeros(len(codes))
        for i, j, s, theta in pairs(codes):
            gradient[i] += LIKELIHOOD.slope * (s - 1 / (1 + math.exp(-theta))) * ANCHORS.codes[j, bit]
        hessian = -(LIKELIHOOD.slope**2) * len(ANCHOR_SETS) / 4
        if with_classifier:
            gradient -= 2 * (CLASSIFIER.T @ CLASSIFIER @ codes.T - CLASSIFIER.T @ LABELS.toarray().T)[bit]
            hessian -= 2
        codes[:, bit] = np.sign(gradient - hessian * codes[:, bit])
    return codes


@pytest.fixture
def full_bound(monkeypatch):
    monkeypatch.setattr(likelihood, "CURVATURE_SHARE", 1.0)


def test_eq_2_rows_are_similar_when_they_share_a_label():
    assert similarity(LABELS, ANCHORS.labels).ravel().tolist() == [bool(s) for _, _, s, _ in pairs(CODES)]


def test_eq_7_and_12_are_the_gradients_of_the_objective():
    wanted = similarity(LABELS, ANCHORS.labels) @ ANCHORS.codes
    predicted = LIKELIHOOD.table(BITS)[agreement(CODES, ANCHORS.codes)]
    eq_12 = pair_gradient(wanted, predicted, ANCHORS.codes, LIKELIHOOD.slope)
    eq_7 = eq_12 - 2 * classifier_error(CODES, CLASSIFIER.T @ CLASSIFIER, LABELS @ CLASSIFIER)
    assert eq_12 == pytest.approx(finite_differences(log_likelihood, CODES), abs=1e-6)
    whole = finite_differences(lambda codes: log_likelihood(codes) - classifier_loss(CLASSIFIER, codes).sum(), CODES)
    assert eq_7 == pytest.approx(whole, abs=1e-6)


def test_eq_8_to_10_equal_the_literal_v_step(full_bound):
    expected = literal_step(with_classifier=True)
    assert (expected != CODES).any() and (expected != literal_step(with_classifier=False)).any()
    assert np.array_equal(b_step(CODES, LABELS, ANCHORS, LIKELIHOOD, CLASSIFIER), expected)


def test_eq_11_to_13_equal_the_literal_b_step_and_raise_the_likelihood(full_bound):
    stepped = b_step(CODES, LABELS, ANCHORS, LIKELIHOOD)
    assert np.array_equal(stepped, literal_step(with_classifier=False))
    assert log_likelihood(stepped) > log_likelihood(CODES)


def test_eq_15_and_16_minimise_eq_14(monkeypatch):
    monkeypatch.setattr(oh_els, "CLASSIFIER_RIDGE", 0.0)
    rows, previous, alpha = np.arange(1.0, len(SETS) + 1), CLASSIFIER[:2], 3.0

    def eq_14(classifier):
        return rows @ classifier_loss(classifier, CODES) + alpha * ((classifier[:2] - previous) ** 2).sum()

    assert finite_differences(eq_14, w_step(CODES, LABELS, rows, previous, alpha)) == pytest.approx(0, abs=1e-4)


def test_eq_18_is_least_squares_with_a_bias(monkeypatch):
    monkeypatch.setattr(linear, "FUNCTION_RIDGE", 0.0)
    monkeypatch.setattr(linear, "ROUNDING", 0.0)
    x = np.random.default_rng(1).standard_normal((len(CODES), 3)) + 2
    expected = np.linalg.lstsq(np.c_[x, np.ones(len(x))], CODES)[0]
    projection = hash_projection(batch_sums(x, CODES))
    assert np.c_[projection.weights, projection.bias] == pytest.approx(expected.T, abs=1e-4)


def test_eq_18_running_sums_give_the_function_that_all_rows_at_once_would():
    world, feed = World(), Feed(OH_ELS)
    rounds = [world.draw(classes) for classes in (range(2), FOUR, [3, 4])]
    function = [feed.ingest(items) for items in rounds][-1].version["image"]
    x = function.feature_map(np.concatenate([items.vectors["image"] for items in rounds]).astype(np.float32))
    expected = hash_projection(batch_sums(x, 2.0 * np.concatenate(feed.codes) - 1))
    assert function.projection(x) == pytest.approx(expected(x), abs=1e-4)


def test_features_far_from_the_first_rounds_centre_can_still_be_solved_for():
    feed = Feed({"method": "oh-els"})
    feed.ingest(World().draw([0], each=1).unlabelled())
    function = feed.ingest(World(shift=1e4).draw(FOUR, each=200)).version["image"]
    assert np.isfinite(function.projection.weights).all()


def test_a_label_set_gets_the_same_code_whether_or_not_it_was_worked_out_before():
    def start(labels):
        return start_codes(CLASSIFIER, np.zeros(BITS), labels)

    expected = b_step(b_step(start(LABELS), LABELS, ANCHORS, LIKELIHOOD), LABELS, ANCHORS, LIKELIHOOD)
    for common in (LABELS, LABELS[[4]]):
        assert np.array_equal(LabelSetCoder(start, ANCHORS, LIKELIHOOD, common)(LABELS), expected)


def test_distinct_label_sets_give_back_every_row():
    labels, numbers = distinct(LABELS)
    assert labels.shape[0] == len(set(SETS))
    assert np.array_equal(labels[numbers].toarray(), LABELS.toarray())


def test_a_covering_sample_adds_the_lowest_key_of_each_class_it_would_miss():
    keys = np.array([50, 10, 40, 20, 30, 60], np.uint64)
    assert covering(keys, hot([(1,), (0,), (1,), (0,), (0,), (2,)], 3), 2).tolist() == [1, 3, 2, 5]


@pytest.mark.parametrize(("bits", "expected"), [(8, 4), (16, 4), (32, 8), (64, 10), (512, 10)])
def test_lambda_defaults_to_the_papers(bits, expected):
    assert default_lambda(bits) == expected


def test_lam_replaces_the_papers_lambda():
    items = World().draw([(0, 1), (1, 2), (2, 3, 4), 0, 3, (4, 5)])
    default, papers, other = (Feed(OH_ELS | {"lam": lam}).ingest(items).state["classifier"] for lam in (0, 10, 3))
    assert np.array_equal(default, papers) and not np.array_equal(default, other)


def test_the_state_stops_growing(monkeypatch):
    monkeypatch.setattr(oh_els, "POOL", 250)
    world, feed, sizes = World(), Feed(OH_ELS), []
    for _ in range(8):
        feed.ingest(world.draw(FOUR, each=70))
        sizes.append(sum(array.nbytes for name, array in feed.state.items() if not name.startswith("drift.")))
    assert len(set(sizes)) == 1


def test_rows_and_classes_outside_the_sample_get_their_codes(monkeypatch):
    monkeypatch.setattr(oh_els, "SAMPLE", 20)
    world, feed = World(), Feed(OH_ELS, batch=500)
    feed.ingest(world.draw([0, 1, 2] * 60 + [3], each=10))
    codes, classes = feed.codes[0], np.array(feed.truth)
    assert np.array_equal((codes[:, None] == codes[:181]).all(2), classes == classes[:181].T)
    assert np.unique(feed.state["pool.indices"]).tolist() == [0, 1, 2, 3]


def test_many_single_label_classes_do_not_collapse_over_many_rounds():
    world, feed = World(classes=40), Feed(OH_ELS)
    for _ in range(12):
        feed.ingest(world.draw(range(40), each=5))
    first, last = feed.codes[0][:40], feed.codes[-1][:40]
    apart = (first[:, None] != last).sum(2)
    assert apart.diagonal().max() < 8
    assert apart[~np.eye(40, dtype=bool)].min() > 12


def test_replay_draws_new_codes_towards_the_past_items_they_share_a_label_with():
    def gap(replay):
        world, feed = World(), Feed(OH_ELS | {"replay": replay})
        feed.ingest(world.draw(range(6)))
        feed.ingest(world.draw([(0, 6, 7, 8, 9), (1, 10)]))
        return (feed.codes[1][0] != feed.codes[0][0]).sum()

    assert gap(replay=True) < gap(replay=False)


def test_the_regulariser_keeps_the_classifier_of_a_class_that_stops_arriving():
    def kept(regularise):
        world, feed = World(), Feed(OH_ELS | {"regularise": regularise})
        before = feed.ingest(world.draw(FOUR)).state["classifier"][3]
        return feed.ingest(world.draw(range(3))).state["classifier"][3] @ before / (before @ before)

    assert kept(regularise=True) > 0.8
    assert kept(regularise=False) == 0


def test_either_modality_finds_items_that_have_only_the_other():
    world, feed = World(BOTH), Feed(OH_ELS)
    feed.ingest(world.draw(FOUR).lacking("image", slice(60)).lacking("text", slice(60, None)))
    feed.ingest(world.draw(FOUR).lacking("image", slice(60)).lacking("text", slice(60, None)).unlabelled())
    queries = world.draw(FOUR, each=10)
    assert min(feed.precision(queries, "image"), feed.precision(queries, "text")) > 0.9


@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("train", ["always", "never"])
def test_a_modality_that_appears_later_finds_the_earlier_items(train, labelled):
    world, feed = World(BOTH), Feed(OH_ELS)
    feed.ingest(world.draw(FOUR).only("image"))
    items = world.draw(FOUR)
    version = feed.ingest(items if labelled else items.unlabelled(), train).version
    assert sorted(version) == (["image", "text"] if labelled and train == "always" else ["text"])
    assert feed.precision(world.draw(FOUR, each=10), "text") > 0.9


def test_modalities_agree_without_any_label():
    world, feed = World(BOTH, noise=0.5), Feed(OH_ELS)
    assert "random projections" in feed.ingest(world.draw(FOUR).unlabelled()).notes[0]
    feed.ingest(world.draw(FOUR).only("image").unlabelled())
    assert feed.precision(world.draw(FOUR, each=10), "text") > 0.9


def test_a_store_with_one_class_says_that_its_codes_are_all_the_same():
    feed = Feed(OH_ELS)
    assert "same code" in feed.ingest(World().draw([0]).unlabelled(20)).notes[0]
    assert len(np.unique(feed.codes[0], axis=0)) == 1


def test_train_never_leaves_the_state_alone():
    world, feed = World(), Feed(OH_ELS)
    before = feed.ingest(world.draw(FOUR)).state
    after = feed.ingest(world.draw(range(6)), "never").state
    assert all(np.array_equal(before[name], after[name]) for name in before if not name.startswith("drift."))


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", 0), ("lam", -1), ("iterations", 0), ("new_anchors", 0), ("old_anchors", 10**6), ("hidden", 10**6)],
)
def test_a_setting_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        resolve_settings(OH_ELS | {name: value})
