"""Records how long the vectors of each modality usually are."""

from hashdb.scale import UNUSUAL
from hashdb.settings import Settings
from hashdb.storage.transaction import Transaction, literal

#: The lengths are taken from this many of a modality's first vectors.
MEASURED_ROWS = 256


def upgrade(db: Transaction, settings: Settings, id_type: str) -> None:
    for name, mean in db.run(f"SELECT modality, sqrt(list_dot_product(mean, mean)) FROM {db}.hashdb_modalities"):
        first = f"""SELECT vector::DOUBLE[] AS x FROM {db}.hashdb_vectors
            WHERE modality = {literal(name)} LIMIT {MEASURED_ROWS}"""
        ends = db.one(
            f"SELECT quantile_disc(nullif(sqrt(list_dot_product(x, x)), 0), {[UNUSUAL, 1 - UNUSUAL]}) FROM ({first})"
        )
        if ends or mean:
            lengths = ends or [mean, float("inf")]  # without kept features: vectors are at least as long as their mean
            db.run(f"UPDATE {db}.hashdb_modalities SET shortest = ?, longest = ? WHERE modality = ?", *lengths, name)
