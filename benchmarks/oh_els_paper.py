"""The experiments of the OH-ELS paper on MIRFlickr, as Markdown tables. `docs/papers.md` reads them.

    python benchmarks/oh_els_paper.py FOLDER

An item has one code for both modalities, so image-to-text (I2T) is a search with image queries, and T2I with text.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from experiments import Figures, learner, report, run, scored, timed
from scenarios import expanding_labels

from hashdb.evaluation.rankers import Replay
from hashdb.evaluation.rounds import ReplayRound
from hashdb.evaluation.scorer import Scorer

TASKS = {"I2T": "image", "T2I": "text"}
#: Of everything but the paper's tables.
BITS = 32
ABLATIONS = {
    "OH-ELS": {},
    "OH-ELS1 (neither)": {"replay": False, "regularise": False},
    "OH-ELS2 (no replay)": {"replay": False},
    "OH-ELS3 (no regulariser)": {"regularise": False},
}
SWEEPS = {"alpha": (0.01, 1, 10_000), "lam": (1, 2, 4, 16, 32), "hidden": (0,)}
ITERATIONS, CONVERGENCE_ROUNDS = (1, 2, 4, 8, 16), (1, 3, 6)


def mean_ap(rounds: list[ReplayRound], replay: Replay) -> dict[str, float]:
    return {task: scored(Scorer(rounds, modality), replay)[:, 0].mean() for task, modality in TASKS.items()}


@cache
def follow(folder: Path, method: str, seed: int, bits: int, **own: float) -> dict[str, float]:
    rounds, replay, scores, seconds = [], learner(method, seed, bits, **own), [], {}
    for this in expanding_labels(folder, seed):
        rounds.append(this)
        replay, seconds[f"CPU s, R{len(rounds)}"] = timed(replay, this)
        scores.append(mean_ap(rounds, replay))
    means = {f"{task}, mean": np.mean([score[task] for score in scores]) for task in TASKS}
    return means | {f"{task}, last": scores[-1][task] for task in TASKS} | seconds


def tables(given: Namespace) -> None:
    cases = {f"{method}, {bits} bits": (method, bits) for method in given.methods for bits in (16, 32, 64)}
    runs = (
        {name: follow(given.folder, method, seed, bits) for name, (method, bits) in cases.items()}
        for seed in given.seeds
    )
    report("Tables 1-3", runs)


def variants(title: str, cases: dict[str, dict], given: Namespace) -> None:
    runs = (
        {name: follow(given.folder, "oh-els", seed, BITS, **own) for name, own in cases.items()} for seed in given.seeds
    )
    report(f"{title}, {BITS} bits", runs)


def convergence(given: Namespace) -> None:
    """Each count of iterations starts from the same past, which the default count made."""

    def one(seed: int) -> Figures:
        rounds, past = list(expanding_labels(given.folder, seed)), learner("oh-els", seed, BITS)
        figures = {str(count): {} for count in ITERATIONS}
        for number, this in enumerate(rounds[: max(CONVERGENCE_ROUNDS)], 1):
            for count in ITERATIONS if number in CONVERGENCE_ROUNDS else ():
                settings = learner("oh-els", seed, BITS, iterations=count).settings
                scores = mean_ap(rounds[:number], replace(past, settings=settings).after(this))
                figures[str(count)] |= {f"R{number}, {task}": score for task, score in scores.items()}
            past = past.after(this)
        return figures

    report(f"Iterations, {BITS} bits", map(one, given.seeds))


SWEPT = {"defaults": {}} | {f"{name}={value}": {name: value} for name, values in SWEEPS.items() for value in values}
PARTS: dict[str, Callable[[Namespace], None]] = {
    "tables": tables,
    "ablations": partial(variants, "Ablations", ABLATIONS),
    "sweeps": partial(variants, "Sweeps", SWEPT),
    "convergence": convergence,
}

if __name__ == "__main__":
    run(__doc__, PARTS, ["oh-els", "codebook"])
