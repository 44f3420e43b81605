"""How the speed benchmarks time a call, and say which machine they ran on."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def mean_each(call: Callable[[Any], object], arguments: Iterable[Any]) -> float:
    """The mean time of a call. Not the median, which would hide the queries that pruning helps least."""
    return statistics.fmean(seconds(lambda: call(argument)) for argument in arguments)  # noqa: B023


def side_by_side(*measures: Callable[[], float], turns: int = 3) -> list[float]:
    """Each measure's median. They take turns, so that a busy moment falls on all alike."""
    return [
        statistics.median(times)
        for times in zip(*([measure() for measure in measures] for _ in range(turns)), strict=True)
    ]


def machine(*packages: str) -> str:
    cpu = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores; {versions}"
