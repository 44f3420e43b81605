"""Calls `kernel/cosine.h` in the compiled kernel, through ctypes. A call releases the GIL."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_size_t, c_uint64, c_void_p
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from hashdb.index import _kernel
from hashdb.index.array_file import ArrayFile, Damaged
from hashdb.index.cosine_request import CosineQuery, CosineSegment
from hashdb.index.sketches import BLOCK


class _File(ctypes.Structure):
    _fields_ = (("bytes", c_void_p), ("size", c_size_t), ("count", c_size_t), ("sound", c_bool))


class _Query(ctypes.Structure):
    _fields_ = (
        *(("vector", c_void_p), ("width", c_size_t), ("k", c_size_t)),
        *(("radius", c_float), ("effort", c_float), ("exact", c_bool)),
    )


class _Keys(ctypes.Structure):
    _fields_ = (("keys", c_void_p), ("count", c_size_t), ("room", c_size_t))


class _Path(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("functions", c_void_p * 4))


#: Room for a `Sketches` or a `LabelSets`.
_Opaque = c_uint64 * 32

_library = ctypes.CDLL(_kernel.__file__)
_library.open_array_file.argtypes, _library.open_array_file.restype = (c_void_p, c_size_t), _File
_library.read_sketches.restype = _library.read_label_sets.restype = _library.nearest_by_cosine.restype = c_bool
_library.nearest_by_cosine.argtypes = (c_void_p, c_size_t, POINTER(_Query), POINTER(_Path), POINTER(_Keys))
_free = ctypes.CDLL(None).free
_free.argtypes, _free.restype = (c_void_p,), None
_usable = (_Path * 3)()
_paths = {path.name.decode(): path for path in _usable[: _library.usable_cosine_paths(_usable)]}
_structs: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def _read(owner: object, file: ArrayFile, reader: Any, *arguments: c_void_p) -> int:
    if owner not in _structs:
        opened = _library.open_array_file(np.frombuffer(file.buffer, np.uint8).ctypes.data, len(file.buffer))
        struct = _Opaque()
        if not reader(byref(opened), *arguments, struct):
            raise Damaged("its arrays do not fit together")
        _structs.setdefault(owner, struct)
    return ctypes.addressof(_structs[owner])


def _address(array: NDArray[Any] | None, kind: type, length: int) -> int:
    if array is None or array.dtype != kind or array.shape != (length,) or not array.flags.c_contiguous:
        raise ValueError("an array does not fit its segment")
    return array.ctypes.data


def nearest(path: str, segments: Sequence[CosineSegment], query: CosineQuery) -> NDArray[np.uint64]:
    pointers: list[int] = []
    for sketches, allowed, sets, penalties in segments:
        address = _read(sketches, sketches.file, _library.read_sketches)
        pointers += address, 0 if allowed is None else _address(allowed, np.uint32, -(-len(sketches) // BLOCK))
        if sets is None:
            pointers += 0, 0
        else:
            pointers.append(_read(sets, sets.file, _library.read_label_sets, c_void_p(address)))
            pointers.append(_address(penalties, np.float32, len(sets)))
    vector, hits = np.ascontiguousarray(query.vector, np.float32), _Keys()
    asked = _Query(vector.ctypes.data, len(vector), query.k, query.radius, query.effort, query.exact)
    if not _library.nearest_by_cosine((c_void_p * len(pointers))(*pointers), len(segments), asked, _paths[path], hits):
        raise MemoryError
    try:
        return np.frombuffer(ctypes.string_at(hits.keys, 8 * hits.count), np.uint64)
    finally:
        _free(hits.keys)
