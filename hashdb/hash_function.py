"""The one shape every learner's hash functions have, so storage, SQL and search never ask who made them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Bits

Floats = NDArray[np.floating[Any]]

#: The log-odds of the best class, where scores only compare classes. As in `kernel/encode.c`.
BEST_LOG_ODDS = 3.0


def as_stored(values: Floats) -> NDArray[np.float64]:
    """Weights are stored as float32 and applied in float64. Rounding at birth makes a reloaded function identical."""
    return np.ascontiguousarray(values, np.float32).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Layer:
    """An affine map."""

    weights: Floats  # (outputs, inputs)
    bias: Floats  # (outputs,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", as_stored(self.weights))
        object.__setattr__(self, "bias", as_stored(self.bias))

    def __call__(self, inputs: Floats) -> Floats:
        outputs: Floats = inputs @ self.weights.T
        outputs += self.bias
        return outputs


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The fixed part of a function: a vector -> the features that its linear maps read.

    Versions that hold the same `FeatureMap` object share one copy of it, in the file and in a search.
    """

    center: Floats  # (width,)
    #: Take each value's signed square root before centring.
    root: bool = False
    #: Scale the centred vector to length one. A vector at the centre stays zero.
    unit: bool = False
    #: Append the ReLU of this layer's outputs to the centred vector.
    hidden: Layer | None = None
    #: Before all else, scale the vector to length one, so that its scale does not matter. A zero vector stays zero.
    normalize: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "center", as_stored(self.center))

    @property
    def size(self) -> int:
        """How many features it gives: the vector's width, and the hidden units."""
        return len(self.center) + (len(self.hidden.bias) if self.hidden else 0)

    def __call__(self, vectors: Floats) -> Floats:
        """(n, width) -> (n, size), in float64."""
        x = self.scaled(self.shifted(vectors))
        if self.hidden is None:
            return x
        features = np.empty((len(x), self.size))
        features[:, : x.shape[1]] = x
        np.maximum(self.hidden(x), 0, out=features[:, x.shape[1] :])
        return features

    def shifted(self, vectors: Floats) -> Floats:
        """A new float64 array, with the centre at zero."""
        shifted = np.array(vectors, np.float64)
        if self.normalize:
            _to_length_one(shifted)
        if self.root:
            shifted = np.copysign(np.sqrt(np.abs(shifted)), shifted)
        shifted -= self.center
        return shifted

    def scaled(self, shifted: Floats) -> Floats:
        """In place."""
        if self.unit:
            _to_length_one(shifted)
        return shifted


def _to_length_one(rows: Floats) -> None:
    length = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    rows /= np.where(length > 0, length, 1)


@dataclass(frozen=True, eq=False)
class HashFunction:
    """One modality's function in one version: a feature map, a linear map and a sign."""

    feature_map: FeatureMap
    projection: Layer  # features -> bits
    #: How many versions a query sums over by default, while this one is the newest.
    last_k: int = 1
    #: For soft ranking, both or neither.
    scores: Layer | None = None  # features, or only the first of them, -> classes
    decoder: Layer | None = None  # classes -> bits

    def encode(self, vectors: Floats) -> Bits:
        """A projection of exactly zero gives a 0 bit, here, in a search and in SQL."""
        return self.projection(self.feature_map(vectors)) > 0

    @property
    def has_prototypes(self) -> bool:
        """Whether the scores read no hidden units. They then only compare classes: the best is taken as likely."""
        return self.scores is not None and self.scores.weights.shape[1] < self.projection.weights.shape[1]

    def confidence(self, features: Floats) -> Floats:
        """(n, bits) for soft ranking: the sign is the bit to look for, the size is how much it matters."""
        margins = self.projection(features)
        if self.scores is None or self.decoder is None:
            return margins
        log_odds = self.scores(features[:, : self.scores.weights.shape[1]])
        if self.has_prototypes:
            log_odds += BEST_LOG_ODDS - log_odds.max(axis=1, keepdims=True)
        # The scores are log-odds, so this is -log(1 - p): summed over an item's classes, it ranks items by the
        # chance of sharing one. The margins are capped so that no one bit outweighs that evidence.
        evidence = np.logaddexp(0, log_odds)
        confidence: Floats = np.tanh(3 * margins) + self.decoder(evidence)
        return confidence


#: The functions trained in one round, by modality.
Version = dict[str, HashFunction]
