"""Checks on the options a caller passes, so that a wrong one is named rather than misread."""

import operator
from collections.abc import Mapping
from typing import Any, get_args

from hashdb.errors import InputError, Option


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if value < least or (most is not None and value > most):
        raise InputError(
            f"{name} must be {f'{least} or more' if most is None else f'from {least} to {most}'}, not {value}."
        )
    return operator.index(value)


def one_of(name: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal`."""
    if value not in choices.__args__:
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")


def as_python(value: Any) -> Any:
    """An array or a scalar of Arrow's or NumPy's, as Python's."""
    for method in ("to_pylist", "as_py", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def several(value: Any) -> list[Any]:
    """One value or any collection of them, as a list of Python values."""
    if type(value) in (list, tuple):
        return list(value)
    value = as_python(value)
    return [value] if isinstance(value, str | bytes) or not hasattr(value, "__iter__") else list(value)


def check_where(where: object, parameters: object) -> None:
    if not isinstance(where, str | None):
        raise InputError(f"where must be a string of SQL, not {where!r}.")
    if where is None and parameters is not None:
        raise InputError(Option("parameters"), " go with ", Option("where"), ".")


def given_only(settings: Mapping[str, Any]) -> dict[str, Any]:
    """None asks for the default."""
    return {name: value for name, value in settings.items() if value is not None}


def keyed_by_modality(option: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return keyed_by_name(option, given, "modality names")


def keyed_by_name(option: str, given: Mapping[str, Any] | None, keys: str = "names") -> Mapping[str, Any]:
    names_hold = isinstance(given, Mapping) and all(isinstance(name, str) and name.strip() for name in given)
    if given is not None and not names_hold:
        raise InputError(f"{option} must be a dict with {keys} as its keys, not {given!r}.")
    return given or {}
