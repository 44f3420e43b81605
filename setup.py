"""Builds the C kernel. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

INDEX = Path("hashdb/index")

setup(
    ext_modules=[
        Extension(
            "hashdb.index._kernel",
            sources=sorted(map(str, INDEX.glob("*/*.c"))),
            depends=sorted(map(str, INDEX.glob("*/*.h"))),
            extra_compile_args=["-O3", "-fvisibility=hidden"],
            libraries=["m"],
            py_limited_api=True,
            # Without a compiler the install goes on, and searches use the NumPy twin.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
