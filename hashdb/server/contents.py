"""Keeps a request's strings away from any modality that would read them as paths."""

from typing import Any

from hashdb.errors import InputError
from hashdb.schema import Content, Modality, Words
from hashdb.server.bodies import Classify, Search


def require(name: str, modality: Modality, content: Content) -> None:
    """Of an item."""
    if (own := modality.encoder and modality.encoder.content) != content:
        raise InputError(f"The modality {name!r} takes vectors{f' or {own}' if own else ''}, not {content}.")


def require_of_query(name: str, modality: Modality, content: Content) -> None:
    if not (modality.encoder and modality.encoder.takes(content)):
        require(name, modality, content)


def query(asked: Search | Classify) -> list[Any] | None:
    """Always a list, since a lone string could name a .npy file."""
    return [*map(Words, asked.texts)] if asked.texts else asked.vectors or asked.pictures
