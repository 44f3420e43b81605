"""The table's curves by round."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hashdb.errors import InputError, missing_extra
from hashdb.evaluation.metrics import METRICS
from hashdb.evaluation.rankers import COSINE, FROZEN, Entry
from hashdb.settings import METHODS

SUFFIXES = (".png", ".svg", ".pdf")
TITLES = ("mAP", "Precision at 10", "Precision in the top 1%")


def check(path: Path) -> None:
    """Finds now what would otherwise fail after all the work."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"The plot cannot be written to {path}. Choose a file in a folder that you can write to.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise missing_extra("plot", "Drawing a plot", error) from error


def draw(table: pa.Table, path: Path) -> None:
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
