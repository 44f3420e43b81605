"""Once enough labels have changed, a write also calibrates the class model, and chooses the blend's default weight."""

from hashdb.errors import Damaged, StoreError
from hashdb.interrupts import warn
from hashdb.schema import Catalog
from hashdb.storage import catalog
from hashdb.storage.locks import Held
from hashdb.write.indexer import Indexer

#: With fewer labelled items, no help from them could be told from chance.
FEWEST_LABELLED = 20
#: It is due once the labels have changed by between this share of them and half that, and by at least so many.
CHANGED_SHARE, FEWEST_CHANGES = 1 / 4, 16


def follow(indexer: Indexer, before: Catalog | None) -> None:
    """Under the write lock, after a commit to `before`. It is a commit of its own, since it needs that one's index."""
    database = indexer.database
    try:
        if not ((stored := database.to_write()) and _is_due(before, stored)):
            return
        from hashdb.index.cosine.calibration import calibrated
        from hashdb.index.cosine.class_model import ClassModel

        with database.stamped() as (db, stamp):
            snapshot = indexer.current(db, stored, stamp)
        with database.limit_blas():
            models = {
                name: ClassModel(snapshot.index.sketches(name), snapshot.manifest.calibration(name))
                for name in stored.modalities
            }
            new = {
                name: own for name, model in models.items() if (own := calibrated(model))[:5] != model.calibration[:5]
            }
        if new:
            with indexer.publishing(stored), database.commit(stored) as this:
                for name, calibration in new.items():
                    catalog.set_calibration(this.db, name, stored.last.round, calibration)
                this.reload()
    except (StoreError, Damaged, Held) as error:
        warn(f"The write has landed, but the blend keeps its earlier label weight: {error}")


def _is_due(before: Catalog | None, now: Catalog) -> bool:
    if not (now.settings.keep_features and (now.counts.labelled >= FEWEST_LABELLED or now.calibrations)):
        return False
    if before is None or before.format < now.format or before.counts.labelled < FEWEST_LABELLED:
        return before is None or before.format < now.format or now.counts.labelled >= FEWEST_LABELLED
    step = (
        1 << max(int(CHANGED_SHARE * min(before.counts.labelled, now.counts.labelled)), FEWEST_CHANGES).bit_length() - 1
    )

    def marks(at: Catalog) -> object:
        """The first number counts every label that has come or gone. Unlabelled items matter as they double."""
        models = {name: modality.model_round for name, modality in at.modalities.items()}
        return (at.counts.labelled + 2 * at.counts.departed) // step, at.last.end.bit_length(), models

    return marks(before) != marks(now)
