"""What a learner is: arrays in, codes, a version and a state out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hashdb.bits import Bits
from hashdb.hash_function import HashFunction, Version
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.settings import Settings


class Learner(ABC):
    """Built afresh for every round from what the store kept, so one process or many give the same codes."""

    #: A frozen dataclass of the method's own settings. Each field has a default of the type it takes, and
    #: `__post_init__` raises `InputError` for a value out of range.
    Options: ClassVar[type[Any]]
    default_bits: ClassVar[int] = 64
    has_detail_bits: ClassVar[bool] = False
    one_modality: ClassVar[bool] = False

    def __init__(self, settings: Settings, state: Arrays, functions: Mapping[str, HashFunction]) -> None:
        self.settings = settings
        #: Numeric arrays, saved after each round. Their size must not grow with the number of items.
        self.state = dict(state)
        #: Each modality's newest function.
        self.functions = dict(functions)
        #: What the user should hear about this round.
        self.notes: list[str] = []

    @abstractmethod
    def advance(self, chunk: Chunk, train: bool) -> Version:
        """Take in a round, update `state`, and return the new functions.

        A modality that has no function yet always gets one. Apart from that, `train=False` returns none and leaves
        the sums alone, and unless a class is new it reads no rows: they may already have their codes. The caller puts
        the result in `functions` before it calls `encode`.
        """

    def encode(self, rows: Rows) -> Bits:
        """The codes to store, (n, bits). A row's code must not depend on the rest of its batch."""
        total = np.zeros((len(rows), self.settings.bits))
        for name, present in rows.present.items():
            function = self.functions[name]
            total[present] += function.projection(function.lift(rows.vectors[name][present]))
        return total > 0

    def random(self, *purpose: int) -> np.random.Generator:
        """A generator fixed by the store's seed and `purpose`, such as the round."""
        return np.random.default_rng([self.settings.seed, *purpose])
