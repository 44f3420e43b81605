import numpy as np
import pytest
from feeding import Feed, World, hot
from scipy import linalg

from hashdb.errors import InputError
from hashdb.hash_function import Layer
from hashdb.hashing import cph as equations
from hashdb.hashing.cph import (
    Moments,
    blended_targets,
    preserving_projection,
    preserving_weights,
    reference_pull,
    sequential_projection,
    similarity_directions,
)
from hashdb.hashing.methods import resolve_settings

CPH = {"method": "cph", "hidden": 0}
BETA = 0.05


class Tiny:
    """A small chunk, with the paper's matrices built pair by pair."""

    def __init__(self, classes=(0, 1, 2), each=9):
        items = World({"image": 5}, noise=0.5).draw(classes, each)
        self.labels, self.raw = items.labels, items.vectors["image"]
        self.x = self.raw - self.raw.mean(0)
        self.hot = hot(self.labels, 3).toarray()
        sums = {"rows": len(self.x), "x": self.raw.sum(0), "xx": self.raw.T @ self.raw, "lx": self.hot.T @ self.raw}
        self.moments = Moments.centred(sums, self.hot.sum(0).astype(np.int64))
        self.s = similarity(self.labels, self.labels) - np.eye(len(self.x))
        self.targets = np.random.default_rng(0).standard_normal((3, 4))
        references = [name for entry in self.labels for name in entry]
        self.psi = self.targets[references]
        self.s_star = similarity(self.labels, [(name,) for name in references])


def similarity(labels, others):
    return np.array([[2.0 * len(set(a) & set(b)) - 1 for b in others] for a in labels])


@pytest.fixture
def no_ridge(monkeypatch):
    monkeypatch.setattr(equations, "RIDGE", 0.0)


@pytest.mark.parametrize("classes", [(0, 1, 2), (0, 1, 2, (0, 1))], ids=["one label", "several"])
def test_eq_9_directions_are_the_top_eigenvectors_of_the_literal_matrix(no_ridge, classes):
    tiny = Tiny(classes)
    matrix, gram = tiny.x.T @ tiny.s @ tiny.x + BETA * tiny.x.T @ tiny.x, tiny.x.T @ tiny.x
    basis, gains = similarity_directions(tiny.moments, BETA)
    assert gains == pytest.approx(linalg.eigvalsh(matrix, gram)[::-1][: len(gains)], rel=1e-5)
    assert matrix @ basis == pytest.approx(gram @ basis * gains, abs=1e-4)


def test_eq_9_each_bit_is_the_best_for_what_earlier_bits_left_unexplained(no_ridge):
    tiny, bits = Tiny(), 6
    projection = sequential_projection(tiny.moments, tiny.raw, bits, BETA)
    residual, gram = bits / 3 * (tiny.s + BETA * np.eye(len(tiny.x))), tiny.x.T @ tiny.x
    for bit in range(bits):
        h = np.sign(tiny.x @ linalg.eigh(tiny.x.T @ residual @ tiny.x, gram)[1][:, -1])
        fitted = tiny.x @ np.linalg.lstsq(tiny.x, h)[0]
        assert abs(np.corrcoef(fitted, projection(tiny.raw)[:, bit])[0, 1]) == pytest.approx(1, abs=1e-6)
        residual -= np.outer(h, h)


def test_two_classes_get_many_codes_in_round_one_and_still_lie_apart():
    world, feed = World(), Feed({"method": "cph"})
    feed.ingest(world.draw(range(2), 300))
    assert len(np.unique(feed.codes[0], axis=0)) > 500
    assert feed.precision(world.draw(range(2), 20)) > 0.95


@pytest.mark.parametrize("classes", [(0, 1, 2), (0, 1, 2, (0, 1))], ids=["one label", "several"])
def test_eq_7_and_11_equal_the_literal_matrices_with_the_sign_flipped(no_ridge, classes):
    tiny = Tiny(classes, each=40)
    pull = tiny.x.T @ tiny.s_star @ tiny.psi
    matrix = tiny.x.T @ tiny.s @ tiny.x + BETA * tiny.x.T @ tiny.x
    assert reference_pull(tiny.moments, tiny.targets) == pytest.approx(pull)
    literal = np.linalg.solve(matrix, pull)
    assert pytest.approx(literal, abs=1e-5) == preserving_weights(tiny.moments, tiny.targets, BETA).T


def test_eq_11_zeroes_the_gradient_of_the_objective(no_ridge):
    tiny = Tiny()

    def objective(w):
        """Eq. 8, with the reference term weighted so that Eq. 10 has the working sign."""
        p = tiny.x @ w.T
        return np.trace(p.T @ tiny.s @ p) - 2 * np.trace(p.T @ tiny.s_star @ tiny.psi) + BETA * np.trace(p.T @ p)

    def slopes(w):
        steps = 1e-4 * np.eye(w.size).reshape(-1, *w.shape)
        return np.array([objective(w + step) - objective(w - step) for step in steps]) / 2e-4

    weights = preserving_weights(tiny.moments, tiny.targets, BETA)
    assert np.abs(slopes(weights)).max() < 1e-5 * np.abs(slopes(0 * weights)).max()


def test_class_means_land_on_their_targets_whatever_the_previous_function(no_ridge):
    tiny = Tiny(each=200)
    previous = Layer(np.ones((4, 5)), np.ones(4))
    projection = preserving_projection(tiny.moments, tiny.targets, BETA, previous, coverage=1.0)
    assert tiny.hot.T @ projection(tiny.raw) / 200 == pytest.approx(tiny.targets, abs=0.02)


def test_a_row_with_several_labels_aims_between_their_targets():
    blended = blended_targets(hot([(0,), (0, 1), (), (2,)], 3), np.array([[2.0], [10.0], [-1.0]]))
    assert blended.tolist() == [[2 + 6], [6], [-1]]


def test_eq_2_references_are_the_lowest_keys_topped_up_over_rounds():
    world, feed = World(), Feed(CPH | {"references": 5}, batch=4)
    expected, counts = np.zeros((3, 64)), [0, 0, 0]
    for classes, each in (([0, 1], 3), ([0, (1, 2), 2], 4), ([0, 1, 2], 4)):
        items = world.draw(classes, each)
        function = feed.ingest(items).version["image"]
        projections = function.projection(function.feature_map(items.vectors["image"].astype(np.float32)))
        for row in np.argsort(items.keys):
            for name in items.labels[row]:
                if counts[name] < 5:
                    expected[name] += projections[row]
                    counts[name] += 1
    assert feed.state["references.count"].tolist() == [5, 5, 5]
    assert feed.state["references.sum"] == pytest.approx(expected)


def test_a_class_that_moves_keeps_its_code():
    before, after, feed = World(), World(), Feed(CPH | {"last_k": 1})
    after.centres["image"] = after.centres["image"][4:]
    feed.ingest(before.draw(range(4)))
    assert feed.precision(after.draw(range(4))) < 0.6
    feed.ingest(after.draw(range(4)))
    assert feed.precision(after.draw(range(4))) > 0.95


def test_rare_classes_get_bits_in_round_1():
    world, feed = World(), Feed(CPH)
    feed.ingest(world.draw([0] * 6 + [1] * 6 + [2] * 3 + [3, 4, 5], each=20))
    assert feed.precision(world.draw([3, 4, 5])) > 0.7


def test_alpha_scales_the_projections_after_round_1():
    projections = []
    for alpha in (1.0, 4.0):
        world, feed = World(), Feed(CPH | {"alpha": alpha})
        feed.ingest(world.draw(range(4)))
        projections.append(feed.ingest(world.draw(range(4))).version["image"].projection.weights)
    assert projections[1] == pytest.approx(4 * projections[0], abs=1e-5)


def test_versions_carry_the_number_of_versions_to_search():
    items = World().draw(range(2))
    assert Feed(CPH).ingest(items).version["image"].last_k == 10
    assert Feed(CPH | {"last_k": 3}).ingest(items).version["image"].last_k == 3


def test_a_chunk_of_one_class_says_what_cph_needs():
    world, feed = World(), Feed(CPH)
    feed.ingest(world.draw(range(2)))
    outcome = feed.ingest(world.draw([0]))
    assert outcome.version == {}
    assert "two or more classes" in outcome.notes[0]


def test_two_modalities_are_refused_with_the_cure():
    with pytest.raises(InputError, match=r'one modality.*image, text.*modality=\{"image": "COLUMN"\}'):
        Feed(CPH).ingest(World({"image": 8, "text": 8}).draw(range(2)))


@pytest.mark.parametrize("train", ["always", "never"])
def test_another_modality_in_a_later_round_is_refused(train):
    world, feed = World({"image": 8, "text": 8}), Feed(CPH)
    feed.ingest(world.draw(range(2)).only("text"))
    with pytest.raises(InputError, match=r'text, image.*modality=\{"text": "COLUMN"\}'):
        feed.ingest(world.draw(range(2)).only("image"), train)


@pytest.mark.parametrize(
    ("name", "value"), [("alpha", 0), ("beta", -1), ("references", 0), ("last_k", 0), ("last_k", 1001), ("hidden", -1)]
)
def test_a_setting_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        resolve_settings(CPH | {name: value})
