"""What a learner is (arrays in; codes, a version and a state out), and the parts that learners share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from hashdb.bits import Bits
from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer, Version
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.hashing.saved_state import restore
from hashdb.scale import FEWEST_ROWS, NARROWEST, lengths_of
from hashdb.settings import Settings

MAX_HIDDEN = 4096  # the sums grow as its square
#: Fewer rows say too little of the others to choose their centre, or the directions that tell them apart.
TOO_FEW = 32
#: Vectors have one length if its standard deviation is under this share of it.
ALIKE = 0.02


class Learner(ABC):
    """Built afresh for every round from what the store kept, so one process or many give the same codes."""

    #: A frozen dataclass of the method's own settings. Each field has a default of the type it takes, and
    #: `__post_init__` raises `InputError` for a value out of range.
    Options: ClassVar[type[Any]]
    #: A dataclass of what is saved after each round (`saved_state`). It must not grow with the number of items.
    State: ClassVar[type[Any]]
    default_bits: ClassVar[int] = 64
    has_detail_bits: ClassVar[bool] = False
    one_modality: ClassVar[bool] = False
    #: Whether it reads `Chunk.kept` and `Chunk.emptied`.
    forgets: ClassVar[bool] = False
    #: How the names start of the few small arrays of the state that `ready_to_add` reads.
    added_rows_read: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings, state: Arrays, functions: Mapping[str, HashFunction]) -> None:
        self.settings = settings
        self.options = self.Options(**settings.options())
        self.state = restore(self.State, state)
        #: Each modality's newest function.
        self.functions = dict(functions)
        #: What the user should hear about this round.
        self.notes: list[str] = []

    @classmethod
    def class_bits(cls, settings: Settings) -> range:
        """The bits that items of one class share, which the index sorts by."""
        return range(settings.bits)

    @abstractmethod
    def partial_fit(self, chunk: Chunk, train: bool) -> Version:
        """Take in a round, update `state`, and return the new functions.

        A modality that has no function yet always gets one. Apart from that, `train=False` returns none and leaves
        the sums alone, and unless a class is new it reads no rows: they may already have their codes. The caller puts
        the result in `functions` before it calls `encode`.
        """

    @abstractmethod
    def refit(self, chunk: Chunk, name: str) -> HashFunction:
        """A function from the modality's new kind of vector onto the rows' `codes`. The chunk has all its items."""

    def rename(self, old: str, new: str | None) -> None:
        """Has the state know a modality by another name, or forget it."""
        self.functions.pop(old, None)
        for kept in vars(self.state).values():
            for key in [key for key in kept if key.rstrip("\t") == old] if isinstance(kept, dict) else ():
                value = kept.pop(key)
                kept |= {new + key.removeprefix(old): value} if new else {}

    def ready_to_add(self, classes: int) -> None:  # noqa: B027 - by default the functions alone give the codes
        """In place of `partial_fit`, makes `encode` work for rows that are trained on later. The state is not saved."""

    def encode(self, rows: Rows) -> Bits:
        """The codes to store, (n, bits). A row's code must not depend on the rest of its batch."""
        return summed_margins(self.functions, rows.present, rows, self.settings.bits) > 0

    def random(self, *purpose: int) -> np.random.Generator:
        """A generator fixed by the store's seed and `purpose`, such as the round."""
        return np.random.default_rng([self.settings.seed, *purpose])


def summed_margins(functions: Version, modalities: Iterable[str], rows: Rows, bits: int) -> Floats:
    """(n, bits): each row's projections, added over those of `modalities` that it has."""
    total = np.zeros((len(rows), bits))
    for name in modalities:
        function, present = functions[name], rows.present[name]
        total[present] += function.projection(function.feature_map(rows.vectors[name][present]))
    return total


def check_ranges(options: object, **ranges: tuple[int | str, int | str]) -> None:
    """A bound may be text, such as "1e6", for the message to spell it so."""
    for name, (least, most) in ranges.items():
        if not float(least) <= getattr(options, name) <= float(most):
            raise InputError(f"{name} must be from {least} to {most}, not {getattr(options, name)}.")


def first_feature_map(chunk: Chunk, modality: str, hidden: int, random: np.random.Generator) -> FeatureMap:
    """Centre on this chunk's mean, scale to length one, and append `hidden` random ReLU units.

    Features that are never negative are counts or energies, whose few large values would drown the rest, so they
    take a square root first. If the vectors all have one length, it says nothing, and so any other is taken alike.
    """

    def summarise(rows: Rows) -> Arrays:
        vectors = rows.vectors[modality]
        lengths = lengths_of(vectors)
        return {
            "lengths": np.array([lengths.sum(), lengths @ lengths]),
            "rows": np.array(rows.present[modality].sum()),
            "negative": np.array((vectors < 0).sum()),
            "values": vectors.sum(0, dtype=np.float64),
            "roots": np.sqrt(np.abs(vectors), dtype=np.float64).sum(0),
        }

    sums = chunk.total(summarise)
    root = not sums["negative"]
    center, (length, square) = sums["roots" if root else "values"] / sums["rows"], sums["lengths"] / sums["rows"]
    alike = sums["rows"] >= FEWEST_ROWS and len(center) >= NARROWEST and 0 < square <= (1 + ALIKE**2) * length**2
    trusted = trusted_center(center / (np.sqrt(length) if root else length) if alike else center, int(sums["rows"]))
    feature_map = FeatureMap(trusted, root, unit=True, normalize=bool(alike))
    if not hidden:
        return feature_map
    # This scale gives the units together about the variance of the vector they extend.
    weights = random.standard_normal((hidden, len(center))) * np.sqrt(2 / hidden)
    return replace(feature_map, hidden=Layer(weights, np.zeros(hidden)))


def trusted_center(mean: Floats, rows: int) -> Floats:
    """A few rows' mean lies beside them, far from the rest. Only the level that its values share is like theirs."""
    return (
        mean if rows >= TOO_FEW or len(mean) < NARROWEST else mean.mean() + (mean - mean.mean()) * (rows - 1) / TOO_FEW
    )


def random_function(feature_map: FeatureMap, bits: int, random: np.random.Generator, last_k: int = 1) -> HashFunction:
    """Random hyperplanes through the centre, for want of labels: Hamming distance then follows the angle."""
    weights = np.zeros((bits, feature_map.size))
    weights[:, : len(feature_map.center)] = random.standard_normal((bits, len(feature_map.center)))
    return HashFunction(feature_map, Layer(weights, np.zeros(bits)), last_k)
