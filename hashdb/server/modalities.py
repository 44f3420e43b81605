"""Keeps a request's strings away from any modality that would read them as paths."""

from collections.abc import Mapping
from typing import Any

from hashdb.errors import InputError
from hashdb.schema import Content


def require(info: Mapping[str, Any], name: str, content: Content | None = None) -> None:
    """Refuses a modality that the store lacks, or one whose encoder does not read `content`."""
    modalities = info["modalities"]
    if name not in modalities:
        raise InputError(f"There is no modality {name!r}. The store has {', '.join(modalities)}.")
    if content and (own := modalities[name].get("content")) != content:
        raise InputError(f"The modality {name!r} takes vectors{f' or {own}' if own else ''}, not {content}.")
