"""Dropping the last traces of deleted items from a store's tables."""

from hashdb.storage import catalog, verify
from hashdb.storage.catalog import Catalog
from hashdb.storage.transaction import Transaction


def erase(db: Transaction, stored: Catalog) -> None:
    """The rounds' checksums are taken again without the deleted codes, so verify them first.

    An index can catch up only from the commits and deletions that go here, so each is made again without those items.
    """
    db.run(f"DELETE FROM {db}.hashdb_relabelled WHERE latest NOT IN (SELECT arrival FROM {db}.hashdb_entries)")
    erasable = f"FROM {db}.hashdb_deleted WHERE arrival NOT IN (SELECT arrival FROM {db}.hashdb_relabelled)"
    counts = dict(db.run(f"SELECT round, count(*) {erasable} GROUP BY round"))
    db.run(f"DELETE {erasable}")
    for record in catalog.round_records(db):
        if record.round in counts:
            checksum = verify.stored_codes_checksum(db, stored.settings.bits, record)
            catalog.update_round(db, record.round, codes_checksum=checksum, erased=record.erased + counts[record.round])
    db.run(f"DELETE FROM {db}.hashdb_commits")
