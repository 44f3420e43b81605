"""The pages whose examples embed words."""

import pytest
from manual import blocks, run


@pytest.mark.parametrize("page", ["README.md", "docs/changes.md"])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(blocks(page))
