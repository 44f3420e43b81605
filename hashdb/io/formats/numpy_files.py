"""NumPy's files, SciPy's sparse ones, and the `.fvecs` of the TEXMEX benchmarks. Pickles are never loaded."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from hashdb.io.formats import arrays, header
from hashdb.io.formats.arrays import Lazy
from hashdb.io.formats.unpacking import Unreadable, check_archive
from hashdb.io.hints import Hints
from hashdb.io.source import Batches, normalize_name
from hashdb.limits import MAX_WIDTH

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read_npy(path: Path, hints: Hints, notes: list[str]) -> Batches:
    def mapped(field: str | None = None) -> Any:
        try:
            array = npy.open_memmap(path, "r")
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise Unreadable(
                "it holds a pickle, which is never loaded. Save it with astype(str) or a number."
            ) from None
        return array[field] if field else array

    def lazy(field: str | None = None) -> Lazy:
        # A mapping for each batch, since the pages of one that stayed open would all count as the process's memory.
        return arrays.squeezed(Lazy(mapped(field).shape, lambda rows: np.array(mapped(field)[rows])))

    if fields := mapped().dtype.names:
        columns = {field: lazy(field) for field in fields}
    elif not hints.beside:
        if len((matrix := lazy()).shape) != 2 and not hints.queries:
            raise Unreadable(f"its shape is {mapped().shape}, but a chunk is a matrix with a row for each item.")
        columns = {hints.unnamed: matrix}
    elif len(lazy().shape) > 1 and mapped().dtype.kind == "f" and "label" not in path.stem.lower():
        columns = {path.stem: lazy()}
    else:
        columns = {header.lone_column(path, hints, notes): lazy()}
    yield from arrays.read(str(path), columns, hints, notes)


def read_npz(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with ZipFile(path) as archive, ExitStack() as stack:
        check_archive(archive)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if members.keys() >= {"format", "shape", "data"}:
            from scipy import sparse

            columns = {hints.unnamed: arrays.dense(sparse.load_npz(path))}
        else:
            columns = {name: _streamed(stack.enter_context(archive.open(member))) for name, member in members.items()}
            ids = [name for name in columns if normalize_name(name) == hints.id]
            columns |= {name: arrays.squeezed(columns[name]) for name in ids}
        yield from arrays.read(str(path), columns, hints, notes)


def _streamed(file: IO[bytes]) -> Lazy:
    """Its rows must be asked for in order. An array that was saved column by column is read whole."""
    if read_header := _HEADERS.get(npy.read_magic(file)):
        shape, by_column, dtype = read_header(file)
        if shape and not (by_column or dtype.hasobject):

            def next_rows(rows: slice) -> Any:
                count = len(range(*rows.indices(shape[0])))
                values = np.frombuffer(file.read(count * math.prod(shape[1:]) * dtype.itemsize), dtype)
                return values.reshape(count, *shape[1:])

            return Lazy(shape, next_rows)
    file.seek(0)
    whole = npy.read_array(file, allow_pickle=False)
    return Lazy(whole.shape, whole.__getitem__)


def read_vecs(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """Each row is its width, as a 32-bit integer, and then its values."""
    if not (size := path.stat().st_size):
        return
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little")
        if not 0 < width <= MAX_WIDTH:
            raise Unreadable(f"it starts with a width of {width}, and the limit is 1 to {MAX_WIDTH}.")
        row = np.dtype([("width", "<i4"), ("values", "<f4" if path.suffix.lower() == ".fvecs" else "u1", (width,))])
        if size % row.itemsize:
            raise Unreadable(f"it ends in the middle of a vector of {width} values, so it was cut short.")
        file.seek(0)

        def next_rows(rows: slice) -> Any:
            records = np.fromfile(file, row, rows.stop - rows.start)
            if len(odd := np.flatnonzero(records["width"] != width)):
                raise Unreadable(f"row {rows.start + odd[0]} does not have the first row's {width} values.")
            return records["values"]

        yield from arrays.read(str(path), {hints.unnamed: Lazy((size // row.itemsize, width), next_rows)}, hints, notes)
