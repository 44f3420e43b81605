"""What the two papers' scripts share: their command line, timing, and tables of means over seeds."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from hashdb.evaluation.rankers import Replay
from hashdb.hashing.methods import resolve_settings

#: A row's name -> a column's name -> one seed's figure.
Figures = dict[str, dict[str, float]]


def learner(method: str, seed: int, bits: int = 64, **own: float) -> Replay:
    """No detail bits: both papers score by class alone, and at a given length of code."""
    return Replay(resolve_settings({"method": method, "seed": seed, "bits": bits, "detail_bits": 0} | own))


def timed(ranker, this):
    """The ranker after this round, and the CPU seconds it took to train and encode."""
    start = time.process_time()
    return ranker.after(this), time.process_time() - start


def scored(scorer, ranker):
    """Each query's mAP and precisions."""
    return scorer.scores(partial(ranker.distances, scorer.modality))[:, :-1]


def report(title: str, runs: Iterable[Figures]) -> None:
    """A Markdown table of each figure's mean and sample deviation over the runs."""
    cells = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row, figures in run.items():
            for column, value in figures.items():
                cells[row][column].append(value)
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    lines = [[title, *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(_spread(row[column]) for column in columns)] for name, row in cells.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else ""
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"


def run(about: str, parts: Mapping[str, Callable[[argparse.Namespace], None]], methods: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the Parquet files that docs/papers.md describes")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the experiments to run")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods, help="the methods to compare")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    try:
        with threadpool_limits(1):
            for name in arguments.only:
                parts[name](arguments)
    except FileNotFoundError as error:
        parser.error(f"there is no file {error}")
