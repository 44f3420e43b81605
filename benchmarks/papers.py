"""The experiments of the CPH and OH-ELS papers, which docs/papers.md reads. A figure is a mean over `--seeds`.

They compare rankers that no store has, and time a learner alone, so they run on the parts of `hashdb evaluate`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.harness import Run, Table, cpu_timed, ratio
from benchmarks.streams import SCENARIOS, Stream, as_rounds, expanding_labels
from hashdb.evaluation.rankers import Baseline, Replay, quantised, signs_along
from hashdb.evaluation.scorer import Scorer
from hashdb.hashing.methods import resolve_settings


def learner(method: str, seed: int, bits: int = 64, **own: float) -> Replay:
    """No detail bits: both papers score by class alone, and at a given length of code."""
    return Replay(resolve_settings({"method": method, "seed": seed, "bits": bits, "detail_bits": 0} | own))


def lsh(seed: int) -> Baseline:
    return Baseline(lambda sample: signs_along(np.random.default_rng(seed).standard_normal((64, sample.shape[1]))))


METHODS = {name: partial(learner, name) for name in ("cph", "oh-els", "codebook")}
METHODS |= {
    "cph_0": lambda seed: replace(learner("cph", seed), train="never"),
    "lsh": lsh,
    "itq": partial(quantised, 64),
}
OPTIONS = {"seeds": [0, 1, 2], "methods": list(METHODS), "scenarios": list(SCENARIOS)}
#: CPH's steps count from 0. Every fifth is scored, and each at which a scenario changes.
SCORED = {*range(0, 41, 5), 1, 6, 11, 21}
CPH_SWEEPS = {
    "alpha": (0.01, 100),
    "beta": (0, 1, 10),
    "references": (10, 50, 200),
    "bits": (16, 32, 128),
    "hidden": (0,),
}
OH_ELS_SWEEPS = {"alpha": (0.01, 1, 10_000), "lam": (1, 2, 4, 16, 32), "hidden": (0,)}
ABLATIONS = {
    "OH-ELS1 (neither)": {"replay": False, "regularise": False},
    "OH-ELS2 (no replay)": {"replay": False},
    "OH-ELS3 (no regulariser)": {"regularise": False},
}
#: An item has one code for both modalities, so I2T is a search with image queries, and T2I with text.
TASKS = {"I2T": "image", "T2I": "text"}

#: A row's name -> a column's name -> one seed's figure.
Figures = dict[str, dict[str, float]]


def over_seeds(run: Run, measure: Callable[[int], Figures]) -> Table:
    """Each figure's mean and sample deviation."""
    runs = [*map(measure, run.seeds)]
    for name, columns in runs[0].items():
        row = {"Case": name}
        for column in columns:
            values = [figures[name][column] for figures in runs]
            row[column] = f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if values[1:] else "")
        yield row


def swept(sweeps: dict[str, tuple]) -> dict[str, dict[str, float]]:
    return {f"{name}={value}": {name: value} for name, values in sweeps.items() for value in values}


def scored(scorer: Scorer, ranker: Any) -> np.ndarray:
    """mAP, and precision in the top 10 and the top 1%."""
    return scorer.scores(partial(ranker.distances, scorer.modality))[:, :3].mean(axis=0)


def follow_cph(stream: Stream, rankers: dict[str, Any], last_k: tuple[int, ...] = ()) -> Figures:
    """Each value of `last_k` scores the ranker called cph once more."""
    rounds, scores = list(stream), defaultdict(dict)
    for t, this in enumerate(rounds):
        rankers = {name: ranker.after(this) for name, ranker in rankers.items()}
        if t in SCORED:
            scorer = Scorer(rounds[: t + 1], "image")
            for name, ranker in (rankers | {f"last_k={k}": replace(rankers["cph"], last_k=k) for k in last_k}).items():
                scores[name][t] = scored(scorer, ranker)
    figures = {}
    for name, by_step in scores.items():
        mean_ap, _, top = np.mean(list(by_step.values()), axis=0)
        figures[name] = {"mAP": mean_ap, "top 1%": top} | {f"mAP, t={t}": by_step[t][0] for t in (0, 1, 5, 6, 20)}
    return figures


def cph_scenarios(run: Run) -> Table:
    def measure(scenario: str, seed: int) -> Figures:
        return follow_cph(SCENARIOS[scenario](run.data, seed), {name: METHODS[name](seed) for name in run.methods})

    for scenario in run.scenarios:
        yield from ({"Scenario": scenario} | row for row in over_seeds(run, partial(measure, scenario)))


def cph_sweeps(run: Run) -> Table:
    def measure(seed: int) -> Figures:
        rankers = {name: learner("cph", seed, **own) for name, own in ({"cph": {}} | swept(CPH_SWEEPS)).items()}
        return follow_cph(SCENARIOS["CIFAR100_D&N"](run.data, seed), rankers, last_k=(1, 2, 5, 20))

    return over_seeds(run, measure)


def follow_oh_els(run: Run, cases: dict[str, dict[str, Any]], seed: int) -> Figures:
    rounds, figures = list(expanding_labels(run.data, seed)), {}
    for name, settings in cases.items():
        replay, scores = learner(seed=seed, **{"method": "oh-els", "bits": 32} | settings), []
        for number, this in enumerate(rounds, 1):
            replay = replay.after(this)
            scores.append({task: scored(Scorer(rounds[:number], by), replay)[0] for task, by in TASKS.items()})
        means = {f"{task}, mean": np.mean([score[task] for score in scores]) for task in TASKS}
        figures[name] = means | {f"{task}, last": scores[-1][task] for task in TASKS}
    return figures


def oh_els_tables(run: Run) -> Table:
    pairs = product([name for name in run.methods if name in ("oh-els", "codebook")], (16, 32, 64))
    cases = {f"{method}, {bits} bits": {"method": method, "bits": bits} for method, bits in pairs}
    return over_seeds(run, partial(follow_oh_els, run, cases))


def oh_els_variants(run: Run) -> Table:
    return over_seeds(run, partial(follow_oh_els, run, ABLATIONS | swept(OH_ELS_SWEEPS)))


def oh_els_speed(run: Run, rows: int = 3000) -> Table:
    """The rows are synthetic, and shaped like MIRFlickr's: 24 classes, about four a row."""
    random = np.random.default_rng(0)
    labels = random.random((11 * rows, 24)) < np.geomspace(0.5, 0.02, 24)
    labels[~labels.any(axis=1), 0] = True
    noise = partial(random.standard_normal, dtype=np.float32)
    image, text = (labels @ noise((24, width)) + 5 * noise((len(labels), width)) for width in (512, 1386))

    def last_round(*sizes: int) -> Callable[[], Replay]:
        picks = [(ids, ids[:1]) for ids in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]
        past, (*earlier, last) = learner("oh-els", 0), as_rounds(labels, picks, image=image, text=text)
        for this in earlier:
            past = past.after(this)
        return partial(past.after, last)

    def best(call: Callable[[], Replay]) -> float:
        return min(cpu_timed(call)[1] for _ in range(3))

    seconds = best(last_round(rows, rows))
    yield ratio("Ten times the rows", cpu_timed(last_round(rows, 10 * rows))[1], "Round 2", seconds)
    yield ratio("Round 50", best(last_round(rows, *[rows // 30] * 48, rows)), "Round 2", seconds)


PARTS = cph_scenarios, cph_sweeps, oh_els_tables, oh_els_variants, oh_els_speed
