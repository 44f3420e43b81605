"""What a learner is: arrays in; codes, a version and a state out. A store keeps the state as flat arrays.

A state is a dataclass. Each field is an array, an int, a bool, a dataclass of those, or a dict of either by modality,
and may be None. An array is saved under its path and then its modality: `state.pairs["text"].gram` is
`pairs.gram.text`. Stores hold these names, so renaming a field takes a migration.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar, TypeVar, get_args, get_origin

import numpy as np

from hashdb.bits import Bits
from hashdb.errors import InputError, Option
from hashdb.hash_function import Floats, HashFunction, Version
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.settings import Settings

T = TypeVar("T")


class Learner(ABC):
    """Built afresh for every round from what the store kept, so one process or many give the same codes."""

    #: A frozen dataclass of the method's own settings. Each field has a default of the type it takes, and
    #: `__post_init__` raises `InputError` for a value out of range.
    Options: ClassVar[type[Any]]
    #: A dataclass of what is saved after each round. It must not grow with the number of items.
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
        return range(settings.bits - settings.detail_bits)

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


def refuse_several(names: list[str]) -> None:
    """For a method that takes one modality."""
    if len(names) > 1:
        raise InputError(
            f"The method cph takes one modality, but there are {len(names)}: {', '.join(names)}. Choose one with ",
            Option("modality", {names[0]: "COLUMN"}),
            ", or use the method codebook or oh-els.",
        )


def check_ranges(options: object, **ranges: tuple[int | str, int | str]) -> None:
    """A bound may be text, such as "1e6", for the message to spell it so."""
    for name, (least, most) in ranges.items():
        if not float(least) <= getattr(options, name) <= float(most):
            raise InputError(f"{name} must be from {least} to {most}, not {getattr(options, name)}.")


def flatten(value: Any, path: str = "", suffix: str = "") -> Arrays:
    if isinstance(value, dict):
        parts = [flatten(item, path, f".{modality}") for modality, item in value.items()]
    elif is_dataclass(value):
        parts = [flatten(getattr(value, f.name), _under(path, f.name), suffix) for f in fields(value)]
    else:
        return {} if value is None else {path + suffix: np.asarray(value)}
    return {name: array for part in parts for name, array in part.items()}


def restore(kind: Any, arrays: Arrays, path: str = "", suffix: str = "") -> Any:
    """The inverse of `flatten`. What was never saved comes back as None, zero or an empty dict."""
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
        return restore(kind, arrays, path, suffix) if _first(kind, path) + suffix in arrays else None
    if get_origin(kind) is dict:
        kind = get_args(kind)[1]
        start = _first(kind, path) + "."
        modalities = [name.removeprefix(start) for name in arrays if name.startswith(start)]
        return {modality: restore(kind, arrays, path, f".{modality}") for modality in modalities}
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: restore(f.type, arrays, _under(path, f.name), suffix) for f in fields(kind)})
    return kind(arrays.get(path + suffix, 0)) if kind in (int, bool) else arrays[path + suffix]


def accumulated(kind: type[T], earlier: T | None, sums: Arrays) -> T:
    """A dataclass of running sums, with a round's added to its fields by name."""
    return kind(**{name: array + getattr(earlier, name, 0) for name, array in sums.items()})


def _under(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _first(kind: Any, path: str) -> str:
    """The path of the array whose presence shows that a value of this type was saved."""
    return _under(path, fields(kind)[0].name) if is_dataclass(kind) else path
