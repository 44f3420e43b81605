import shutil

import pytest
from samples import chunk

import hashdb


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    file = tmp_path_factory.mktemp("storage") / "store.duckdb"
    hashdb.connect(file, method="cph", bits=16).ingest(chunk())
    return file


@pytest.fixture
def file(made, path):
    """`path`, with a store of 40 items at it."""
    return shutil.copy(made, path)
