"""The C core reads files that it cannot trust. Under `make sanitize`, any stray read or overflow here fails."""

import zlib

import numpy as np
import pytest
from hashdb.index.cosine.row_sets import Labels, build_label_sets

from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.index import _kernel, code_blocks, layers
from hashdb.index.array_file import ArrayFile
from hashdb.index.cosine.sketch_builder import build_sketches

RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 2**64, (8, 2), np.uint64)[RANDOM.integers(0, 8, 700)] ^ RANDOM.integers(
    0, 64, (700, 2), "u8"
)
ARRIVALS = np.cumsum(RANDOM.integers(1, 3, 700)).astype(np.uint32)


def layer(outputs, inputs):
    return Layer(RANDOM.normal(size=(outputs, inputs)), RANDOM.normal(size=outputs))


FUNCTION = HashFunction(
    FeatureMap(np.zeros(5), True, True, layer(40, 5)), layer(128, 45), 1, layer(3, 45), layer(128, 3)
)
SKETCHES = build_sketches(ARRIVALS, 5, [(ARRIVALS, RANDOM.normal(size=(700, 5)).astype(np.float32))])
SOUND = {
    "keys": {"arrivals": ARRIVALS, "ids": np.arange(700)},
    "codes": code_blocks.laid_out(CODES.T, ARRIVALS, range(64), 1),
    "feature map": layers.of_feature_map(FUNCTION.feature_map),
    "function": layers.of_function(FUNCTION),
    "sketches": SKETCHES,
    "label sets": build_label_sets(SKETCHES, Labels(np.arange(701), RANDOM.integers(0, 3, 700))),
}


def as_bytes(arrays):
    """In memory of its exact size, so that the sanitizer sees a read past its end."""
    return np.frombuffer(ArrayFile.in_memory(arrays).buffer, np.uint8).copy()


def search(files, present):
    """Every step of a search. Gives how many hits there were."""
    read = {kind: _kernel.read(kind, file.data) for kind, file in files.items()}
    signed, base, found = np.empty((2, 128), np.int16), np.empty(2, np.int64), 0
    for path in range(len(_kernel.paths())):
        for soft, k in ((False, 1), (True, 5000)):
            versions = ((read["feature map"], read["function"]),) * 2
            _kernel.weigh(path, versions, np.arange(10, dtype=np.float32), soft, signed, base)
            _, arrivals, _, _ = _kernel.nearest(path, ((read["codes"], present),), signed, base, k, 2**31 - 1, 0, 0, 1)
            rows, ids = np.empty((2, len(arrivals) // 8), np.int64)
            assert len(rows) <= 2 * k
            if _kernel.locate((read["keys"],) * 2, np.frombuffer(arrivals, np.int64), rows, ids):
                assert ((rows >= 0) & (rows < 2 * len(files["keys"]))).all()
            found += len(rows)
            _kernel.class_outputs(path, versions[0], vector := np.arange(5, dtype=np.float32), np.empty(3))
            blended = read["sketches"], np.full(22, 2**32 - 1, np.uint32), read["label sets"], np.ones(3, np.float32)
            segments = (blended, (read["sketches"], None, None, None))
            found += len(_kernel.nearest_by_cosine(path, segments, vector, k, np.inf, 1, soft)) // 8
    return found


def outcome(kind, file, present=SOUND["codes"]["present"]):
    try:
        return search(FILES | {kind: file}, present)
    except ValueError:
        return "refused"


FILES = {kind: as_bytes(arrays) for kind, arrays in SOUND.items()}


def table_end(kind):
    return 24 + 48 * len(SOUND[kind])


def test_sound_files_are_searched():
    assert outcome("keys", FILES["keys"]) == len(_kernel.paths()) * (2 * (1 + 700) + 1 + 2 * 700)


@pytest.mark.parametrize("kind", SOUND)
def test_any_flipped_bit_of_a_header_and_any_cut_is_refused(kind):
    for place in range(table_end(kind)):
        file = FILES[kind].copy()
        file[place] ^= 1 << place % 8
        assert outcome(kind, file) == "refused"
    for size in (0, 7, 23, 24, table_end(kind), len(FILES[kind]) - 1):
        assert outcome(kind, FILES[kind][:size].copy()) == "refused"


@pytest.mark.parametrize("kind", SOUND)
def test_a_wrong_table_with_a_right_checksum_is_never_followed_out_of_the_file(kind):
    random, seen = np.random.default_rng(1), set()
    for _ in range(400):
        file = FILES[kind].copy()
        numbers = file[24 : table_end(kind)].view(np.uint64).reshape(-1, 6)[:, 3:5]  # each array's offset and size
        for _ in range(random.integers(1, 3)):
            at = random.integers(len(numbers)), random.integers(2)
            old = int(numbers[at])
            choices = [0, old + 64, old - 64, old + 4, old // 2, 2 * old, len(file), 2**63, 2**64 - 64]
            numbers[at] = choices[random.integers(len(choices))] % 2**64
        file[8:12].view(np.uint32)[0] = zlib.crc32(file[12 : table_end(kind)])
        seen.add(outcome(kind, file) == "refused")
    assert seen == {True, False}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, arrays in SOUND.items() for name in arrays])
def test_garbage_in_an_array_is_never_followed_out_of_it(kind, name):
    """The arrays take turns at the end of the file, where one byte too far is a fault."""
    random, sound = np.random.default_rng(2), SOUND[kind][name]
    whole = np.dtype(f"u{sound.itemsize}")
    for most in (1, min(800, np.iinfo(whole).max), np.iinfo(whole).max):
        garbage = random.integers(0, most, sound.shape, whole, endpoint=True).view(sound.dtype)
        for last in SOUND[kind] if kind != "sketches" else (name, "codes", "signs", "factors", "arrivals"):
            arrays = SOUND[kind] | {name: garbage}
            arrays[last] = arrays.pop(last)
            found = outcome(kind, as_bytes(arrays), arrays.get("present", SOUND["codes"]["present"]))
            assert found != "refused" or name in ("starts", "partition_set_starts")  # which are checked on opening


def test_parts_and_arrays_that_are_not_of_one_segment_are_refused():
    sketches, sets = (_kernel.read(kind, FILES[kind].data) for kind in ("sketches", "label sets"))
    fewer = as_bytes(SOUND["label sets"] | {"row_sets": np.zeros(699, np.uint32)})
    for segment, width in (
        ((sketches, None, None, None), 4),
        ((sets, None, None, None), 5),
        ((sketches, np.zeros(21, np.uint32), None, None), 5),
        ((sketches, None, sets, np.ones(2, np.float32)), 5),
        ((sketches, None, _kernel.read("label sets", fewer.data), np.ones(3, np.float32)), 5),
    ):
        with pytest.raises(ValueError):
            _kernel.nearest_by_cosine(0, (segment,), np.ones(width, np.float32), 1, np.inf, 1, False)
