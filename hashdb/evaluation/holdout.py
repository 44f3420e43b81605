"""Which rows become queries."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.io.spool import Spool

#: A round asks at most this many. The standard error of a mean over them is about 0.01.
MAX_QUERIES = 1000


def held_out(spool: Spool, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """A mask of this share of the labelled rows: at least one, but never the only one."""
    labelled = np.flatnonzero(np.concatenate([batch[0].value_lengths() for batch in spool.batches(["labels"])]))
    wanted = min(max(1, round(share * len(labelled))), max(0, len(labelled) - 1))
    held = np.zeros(spool.rows, np.bool_)
    held[random.choice(labelled, wanted, replace=False)] = True
    return held


class QueryPool:
    """A fair sample of the labelled rows added so far. Each draws a lot once, so the sample changes slowly."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._lots, self._rows = random, np.zeros(0), pa.table({})

    def add(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            rows = pa.table(batch.filter(batch["labels"].value_lengths().cast(pa.bool_())))
            lots = np.concatenate([self._lots, self._random.random(len(rows))])
            kept = np.argsort(lots)[:MAX_QUERIES]
            # A modality that only some chunks have is null in the others' rows.
            self._lots, self._rows = (
                lots[kept],
                pa.concat_tables([self._rows, rows], promote_options="default").take(kept),
            )

    def batches(self) -> Iterable[pa.RecordBatch]:
        batches: list[pa.RecordBatch] = self._rows.to_batches()
        return batches
