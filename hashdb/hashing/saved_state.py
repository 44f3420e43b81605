"""A typed state to and from the flat arrays that a store keeps.

A state is a dataclass. Each field is an array, an int, a bool, a dataclass of those, or a dict of either by modality,
and may be None. An array is saved under its path and then its modality: `state.pairs["text"].gram` is
`pairs.gram.text`. Stores hold these names, so renaming a field takes a migration.
"""

from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from hashdb.hashing.rows import Arrays

T = TypeVar("T")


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
