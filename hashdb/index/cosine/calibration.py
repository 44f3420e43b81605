"""The class model's probabilities, and the blend's default weight, from labelled items that are held out in turn."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import Floats
from hashdb.index.cosine.blend import Penalties
from hashdb.index.cosine.class_model import SEVERAL_LABELS, ClassModel, Regression, chances
from hashdb.index.cosine.nearest import CosineQuery, nearest
from hashdb.index.cosine.row_labels import Labels
from hashdb.schema import Calibration

#: Items that are held out. More choose better, and take half a millisecond each. Fewer than `FEWEST` keep the usual
#: probabilities.
HELD_OUT, FEWEST = 600, 100
#: How firmly the three weights are held to the usual ones. More suits few labels, and fits many less closely.
FIRMNESS = 0.1
#: A step of Newton's method moves no weight further than this, so that it cannot overshoot.
STEPS, LONGEST_STEP = 25, 1.0
#: The label weights that are tried. Cosine distances can be on any scale, as those of raw pixels are.
WEIGHTS = np.array([0, *(float(f"{weight:.2g}") for weight in 10 ** np.arange(-5, 1.01, 1 / 6))])
HITS = 10
#: What a true neighbour among the hits is worth, beside one of the right class.
NEIGHBOUR_WORTH = 0.03
#: A guessed class is weaker than a label. So if no item has one, the hits keep this share of the true neighbours.
KEPT_IF_GUESSED = 0.85
#: That share is measured on so many queries, each with so many of the nearest items.
PROBES, CANDIDATES = 100, 200
#: Standard errors by which labels must help, to count at all.
SURE = 2.5
#: The least weight that is worth this share of the best is taken, since among greater ones noise would choose.
NEARLY = 0.95


def calibrated(model: ClassModel) -> Calibration:
    (counts, rows), random = model.class_rows(), np.random.default_rng(0)
    usual = Calibration.usual(bool(counts.sum() >= SEVERAL_LABELS * max(rows, 1)), int(np.count_nonzero(counts)))
    if min(usual.classes, rows) < 2:
        return usual
    sample = random.permutation(model.arrivals(labelled=True))[:HELD_OUT]
    regressions, (starts, classes) = [*model.of_items(sample)], model.labels(sample)
    wanted = np.split(classes, starts[1:-1])
    truths = [np.isin(regression.classes, own) for regression, own in zip(regressions, wanted, strict=True)]
    fitted = _fitted(regressions, truths, np.diff(starts), usual) if rows >= FEWEST else usual

    guessed = 1 - rows / len(model.arrivals())
    right, kept = np.transpose(
        [_trial(*pair, fitted, guessed, random) for pair in zip(regressions, truths, strict=True)], (1, 0, 2)
    )
    gains = right - right[:, :1]
    helps = gains.mean(axis=0) > SURE * gains.std(axis=0) / np.sqrt(len(gains))
    if guessed and helps.any():
        kept = np.array([_kept(model, *pair, fitted) for pair in zip(sample[:PROBES], regressions, strict=False)])
        helps &= kept.mean(axis=0) >= KEPT_IF_GUESSED * guessed
    worth = np.where(helps, gains.mean(axis=0) - NEIGHBOUR_WORTH * (1 - kept.mean(axis=0)), 0)
    return fitted._replace(label_weight=float(WEIGHTS[np.argmax(worth >= NEARLY * worth.max())]))


def _trial(
    regression: Regression,
    truth: NDArray[np.bool_],
    calibration: Calibration,
    guessed: float,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """For each weight, the share of a query's hits that are of its class, and that are its true neighbours.

    Only labelled items can be judged, so its labelled neighbours stand in for all. As many of them are guessed as of
    the store's items, and the sparser they are, the fewer of them make the hits.
    """
    penalties, (rows, columns) = Penalties(regression, calibration), regression.targets.nonzero()
    own = penalties.of_labels(
        Labels(rows.searchsorted(np.arange(len(regression.targets) + 1)), regression.classes[columns])
    )
    if guessed:
        hidden = random.random(len(own)) < guessed
        own[hidden] = penalties.of_scores(regression.held_out()[hidden], regression.distances[hidden])
    hits = _hits(regression.distances, own, max(1, round(HITS * (1 - guessed))))
    return (regression.targets @ truth > 0)[hits].mean(axis=1), np.isin(hits, hits[0]).mean(axis=1)


def _kept(model: ClassModel, arrival: np.int64, regression: Regression, calibration: Calibration) -> Floats:
    """For each weight, the share of an item's true neighbours that are among its hits."""
    arrivals, distances = nearest(model.segments, CosineQuery(model.as_queries(np.array([arrival]))[0], CANDIDATES))
    others, distances = arrivals[arrivals != arrival], distances[arrivals != arrival]
    penalties, labels = Penalties(regression, calibration), model.labels(others)
    guesses = penalties.of_scores(regression.scores_of(model.vectors(others)), distances)
    hits = _hits(distances, np.where(labels.sizes > 0, penalties.of_labels(labels), guesses), HITS)
    return np.asarray(np.isin(hits, hits[0]).mean(axis=1))


def _hits(distances: Floats, penalties: Floats, count: int) -> NDArray[np.intp]:
    """(weights, count)"""
    return np.argsort(distances + WEIGHTS[:, None] * penalties, axis=1, kind="stable")[:, :count]


def _fitted(
    regressions: Sequence[Regression],
    truths: Sequence[NDArray[np.bool_]],
    labels: NDArray[np.integer],
    usual: Calibration,
) -> Calibration:
    """By logistic regression. `labels` counts each item's. The last column is for all its unscored classes."""
    scores, truth = np.zeros((2, len(truths), max(map(len, truths)) + 1))
    counts = np.zeros_like(scores)
    for row, (regression, has) in enumerate(zip(regressions, truths, strict=True)):
        scores[row, : len(has)], truth[row, : len(has)], counts[row, : len(has)] = regression.scores.clip(0, 1), has, 1
    truth[:, -1], counts[:, -1] = labels - truth.sum(axis=1), usual.classes - counts.sum(axis=1)
    truth /= 1 if usual.several_labels else labels[:, None]
    features = np.stack([scores, np.sqrt(scores), np.ones_like(scores)], axis=-1)

    fitted, start = usual, np.array(usual[1:4])
    for _ in range(STEPS):
        own = chances(scores[:, :-1], fitted)
        expected, weights = own * counts, np.array(fitted[1:4])
        gradient = np.tensordot(expected - truth, features) + FIRMNESS * (weights - start)
        spread = (
            features if usual.several_labels else features - np.sum(expected[..., None] * features, 1, keepdims=True)
        )
        variances = expected * (1 - own) if usual.several_labels else expected
        step = np.linalg.solve(
            np.tensordot(variances[..., None] * spread, spread, ([0, 1], [0, 1])) + FIRMNESS * np.eye(3), gradient
        )
        on_score, on_root, offset = (weights - step / max(1, np.abs(step).max() / LONGEST_STEP)).round(3).tolist()
        fitted = fitted._replace(on_score=on_score, on_root=on_root, offset=offset)
        if np.abs(step).max() < 2e-3:
            break
    return fitted
