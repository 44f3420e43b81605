"""HDF5. Each dataset is a column, and one in a group has a dotted name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hashdb.errors import missing_extra
from hashdb.io.formats import arrays
from hashdb.io.formats.arrays import Lazy
from hashdb.io.formats.unpacking import Unreadable, check_expansion
from hashdb.io.hints import Hints
from hashdb.io.source import Batches


@contextmanager
def datasets(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import h5py
    except ImportError as error:
        raise missing_extra("formats", f"Reading {path.name}, which is HDF5,", error) from error

    with h5py.File(path, "r") as file:
        if any("pandas_type" in group.attrs for group in file.values() if group):
            raise Unreadable("pandas wrote it in a layout of its own. Save the frame with to_parquet.")
        found: dict[str, Any] = {}
        file.visititems(lambda name, item: found.update({name.replace("/", "."): item}))
        found = {name: item for name, item in found.items() if isinstance(item, h5py.Dataset) and item.shape}
        check_expansion(sum(item.nbytes for item in found.values()), path.stat().st_size)
        yield found


def read(path: Path, hints: Hints, notes: list[str]) -> Batches:
    with datasets(path) as found:
        columns = {name: arrays.squeezed(_column(dataset)) for name, dataset in found.items()}
        if columns.keys() >= {"train", "test", "neighbors"} and hints.modalities.isdisjoint(columns):
            notes.append("Read the array 'train'. The others of an ANN-Benchmarks file are its queries and answers.")
            columns = {hints.unnamed: columns["train"]}
        yield from arrays.read(str(path), arrays.only_chosen(columns, hints, notes), hints, notes)


def _column(dataset: Any) -> Lazy:
    is_text = (dataset.dtype.metadata or {}).get("vlen") in (str, bytes)
    return Lazy(dataset.shape, (dataset.asstr("utf-8") if is_text else dataset).__getitem__)
