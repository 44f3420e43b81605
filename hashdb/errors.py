"""Errors a user can cause. Each message names the cause and, where there is one, the cure."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self


class Option(NamedTuple):
    """An option that a message names, by its Python keyword. Each front end spells it its own way."""

    name: str
    value: object = None

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, bool) else json.dumps(self.value, ensure_ascii=False)
        return self.name if self.value is None else f"{self.name}={value}"


class Message(str):
    """The text of an error or a note, as Python spells it. It remembers which parts are options."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message


def spelled(text: str | Option, spell: Callable[[Option], str]) -> str:
    """`text`, with each option in it as `spell` writes it."""
    if isinstance(text, Option):
        return spell(text)
    return "".join(spelled(part, spell) for part in text.parts) if isinstance(text, Message) else text


class Error(Exception):
    """The base of every error a user can cause."""

    def __init__(self, *parts: str | Option) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)


class InputError(Error):
    """A chunk, a query or an option is not what hashdb expects. Nothing was written."""


class StoreError(Error):
    """The store is missing, damaged, read-only, or in a newer format."""


class NoStoreError(StoreError):
    #: The collections that the file does have.
    collections: Sequence[str] = ()


class BusyError(StoreError):
    """Another process held the store for longer than the time-out."""


class Damaged(Exception):
    """A part of the index is not what was written. Its reader has the index made again, so no user sees this."""


def summary(error: BaseException) -> str:
    """Another library's message on one line: its cause and any hint, without the echoed SQL or stack trace."""
    return " ".join(str(error).strip().split("\n\n")[0].splitlines()[:2])[:400]


def failed_query(error: Exception) -> InputError:
    return InputError(f"The query failed: {summary(error)}")


def missing_extra(extra: str, purpose: str, error: ImportError) -> Error:
    return Error(
        f"{purpose} needs the {extra} extra ({error.name} is not installed). "
        f'In your copy of hashdb, run: pip install ".[{extra}]"'
    )
