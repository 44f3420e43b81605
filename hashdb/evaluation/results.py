"""Scores -> the table's rows, a verdict in words, and a plot of the table's curves by round."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, missing_extra
from hashdb.evaluation.scorer import METRICS, Scorer
from hashdb.hash_function import Floats
from hashdb.settings import METHODS

SCHEMA = pa.schema(
    {"round": pa.int64(), "method": pa.string(), "bits": pa.int64(), "modality": pa.string()}
    | {"items": pa.int64(), "queries": pa.int64()}
    | {prefix + metric: pa.float64() for prefix in ("", "new_", "old_") for metric in METRICS}
    | {"train_seconds": pa.float64(), "recall": pa.float64(), "label_weight": pa.float64()}
)
MAP, P10 = map(METRICS.index, ("map", "p10"))
#: A smaller lead does not count, however sure.
SMALLEST_LEAD = 0.01
FROZEN, BLEND = "-frozen", "-blend"
SUFFIXES = (".png", ".svg", ".pdf")
TITLES = ("mAP", "Precision at 10", "Precision in the top 1%")


class Entry(NamedTuple):
    method: str
    bits: int | None
    label_weight: float | None = None

    def __str__(self) -> str:
        name = self.method if self.bits is None else f"{self.method}, {self.bits} bits"
        return name if self.label_weight is None else f"{name}, weight {self.label_weight:g}"


COSINE, AS_GIVEN = Entry("cosine", None), Entry("cosine-as-given", None)


def row(number: int, entry: Entry, scorer: Scorer, scores: Floats, seconds: float) -> dict[str, Any]:
    """A figure that no query speaks for is left out."""
    cells = {"round": number, "modality": scorer.modality, "items": scorer.items, "queries": scorer.queries}
    for prefix, some in (("", scores), ("new_", scores[scorer.new]), ("old_", scores[~scorer.new])):
        if len(some):
            cells |= {prefix + metric: mean for metric, mean in zip(METRICS, some.mean(axis=0), strict=False)}
    if len(scores) and not np.isnan(recall := scores[:, -1].mean()):
        cells |= {"recall": recall}
    return cells | entry._asdict() | {"train_seconds": seconds}


def is_ahead(leads: Floats) -> bool:
    """Whether the queries' mean lead is over two standard errors."""
    return len(leads) > 1 and leads.mean() > max(SMALLEST_LEAD, 2 * leads.std(ddof=1) / np.sqrt(len(leads)))


def verdict(number: int, modality: str, scores: Mapping[Entry, Floats]) -> str:
    """The best learned codes against cosine, query by query, in the top 10.

    mAP cannot decide it: codes made from labels keep each class together, which raises mAP even on pure noise.
    """
    learned = (entry for entry in scores if entry.method in METHODS)
    best = max(learned, key=lambda entry: scores[entry][:, P10].mean())
    leads = scores[best][:, P10] - scores[COSINE][:, P10]
    if is_ahead(leads):
        outcome = "hashing helps, with a better top 10 than exact cosine"
    elif is_ahead(-leads):
        outcome = "hashing does not help, and exact cosine has the better top 10"
    else:
        outcome = "hashing does not help the top 10 by any margin that these queries can show"
    figures = (
        f"{entry}: p10 {scores[entry][:, P10].mean():.3f}, map {scores[entry][:, MAP].mean():.3f}"
        for entry in (best, COSINE)
    )
    return f"Round {number}, {modality} queries: {outcome} ({'; '.join(figures)})."


def check_plot(path: Path) -> None:
    """Finds now what would otherwise fail after all the work."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"The plot cannot be written to {path}. Choose a file in a folder that you can write to.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise missing_extra("plot", "Drawing a plot", error) from error


def draw_plot(table: pa.Table, path: Path) -> None:
    """A row of panels for each modality. A never-retrained method is dashed, in its method's colour."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    modalities = pc.unique(table["modality"]).to_pylist()
    figure = Figure(figsize=(13, 0.6 + 3.2 * len(modalities)), layout="constrained")
    panels = figure.subplots(len(modalities), len(METRICS), sharex=True, sharey="row", squeeze=False)
    colours, legend = {COSINE: "black"}, {}
    grouped = table.group_by(["modality", "method", "bits", "label_weight"], use_threads=False)
    for curve in grouped.aggregate([(name, "list") for name in ("round", *METRICS)]).to_pylist():
        entry = Entry(curve["method"], curve["bits"], curve["label_weight"])
        family = entry._replace(method=entry.method.removesuffix(FROZEN))
        colour = colours.setdefault(family, f"C{len(colours) - 1}")
        style = "o-" if entry.method in METHODS else "x--" if entry != family else "s:"
        for panel, metric in zip(panels[modalities.index(curve["modality"])], METRICS, strict=True):
            [legend[str(entry)]] = panel.plot(curve["round_list"], curve[f"{metric}_list"], style, color=colour, ms=4)
    for modality, line in zip(modalities, panels, strict=True):
        line[0].set_ylabel(f"{modality} queries", parse_math=False)
        line[0].set_ylim(0, min(1.03, line[0].get_ylim()[1]))
        for panel, title in zip(line, TITLES, strict=True):
            panel.set(title=title, xlabel="round")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            panel.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside right upper", frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"The plot cannot be written to {path}: {error.strerror}.") from error
