"""`audit`: the labels that the other items most disagree with."""

import numpy as np
import pyarrow as pa

from hashdb.arrays import to_arrow
from hashdb.labels.clusters import survey
from hashdb.labels.labelled import Items

#: Items judged at a time, which bounds memory.
BATCH_ROWS = 2**14


def audit(items: Items, k: int) -> pa.Table:
    labelled = items.having_labels()
    labelled.require_two_classes("audit")
    held_out, _, calibration = survey(labelled, np.empty(0, np.int64), items)
    found = []
    for start in range(0, len(labelled.arrivals), BATCH_ROWS):
        places = np.arange(start, min(start + BATCH_ROWS, len(labelled.arrivals)))
        scores, labels = held_out.take(places), labelled.labels(labelled.arrivals[places])
        chances, lacks = calibration.probabilities(scores, len(labelled.classes_in_use)), ~scores.among(labels)
        # From here on there is an entry for each label of each item.
        rows, given = labels.nonzero()
        # A label that is not among the kept scores has the last column's chance.
        column = np.pad(scores.classes[rows] == given[:, None], ((0, 0), (0, 1)), constant_values=True).argmax(axis=1)
        rival = lacks.argmax(axis=1)[rows]
        own, other = chances[rows, column], chances[rows, rival]
        # With several labels an item, one can be wrong though no other is missing.
        odds = own / (1 - np.minimum(own, 0.5) if calibration.several_labels else other)
        doubted = lacks[rows, rival] & (odds < 1)
        columns = places[rows], given, scores.classes[rows, rival], other, odds
        found.append([part[doubted] for part in columns])
    places, given, suggested, chances, odds = map(np.concatenate, zip(*found, strict=True))
    worst = np.argsort(odds, kind="stable")[:k]
    return pa.table(
        {
            "id": items.ids(labelled.arrivals[places[worst]]),
            "label": items.names(given[worst]),
            "suggested": items.names(suggested[worst]),
            "probability": to_arrow(chances[worst]),
        }
    )
