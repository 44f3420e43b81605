"""Prints the bytes that a searching process holds above its imports, when warm and at its peak. Linux only.

python benchmarks/memory.py STORE
"""

import re
import sys
from pathlib import Path

import numpy as np

from hashdb import connect


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


if __name__ == "__main__":
    imported = resident("VmRSS")
    with connect(sys.argv[1], read_only=True, threads=1) as store:
        for query in np.random.default_rng(0).normal(size=(20, store.info()["modalities"]["image"]["width"])):
            store.search("image", query)
        print(resident("VmRSS") - imported, resident("VmHWM") - imported)
