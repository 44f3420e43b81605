"""Ids are signed 64-bit integers or strings, and always come back exactly as given."""

INT64 = range(-(2**63), 2**63)


def as_integer(text: str) -> int | None:
    """The id that is written exactly so, if it is an integer: "7" is, and "007" is not."""
    try:
        return int(text) if str(int(text)) == text and int(text) in INT64 else None
    except ValueError:
        return None


def as_stored(value: object, id_type: str) -> int | str | None:
    """An id that a user typed or passed, in the store's type. None if no item could have it."""
    return str(value) if id_type == "VARCHAR" else as_integer(str(value))
