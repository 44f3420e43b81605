"""Makes a shared library into a DuckDB extension, by adding the 512 bytes that DuckDB looks for at its end.

python add_footer.py LIBRARY EXTENSION VERSION
"""

import platform
import sys
from pathlib import Path

#: The oldest stable C API, which every later DuckDB has too.
API_VERSION = "v1.2.0"
SYSTEMS = {"Linux": "linux", "Darwin": "osx"}
MACHINES = {"x86_64": "amd64", "aarch64": "arm64", "arm64": "arm64"}


def footer(version: str) -> bytes:
    """Eight fields of 32 bytes, the last first, and then room for a signature."""
    target = f"{SYSTEMS[platform.system()]}_{MACHINES[platform.machine()]}"
    fields = ["4", target, API_VERSION, version, "C_STRUCT", "", "", ""]
    return b"".join(field.encode().ljust(32, b"\0") for field in reversed(fields)) + bytes(256)


if __name__ == "__main__":
    library, extension, version = sys.argv[1:]
    Path(extension).unlink(missing_ok=True)  # a process that has the old one loaded keeps it
    Path(extension).write_bytes(Path(library).read_bytes() + footer(version))
