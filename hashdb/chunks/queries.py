"""A query, however it is given, as a float32 matrix: the precision that stored vectors have."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError


def load(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{path}: cannot be read as a .npy file of numbers (pickles are never loaded): {error}"
        ) from error


def matrix(vectors: Any, modality: str, width: int, name: str = "The query") -> NDArray[np.float32]:
    """(width,) is one query, and (n, width) is a batch."""
    try:
        given = np.asarray(vectors)
        if given.dtype == object and given.ndim == 1:  # an Arrow or pandas column of lists
            given = np.array(given.tolist())
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a matrix of numbers: its rows must each have {width} values.") from error
    if given.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold only numbers, and no nulls, but it holds {given.dtype}.")
    if given.ndim not in (1, 2) or given.shape[-1] != width:
        raise InputError(
            f"{name} has the shape {given.shape}, but the modality {modality!r} needs ({width},) or (n, {width})."
        )
    given = given.reshape(-1, width)
    with np.errstate(over="ignore"):
        queries = given.astype(np.float32, order="C")
    if not np.isfinite(queries).all():
        row, place = np.argwhere(~np.isfinite(queries))[0]
        value = "NaN" if np.isnan(given[row, place]) else given[row, place]
        raise InputError(f"{name}, row {row}: value {place} is {value}, not a finite float32 number.")
    return queries
