"""Keeps a request's strings away from any modality that would read them as paths."""

from hashdb.errors import InputError
from hashdb.schema import Content, Modality


def require(name: str, modality: Modality, content: Content) -> None:
    if (own := modality.encoder and modality.encoder.content) != content:
        raise InputError(f"The modality {name!r} takes vectors{f' or {own}' if own else ''}, not {content}.")
