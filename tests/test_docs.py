"""The manual's examples run, and its reference pages agree with the code."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from hashdb.cli import main

import hashdb
from hashdb import limits

ROOT = Path(__file__).parent.parent
RUNNABLE = ("tutorial", "guide", "applications", "python", "rankings", "sql", "labels", "keywords", "integrations")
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
                hashdb.register(connection)
                for statement in connection.extract_statements(code):
                    assert connection.execute(statement).fetchall() or statement.type == duckdb.StatementType.SET
        else:
            script = re.sub(r"(?m)^(make|pip|hashdb serve) .*", "", code)
            subprocess.run(["bash", "-euc", script], env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_files, make_store = blocks("docs/guide.md")[:2]
    before = {"docs/guide.md": [], "docs/tutorial.md": [], "docs/sql.md": [make_files, make_store]}.get(
        page, [make_files]
    )
    assert blocks(page)
    run([*before, *blocks(page)])


def test_the_support_desk_runs_as_written():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/support_desk.py"], text=True).splitlines()
    assert "probably cards" in printed[0] and "probably travel" in printed[-2]


def section(page, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", (ROOT / "docs" / page).read_text(), re.M | re.S)[1]


def first_cells(text):
    return re.findall(r"(?m)^\| (.*?) \|", text)


@pytest.mark.parametrize("name", main.commands)
def test_a_commands_own_table_has_exactly_its_options(name):
    assert any(cell.startswith(f"`hashdb {name}") for cell in first_cells(section("cli.md", "Command line")))
    pages = {"evaluate": ("evaluate.md", "Options"), "serve": ("server.md", "Options")}
    pages |= {own: ("labels.md", own) for own in ("classify", "duplicates", "audit", "suggest")}
    text = section("cli.md", "Every command")
    if name in pages or f"\n## {name}\n" in (ROOT / "docs/cli.md").read_text():
        text += section(*pages.get(name, ("cli.md", name)))
    options = main.commands[name].params
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts) if flag.startswith("-")}
    documented = set(re.findall(r"`(-[\w-]+)", " ".join(first_cells(text))))
    assert documented - {"--format"} == flags - {"--format"}


def test_every_public_method_is_in_the_table_and_every_keyword_is_described():
    methods = {name: one for name, one in vars(hashdb.Store).items() if name[0] != "_" and inspect.isfunction(one)}
    page = (ROOT / "docs/python.md").read_text()
    assert set(re.findall(r"`(\w+)\(", " ".join(first_cells(page)))) == methods.keys()
    for name, method in {"connect": hashdb.connect, **methods}.items():
        options = main.commands[command].params if (command := name.replace("search", "query")) in main.commands else []
        described = {flag.lstrip("-").replace("-", "_") for option in options for flag in option.opts}
        described |= set(re.findall(r"\w+", " ".join(re.findall(rf"`{name}\((.*?)\)`", page))))
        assert set(inspect.signature(method).parameters) - {"self"} - described == set(), name


def test_the_stated_limits_are_the_real_ones():
    stated = re.findall(r"(?m)^\|[^|]*\| ([\d,]+\d)", section("promises.md", "Limits"))
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
