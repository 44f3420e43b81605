"""MATLAB's files: by SciPy up to version 7.2, and as HDF5 from 7.3. Each variable is a column."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hashdb.io.formats import arrays, hdf5
from hashdb.io.formats.arrays import Lazy
from hashdb.io.formats.unpacking import check_expansion
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, first_few, normalize_name


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    from scipy.io import matlab

    with ExitStack() as stack:
        try:
            is_hdf5 = matlab.matfile_version(path)[0] == 2
            variables = _from_hdf5(stack.enter_context(hdf5.datasets(path))) if is_hdf5 else _from_scipy(path)
        except (matlab.MatReadError, IndexError, TypeError) as error:
            raise ValueError(error) from error
        if odd := [name for name, variable in variables.items() if variable is None]:
            notes.append(f"Left out the variables that are neither numbers nor text: {first_few(odd)}.")
        columns = _upright({name: value for name, value in variables.items() if value is not None}, hints, notes)
        yield from arrays.read(str(path), arrays.only_chosen(columns, hints, notes), hints, notes)


def _upright(variables: dict[str, Any], hints: Hints, notes: list[str]) -> dict[str, Lazy]:
    """A vector may be a row or a column. Where the ids or labels say so, a matrix has a column for each item too."""
    several = any(variable.shape[0] > 1 for variable in variables.values())
    counts = {
        max(variable.shape)
        for name, variable in variables.items()
        if normalize_name(name) in (hints.id, hints.label, "labels") and (1 in variable.shape or variable.ndim == 1)
    }
    columns = {}
    for name, variable in variables.items():
        if variable.ndim == 2 and several:
            if variable.shape[0] == 1:
                variable = variable.T
            elif variable.shape[0] not in counts and variable.shape[1] in counts:
                notes.append(f"The matrix {name!r} is {variable.shape}, so each of its columns was read as an item.")
                variable = variable.T
        columns[name] = arrays.dense(variable) if hasattr(variable, "tocsr") else arrays.squeezed(variable)
    return columns


def _from_scipy(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat, whosmat

    values = sum(math.prod(shape) for _, shape, kind in whosmat(path) if kind not in ("sparse", "logical"))
    check_expansion(4 * values, path.stat().st_size)
    return {name: _plain(value) for name, value in loadmat(path).items() if not name.startswith("__")}


def _plain(value: Any) -> Any:
    if value.dtype.kind == "U":
        return np.char.rstrip(value)  # the rows of a character matrix are padded
    if value.dtype == object and all(getattr(cell, "dtype", value.dtype).kind == "U" for cell in value.flat):
        return np.array(["".join(cell.flat) for cell in value.flat]).reshape(value.shape)
    return value if value.dtype.kind in "biuf" else None


class _Stored:
    """A matrix in HDF5, where MATLAB has saved it with its axes reversed."""

    def __init__(self, dataset: Any, reversed: bool = True) -> None:
        self._dataset, self._reversed, self.ndim = dataset, reversed, dataset.ndim
        self.shape = dataset.shape[::-1] if reversed else dataset.shape

    @property
    def T(self) -> "_Stored":
        return _Stored(self._dataset, not self._reversed)

    def __getitem__(self, rows: slice) -> Any:
        return self._dataset[..., rows].T if self._reversed else self._dataset[rows]


def _from_hdf5(datasets: dict[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, dataset in datasets.items():
        if "MATLAB_sparse" in (group := dataset.parent).attrs:
            variables |= {name.removesuffix(".jc"): _sparse(group)} if name.endswith(".jc") else {}
        elif not name.startswith("#"):
            variables[name] = _variable(dataset)
    return variables


def _variable(dataset: Any) -> Any:
    kind = dataset.attrs.get("MATLAB_class")
    if "MATLAB_empty" in dataset.attrs or "MATLAB_object_decode" in dataset.attrs:
        return None
    if kind == b"char":
        return np.array([_text(row).rstrip() for row in dataset[()].T])
    if kind == b"cell":
        cells = [dataset.file[reference] for reference in dataset[()].T.flat]
        if any(cell.attrs.get("MATLAB_class") != b"char" for cell in cells):
            return None
        texts = ["" if "MATLAB_empty" in cell.attrs else _text(cell[()]) for cell in cells]
        return np.array(texts).reshape(dataset.shape[::-1])
    return _Stored(dataset) if dataset.dtype.kind in "biuf" else None


def _text(characters: Any) -> str:
    return str(characters.astype("<u2").tobytes().decode("utf-16-le"))


def _sparse(group: Any) -> Any:
    from scipy.sparse import csc_array

    shape = (int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1)
    if "data" not in group:
        return csc_array(shape)
    return csc_array((group["data"][()], group["ir"][()].astype(np.int64), group["jc"][()].astype(np.int64)), shape)
