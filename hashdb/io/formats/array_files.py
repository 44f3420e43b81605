"""Files of named arrays, each a column: NumPy's, SciPy's, TEXMEX's, HDF5 and MATLAB's. No pickle is loaded."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from hashdb.errors import Option, missing_extra
from hashdb.io import frames
from hashdb.io.formats import header
from hashdb.io.formats.unpacking import Unreadable, check_archive, check_expansion
from hashdb.io.hints import Hints
from hashdb.io.source import READ_ROWS, Batches, first_few, normalize_name
from hashdb.limits import MAX_CLASSES, MAX_WIDTH

#: An array of one of these names, if it is not a column, names the numbers in the labels.
CLASS_NAMES = ("classes", "class_names", "classnames", "label_names", "target_names")
#: No row of a vector or of 0/1 labels has more values, so a wider array is refused before it is read.
WIDEST = max(MAX_WIDTH, MAX_CLASSES)


@dataclass(frozen=True)
class Lazy:
    """An array is anything with a shape whose rows can be sliced, in order."""

    shape: tuple[int, ...]
    rows: Callable[[slice], Any]
    #: The same array with its axes reversed, if that can be read too.
    T: Any = None

    def __getitem__(self, rows: slice) -> Any:
        return self.rows(rows)


def _dense(matrix: Any) -> Lazy:
    """Of a SciPy sparse matrix, a few rows at a time."""
    if matrix.ndim != 2 or matrix.shape[1] > WIDEST:
        raise Unreadable(
            f"its sparse matrix has the shape {matrix.shape}, and a vector takes up to {MAX_WIDTH} values."
        )
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    by_row = matrix.tocsr()
    return Lazy(matrix.shape, lambda rows: by_row[rows].toarray())


def _squeezed(array: Any) -> Lazy:
    """Without the axes of length one, but the first."""
    shape = (*array.shape[:1], *(size for size in array.shape[1:] if size != 1))
    return Lazy(shape, lambda rows: np.reshape(array[rows], (-1, *shape[1:]))) if shape != array.shape else array


def _row_count(arrays: Mapping[str, Any], hints: Hints) -> int:
    """That of the arrays that have a role, or else of the largest."""
    shaped = {name: array.shape for name, array in arrays.items() if array.shape}
    known = {name: shape[0] for name, shape in shaped.items() if normalize_name(name) in hints.known}
    vectors = {name: shape for name, shape in shaped.items() if len(shape) > 1}
    if vectors and known.keys().isdisjoint(vectors):
        matching = [name for name in vectors if vectors[name][0] in known.values()]
        largest = max(matching or vectors, key=lambda name: math.prod(vectors[name]))
        known[largest] = vectors[largest][0]
    if len(set(known.values())) > 1:
        lengths = ", ".join(f"{name!r} has {rows}" for name, rows in known.items())
        raise Unreadable(f"every column needs the same number of rows, but {lengths}.")
    return max(known.values(), default=max((shape[0] for shape in shaped.values()), default=0))


def _only_chosen(arrays: Mapping[str, Any], hints: Hints, notes: list[str]) -> Mapping[str, Any]:
    """A workspace holds matrices of all sorts, so once the user has named the modalities no other becomes one."""
    if hints.modalities.isdisjoint(map(normalize_name, arrays)):
        return arrays
    others = [name for name in arrays if len(arrays[name].shape) > 1 and normalize_name(name) not in hints.known]
    if others:
        notes.append(f"Left out the matrices that no option names: {first_few(others)}.")
    return {name: array for name, array in arrays.items() if name not in others}


def _as_table(source: str, arrays: Mapping[str, Any], hints: Hints, notes: list[str], first: int = 0) -> Batches:
    """`first` is the number of the first class, unless the labels hold a 0."""
    count = _row_count(arrays, hints)
    columns = {name: array for name, array in arrays.items() if array.shape[:1] == (count,)}
    others, names = [name for name in arrays if name not in columns], None
    labels = next((name for name in columns if normalize_name(name) in (hints.label, "labels")), None)
    listing = next((name for name in others if name.lower() in CLASS_NAMES and len(arrays[name].shape) == 1), None)
    if labels and listing and len(columns[labels].shape) == 1 and arrays[listing].shape[0] <= MAX_CLASSES:
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in arrays[listing][:]]
        first = 0 if not first or 0 in columns[labels][:] else first
        others.remove(listing)
    if others:
        shapes = first_few(f"{name} {arrays[name].shape}" for name in others)
        notes.append(f"Left out the arrays that do not have {count:,} rows: {shapes}.")
    for name, array in columns.items():
        if math.prod(array.shape[1:]) > WIDEST:
            problem = f"{name!r} has the shape {array.shape}, and a vector takes up to {MAX_WIDTH} values. "
            raise Unreadable(problem, "An item is a row; choose arrays with ", Option("modality"), ".")
    for start in range(0, count, READ_ROWS):
        rows = slice(start, min(start + READ_ROWS, count))
        some = {name: array[rows] for name, array in columns.items()}
        if not start:  # every batch must have the first one's types
            readers = {name: _bytes_reader(values) for name, values in some.items() if values.dtype.kind == "S"}
        some |= {name: read(some[name]) for name, read in readers.items()}
        if labels and names:
            some[labels] = frames.class_names(f"{source}, array {labels!r}", _whole(some[labels]), names, first)
        yield from frames.from_columns(source, some).to_batches()


def _bytes_reader(values: Any) -> Callable[[Any], Any]:
    return np.char.decode if frames.is_text(values) else methodcaller("astype", frames.bytes_type(values))


def _whole(numbers: Any) -> pa.Array:
    """MATLAB keeps integers as doubles."""
    array = pa.array(numbers, from_pandas=True)
    return array.cast(pa.int64()) if pa.types.is_floating(array.type) else array


def read_npy(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with path.open("rb") as file:
        if (found := _header(file)) and found[2].hasobject:
            raise Unreadable("it holds a pickle, which is never loaded. Save it with astype(str) or a number.")

    def mapped(field: str | None = None) -> Any:
        array = npy.open_memmap(path, "r")
        return array[field] if field else array

    def lazy(field: str | None = None) -> Lazy:
        # A mapping for each batch, since the pages of one that stayed open would all count as the process's memory.
        return _squeezed(Lazy(mapped(field).shape, lambda rows: np.array(mapped(field)[rows])))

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
    yield from _as_table(str(path), columns, hints, notes)


def read_npz(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with ZipFile(path) as archive, ExitStack() as stack:
        check_archive(archive)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if members.keys() >= {"format", "shape", "data"}:
            from scipy import sparse

            columns = {hints.unnamed: _dense(sparse.load_npz(path))}
        else:
            columns = {name: _streamed(stack.enter_context(archive.open(member))) for name, member in members.items()}
            lone = [name for name in columns if normalize_name(name) in (hints.id, hints.label, "labels")]
            columns |= {name: _squeezed(columns[name]) for name in lone}
        yield from _as_table(str(path), columns, hints, notes)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]] | None:
    """The shape, whether it was saved column by column, and the type. None for a later version of the format."""
    read = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}.get(npy.read_magic(file))
    return read(file) if read else None


def _streamed(file: IO[bytes]) -> Lazy:
    """Its rows must be asked for in order. An array that was saved column by column is read whole."""
    shape, by_column, dtype = _header(file) or ((), False, np.dtype(object))

    def next_rows(rows: slice) -> Any:
        count = len(range(*rows.indices(shape[0])))
        values = np.frombuffer(file.read(count * math.prod(shape[1:]) * dtype.itemsize), dtype)
        return values.reshape(count, *shape[1:])

    if shape and not (by_column or dtype.hasobject):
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

        yield from _as_table(str(path), {hints.unnamed: Lazy((size // row.itemsize, width), next_rows)}, hints, notes)


@contextmanager
def _datasets(path: Path, hints: Hints) -> Iterator[dict[str, Any]]:
    try:
        import h5py
    except ImportError as error:
        raise missing_extra("formats", f"Reading {path.name}, which is HDF5,", error) from error

    with h5py.File(path, "r") as file:
        if any("pandas_type" in group.attrs for group in file.values() if group):
            raise Unreadable("pandas wrote it in a layout of its own. Save the frame with to_parquet.")
        found, seen, groups = dict[str, Any](), {file["/"]}, [("", file)]
        for prefix, group in groups:  # by hand, since h5py's own walk passes over links
            for name in sorted(group, key=lambda name: normalize_name(name) not in hints.known):
                if (item := group.get(name)) is None:
                    raise Unreadable(f"{prefix + name!r} is a link to something that is not there.")
                if isinstance(item, h5py.Group) and item not in seen:
                    groups.append((f"{prefix}{name}.", item))
                elif getattr(item, "shape", ()) and (item not in seen or normalize_name(prefix + name) in hints.known):
                    found[prefix + name] = item
                seen.add(item)
        files = {path, *(Path(item.file.filename) for item in found.values())}
        for name, item in found.items():
            for source in item.virtual_sources() if item.is_virtual else ():  # a missing one would read as zeros
                files.add(part := Path(item.file.filename).parent / source.file_name)
                if not part.exists():
                    raise Unreadable(f"{name!r} is a link to {part}, which is not there.")
        check_expansion(sum(item.nbytes for item in found.values()), sum(part.stat().st_size for part in files))
        yield dict(sorted(found.items()))


def read_hdf5(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """A dataset in a group has a dotted name. Where links give it several, the nearest counts, or a known one."""
    with _datasets(path, hints) as found:
        columns = {name: _squeezed(_column(dataset)) for name, dataset in found.items()}
        if columns.keys() >= {"train", "test", "neighbors"} and hints.modalities.isdisjoint(columns):
            notes.append("Read the array 'train'. The others of an ANN-Benchmarks file are its queries and answers.")
            columns = {hints.unnamed: columns["train"]}
        yield from _as_table(str(path), _only_chosen(columns, hints, notes), hints, notes)


def _column(dataset: Any) -> Lazy:
    is_text = (dataset.dtype.metadata or {}).get("vlen") in (str, bytes)
    return Lazy(dataset.shape, (dataset.asstr("utf-8") if is_text else dataset).__getitem__)


def read_matlab(path: Path, hints: Hints, notes: list[str]) -> Batches:
    """By SciPy up to version 7.2, and as HDF5 from 7.3."""
    from scipy.io import matlab

    with ExitStack() as stack:
        try:
            is_hdf5 = matlab.matfile_version(path)[0] == 2
            variables = _from_hdf5(stack.enter_context(_datasets(path, hints))) if is_hdf5 else _from_scipy(path)
        except (matlab.MatReadError, IndexError, TypeError) as error:
            raise ValueError(error) from error
        if odd := [name for name, variable in variables.items() if variable is None]:
            notes.append(f"Left out the variables that are neither numbers nor text: {first_few(odd)}.")
        columns = _upright({name: value for name, value in variables.items() if value is not None}, hints, notes)
        yield from _as_table(str(path), _only_chosen(columns, hints, notes), hints, notes, first=1)


def _upright(variables: dict[str, Any], hints: Hints, notes: list[str]) -> dict[str, Lazy]:
    """A vector may be a row or a column. Where the ids or labels say so, a matrix has a column for each item too."""
    several = any(variable.shape[0] > 1 for variable in variables.values())
    shapes = [own.shape for name, own in variables.items() if normalize_name(name) in (hints.id, hints.label, "labels")]
    counts = {max(shape) for shape in shapes if 1 in shape or len(shape) == 1}
    columns = {}
    for name, variable in variables.items():
        if len(variable.shape) == 2 and several:
            if variable.shape[0] == 1:
                variable = variable.T
            elif variable.shape[0] not in counts and variable.shape[1] in counts:
                notes.append(f"The matrix {name!r} is {variable.shape}, so each of its columns was read as an item.")
                variable = variable.T
        columns[name] = _dense(variable) if hasattr(variable, "tocsr") else _squeezed(variable)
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
    # MATLAB saves a matrix with its axes reversed.
    matrix = Lazy(dataset.shape[::-1], lambda rows: dataset[..., rows].T, dataset)
    return matrix if dataset.dtype.kind in "biuf" else None


def _text(characters: Any) -> str:
    return str(characters.astype("<u2").tobytes().decode("utf-16-le"))


def _sparse(group: Any) -> Any:
    from scipy.sparse import csc_array

    shape = (int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1)
    if "data" not in group:
        return csc_array(shape)
    return csc_array((group["data"][()], group["ir"][()].astype(np.int64), group["jc"][()].astype(np.int64)), shape)
