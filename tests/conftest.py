import json
import subprocess
import sys

import pytest
from hypothesis import settings

import hashdb

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.duckdb"


@pytest.fixture
def store(path):
    """A store that its first ingest will create."""
    with hashdb.connect(path) as opened:
        yield opened


@pytest.fixture
def cli(tmp_path, path):
    """Runs the real command in its own process, on the store at `path`."""

    def run(*arguments, ok=True):
        command = [sys.executable, "-m", "hashdb.cli", *map(str, arguments), "--db", str(path)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert (result.returncode == 0) == ok, result.stderr
        assert "Traceback" not in result.stderr
        return result

    run.rows = lambda *arguments: json.loads(run(*arguments, "--format", "json").stdout)
    return run
