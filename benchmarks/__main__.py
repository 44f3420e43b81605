"""Runs one command, and prints a table for each of its parts.

A command is a module. Its docstring is its help, and its `OPTIONS` map each option to its default. Each of its `PARTS`
is a function that takes the parsed options and yields the rows of a table, as dicts.
"""

import argparse
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

from tabulate import tabulate

import benchmarks
import hashdb


def parse(arguments: list[str]) -> argparse.Namespace:
    """Only the chosen command is imported, so the others need not work with this release of hashdb."""
    chooser = argparse.ArgumentParser("python -m benchmarks", description=benchmarks.__doc__)
    chooser.add_argument("command", choices=benchmarks.COMMANDS, help="each has its own --help")
    name = chooser.parse_args(arguments[:1]).command
    command = import_module(f"benchmarks.{name}")
    parts = {part.__name__.replace("_", "-"): part for part in command.PARTS}

    parser = argparse.ArgumentParser(f"{chooser.prog} {name}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = command.__doc__
    parser.add_argument("data", type=Path, help="the folder of Parquet files that docs/benchmarks.md describes")
    parser.add_argument("work", type=Path, help="a folder that keeps stores and indexes between runs")
    for option, default in ({"only": list(parts)} | command.OPTIONS).items():
        if isinstance(default, list):
            kind = {"nargs": "*", "type": type(default[0]), "choices": default if type(default[0]) is str else None}
        else:
            kind = {"type": type(default)}
        parser.add_argument(f"--{option}", default=default, help=f"default: {default}", **kind)
    run = parser.parse_args(arguments[1:])
    run.parts = {part: parts[part] for part in run.only}
    return run


if __name__ == "__main__":
    # Before NumPy and the peers are imported, which is when they read these.
    for variable in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "LANCE_CPU_THREADS", "RAYON_NUM_THREADS":
        os.environ[variable] = "1"
    os.environ.setdefault("LANCEDB_LOG", "error")
    run = parse(sys.argv[1:])
    run.work.mkdir(parents=True, exist_ok=True)
    print(f"{hashdb.__path__[0]}, on {os.cpu_count()} {platform.machine()} cores", flush=True)
    for name, part in run.parts.items():
        table = tabulate(part(run), "keys", "github", floatfmt=",.3f", intfmt=",")
        print(f"\n## {name}\n\n{table or 'Left out.'}", flush=True)
