"""Records how long the vectors of each modality usually are."""

from hashdb.settings import Settings
from hashdb.storage import catalog
from hashdb.storage.transaction import Transaction


def upgrade(db: Transaction, settings: Settings, id_type: str) -> None:
    for name, lengths in catalog.measured_lengths(db).items():
        db.run(f"UPDATE {db}.hashdb_modalities SET shortest = ?, longest = ? WHERE modality = ?", *lengths, name)
