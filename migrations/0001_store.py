"""What only the first round can know: the settings, the type of the ids, and the length of a code."""

import json
from dataclasses import asdict

from hashdb.settings import Settings
from hashdb.storage.transaction import Transaction, word_columns


def upgrade(db: Transaction, settings: Settings, id_type: str) -> None:
    db.insert("hashdb_store", settings=json.dumps(asdict(settings)), layout="{}", next_id=0, change=0)
    db.run(f"ALTER TABLE {db}.hashdb_entries ALTER id TYPE {id_type}")
    for word in word_columns(settings.bits):
        db.run(f"ALTER TABLE {db}.hashdb_entries ADD COLUMN {word} BIGINT")
