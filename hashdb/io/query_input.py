"""A query, however it is given, as a float32 matrix: the precision that stored vectors have."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hashdb.arrays import unmasked
from hashdb.errors import InputError
from hashdb.schema import PICTURE_SUFFIXES, Words

#: A path that ends so names a file of queries.
_NUMBERS = ".npy .npz .json .jsonl .ndjson .csv .tsv .txt .vec .xlsx .parquet .pq .arrow .arrows .ipc .feather"
_NUMBERS += " .emb .emd .fvecs .bvecs .h5 .hdf5 .mat .gz .bz2 .xz .zst .zip"
SUFFIXES = tuple(_NUMBERS.split())


def _names_file(given: Any) -> bool:
    return isinstance(given, os.PathLike) and os.fspath(given).lower().endswith(SUFFIXES)


def as_paths(given: Any, takes_pictures: bool) -> Any:
    """For a modality that takes no words, where a string can only name a file. Any other is left, to be refused."""
    if isinstance(given, list | tuple):
        return [as_paths(one, takes_pictures) for one in given] if takes_pictures else given
    if not isinstance(given, str) or isinstance(given, Words):
        return given
    # Not by pathlib, since words may be no valid path.
    is_picture = given.lower().endswith(PICTURE_SUFFIXES) or os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113
    return Path(given) if given.lower().endswith(SUFFIXES) or (takes_pictures and is_picture) else given


def has_content(given: Any) -> bool:
    """Whether it is words, pictures or a path, and not numbers."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, str | bytes | os.PathLike) or hasattr(first, "getexif")


def contents(given: Any) -> list[Any]:
    """The words or pictures in a query. Empty for numbers, or a file of them."""
    if not has_content(given) or _names_file(given):
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _load(path: Path, modality: str, width: int) -> NDArray[Any]:
    if not path.name.lower().endswith(".npy"):
        from hashdb.io import query_files

        return query_files.read(path, modality, width)
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{path}: cannot be read as a .npy file of numbers (pickles are never loaded): {error}"
        ) from error


def matrix(vectors: Any, modality: str, width: int) -> NDArray[np.float32]:
    """(width,) is one query, and (n, width) is a batch. A path names a file of either."""
    usual = type(vectors) is np.ndarray and vectors.dtype == np.float32 and vectors.shape == (width,)
    if usual and np.vdot(vectors, vectors) < np.inf:  # the checks below would add a tenth to a search of a small store
        return np.array(vectors, ndmin=2)
    name = "The query"
    if _names_file(vectors):
        name, vectors = os.fspath(vectors), _load(Path(vectors).expanduser(), modality, width)
    try:
        given = np.asarray(unmasked(vectors))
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
