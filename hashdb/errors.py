"""Errors a user can cause. Each message names the cause and, where there is one, the cure."""


class Error(Exception):
    """The base of every error a user can cause."""


class InputError(Error):
    """A chunk, a query or an option is not what hashdb expects. Nothing was written."""


class StoreError(Error):
    """The store is missing, damaged, read-only, or in a newer format."""


class BusyError(StoreError):
    """Another process held the store for longer than the time-out."""
