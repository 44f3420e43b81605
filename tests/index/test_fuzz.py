"""The C core reads files that it cannot trust. Under `make sanitize`, any stray read or overflow here fails.

Damage must be found before an answer depends on it. A wrong file with the right checksums may give any answer.
"""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from hashdb.errors import Damaged
from hashdb.hash_function import FeatureMap, HashFunction, Layer
from hashdb.index import _kernel, array_file, codes, layers, native, scan
from hashdb.index.array_file import PAGE, ArrayFile
from hashdb.index.codes import CodeBlocks
from hashdb.index.cosine import partitions
from hashdb.index.cosine.blend import nearest_by_blend
from hashdb.index.cosine.class_model import TUNING, ClassModel
from hashdb.index.cosine.nearest import CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.layers import Features, Functions, Layers
from hashdb.index.segment import Keys, locate
from hashdb.schema import Calibration

FEW, MANY, WIDTH, CLASSES = 700, partitions.FEWEST_ROWS, 5, 9
QUERY = np.arange(WIDTH, dtype=np.float32)
KINDS = {
    "keys": Keys,
    "text keys": Keys,
    "codes": CodeBlocks,
    "unsorted codes": CodeBlocks,
    "features": Features,
    "function": Layers,
    "sketches": Sketches,
    "sets": LabelSets,
}
ENTRY = np.dtype([("name", "S24"), ("offset", "u8"), ("size", "u8"), ("type", "S8")])


@cache
def arrays_of(rows):
    """By kind, for a segment with sorted codes. With `MANY` rows it has partitions too."""
    random = np.random.default_rng(0)

    def layer(outputs, inputs):
        return Layer(random.normal(size=(outputs, inputs)), random.normal(size=outputs))

    numbers, order = random.integers(0, CLASSES, rows), random.permutation(rows).astype(np.uint32)
    words = random.integers(0, 2**64, (CLASSES, 2), np.uint64)[numbers] ^ random.integers(0, 2**12, (rows, 2), "u8")
    arrivals = np.cumsum(random.integers(1, 3, rows)).astype(np.uint32)
    labels = Labels(np.arange(rows + 1) * 2 // 3, numbers)  # a third have none
    features = FeatureMap(np.zeros(WIDTH), True, True, layer(40, WIDTH))
    function = HashFunction(features, layer(128, 45), 1, layer(CLASSES, 45), layer(128, CLASSES))
    sketches = build_sketches(arrivals, np.zeros(WIDTH), [(arrivals, random.normal(size=(rows, WIDTH)).astype("f4"))])
    ids, keys = np.argsort(order), {"arrivals": arrivals, "id_order": order}
    text = array_file.as_array("".join(f"{number:05}" for number in ids))
    return {
        "keys": keys | {"ids": ids},
        "text keys": keys | {"id_starts": 5 * np.arange(rows + 1), "id_text": text},
        "codes": codes.laid_out(words.T, arrivals, range(64), 1 if rows == FEW else 16),
        "unsorted codes": codes.laid_out(words.T, arrivals, None),
        "features": layers.of_feature_map(features),
        "function": layers.of_function(function),
        "sketches": sketches,
        "sets": build_label_sets(sketches, labels),
    }


def as_bytes(arrays):
    """In memory of its exact size, so that the sanitizer sees a read past its end."""
    return np.frombuffer(ArrayFile.in_memory(arrays).buffer, np.uint8).copy()


@cache
def parts_of(rows):
    return {kind: KINDS[kind](as_bytes(arrays).data) for kind, arrays in arrays_of(rows).items()}


def body_of(file):
    return file[: len(file) // (PAGE + 4) * PAGE]


def table_of(file):
    count = int(body_of(file)[-8:].view(np.uint64)[0])
    return body_of(file)[-8 - count * ENTRY.itemsize : -8].view(ENTRY)


def by_codes(parts, kind="codes", soft=False, k=10):
    weights = Functions([(parts["features"], parts["function"])] * 2).weigh(QUERY[None], soft)
    return scan.nearest((codes.Searched(parts[kind]),), weights, k)[0]


def by_cosine(parts, vector=QUERY, **options):
    return nearest([CosineSegment(parts["sketches"])], CosineQuery(vector, 10, **options))


def by_blend(parts):
    segments = [CosineSegment(parts["sketches"], None, parts["sets"])]
    return nearest_by_blend(
        ClassModel(segments, Calibration.usual(False, CLASSES)), segments, CosineQuery(QUERY, 10), 1
    )


def located(parts, kind):
    rows, ids = locate((parts[kind],), np.array([3, 500, 501, 1000, 10**6]))
    return rows, ids[rows >= 0]


#: Each kind of search, with the kinds of part that it reads.
SEARCHES = [
    (by_codes, ["codes", "features", "function"]),
    (lambda parts: by_codes(parts, soft=True, k=1500), ["codes", "function"]),
    (lambda parts: by_codes(parts, "unsorted codes"), ["unsorted codes"]),
    (by_cosine, ["sketches"]),
    (lambda parts: by_cosine(parts, exact=True), ["sketches"]),
    (lambda parts: by_cosine(parts, metric="l2"), ["sketches"]),
    (lambda parts: by_cosine(parts, 0 * QUERY), ["sketches"]),
    (by_blend, ["sketches", "sets"]),
    (lambda parts: located(parts, "keys"), ["keys"]),
    (lambda parts: located(parts, "text keys"), ["text keys"]),
    (lambda parts: [parts["keys"].find(600)], ["keys"]),
    (lambda parts: [parts["text keys"].find("00600")], ["text keys"]),
]


def outcomes(rows, kind, file, refusals=Damaged):
    """Of each search that reads this file, which is opened anew for each. None where it was refused."""
    every = []
    for search, kinds in SEARCHES:
        if kind in kinds:
            every.append(None)
            with suppress(refusals):
                answer = search(parts_of(rows) | {kind: KINDS[kind](file.data)})
                every[-1] = [np.asarray(column).tolist() for column in answer]
    return every


def forged_outcomes(monkeypatch, kind, file):
    every = []
    for path in native.PATHS:
        monkeypatch.setenv("HASHDB_KERNEL", path)
        every += outcomes(FEW, kind, file, (Damaged, ValueError))  # the second for parts that do not fit each other
    return every


def test_the_checksums_twins_agree_and_tell_pages_apart():
    random = np.random.default_rng(1)
    pages = random.bytes(3 * PAGE) + bytes(2 * PAGE) + b"\xff" * 2 * PAGE
    for first in (0, 1, 2**33):
        checksums = _kernel.checksums(pages, first)
        assert checksums == array_file.checksums_in_numpy(pages, first)
        assert len({0, *np.frombuffer(checksums, np.uint32)}) == 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernel", native.KERNELS)
def test_damage_in_any_array_is_refused_or_changes_no_answer(monkeypatch, kernel, kind):
    """A narrow search checks few pages, so they are damaged one at a time, and then all of an array's at once."""
    monkeypatch.setenv("HASHDB_KERNEL", kernel)
    file, random = as_bytes(arrays_of(MANY)[kind]), np.random.default_rng(2)
    expected, refused, tried = outcomes(MANY, kind, file), 0, 2 if kernel == "numpy" else 40
    assert None not in expected
    for name, start, size, _ in table_of(file).tolist():
        bounds = [start, *range(start // PAGE * PAGE + PAGE, start + size, PAGE), start + size]
        pages = [slice(*bounds[page : page + 2]) for page in random.permutation(len(bounds) - 1)[:tried]]
        for damaged in [*pages, slice(bounds[1], bounds[-2])]:  # the last spares the pages that others share
            sound = file[damaged].copy()
            file[damaged] = ~sound if random.random() < 0.5 else 0
            for answer, right in zip(outcomes(MANY, kind, file), expected, strict=True):
                assert answer in (None, right), (name, damaged)
                refused += answer is None
            file[damaged] = sound
    assert refused


@pytest.mark.parametrize("has_core", [True, False])
def test_any_flipped_bit_and_any_cut_is_refused_by_a_whole_check(monkeypatch, has_core):
    sound = as_bytes(arrays_of(FEW)["features"])
    monkeypatch.setattr(native, "PATHS", native.PATHS * has_core)
    ArrayFile(sound.data).verify()
    for place in range(len(sound)):
        file = sound.copy()
        file[place] ^= 1 << place % 8
        with pytest.raises(Damaged):
            ArrayFile(file.data).verify()
    for size in (0, 7, 8, PAGE, PAGE + 4, len(body_of(sound)), len(sound) - 1):
        with pytest.raises(Damaged):
            ArrayFile(sound[:size].copy().data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_table_with_right_checksums_is_never_followed_out_of_the_file(monkeypatch, kind):
    random, sound, seen = np.random.default_rng(3), as_bytes(arrays_of(FEW)[kind]), set()
    for _ in range(150):
        body = body_of(file := sound.copy())
        table = table_of(file)
        for _ in range(random.integers(1, 3)):
            numbers = [table["offset"], table["size"], body[-8:].view(np.uint64)][random.choice(3, p=[0.45, 0.45, 0.1])]
            old = int(numbers[at := random.integers(len(numbers))])
            choices = [0, old + 64, old - 64, old + 4, old // 2, 2 * old, len(body), 2**63, 2**64 - 64]
            numbers[at] = choices[random.integers(len(choices))] % 2**64
        file[len(body) :] = array_file.as_array(_kernel.checksums(body.data, 0))
        seen.add(None in forged_outcomes(monkeypatch, kind, file))
    assert seen == {True, False}


@pytest.mark.parametrize("kind", KINDS)
def test_garbage_with_right_checksums_is_never_followed_out_of_its_array(monkeypatch, kind):
    """Any array may come last, where only the table lies between it and the end of the memory."""
    random, sound = np.random.default_rng(4), arrays_of(FEW)[kind]
    for name, array in sound.items():
        whole = np.dtype(f"u{array.itemsize}")
        for most in (1, min(800, np.iinfo(whole).max), np.iinfo(whole).max):
            arrays = sound | {name: random.integers(0, most, array.shape, whole, endpoint=True).view(array.dtype)}
            for last in (name, *random.choice([*sound], 3)):
                arrays[last] = arrays.pop(last)
                refused = None in forged_outcomes(monkeypatch, kind, as_bytes(arrays))
                # These say where other things are, or how many.
                assert not refused or name.endswith(("starts", "order", "sizes", "tuning"))


def test_parts_and_arrays_that_are_not_of_one_segment_are_refused():
    sketches, sets = (parts_of(FEW)[kind].compiled for kind in ("sketches", "sets"))
    fewer = LabelSets.in_memory(arrays_of(FEW)["sets"] | {"row_sets": np.zeros(FEW - 1, np.uint32)}).compiled
    model = np.array([*Calibration.usual(False, CLASSES), *TUNING])

    def search(segment, *constants, width=WIDTH):
        return _kernel.nearest_by_cosine(0, (segment,), np.ones(width, np.float32), 1, np.inf, 1, False, 0, *constants)

    assert search((sketches, None)) and search((sketches, None, sets, None), model)
    for arguments, width in (
        ([(sketches, None)], WIDTH - 1),
        ([(Keys.in_memory(arrays_of(FEW)["keys"]).compiled, None)], WIDTH),
        ([(sketches, np.zeros(21, np.uint32))], WIDTH),
        ([(sketches, None, sets, np.zeros(21, np.uint32)), model], WIDTH),
        ([(sketches, None, sets, None), model[1:]], WIDTH),
        ([(sketches, None, fewer, None), model], WIDTH),
    ):
        with pytest.raises((Damaged, ValueError)):
            search(*arguments, width=width)
