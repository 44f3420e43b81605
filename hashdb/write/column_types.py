"""A chunk's metadata against the stored columns' types, checked before any time goes into training."""

from typing import Any

import pyarrow as pa

from hashdb.io.batches import metadata_names
from hashdb.io.spool import Spool
from hashdb.storage import metadata
from hashdb.write import sources
from hashdb.write.state import StoreState


def check(state: StoreState, given: Any, source: str, rows: Spool, thorough: bool = False) -> list[str]:
    """Gives notes. Unless `thorough`, it looks only at text that meets another type, and leaves the rest to the commit.

    A file's types may have been guessed, so its text may turn out to be numbers, or stored numbers to be codes. A
    program that passes text for a number has made a mistake.
    """
    held = state.context.metadata
    names = [
        name
        for name in metadata_names(rows.schema)
        if name in held and (thorough or (held[name] != "VARCHAR" and rows.schema.field(name).type == pa.string()))
    ]
    if not names:
        return []
    with state.reading() as db:
        wider = metadata.wider_types(db, held, rows.reader, names, source, lenient=sources.is_file(given))
    return [
        f"The column {name!r} held {held[name]}, and is text from now on, since {source} has values that are not."
        for name, kind in wider.items()
        if kind == "VARCHAR"
    ]
