"""The manual's examples run, and its reference pages agree with the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from hashdb.cli import main

from hashdb import limits

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh|sql)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(examples):
    """In the current folder. Lines that set a machine up, or that start a server, are left to their own tests."""
    names, path = {}, f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in examples:
        if language == "python":
            exec(code, names)
        elif language == "sql":
            with duckdb.connect("hashdb.duckdb", read_only=True) as connection:
                for statement in connection.extract_statements(code):
                    assert connection.execute(statement).fetchall() or statement.type == duckdb.StatementType.SET
        else:
            script = re.sub(r"(?m)^(make|pip|hashdb serve) .*", "", code)
            subprocess.run(["bash", "-euc", script], env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/python.md", "docs/sql.md"])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_files, make_store = blocks("docs/guide.md")[:2]
    before = {"docs/guide.md": [], "docs/sql.md": [make_files, make_store]}.get(page, [make_files])
    assert blocks(page)
    run([*before, *blocks(page)])


@pytest.mark.parametrize("name", main.commands)
def test_each_command_and_option_is_documented(name):
    text = "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "evaluate.md", "server.md"))
    assert f"`hashdb {name}" in text
    flags = [flag for option in main.commands[name].params for flag in option.opts if flag.startswith("-")]
    assert [flag for flag in flags if not re.search(rf"`{flag}\b", text)] == []


def test_the_stated_limits_are_the_real_ones():
    text = (ROOT / "docs/promises.md").read_text()
    assert [
        name for name, value in vars(limits).items() if name.startswith("MAX_") and f"| {value:,}" not in text
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
