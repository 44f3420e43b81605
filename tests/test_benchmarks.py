"""The benchmarks still import, and the docs name only commands and options that they have."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.__main__ import parse

    return parse


def documented():
    """Each call's command and options."""
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    return re.findall(r"python -m benchmarks (\w+)(?: DATA WORK)?([^`#\n]*)", text)


def test_the_docs_name_every_command_and_each_prints_its_help(parse, capsys):
    from benchmarks import COMMANDS

    assert {command for command, _ in documented()} == set(COMMANDS)
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            parse([command, "--help"])
        assert "--only" in capsys.readouterr().out


def test_every_call_in_the_docs_is_accepted(parse):
    for command, options in documented():
        assert parse([command, "DATA", "WORK", *options.split()]).parts
