"""The C core, if it was built, and which of its instruction sets to use. Every caller has a NumPy twin."""

import os

from hashdb.errors import InputError

#: As `kernel/cpu.h` numbers them.
_NAMES = ["portable", "neon" if os.uname().machine in ("aarch64", "arm64") else "avx2", "avx512"]

try:
    from hashdb.index import _kernel as core

    PATHS = _NAMES[core.fastest_path() :: -1]
except ImportError:
    PATHS = []

__all__ = ["core"]

KERNELS = [*PATHS, "numpy"]
_NUMBERS = {name: number for number, name in enumerate(_NAMES)}


def kernel() -> str:
    """The fastest path, or the one `HASHDB_KERNEL` names."""
    name = os.environ.get("HASHDB_KERNEL") or KERNELS[0]
    if name not in KERNELS:
        raise InputError(f"HASHDB_KERNEL is {name!r}, but this machine has only {', '.join(KERNELS)}.")
    return name


def path() -> int | None:
    """The core's number for that path, or None for NumPy."""
    return _NUMBERS.get(kernel())
