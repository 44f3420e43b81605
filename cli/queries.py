"""The options that give a query, for the commands that take one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import click

import hashdb

from .options import encoding_option, pairs, stacked

T = TypeVar("T")

query_options = stacked(
    click.option("--image", metavar="FILE", help="A file of vectors, a JSON list, a picture, or - for standard input."),
    click.option("--text", metavar="WORDS|FILE", help="The same, or words, or a .txt file of them."),
    click.option(
        "--vector", metavar="NAME=FILE", multiple=True, callback=pairs, help="The same, for a modality of any name."
    ),
    encoding_option,
)


def given(image: str | None, text: str | None, vector: dict[str, str]) -> list[tuple[str, str]]:
    """Each modality that was named, and its argument."""
    return [(name, value) for name, value in (("image", image), ("text", text), *vector.items()) if value is not None]


def opened(value: str | None, encoding: str) -> AbstractContextManager[Any]:
    """The usual query, a .npy file, is spared the import of the other readers."""
    if value is None or value.lower().endswith(".npy"):
        return nullcontext(value)
    from hashdb.io.query_files import from_argument

    return from_argument(value, click.open_file("-", "rb"), encoding)


def in_modality(store: "hashdb.Store", modality: Any, by_image: bool, ask: Callable[[Any], T]) -> T:
    """`--image` also reaches a store's only modality, if that has a name such as `embedding`."""
    try:
        return ask(modality)
    except hashdb.InputError:
        names = list(store.info()["modalities"])
        if not by_image or len(names) > 1 or names[0] in ("image", "text"):
            raise
    answer = ask(names[0])
    click.echo(f"This store has no modality 'image', so its only one, {names[0]!r}, was searched.", err=True)
    return answer
