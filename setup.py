"""Builds the C kernel. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("hashdb/index/kernel")

setup(
    ext_modules=[
        Extension(
            "hashdb.index._kernel",
            sources=sorted(map(str, KERNEL.glob("*.c"))),
            depends=sorted(map(str, KERNEL.glob("*.h"))),
            extra_compile_args=["-O3"],
            py_limited_api=True,
            # Without a compiler the install goes on, and searches use the NumPy twin.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
