"""Scores -> the table's rows, and a verdict in words."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.evaluation.metrics import METRICS
from hashdb.evaluation.rankers import COSINE, Entry
from hashdb.evaluation.scorer import Scorer
from hashdb.hash_function import Floats
from hashdb.settings import METHODS

SCHEMA = pa.schema(
    {"round": pa.int64(), "method": pa.string(), "bits": pa.int64(), "modality": pa.string()}
    | {"items": pa.int64(), "queries": pa.int64()}
    | {prefix + metric: pa.float64() for prefix in ("", "new_", "old_") for metric in METRICS}
    | {"train_seconds": pa.float64(), "recall": pa.float64(), "label_weight": pa.float64()}
)
MAP, P10 = map(METRICS.index, ("map", "p10"))
#: A lead counts if it is over two standard errors, and over this.
SMALLEST_LEAD = 0.01


def row(number: int, entry: Entry, scorer: Scorer, scores: Floats, seconds: float) -> dict[str, Any]:
    """A figure that no query speaks for is left out."""
    cells = {"round": number, "modality": scorer.modality, "items": scorer.items, "queries": scorer.queries}
    for prefix, some in (("", scores), ("new_", scores[scorer.new]), ("old_", scores[~scorer.new])):
        if len(some):
            cells |= {prefix + metric: mean for metric, mean in zip(METRICS, some.mean(axis=0), strict=False)}
    if len(scores) and not np.isnan(recall := scores[:, -1].mean()):
        cells |= {"recall": recall}
    return cells | entry._asdict() | {"train_seconds": seconds}


def verdict(number: int, modality: str, scores: Mapping[Entry, Floats]) -> str:
    """The best learned codes against cosine, query by query, in the top 10.

    mAP cannot decide it: codes made from labels keep each class together, which raises mAP even on pure noise.
    """
    learned = (entry for entry in scores if entry.method in METHODS)
    best = max(learned, key=lambda entry: scores[entry][:, P10].mean())
    leads = scores[best][:, P10] - scores[COSINE][:, P10]
    margin = max(SMALLEST_LEAD, 2 * leads.std(ddof=1) / np.sqrt(len(leads))) if len(leads) > 1 else np.inf
    if leads.mean() > margin:
        outcome = "hashing helps, with a better top 10 than exact cosine"
    elif leads.mean() < -margin:
        outcome = "hashing does not help, and exact cosine has the better top 10"
    else:
        outcome = "hashing does not help the top 10 by any margin that these queries can show"
    figures = (
        f"{entry}: p10 {scores[entry][:, P10].mean():.3f}, map {scores[entry][:, MAP].mean():.3f}"
        for entry in (best, COSINE)
    )
    return f"Round {number}, {modality} queries: {outcome} ({'; '.join(figures)})."
