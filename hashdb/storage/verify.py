"""The rounds' checksums: taking them, and checking a store against them and its tables against each other."""

import hashlib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from string import Template

import duckdb
import numpy as np

from hashdb.bits import Codes, words_for
from hashdb.errors import summary
from hashdb.schema import Catalog, RoundRecord
from hashdb.storage import migrate, versions
from hashdb.storage.catalog import round_records, update_round
from hashdb.storage.entries import LOAD_ROWS, codes_of
from hashdb.storage.transaction import Transaction, word_columns

_SUM = "sum:"


def codes_checksum(batches: Iterable[Codes]) -> str:
    """Of a round's codes in order of arrival, deleted ones included."""
    digest = hashlib.sha256()
    for codes in batches:
        digest.update(np.ascontiguousarray(codes, "<u8").tobytes())
    return digest.hexdigest()


def added_checksum(earlier: str, arrivals: Iterable[int], codes: Codes) -> str:
    """A round of added rows grows, so its checksum is a sum over them. `earlier` is empty before the first."""
    total = int(earlier.removeprefix(_SUM) or "0", 16)
    for arrival, code in zip(arrivals, np.ascontiguousarray(codes, "<u8"), strict=True):
        total += int.from_bytes(hashlib.sha256(b"%d " % arrival + code.tobytes()).digest())
    return f"{_SUM}{total % 2**256:x}"


def problems(db: Transaction, catalog: Catalog) -> Iterator[str]:
    for table in migrate.tables():
        try:
            # DuckDB checks a block as it reads it. A hash needs every value, and a count or a length does not.
            db.run(f"SELECT bit_xor(hash(COLUMNS(*))) FROM {db}.{table}")
        except (duckdb.InterruptException, duckdb.OutOfMemoryException):
            raise
        except duckdb.Error as error:
            yield f"{table} cannot be read ({summary(error)})"
            return  # the error has ended the transaction
    try:
        versions.load_state(db)
    except (ValueError, EOFError):
        yield "the learner's state cannot be loaded"
    if not catalog.views_fit:
        yield "its views no longer fit its columns, which were changed by SQL (any write, or upgrade, mends that)"
    for record in round_records(db):
        if stored_codes_checksum(db, catalog.settings.bits, record) != record.codes_checksum:
            yield f"round {record.round}: its codes do not match their checksum"
        if stored_version_checksum(db, record) != record.version_checksum:
            yield f"round {record.round}: its version does not match its checksum"
    checks = Template(files("hashdb.storage").joinpath("sql", "consistency.sql").read_text())
    for number, problem in db.run(checks.substitute(db=db, kept=catalog.settings.keep_features)):
        yield f"round {number}: {problem}" if number is not None else problem


def erase(db: Transaction, stored: Catalog) -> None:
    """Drops the last traces of deleted items. The checksums are taken again without their codes, so verify first.

    An index can catch up only from the commits and deletions that go here, so each is made again without those items.
    """
    db.run(f"DELETE FROM {db}.hashdb_relabelled WHERE latest NOT IN (SELECT arrival FROM {db}.hashdb_entries)")
    erasable = f"FROM {db}.hashdb_deleted WHERE arrival NOT IN (SELECT arrival FROM {db}.hashdb_relabelled)"
    counts = dict(db.run(f"SELECT round, count(*) {erasable} GROUP BY round"))
    db.run(f"DELETE {erasable}")
    for record in round_records(db):
        if record.round in counts:
            checksum = stored_codes_checksum(db, stored.settings.bits, record)
            update_round(db, record.round, codes_checksum=checksum, erased=record.erased + counts[record.round])
    db.run(f"DELETE FROM {db}.hashdb_commits")


def stored_codes_checksum(db: Transaction, bits: int, record: RoundRecord) -> str:
    words = ", ".join(f"code[{word + 1}]" for word in range(words_for(bits)))
    query = f"""FROM (
        SELECT arrival, {", ".join(word_columns(bits))} FROM {db}.hashdb_entries
        UNION ALL SELECT arrival, {words} FROM {db}.hashdb_deleted
    ) WHERE arrival >= {record.first_arrival} AND arrival < {record.end} ORDER BY arrival"""
    if not record.codes_checksum.startswith(_SUM):
        return codes_checksum(codes_of(rows, bits) for rows in db.stream(query, LOAD_ROWS))
    checksum = f"{_SUM}0"
    for rows in db.stream(query, LOAD_ROWS):
        checksum = added_checksum(checksum, rows["arrival"].to_pylist(), codes_of(rows, bits))
    return checksum


def stored_version_checksum(db: Transaction, record: RoundRecord) -> str | None:
    try:
        return versions.checksum(versions.Functions().refreshed(db).version(db, record.round))
    except (ValueError, IndexError, TypeError):  # weights out of their place, or a missing layer or feature map
        return None
