"""The one file that `make extension` builds, in the DuckDB shell, in Node, and in the oldest DuckDB."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_nearest import QUERY, RANKS, large, originals

import hashdb

__all__ = ["large", "originals"]  # fixtures

ROOT = Path(__file__).parents[2]
LOAD = f"LOAD '{ROOT / 'build/hashdb.duckdb_extension'}'"
SEARCHES = " UNION ALL ".join(
    f"SELECT id::INTEGER AS id, distance FROM hashdb_nearest('image', {QUERY}::DOUBLE[], rank := '{rank}')"
    for rank in RANKS
)
NODE = """import { DuckDBInstance } from "@duckdb/node-api";
const [path, load, query] = process.argv.slice(1);
const instance = await DuckDBInstance.create(path, { allow_unsigned_extensions: "true", access_mode: "READ_ONLY" });
const connection = await instance.connect();
await connection.run(load);
console.log(JSON.stringify((await connection.runAndReadAll(query)).getRowObjects()));"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture
def expected(large):
    hits = [hashdb.connect(large).search("image", QUERY, rank=rank).drop_columns("query") for rank in RANKS]
    return [row for table in hits for row in table.to_pylist()]


def test_in_the_shell(large, expected):
    shell = [Path(sys.executable).with_name("duckdb"), "-readonly", "-json", large, "-c", f"{LOAD}; {SEARCHES}"]
    assert json.loads(run(shell[0], "-unsigned", *shell[1:])) == expected
    assert "unsigned" in subprocess.run(shell, capture_output=True, text=True).stderr


def test_in_node(large, expected, tmp_path):
    run("npm", "install", "--prefix", tmp_path, "--no-audit", "--no-fund", "@duckdb/node-api")
    assert json.loads(run("node", "--input-type=module", "-e", NODE, large, LOAD, SEARCHES, cwd=tmp_path)) == expected


def test_in_the_oldest_duckdb(tmp_path):
    oldest = re.search(r'"duckdb>=(.*?)"', (ROOT / "pyproject.toml").read_text())[1]
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "oldest", f"duckdb=={oldest}")
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": str(tmp_path / "oldest")}}
    assert run(sys.executable, "-c", "import duckdb; print(duckdb.__version__)", **options).strip() == oldest
    tests = ["--basetemp", tmp_path / "tests", "tests/slow/test_extension.py"]
    run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, **options)
