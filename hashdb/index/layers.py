"""Hash functions laid out for the C core, and the weights that they give a query.

A layer's outputs are taken a block at a time. Each input's weights on a block lie together, so an input of zero, as
most hidden units give, costs nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.index import native
from hashdb.index.array_file import ArrayFile, Arrays
from hashdb.index.weights import Weights, weigh_in_numpy

#: Outputs in a block, as in `kernel/encode.h`.
OUTPUTS = 32


class Layers(ArrayFile):
    """The layers of a function. Its `key` follows from its weights, and so holds in any copy of a store."""

    KIND = "function"

    def layer(self, name: str) -> Layer | None:
        if f"{name}.bias" not in self:
            return None
        bias, blocks = self[f"{name}.bias"], len(self[f"{name}.inputs"])
        weights = self[f"{name}.weights"].reshape(blocks, -1, OUTPUTS).transpose(0, 2, 1)
        return Layer(weights.reshape(blocks * OUTPUTS, -1)[: len(bias)], bias)


class Features(Layers):
    """A feature map, which versions share."""

    KIND = "features"

    @cached_property
    def feature_map(self) -> FeatureMap:
        root, unit, normalize = map(bool, self["flags"])
        return FeatureMap(self["center"], root, unit, self.layer("hidden"), normalize)


@dataclass(frozen=True)
class Functions:
    """The versions that a query sums over, each as its feature map and its own layers."""

    pairs: Sequence[tuple[Features, Layers]]

    def weigh(self, vectors: NDArray[np.float32], soft: bool) -> Weights:
        if (path := native.path()) is None:
            return weigh_in_numpy(self.plain, vectors, soft)
        weights = Weights(np.empty((len(vectors), self._bits), np.int16), np.empty(len(vectors), np.int64))
        native.core.weigh(path, self.compiled, vectors, soft, *weights)
        return weights

    @cached_property
    def normalize(self) -> bool:
        """Whether a query's scale makes no difference to any of them."""
        return all(features["flags"][2] for features, _ in self.pairs)

    @cached_property
    def _bits(self) -> int:
        return len(self.pairs[0][1]["projection.bias"])

    @cached_property
    def compiled(self) -> tuple[tuple[object, object], ...]:
        return tuple((features.compiled, own.compiled) for features, own in self.pairs)

    @cached_property
    def plain(self) -> list[HashFunction]:
        return [
            HashFunction(features.feature_map, projection, 1, own.layer("scores"), own.layer("decoder"))
            for features, own in self.pairs
            if (projection := own.layer("projection"))
        ]


def of_feature_map(features: FeatureMap) -> Arrays:
    flags = np.array([features.root, features.unit, features.normalize], np.uint8)
    return {"center": features.center.astype(np.float32), "flags": flags, **_of_layer("hidden", features.hidden)}


def of_function(function: HashFunction) -> Arrays:
    layers = {"projection": function.projection, "scores": function.scores, "decoder": function.decoder}
    return {key: array for name, layer in layers.items() for key, array in _of_layer(name, layer).items()}


def _of_layer(name: str, layer: Layer | None) -> Arrays:
    if layer is None:
        return {}
    outputs, inputs = layer.weights.shape
    padded = np.pad(layer.weights.astype(np.float32), ((0, -outputs % OUTPUTS), (0, 0)))
    weights = padded.reshape(-1, OUTPUTS, inputs).transpose(0, 2, 1)
    # How many inputs each block reads. Detail bits read none of the hidden units, which come last.
    read = inputs - np.argmax(np.flip(weights.any(axis=2), axis=1), axis=1)
    parts = {"weights": weights, "bias": layer.bias.astype(np.float32), "inputs": read.astype(np.uint32)}
    return {f"{name}.{part}": array for part, array in parts.items()}
