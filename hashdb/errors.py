"""Errors a user can cause. Each message names the cause and, where there is one, the cure."""


class Error(Exception):
    """The base of every error a user can cause."""


class InputError(Error):
    """A chunk, a query or an option is not what hashdb expects. Nothing was written."""


class StoreError(Error):
    """The store is missing, damaged, read-only, or in a newer format."""


class BusyError(StoreError):
    """Another process held the store for longer than the time-out."""


def summary(error: BaseException) -> str:
    """Another library's message on one line: its cause and any hint, without the echoed SQL or stack trace."""
    return " ".join(str(error).strip().split("\n\n")[0].splitlines()[:2])[:400]


def missing_extra(extra: str, purpose: str, error: ImportError) -> Error:
    return Error(
        f"{purpose} needs the {extra} extra ({error.name} is not installed). "
        f'In your copy of hashdb, run: pip install ".[{extra}]"'
    )
