"""One program must answer under the working tree as it does under the last release.

Answers may gain fields, and no more. `-k "not spark and not encoders"` selects the quick part.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

#: The last is what the tree is compared with. Each one's stores must open, answer the same, and grow.
RELEASES = {"0.1": "6ef5621", "0.2": "7558a91"}
LAST = max(RELEASES)
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
QUICK = ["create", "python", "live", "commands", "live_commands", "evaluate", "http"]
#: The lines of the surface that only a slow part can use.
SLOW = {"spark": r"hashdb\.spark", "encoders": r"encoder\b|prefix|skip.unreadable|\.(texts|pictures|content|revision)$"}


def contents(folder):
    """Of the stores' own files. A reader may make an index folder beside them."""
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.glob("*.duckdb")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    @functools.cache
    def install(release):
        folder = tmp_path_factory.mktemp("installed")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"git+{ROOT.as_uri()}@{RELEASES[release]}"], check=True)
        return folder

    return install


@pytest.fixture(scope="module")
def run(installed, tmp_path_factory):
    """Runs a part of the program, once, in a copy of the folder that `start` left: a release and a part."""

    @functools.cache
    def run(side, part, start):
        folder = tmp_path_factory.mktemp(f"{side}-{part}")
        if start:
            shutil.copytree(run(*start, None)["folder"], folder, dirs_exist_ok=True)
        before = contents(folder)
        release = None if side == "tree" else installed(side)
        scripts = release / "bin" if release else sysconfig.get_path("scripts")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HASHDB_")} | {
            "PYTHONPATH": str(release or ""),
            "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, HERE / "release_program.py", part]
        if part == "locked":
            for path in (*folder.iterdir(), folder):
                path.chmod(0o555)
            # Root ignores permissions until it gives up the right to.
            command[:0] = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
        try:
            result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
        finally:
            folder.chmod(0o755)
        assert result.returncode == 0, f"under {side}: {result.stderr[-4000:]}"
        printed = json.loads(result.stdout.splitlines()[-1])
        assert printed["files"]
        for file in (Path(file).resolve() for file in printed["files"]):
            in_tree = file.is_relative_to(ROOT) and "site-packages" not in file.relative_to(ROOT).parts
            assert file.is_relative_to(release) if release else in_tree, file
        return printed | {"folder": folder, "before": before}

    return run


def differences(old, new, where=()):
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            yield from differences(old[name], new.get(name, "<missing>"), (*where, name))
    elif where[-1] == "types" and isinstance(new, list):
        # A table may gain columns, after those it had.
        if new[: len(old)] != old:
            yield f"{where}: {old} became {new}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*where, place))
    elif type(old) is not type(new) or (old != new and repr(old) != repr(new)):  # NaN is itself, and -0.0 is 0.0
        reranked = "rerank" in where[0] and where[-1] == "distance" and type(old) is type(new)
        if not (reranked and abs(old - new) <= 0.001):
            yield f"{where}: {old!r:.200} became {new!r:.200}"


def compare(run, part, start):
    old, new = (run(side, part, start) for side in (LAST, "tree"))
    assert old["answers"]
    found = list(differences(old["answers"], new["answers"]))
    assert not found, "\n".join([f"{len(found)} differences", *found[:20]])
    return new


def start_of(part):
    if part == "spark" and not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java")
    return None if part == "create" else (LAST, "create_album" if part == "encoders" else "create")


@pytest.mark.parametrize("part", [*QUICK, *SLOW])
def test_a_program_answers_as_under_the_release(run, part):
    compare(run, part, start_of(part))


@pytest.mark.parametrize("start", ["create", "create_album"], ids=["vectors", "encoders"])
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("part", ["read", "locked"])
def test_released_stores_answer_the_same_and_reading_leaves_their_bytes_alone(run, part, release, start):
    new = compare(run, part, (release, start))
    untouched = contents(new["folder"]) == new["before"] != {}
    assert untouched


@pytest.mark.parametrize("release", RELEASES)
def test_released_stores_go_on_growing_as_under_the_release(run, release):
    compare(run, "grow", (release, "create"))


def needs(line):
    """What the program must have recorded, to count as using a line of the surface."""
    if line.startswith("cli"):
        _, command, flag, *choices = line.replace("|", " ").split()
        name = f"cli {command} {flag if flag.startswith('-') else 'ARGUMENT'}"
        return {name, *(f"{name} {choice}" for choice in choices)}
    if line.startswith("setting"):
        return {line.split("=")[0]}
    return {re.sub(r"^([\w.]+)\(\**(\w+).*", r"\1(\2)", line)}


@pytest.mark.parametrize("group", ["quick", *SLOW])
def test_the_program_uses_all_of_the_released_surface(run, group):
    surface = subprocess.check_output(["git", "show", f"{RELEASES[LAST]}:tests/surface.txt"], cwd=ROOT, text=True)
    needed = {
        name
        for line in surface.splitlines()
        if group == next((slow for slow, pattern in SLOW.items() if re.search(pattern, line)), "quick")
        for name in needs(line)
    }
    parts = [*QUICK, "read"] if group == "quick" else [group]
    used = {name for part in parts for name in run(LAST, part, start_of(part))["used"]}
    assert needed
    assert sorted(needed - used) == []


@pytest.mark.parametrize(
    ("name", "new", "allowed"),
    [
        ("search", {"distance": 1.0, "ids": [1], "added": 0}, True),
        ("rerank", {"distance": 1.0009, "ids": [1]}, True),
        ("rerank", {"distance": 1.002, "ids": [1]}, False),
        ("search", {"distance": 1.0009, "ids": [1]}, False),
        ("search", {"distance": 1, "ids": [1]}, False),
        ("search", {"distance": 1.0, "ids": [1, 2]}, False),
        ("search", {"distance": 1.0}, False),
    ],
)
def test_an_answer_may_gain_fields_but_not_change_or_lose_any(name, new, allowed):
    assert (not list(differences({name: {"distance": 1.0, "ids": [1]}}, {name: new}))) == allowed
