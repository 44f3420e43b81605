"""A search by examples: stored items that the hits are to be like, or unlike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, unpack
from hashdb.errors import InputError
from hashdb.index.cosine.sketches import unit_vectors
from hashdb.index.index import Index
from hashdb.index.weights import Weights
from hashdb.schema import Catalog, as_stored
from hashdb.search.request import Request

Vectors = NDArray[np.float32]
#: The query moves on from the examples that it is like, by this share of their distance from those that it is unlike
#: (Rocchio, 1971). More avoids those more surely, and strays further from the rest.
REPULSION = 0.5


def combined(asked: Vectors | None, examples: Sequence[tuple[str, Vectors]], request: Request) -> Vectors:
    """One query for each that was `asked`, which counts as an example too."""
    if len(modalities := {name for name, _ in examples}) > 1:
        raise InputError(f"The examples have different modalities ({', '.join(sorted(modalities))}). Name one.")
    given = np.vstack([vector for _, vector in examples])
    scale = 1.0
    if request.rank not in ("l2", "dot"):  # each counts alike, and the result is as long as they usually are
        given, lengths = unit_vectors(given)
        asked, scale = None if asked is None else unit_vectors(asked)[0], float(lengths.mean()) or 1.0
    like, unlike = np.split(given, [len(request.like)])
    queries = like.mean(axis=0)[None] if asked is None else (asked + like.sum(axis=0)) / (len(like) + 1)
    if len(unlike):
        queries = queries + REPULSION * (queries - unlike.mean(axis=0))
    return queries if request.rank in ("l2", "dot") else (scale * unit_vectors(queries)[0]).astype(np.float32)


def votes(codes: Codes, like: int, bits: int) -> Weights:
    """The sum of the Hamming distances to the first `like` codes, and of the agreement with the rest.

    If there are others, the first count twice, and then more until they outweigh them, as in `combined`.
    """
    wanted, unlike = unpack(codes, bits), len(codes) - like
    wanted[like:] ^= True
    each = np.array([2 * -(-unlike // max(like, 1)) or 1] * like + [1] * unlike)
    ones, total = each @ wanted, each.sum()
    return Weights((2 * ones - total).astype(np.int16)[None], np.minimum(ones, total - ones).sum(keepdims=True))


def with_queries(examples: Weights, queries: Weights, request: Request) -> Weights:
    """Each query counts as one code that the hits are to be like, or as all of them if there is no other."""
    weight = 2 * -(-len(request.unlike) // max(len(request.like), 1)) or 1
    signs = np.where(queries.signed > 0, weight, -weight)
    clashing = np.minimum(np.abs(examples.signed), weight) * (signs * examples.signed < 0)
    return Weights((examples.signed + signs).astype(np.int16), examples.base + clashing.sum(axis=1))


def without(index: Index, ids: list[Any], stored: Catalog) -> Index:
    allowed, own = index.allowed(), [one for given in ids if (one := as_stored(given, stored.id_type)) is not None]
    for start, part in index.numbered():  # in an earlier round's view, an item can be in two segments
        allowed[[start + row for row in map(part.find, own) if row is not None]] = False
    return index.restricted(allowed)
