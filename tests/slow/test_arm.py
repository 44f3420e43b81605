"""The C core's NEON paths, built for Arm and run under emulation, against the NumPy twins."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from hashdb.bits import pack
from hashdb.index import codes, scan
from hashdb.index.cosine.nearest import METRICS, CosineQuery, CosineSegment, nearest
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.weights import Weights

KERNEL = Path(__file__).parents[2] / "hashdb/index/kernel"


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    sources = [Path(__file__).with_name("arm_searches.c"), *KERNEL.glob("*.c")]
    flags = "-O2", "-static", "-Wall", "-Wextra", "-Werror", f"-I{KERNEL}"
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", folder / "searches"], check=True)

    def hits(path, part, queries):
        (folder / "part").write_bytes(part.buffer)
        (folder / "queries").write_bytes(queries.tobytes())
        command = ["qemu-aarch64", "./searches", path, part.KIND, "part", "queries"]
        return np.array(subprocess.check_output(command, cwd=folder).split(), float).reshape(-1, 2).T

    return hits


@pytest.mark.parametrize(("count", "width"), [(9000, 100), (70, 4096)])
def test_neon_finds_the_nearest_vectors_that_the_twin_does(on_arm, monkeypatch, count, width):
    random, arrivals = np.random.default_rng(0), np.arange(count, dtype=np.uint32)
    vectors = random.normal(size=(50, width))[random.integers(0, 50, count + 10)]
    vectors, queries = np.split((vectors + random.normal(size=vectors.shape)).astype(np.float32), [count])
    sketches = Sketches.in_memory(build_sketches(arrivals, np.zeros(width), [(arrivals, vectors)]))
    monkeypatch.setenv("HASHDB_KERNEL", "numpy")
    asked = [CosineQuery(query, 10, metric=metric) for query in queries for metric in METRICS]
    twins, distances = np.hstack([nearest([CosineSegment(sketches)], query) for query in asked])
    found = on_arm("neon", sketches, queries)
    assert np.array_equal(found, on_arm("portable", sketches, queries))
    assert (same := found[0] == twins).mean() > 0.97
    assert np.allclose(found[1][same], distances[same], rtol=1e-5, atol=1e-3 * (width > 1000))


@pytest.mark.parametrize(("bits", "heaviest"), [(64, 1), (128, 1), (192, 100)])
@pytest.mark.parametrize("pruned", [True, False])
def test_neon_finds_the_nearest_codes_that_the_twin_does(on_arm, monkeypatch, bits, heaviest, pruned):
    random = np.random.default_rng(bits)
    stored = (random.random((20, bits)) < 0.5)[random.integers(0, 20, 5000)] ^ (random.random((5000, bits)) < 0.1)
    segment = codes.in_memory(pack(stored), range(32) if pruned else None)
    signed = (np.where(stored[:10], 1, -1) * random.integers(1, heaviest + 1, (10, bits))).astype(np.int16)
    monkeypatch.setenv("HASHDB_KERNEL", "numpy")
    twins, _ = scan.nearest((segment,), Weights(signed, np.zeros(10, np.int64)), 10)
    assert np.array_equal(on_arm("neon", segment.blocks, signed), [twins.arrivals, twins.distances])
