"""Runs the examples of a page of the manual, in the current folder."""

import re
import shlex
import subprocess
from pathlib import Path

import duckdb
from click.testing import CliRunner
from hashdb.cli import main

import hashdb

ROOT = Path(__file__).parent.parent


def blocks(page, languages="python|console|sql"):
    """Those marked `sh` need the reader's own files or tools, and are not run."""
    return re.findall(rf"^```({languages})\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(examples):
    assert examples
    names, statements = {}, []
    for language, code in examples:
        if language == "python":
            exec(code, names)
        elif language == "sql":
            statements += duckdb.extract_statements(code)
        else:
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.M):
                run_command(command, shown)
    if statements:
        with duckdb.connect("hashdb.duckdb", read_only=True) as connection:
            hashdb.register(connection)
            for statement in statements:
                assert connection.execute(statement).fetchall() or statement.type == duckdb.StatementType.SET


def run_command(command, shown):
    """`cat` makes the file that it shows. hashdb runs in this process, since starting another takes half a second."""
    program, *arguments = shlex.split(command)
    if program == "cat":
        Path(*arguments).write_text(shown)
    elif program == "hashdb":
        expanded = [str(own) for one in arguments for own in (sorted(Path().glob(one)) if "/*" in one else [one])]
        result = CliRunner().invoke(main, expanded, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert not shown or steady(result.output) == steady(shown), f"$ {command}\n{result.output}"
    else:
        subprocess.run(["bash", "-euc", command], check=True)


def steady(output):
    """Its words, without the figures that differ between machines: fractions, and all that a table has."""
    return re.sub(r"--+|[\d,.]+\b" if "---" in output else r"\d+\.\d+", "", output).split()
