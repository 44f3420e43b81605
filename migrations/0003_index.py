"""Works out from an older store's items what format 3 records as they arrive."""

import json

from hashdb.scale import FEWEST_ROWS, UNUSUAL
from hashdb.schema import Calibration
from hashdb.settings import PAPERS_ROWS, Settings
from hashdb.storage import catalog
from hashdb.storage.transaction import Transaction, literal

#: The usual lengths are taken from this many of a modality's first vectors.
MEASURED_ROWS = 256


def upgrade(db: Transaction, settings: Settings, id_type: str) -> None:
    if not db.one(f"SELECT count(*) FROM {db}.hashdb_round_log"):
        return
    _measure_lengths(db)
    [(labelled, labels, classes)] = (
        db.run(f"""SELECT count(*), sum(len(labels)), (FROM {db}.hashdb_classes SELECT count(*))
        FROM {db}.hashdb_entries WHERE len(labels) > 0""")
    )
    deleted = db.one(f"SELECT sum(rows) - (SELECT count(*) FROM {db}.hashdb_entries) FROM {db}.hashdb_round_log")
    db.run(f"UPDATE {db}.hashdb_commits SET labelled = {labelled}, departed = {deleted if classes else 0}")

    # The labels of deleted items are gone, and are taken to have been as common as the others'.
    first = db.one(f"""SELECT any_value(rows) * coalesce((SELECT avg((len(labels) > 0)::INTEGER) FROM (
            SELECT labels FROM {db}.hashdb_entries WHERE round = 1
            UNION ALL SELECT labels FROM {db}.hashdb_relabelled JOIN {db}.hashdb_deleted USING (arrival) WHERE round = 1
        )), any_value(sign(new_classes))) FROM {db}.hashdb_round_log WHERE round = 1""")
    catalog.set_store(db, ranks_by_codes=catalog.suits_codes(db, settings, labelled, first >= PAPERS_ROWS))

    chosen = json.loads(db.one(f"SELECT layout FROM {db}.hashdb_store")).get("modalities", {})
    text = {name.lower(): name for name, kind in catalog.entry_types(db)[1].items() if kind == "VARCHAR"}
    for name, content, number, rows in db.run(
        f"SELECT modality, content, round, rows FROM {db}.hashdb_modalities JOIN {db}.hashdb_round_log USING (round)"
    ):
        column = text.get(chosen.get(name, name).strip().lower()) if content else None
        pictures = db.one(f"SELECT count(*) FROM {db}.hashdb_thumbnails WHERE modality = ?", name)
        catalog.set_modality(db, name, source_column=column, unchecked=bool(content and not (column or pictures)))
        if rows < FEWEST_ROWS:
            catalog.set_modality(db, name, shortest=None, longest=None)
        if rows == 1:
            db.run(f"UPDATE {db}.hashdb_modalities SET mean = list_resize([0], width, 0) WHERE modality = ?", name)
        if labelled and settings.keep_features:
            # Those rounds were searched with these weights. The first write chooses one for the rounds to come.
            usual = Calibration.usual(several := labels >= 1.25 * labelled, classes)
            catalog.set_calibration(db, name, number, usual._replace(label_weight=5.0 if several else 0.1))


def _measure_lengths(db: Transaction) -> None:
    """Format 1 lacks them. DuckDB 1.4 cannot alter a table that it has updated, so they wait until this step."""
    unmeasured = f"{db}.hashdb_modalities WHERE shortest IS NULL"
    for name, mean in db.run(f"SELECT modality, sqrt(list_dot_product(mean, mean)) FROM {unmeasured}"):
        first = f"""SELECT vector::DOUBLE[] AS x FROM {db}.hashdb_vectors
            WHERE modality = {literal(name)} LIMIT {MEASURED_ROWS}"""
        ends = db.one(
            f"SELECT quantile_disc(nullif(sqrt(list_dot_product(x, x)), 0), {[UNUSUAL, 1 - UNUSUAL]}) FROM ({first})"
        )
        if ends or mean:
            shortest, longest = ends or [mean, float("inf")]  # vectors are at least as long as their mean
            catalog.set_modality(db, name, shortest=shortest, longest=longest)
