"""The manual's examples run, and its reference pages agree with the code."""

import dataclasses
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest
from hashdb.cli import main
from manual import ROOT, blocks, run

import hashdb
from hashdb import limits

#: The README and changes.md use real models, and are among the slow tests.
ON_THE_TUTORIALS_STORE = ("search", "keywords", "sql", "labels", "evaluate", "applications", "upkeep", "langchain")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("tutorial")):
        run(blocks("docs/tutorial.md"))
    return folder


@pytest.mark.parametrize("page", ON_THE_TUTORIALS_STORE)
def test_a_pages_examples_run_after_the_tutorials(page, tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tutorial, tmp_path / "copy"))
    run(blocks(f"docs/{page}.md"))


def test_the_commands_that_are_not_run_have_real_options():
    scripts = "".join(code for page in PAGES for _, code in blocks(page, "sh"))
    lines = re.findall(r"(?m)^hashdb (.*)", scripts)
    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.commands[name].make_context(name, arguments)


def test_the_support_desk_runs_as_written():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/support_desk.py"], text=True).splitlines()
    assert "probably cards" in printed[0] and "probably travel" in printed[-2]


def test_the_command_reference_is_current():
    page = runpy.run_path(ROOT / "docs/write_cli.py")["page"]()
    assert (ROOT / "docs/cli.md").read_text() == page, "run python docs/write_cli.py"


def test_every_public_method_keyword_and_field_is_described():
    methods = {name: one for name, one in vars(hashdb.Store).items() if name[0] != "_" and inspect.isfunction(one)}
    page = (ROOT / "docs/python.md").read_text()
    assert set(re.findall(r"`(\w+)\(", page)) == methods.keys()
    assert {field.name for field in dataclasses.fields(hashdb.Report)} <= set(re.findall(r"`(\w+)`", page))
    for name, method in {"connect": hashdb.connect, **methods}.items():
        command = main.commands.get(name.replace("search", "query").replace("_", "-"))
        described = {option.name for option in command.params} if command else set()
        described |= set(re.findall(r"\w+", " ".join(re.findall(rf"\b{name}\((.*?)\)`", page))))
        assert set(inspect.signature(method).parameters) - {"self"} - described == set(), name


def test_the_stated_limits_are_the_real_ones():
    stated = re.findall(r"(?m)^\|[^|]*\| ([\d,]+\d)", (ROOT / "docs/promises.md").read_text())
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
