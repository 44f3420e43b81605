"""The codebook's hidden units: how they are fitted to a sample, and the features that its regressions read."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from hashdb.hash_function import FeatureMap, Floats, Layer
from hashdb.hashing.linear import Spectrum, spectrum, trusted_center
from hashdb.scale import NARROWEST

HIDDEN = 1024  # more units tell classes apart better, and the sums grow as their square
#: A wider vector is folded to this width for the regressions, which bounds their sums.
WIDEST = 1536
ROWS_A_CLUSTER = 4  # fewer give a small sample more clusters, each with a noisier centre
CLUSTER_STEPS = 4  # more tighten the clusters, for a pass over the sample each
AXES = 256  # principal axes that shape the units: more follow the data further, and take longer to find
#: Powers of an axis's variance. Clusters are partly whitened, so that the largest axes do not decide them alone.
#: Random units lean toward those axes, where the rows are. At 0, both would treat all directions alike.
WHITEN, LEAN = -0.25, 0.4
ONSET = 0.75  # standard deviations at which a cluster's unit starts: higher is more local, and fires for fewer rows
#: A unit's output has a variance near 1/4 before this gain, so together they carry a little more than the vector's.
GAIN = 2.5 / np.sqrt(HIDDEN)


def centred_on(sample: Floats, normalize: bool) -> FeatureMap:
    """A feature map with no hidden units yet."""
    width = sample.shape[1]
    about_zero = FeatureMap(np.zeros(width), unit=True, normalize=normalize and width >= NARROWEST)
    return replace(about_zero, center=trusted_center(about_zero.shifted(sample).mean(axis=0), len(sample)))


def hidden_units(centred: Floats, random: np.random.Generator) -> Layer:
    """ReLU units for (n, width) rows of length one. Up to half face the rows' clusters, and the rest are random.

    The clusters need no labels, so unlabelled rows shape them too. The random units serve what the sample lacks.
    """
    count, width = centred.shape
    leading = spectrum(centred, AXES, random)
    # Variance granted to every direction. More trusts the sample less, and a small one misses most directions.
    floor = (0.1 + 10 / count) / width
    clusters = min(HIDDEN // 2, count // ROWS_A_CLUSTER)
    centres = _cluster(_stretched(centred, leading, WHITEN, 1 / width), clusters)
    scattered = random.standard_normal((HIDDEN - clusters, width), np.float32)
    weights = np.vstack([_stretched(centres, leading, WHITEN, 1 / width), _stretched(scattered, leading, LEAN, floor)])
    spread = np.mean((centred @ weights.T) ** 2, axis=0) + floor * np.sum(weights**2, axis=1)
    weights /= np.sqrt(np.maximum(spread, 1e-12))[:, None]
    return Layer(GAIN * weights, -GAIN * ONSET * (np.arange(HIDDEN) < clusters))


def _stretched(rows: Floats, leading: Spectrum, power: float, floor: float) -> Floats:
    """Rows scaled along each leading axis by its variance to this power. A negative power whitens."""
    axes = leading.axes.astype(np.float32)
    gains = ((1 + leading.variances / floor) ** power - 1).astype(np.float32)
    return rows + (rows @ axes.T * gains) @ axes


def _cluster(rows: Floats, count: int) -> Floats:
    """A few steps of spherical k-means, from the first rows."""
    centres = _unit(rows[:count])
    for _ in range(CLUSTER_STEPS if count else 0):
        sums = 0.01 * centres  # an empty cluster stays where it is
        np.add.at(sums, np.argmax(rows @ centres.T, axis=1), rows)
        centres = _unit(sums)
    return centres


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


class Features:
    """A feature map in float32, which halves the cost of a round: the folded vector, the hidden units, then a 1."""

    def __init__(self, feature_map: FeatureMap) -> None:
        width = len(feature_map.center)
        hidden = feature_map.hidden or Layer(np.zeros((0, width)), np.zeros(0))
        self.centred = replace(feature_map, hidden=None)
        self.linear = min(width, WIDEST)
        self._weights = hidden.weights.T.astype(np.float32)
        self._bias = hidden.bias.astype(np.float32)
        # The hashing trick: each input joins one column, with a fixed sign.
        signs = np.where(np.sin(np.arange(width) ** 2) < 0, -1, 1).astype(np.float32)
        places = np.arange(width), np.arange(width) % WIDEST
        self._fold = sparse.csr_array((signs, places)) if width > WIDEST else None

    def __call__(self, vectors: Floats) -> Floats:
        """(n, width) -> (n, features)."""
        centred = self.centred(vectors).astype(np.float32)
        return np.hstack([self.folded(centred), self.units(centred), np.ones((len(vectors), 1), np.float32)])

    def units(self, centred: Floats) -> Floats:
        units: Floats = centred @ self._weights
        units += self._bias
        return np.maximum(units, 0, out=units)

    def folded(self, centred: Floats) -> Floats:
        """(n, width) -> (n, linear)."""
        return centred if self._fold is None else centred @ self._fold

    def unfolded(self, coefficients: Floats) -> Floats:
        """(linear, outputs) -> the same map as (outputs, width) directions."""
        return (coefficients if self._fold is None else self._fold @ coefficients).T

    def layer(self, coefficients: Floats) -> Layer:
        """(features, outputs) -> the same map on the `FeatureMap`'s unfolded features."""
        weights = np.hstack([self.unfolded(coefficients[: self.linear]), coefficients[self.linear : -1].T])
        return Layer(weights, coefficients[-1])
