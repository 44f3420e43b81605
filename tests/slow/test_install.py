"""The package as users get it, in environments of its own outside the checkout."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, chunk, pairs, saved
from test_server import search, serving

import hashdb
from hashdb.index.native import KERNELS
from hashdb.settings import METHODS

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """An environment with the lowest version of each dependency that pyproject.toml allows."""
    folder = tmp_path_factory.mktemp("oldest")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needed = [*project["dependencies"], *extras["formats"], *extras["keywords"]]
    for_tests = ["pytest", "pytest-xdist", "hypothesis", "pandas", "polars", "scikit-learn", "matplotlib"]
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", *(name.replace(">=", "==") for name in needed), *for_tests)
    return folder / "bin"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist, so a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+file://{ROOT}"}


def install(scripts, source, **environment):
    run(
        scripts / "pip",
        "install",
        "--force-reinstall",
        "--no-deps",
        "--no-cache-dir",
        source,
        env=os.environ | environment,
    )


@pytest.mark.parametrize(("form", "compiler"), [("wheel", True), ("sdist", True), ("git", True), ("sdist", False)])
def test_an_installed_hashdb_ingests_and_queries(oldest, built, tmp_path, form, compiler):
    install(oldest, built[form], **{} if compiler else {"CC": "false"})
    saved(chunk(), tmp_path / "c.parquet")
    np.save(tmp_path / "q.npy", CENTRES[1])

    def rows(*arguments):
        return json.loads(run(oldest / "hashdb", *arguments, "--format", "json", cwd=tmp_path))

    run(oldest / "hashdb", "ingest", "c.parquet", cwd=tmp_path)
    assert [row["labels"] for row in rows("query", "--image", "q.npy")] == [["bee"]] * 10
    assert rows("info")[0]["kernel"] == (KERNELS[0] if compiler else "numpy")


@pytest.mark.parametrize("method", METHODS)
def test_the_oldest_duckdb_gives_the_same_answers_from_the_stored_sql(oldest, path, method):
    query = CENTRES[:2].mean(axis=0).tolist()
    with hashdb.connect(path, method=method) as store:
        for first in (0, 100, 200):
            store.ingest(chunk(first, tags=[[]] * 40, seen=pa.nulls(40, pa.timestamp("ns", "UTC"))))
        store.delete(4)
        macros = [
            f"hashdb_search('image', {query}, k := 30, last_k := 3)",
            f"hashdb_encode('image', {query})",
            "hashdb_similar(5)",
        ]
        views = [f"hashdb_{name} ORDER BY ALL" for name in ("items", "labels", "codes", "features", "functions")]
        queries = [f"FROM {name}" for name in (*macros, *views)] + [
            "SELECT hashdb_hamming([-1, 3], [0, 1]) FROM hashdb_rounds"
        ]
        expected = [[list(row.values()) for row in store.sql(text).to_pylist()] for text in queries]
        assert list(map(tuple, expected[0])) == pairs(store.search("image", query, k=30, last_k=3))
    script = "import duckdb, json, sys; c = duckdb.connect(sys.argv[1], read_only=True)\n"
    script += "print(json.dumps([c.execute(query).fetchall() for query in sys.argv[2:]]))"
    assert json.loads(run(oldest / "python", "-c", script, path, *queries)) == expected


def test_a_wheel_built_on_a_later_python_keeps_none_alive_on_the_oldest(oldest, built, tmp_path):
    """From 3.12 on, None is immortal, and C that is compiled there may stop counting references to it."""
    if not (later := os.environ.get("LATER_PYTHON")):
        pytest.skip("set LATER_PYTHON to a Python 3.12 or later")
    run(later, "-m", "venv", tmp_path / "later")
    run(tmp_path / "later/bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, built["sdist"])
    install(oldest, next(tmp_path.glob("*-cp311-abi3-*.whl")))
    script = """import hashdb, numpy, sys
store, vectors = hashdb.connect("store.duckdb"), numpy.eye(8)
store.ingest({"image": vectors})
assert store.info()["kernel"] != "numpy"
for _ in range(2 * sys.getrefcount(None)):
    store.search("image", vectors[0])"""
    run(oldest / "python", "-c", script, cwd=tmp_path)


def test_the_server_runs_with_its_own_extra_alone(built, path, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "alone")
    run(tmp_path / "alone/bin/pip", "install", f"{built['wheel']}[server]")
    hashdb.connect(path).ingest(chunk(rows=2, at=pa.array([1, 2], pa.timestamp("ns"))))
    with serving(path, python=tmp_path / "alone/bin/python") as client:
        assert search(client, id=0, columns=["at"])[0]["metadata"] == {"at": "1970-01-01 00:00:00.000000002"}


def test_the_lowest_versions_pass_the_core_tests(oldest, built, tmp_path):
    install(oldest, built["wheel"])
    names = "slow server embeddings/test_pictures.py search/test_keywords.py"
    names += " test_benchmarks.py test_docs.py test_langchain.py test_notebook.py test_surface.py"
    # Those need extras. These are slow, and test hashdb's own arithmetic more than its use of the dependencies.
    names += " index/test_kernel.py index/test_fuzz.py index/test_cosine.py write/test_history.py test_model.py"
    left_out = [f"--ignore={ROOT}/tests/{name}" for name in names.split()]
    two_at_a_time = ["-n", "2", "--dist", "loadfile"]
    run(oldest / "pytest", "-q", "-p", "no:cacheprovider", *two_at_a_time, ROOT / "tests", *left_out, cwd=tmp_path)
