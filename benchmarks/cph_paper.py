"""The experiments of the CPH paper, as Markdown tables. `docs/papers.md` reads them.

    python benchmarks/cph_paper.py FOLDER

Steps are numbered from t = 0, as in the paper. Each one trains, and those in SCORED are scored.
"""

from argparse import Namespace
from collections import defaultdict
from dataclasses import replace

import numpy as np
from experiments import Figures, learner, report, run, scored, timed
from scenarios import CPH_SCENARIOS

from hashdb.evaluation.rankers import Baseline, quantised, signs_along
from hashdb.evaluation.rounds import ReplayRound
from hashdb.evaluation.scorer import Scorer

#: Every fifth step, and each step at which a scenario changes.
SCORED = {*range(0, 41, 5), 1, 6, 11, 21}
SWEPT = "CIFAR100_D&N"
SWEEPS = {
    "alpha": (0.01, 100),
    "beta": (0, 1, 10),
    "references": (10, 50, 200),
    "bits": (16, 32, 128),
    "hidden": (0,),
}
LAST_K = (1, 2, 5, 20)


def lsh(seed: int) -> Baseline:
    random = np.random.default_rng(seed)
    return Baseline(lambda sample: signs_along(random.standard_normal((64, sample.shape[1]))))


METHODS = {
    "cph": lambda seed: learner("cph", seed),
    "cph_0": lambda seed: replace(learner("cph", seed), train="never"),
    "lsh": lsh,
    "itq": lambda seed: quantised(64, seed),
    "oh-els": lambda seed: learner("oh-els", seed),
    "codebook": lambda seed: learner("codebook", seed),
}


def follow(rounds: list[ReplayRound], rankers: dict, last_k: tuple[int, ...] = ()) -> Figures:
    """Each value of `last_k` scores the ranker called cph once more."""
    scores, seconds = defaultdict(dict), defaultdict(list)
    for t, this in enumerate(rounds):
        for name, ranker in rankers.items():
            rankers[name], spent = timed(ranker, this)
            seconds[name].append(spent)
        if t in SCORED:
            scorer = Scorer(rounds[: t + 1], "image")
            for name, ranker in (rankers | {f"last_k={k}": replace(rankers["cph"], last_k=k) for k in last_k}).items():
                scores[name][t] = scored(scorer, ranker).mean(axis=0)
    figures = {}
    for name, by_step in scores.items():
        mean_ap, _, top = np.mean(list(by_step.values()), axis=0)
        figures[name] = {"mAP": mean_ap, "top 1%": top}
        figures[name] |= {f"mAP, t={t}": by_step[t][0] for t in (0, 1, 5, 6, 20, 21, 40) if t in by_step}
        if spent := seconds[name]:
            figures[name] |= {"CPU s, t=0": spent[0], "CPU s, later": np.mean(spent[1:])}
    return figures


def compare(names: list[str], given: Namespace) -> None:
    def one(name: str, seed: int) -> Figures:
        rankers = {method: METHODS[method](seed) for method in given.methods}
        return follow(list(CPH_SCENARIOS[name](given.folder, seed)), rankers)

    for name in names:
        report(name, (one(name, seed) for seed in given.seeds))


def sweeps(given: Namespace) -> None:
    def one(seed: int) -> Figures:
        rankers = {"cph": learner("cph", seed)}
        for name, values in SWEEPS.items():
            rankers |= {f"{name}={value}": learner("cph", seed, **{name: value}) for value in values}
        return follow(list(CPH_SCENARIOS[SWEPT](given.folder, seed)), rankers, LAST_K)

    report(f"Sweeps on {SWEPT}", map(one, given.seeds))


PARTS = {
    "scenarios": lambda given: compare([name for name in CPH_SCENARIOS if name.startswith("CIFAR")], given),
    "multi-label": lambda given: compare(["MIRFlickr"], given),
    "sweeps": sweeps,
}

if __name__ == "__main__":
    run(__doc__, PARTS, list(METHODS))
