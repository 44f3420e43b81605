"""Items as they were in some round, before their labels changed. Their metadata and vectors are today's."""

from hashdb.schema import Catalog
from hashdb.storage.transaction import Transaction, quoted, word_columns


def items(db: Transaction, stored: Catalog, as_of: int) -> str:
    """In the form of `hashdb_entries`."""
    words = [f"d.code[{place}] AS {name}" for place, name in enumerate(word_columns(stored.settings.bits), 1)]
    columns = ["e.id", "r.labels", "d.round", "r.arrival", *words, *(f"e.{quoted(name)}" for name in stored.metadata)]
    return f"(SELECT {', '.join(columns)} FROM {_former(db, as_of, 'hashdb_entries')})"


def with_current(db: Transaction, stored: Catalog, as_of: int) -> str:
    """Those, and today's items of every round."""
    return f"(FROM {db}.hashdb_entries UNION ALL BY NAME FROM {items(db, stored, as_of)})"


def vectors(db: Transaction) -> str:
    """`hashdb_vectors`, and with it those of the transaction's `as_of`."""
    if db.as_of is None:
        return f"{db}.hashdb_vectors"
    former = f"SELECT e.* REPLACE (r.arrival AS arrival) FROM {_former(db, db.as_of, 'hashdb_vectors')}"
    return f"(FROM {db}.hashdb_vectors UNION ALL {former})"


def _former(db: Transaction, as_of: int, latest: str) -> str:
    return f"""{db}.hashdb_relabelled r JOIN {db}.hashdb_deleted d ON d.arrival = r.arrival
        JOIN {db}.{latest} e ON e.arrival = r.latest WHERE d.round <= {as_of} AND r.until > {as_of}"""
