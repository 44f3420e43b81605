"""Rows seen by their labels alone."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.hashing.rows import Chunk, Rows

Labels = sparse.csr_array


def set_names(labels: Labels) -> NDArray[np.uint64]:
    """Each labelled row's set, as the wrapping sum of a random word for each class. Two collide once in 2**64."""
    words = np.random.default_rng(0).integers(2**64, size=labels.shape[1], dtype=np.uint64)
    return np.add.reduceat(words[labels.indices], labels.indptr[:-1])


def distinct(labels: Labels) -> tuple[Labels, NDArray[np.intp]]:
    """The different rows of `labels`, in the order of their names, and for each row its number among them."""
    _, first, numbers = np.unique(set_names(labels), return_index=True, return_inverse=True)
    return labels[first], numbers


def covering(keys: NDArray[np.uint64], labels: Labels, size: int) -> NDArray[np.intp]:
    """The positions, in key order, of the `size` lowest keys and of each class's lowest."""
    order = np.argsort(keys, kind="stable")
    positions, classes = labels[order].nonzero()
    firsts = positions[np.unique(classes, return_index=True)[1]]
    return order[np.union1d(np.arange(min(size, len(order))), firsts)]


def covering_sample(chunk: Chunk, size: int) -> Rows:
    """Labelled rows of a chunk, without their vectors: a fair draw, and one more for each class the draw missed."""

    def thinned(rows: Rows) -> Rows:
        labelled = Rows(rows.keys, rows.labels, {}, {}).take(rows.labelled)
        return labelled.take(covering(labelled.keys, labelled.labels, size))

    return chunk.reduce(thinned, lambda a, b: thinned(a.joined(b)))
