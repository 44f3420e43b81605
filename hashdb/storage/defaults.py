"""DuckDB's settings as hashdb's SQL expects them. An application may have changed them for its whole instance."""

import duckdb

from hashdb.errors import StoreError
from hashdb.storage.transaction import Connection

#: Each setting, and the ways in which DuckDB spells the value that is needed.
NEEDED = {
    "default_order": ("ASC", "ASCENDING"),
    "default_null_order": ("NULLS_LAST",),
    "default_collation": ("",),
    "integer_division": ("false",),
    "preserve_identifier_case": ("true", "preserve_case"),
    "arrow_output_version": ("1.0",),  # which has no list views, string views or short decimals
    "arrow_large_buffer_size": ("false",),
    "arrow_lossless_conversion": ("false",),
}
#: These change no answer. Rows that are stored in their order of arrival are found faster.
PREFERRED = {"preserve_insertion_order": ("true",), "enable_progress_bar": ("false",)}

_ALL = NEEDED | PREFERRED
_CURRENT = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _ALL)


def restore(connection: Connection) -> None:
    """For this connection alone, which must be hashdb's own."""
    [current] = connection.execute(_CURRENT).fetchall()
    for (name, wanted), value in zip(_ALL.items(), current, strict=True):
        if str(value).lower() not in map(str.lower, wanted):
            try:
                connection.execute(f"SET SESSION {name} = '{wanted[0]}'")
            except duckdb.InvalidInputException as error:
                if name in NEEDED:
                    raise StoreError(
                        f"hashdb cannot work under DuckDB's setting {name} = {value}, and the configuration is locked. "
                        "Set it with SET SESSION instead, or leave it unlocked."
                    ) from error
