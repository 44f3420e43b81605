"""Checks a store against the checksums its rounds recorded, and its tables against each other."""

import hashlib
from collections.abc import Iterable, Iterator
from importlib.resources import files

import numpy as np

from hashdb.bits import Codes, words_for
from hashdb.storage import functions
from hashdb.storage.catalog import Catalog, RoundRecord, round_records
from hashdb.storage.entries import LOAD_ROWS, codes_of
from hashdb.storage.sqltext import Connection, stream, word_columns


def codes_checksum(batches: Iterable[Codes]) -> str:
    """Of a round's codes in order of arrival, deleted ones included."""
    digest = hashlib.sha256()
    for codes in batches:
        digest.update(np.ascontiguousarray(codes, "<u8").tobytes())
    return digest.hexdigest()


def problems(connection: Connection, catalog: Catalog) -> Iterator[str]:
    for record in round_records(connection):
        if _stored_codes_checksum(connection, catalog.settings.bits, record) != record.codes_checksum:
            yield f"round {record.round}: its codes do not match their checksum"
        if _stored_version_checksum(connection, record) != record.version_checksum:
            yield f"round {record.round}: its version does not match its checksum"
    checks = files("hashdb.storage").joinpath("sql", "consistency.sql").read_text()
    for number, problem in connection.execute(checks, {"kept": catalog.settings.keep_features}).fetchall():
        yield f"round {number}: {problem}" if number is not None else problem


def _stored_codes_checksum(connection: Connection, bits: int, record: RoundRecord) -> str:
    words = ", ".join(f"code[{word + 1}]" for word in range(words_for(bits)))
    query = f"""FROM (
        SELECT arrival, {", ".join(word_columns(bits))} FROM hashdb_entries
        UNION ALL SELECT arrival, {words} FROM hashdb_deleted
    ) WHERE arrival >= {record.first_arrival} AND arrival < {record.end} ORDER BY arrival"""
    return codes_checksum(codes_of(rows, bits) for rows in stream(connection, query, LOAD_ROWS))


def _stored_version_checksum(connection: Connection, record: RoundRecord) -> str | None:
    try:
        return functions.checksum(functions.Functions().refreshed(connection).version(connection, record.round))
    except (ValueError, IndexError, TypeError):  # weights that no longer make a matrix, or a missing lift
        return None
