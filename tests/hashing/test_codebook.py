"""The default learner: its two kinds of bits, and the labels and features that real users have."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from feeding import Feed, Items, World, hot
from sklearn.datasets import load_digits

from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.hashing.codebook import class_bits
from hashdb.hashing.codebook.codewords import within_reach
from hashdb.hashing.linear import itq
from hashdb.hashing.methods import resolve_settings

TEN = range(10)


def digits(start: int, stop: int | None, only: int | None = None) -> Items:
    """Raw pixels, 64 wide."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    picked = (order if only is None else order[labels[order] == only])[start:stop]
    truth = [(int(label),) for label in labels[picked]]
    keys = np.random.default_rng(picked).integers(2**64, size=len(picked), dtype=np.uint64)
    return Items(keys, truth, truth, {"image": pixels[picked]})


def fed(*rounds: Items, **options) -> Feed:
    feed = Feed(options)
    for items in rounds:
        feed.ingest(items)
    return feed


def top(likeness: np.ndarray, k: int = 10) -> np.ndarray:
    shuffled = likeness + 1e-6 * np.random.default_rng(0).random(likeness.shape)
    return np.argsort(-shuffled, axis=1)[:, :k]


def nearest(feed: Feed, queries: Items, k: int = 10, modality: str = "image", soft: bool = False) -> np.ndarray:
    function, vectors = feed.functions[modality], queries.vectors[modality]
    weights = function.confidence(function.feature_map(vectors)) if soft else 2.0 * function.encode(vectors) - 1
    return top(weights @ (2.0 * np.concatenate(feed.codes) - 1).T, k)


def share_right(found: np.ndarray, queries: Items, truth: list) -> float:
    return np.mean(
        [[bool({*truth[item]} & {*wanted}) for item in row] for row, wanted in zip(found, queries.truth, strict=True)]
    )


def at_ten(feed: Feed, queries: Items, **options) -> float:
    return share_right(nearest(feed, queries, **options), queries, feed.truth)


def test_a_class_shares_its_class_bits_and_differs_in_the_detail_bits():
    codes = fed(World().draw(range(4))).codes[0].reshape(30, 4, 128)
    assert (codes[:, :, :64] == codes[0, :, :64]).all()
    assert (codes[0, :, None, :64] != codes[0, None, :, :64]).sum(2).tolist() == (32 * (1 - np.eye(4))).tolist()
    assert len(np.unique(codes[:, 0, 64:], axis=0)) == 30


def test_look_alikes_within_a_class_come_first():
    world = World(noise=0.7)
    items, queries = world.draw(range(12)), world.draw(range(12), 5)
    broad = replace(items, labels=[(fine // 6,) for (fine,) in items.truth])
    assert at_ten(fed(broad), queries) > 0.85
    assert at_ten(fed(broad, detail_bits=0), queries) < 0.3


def test_the_detail_bits_and_the_feature_map_stay_as_the_first_round_left_them():
    world = World()
    first, second = (version["image"] for version in fed(world.draw(range(5), 60), world.draw(TEN, 100)).versions)
    assert second.feature_map is first.feature_map
    assert np.array_equal(second.projection.weights[64:], first.projection.weights[64:])


def test_an_item_that_looks_like_another_class_finds_itself():
    world = World()
    first, items = world.draw(range(4), 300), world.draw(range(4), 100)
    mislabelled = replace(items, labels=[((fine + 1) % 4,) for (fine,) in items.truth[:20]] + items.labels[20:])
    own = len(first.keys) + np.arange(20)[:, None]
    feed = fed(first)
    kept_its_codeword = replace(feed, codes=[*feed.codes], versions=[*feed.versions])
    kept_its_codeword.ingest(mislabelled, "never")
    feed.ingest(mislabelled)
    assert (nearest(kept_its_codeword, items)[:20] == own).any(1).mean() < 0.3
    assert (nearest(feed, items)[:20] == own).any(1).mean() >= 0.9


def test_a_code_moves_toward_its_query_no_further_than_it_must():
    rivals = np.array([[1] * 8, [-1] * 8], np.float32)
    codes = np.zeros((2, 8), bool)
    as_query = np.array([[1, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0]], bool)
    assert within_reach(codes, as_query, rivals, slack=3).tolist() == [[1, 0, 1, 1, 0, 0, 0, 0], [0] * 8]


def test_a_tenth_of_the_rows_labelled_beats_none():
    items, queries = digits(0, 1500), digits(1500, 1797)
    assert fed(items.unlabelled(150)).precision(queries) > fed(items.unlabelled()).precision(queries) + 0.2


def test_no_labels_is_at_least_as_good_as_itq_of_64_bits():
    items, queries = digits(0, 1500), digits(1500, 1797)
    stored, asked = (part.vectors["image"] - items.vectors["image"].mean(0) for part in (items, queries))
    directions = itq(stored, 64, np.random.default_rng(0)).T
    baseline = top(np.sign(asked @ directions) @ np.sign(stored @ directions).T)
    assert at_ten(fed(items.unlabelled()), queries) >= share_right(baseline, queries, items.truth) > 0.85


def test_labels_that_start_in_round_three_also_find_the_earlier_items():
    feed, queries = fed(digits(0, 500).unlabelled(), digits(500, 1000).unlabelled()), digits(1500, 1797)
    before = feed.precision(queries)
    assert "rebuild" in feed.ingest(digits(1000, 1500)).notes[0]
    assert feed.precision(queries) > before + 0.1


def test_a_thousand_classes():
    world = World(noise=0.5, classes=1000)
    feed = fed(world.draw(range(500), 4), world.draw(range(500, 1000), 4))
    queries = world.draw(range(0, 1000, 5), 1)
    assert len(np.unique(feed.state["codewords"], axis=0)) == 1000
    assert share_right(nearest(feed, queries, k=4), queries, feed.truth) > 0.9


def test_classes_with_one_example_are_found():
    world = World(noise=0.7, classes=30)
    feed = fed(world.draw(TEN, 100), world.draw(range(10, 30), 1))
    queries = world.draw(range(10, 30), 5)
    assert share_right(nearest(feed, queries, k=1), queries, feed.truth) > 0.9


def test_a_class_with_nine_rows_in_ten_does_not_drown_the_rest():
    world = World(noise=1.5)
    feed = fed(world.draw([0] * 81 + [*range(1, 10)], 20))
    assert at_ten(feed, world.draw(range(1, 10), 20)) > 0.85


def test_classes_that_stop_arriving_are_still_found_while_the_others_drift():
    world = World(noise=1.5)
    feed = fed(world.draw(TEN, 50))
    for _ in range(6):
        world.centres["image"][5:] += 0.5 * world.random.standard_normal((7, 48))
        feed.ingest(world.draw(range(5, 10), 100))
    assert at_ten(feed, world.draw(range(5), 20)) > 0.9


def test_forgetting_follows_classes_that_trade_places():
    found = {}
    for forget in True, False:
        world = World()
        feed = fed(world.draw(range(4), 300), forget=forget)
        world.centres["image"] = np.roll(world.centres["image"], 1, axis=0)
        feed.ingest(world.draw(range(4), 150))
        feed.codes, feed.truth = feed.codes[:1], feed.truth[:1200]
        found[forget] = feed.precision(world.draw(range(4)))
    assert found[True] > 0.9 > 0.5 > found[False]


def test_steady_classes_are_not_forgotten():
    world = World(noise=2.0)
    feed = fed(*(world.draw(range(4), 100) for _ in range(5)))
    assert feed.state["classes.totals.image"][:, -1].min() > 450


def test_a_first_chunk_of_twenty_rows_of_one_class_does_not_cripple_the_store():
    rounds, queries = (digits(0, 700), digits(700, 1400)), digits(1500, 1797)
    feed = fed(digits(-20, None, only=3))
    assert "rebuild" in feed.ingest(rounds[0]).notes[0]
    feed.ingest(rounds[1])
    assert at_ten(feed, queries) > 0.97 * at_ten(fed(*rounds), queries)


def test_the_class_of_a_tiny_first_chunk_survives_the_new_feature_map():
    world = World()
    feed = fed(world.draw([0], 20), world.draw(range(1, 10), 50))
    assert feed.versions[1]["image"].feature_map is not feed.versions[0]["image"].feature_map
    assert at_ten(feed, world.draw([0])) > 0.9


def test_a_store_that_grew_in_tiny_steps_is_told_to_rebuild_once():
    world = World()
    feed = fed(world.draw(TEN, 2))
    notes = [feed.ingest(world.draw(TEN, 30), "never").notes for _ in range(5)]
    assert [len(part) for part in notes] == [0, 0, 0, 1, 0]
    assert "only 20 rows" in notes[3][0] and "rebuild" in notes[3][0]


@pytest.mark.parametrize("width", [8, 2000])
@pytest.mark.parametrize("kind", ["tags", "unit length"])
def test_any_kind_and_width_of_features(kind, width):
    world = World({"image": width}, noise=0.3 if width == 8 else 3.0)

    def draw(each: int) -> Items:
        items = world.draw(range(4), each)
        x = items.vectors["image"]
        x = 1.0 * (x > (0 if width == 8 else 4)) if kind == "tags" else x / np.linalg.norm(x, axis=1, keepdims=True)
        return replace(items, vectors={"image": x})

    assert fed(draw(50)).precision(draw(20)) > 0.9


def test_rows_with_several_labels_are_found_by_each_of_them():
    world = World(classes=60)
    random = np.random.default_rng(1)
    popularity = 1 / np.arange(3, 63)
    sets = [tuple(random.choice(60, 3, replace=False, p=popularity / popularity.sum()).tolist()) for _ in range(2000)]
    feed = fed(world.draw(sets, 1))
    assert at_ten(feed, world.draw(range(10), 5)) > 0.9
    assert at_ten(feed, world.draw(range(40, 60), 5)) > 0.5


def label_sets(count: int, seed: int = 1) -> list[tuple[int, ...]]:
    """One to four of twelve classes, of which the first are the commonest."""
    random, popularity = np.random.default_rng(seed), 1 / np.arange(2, 14)
    sizes = random.integers(1, 5, count)
    return [tuple(random.choice(12, size, replace=False, p=popularity / popularity.sum()).tolist()) for size in sizes]


def test_distance_tells_a_shared_label_across_rounds_better_than_a_plain_vote():
    world, sets = World(), label_sets(1200)
    feed = fed(*(world.draw(sets[start : start + 400], 1) for start in (0, 400, 800)), bits=64, detail_bits=0)
    labels = hot(sets, 12).toarray()
    shared = labels[:400] @ labels[800:].T > 0

    def told_apart(codes: np.ndarray) -> float:
        distances = (codes[:400, None] != codes[800:]).sum(2)
        return np.mean(distances[shared] < np.quantile(distances[~shared], 0.05))

    assert told_apart(np.concatenate(feed.codes)) > 0.88 > told_apart(labels @ feed.state["codewords"] > 0)


def test_several_labels_rank_better_than_under_oh_els():
    world = World(noise=3.0)
    rounds, queries = [world.draw(label_sets(500, seed), 1) for seed in range(3)], world.draw(label_sets(500, 3), 1)
    assert fed(*rounds, bits=64, detail_bits=0).precision(queries) > fed(*rounds, method="oh-els").precision(queries)


def test_never_gives_a_label_set_the_code_it_last_had_and_a_new_class_one_of_its_own():
    world, sets = World(classes=13), label_sets(300)
    feed = fed(world.draw(label_sets(300, 2), 1), world.draw(sets, 1), bits=64, detail_bits=0)
    feed.ingest(world.draw([*sets, 12], 1), "never")
    assert np.array_equal(feed.codes[2][:-1], feed.codes[1])
    assert ((2 * feed.codes[2][-1] - 1) @ feed.state["codewords"].T).argmax() == 12


def test_several_labels_keep_a_bounded_state_and_do_not_depend_on_batching():
    world = World()
    rounds = [world.draw(label_sets(300, seed), 1).unlabelled(220) for seed in range(3)]
    whole, batched, sizes = Feed({}), Feed({}, batch=97, reload=True), []
    for items in rounds:
        whole.ingest(items)
        batched.ingest(items)
        sizes.append(len(whole.state["landmarks.keys"]))
    assert sizes == [200, 400, 400]
    assert np.mean(np.concatenate(whole.codes) != np.concatenate(batched.codes)) < 1e-3


def test_a_store_may_turn_multi_label_after_a_few_single_labels():
    world = World(classes=13)
    feed = fed(world.draw([12] + [0] * 19, 15).unlabelled(200), world.draw(label_sets(900), 1))
    assert feed.state["several_labels"]
    assert at_ten(feed, world.draw([12])) > 0.8
    assert at_ten(feed, world.draw(range(4))) > 0.9


def test_guessed_labels_do_not_crowd_out_known_ones():
    world = World(noise=4.0)
    labelled, queries = world.draw(label_sets(500), 1), world.draw(label_sets(300, 2), 1)
    feed = fed(labelled, bits=64, detail_bits=0)
    before = at_ten(feed, queries)
    feed.ingest(world.draw(label_sets(2000, 3), 1).unlabelled())
    assert at_ten(feed, queries) > before - 0.02


def test_an_item_with_several_labels_finds_itself():
    items = World(noise=6.0).draw(label_sets(2000), 1)
    assert (nearest(fed(items), items) == np.arange(2000)[:, None]).any(1).mean() > 0.97


def test_another_modality_finds_its_partner_without_labels():
    world = World()
    items = world.draw(TEN, 50).unlabelled()
    image = items.vectors["image"]
    paired = replace(items, vectors={"image": image, "text": image @ world.random.standard_normal((48, 60))})
    assert (nearest(fed(paired), paired, k=1, modality="text")[:, 0] == np.arange(500)).mean() > 0.9


@pytest.mark.parametrize(("bits", "detail_bits"), [(8, 4), (8, 7), (64, 0), (64, 64), (100, 30)])
def test_any_split_of_the_bits(bits, detail_bits):
    world = World({"image": 24, "text": 16}, noise=0.3)
    feed = fed(world.draw(range(2)), world.draw(range(2)).unlabelled(30), bits=bits, detail_bits=detail_bits)
    assert feed.codes[1].shape == (60, bits)
    assert feed.precision(world.draw(range(2)), "text") > 0.9


def test_never_leaves_the_sums_alone_and_still_gives_codewords():
    world = World()
    feed = fed(world.draw(range(3), 100))
    before = feed.state
    outcome = feed.ingest(world.draw(range(4)), "never")
    assert outcome.version == {}
    assert all(np.array_equal(feed.state[name], before[name]) for name in before if name.startswith("classes."))
    assert np.array_equal(feed.codes[1][:, :64], np.tile(feed.state["codewords"] > 0, (30, 1)))
    assert np.array_equal(feed.codes[1][:3, :64], feed.codes[0][:3, :64])
    assert "1 new class" in outcome.notes[0]


def test_a_large_round_is_thinned_by_class_and_weighted_back(monkeypatch):
    monkeypatch.setattr(class_bits, "MOST_ROWS", 400)
    rows = fed(World().draw([0] * 200 + [1], 10)).state["classes.totals.image"][:, -1]
    assert rows[1] == 10
    assert rows[0] == pytest.approx(2000, rel=0.15) and rows[0] != 2000


def test_the_encoder_travels_without_the_sums():
    outcome = Feed({}).ingest(World().draw(TEN))
    assert len(pickle.dumps(outcome.encode)) < 1.2 * len(pickle.dumps(outcome.version))


def test_soft_ranking_beats_hamming_when_classes_outnumber_the_bits():
    world = World(noise=2.0, classes=100)
    feed, queries = fed(world.draw(range(100), 20), bits=32, detail_bits=0), world.draw(range(100), 5)
    assert at_ten(feed, queries, soft=True) > at_ten(feed, queries) + 0.03


def test_confidence_is_the_margin_without_class_scores():
    function = HashFunction(FeatureMap(np.zeros(2)), Layer(np.array([[1.0, 0], [0, -2]]), np.array([0.5, 0])))
    assert function.confidence(np.array([[3.0, 4]])).tolist() == [[3.5, -8]]


def test_a_negative_ridge_is_refused():
    with pytest.raises(InputError, match="ridge"):
        resolve_settings({"ridge": -1})


def test_a_tiny_first_round_may_be_followed_by_several_labels_and_a_new_class():
    world, feed = World(), Feed({})
    feed.ingest(world.draw(range(4), each=3))
    feed.ingest(world.draw([0, 1, (1, 2), (3, 4)]))
    assert feed.precision(world.draw([0, 1, 4], each=10)) > 0.8
