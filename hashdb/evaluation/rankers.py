"""Who is compared: each method at each length, and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hashdb.errors import InputError
from hashdb.evaluation import baselines
from hashdb.evaluation.blending import Blends
from hashdb.evaluation.replay import Replay
from hashdb.evaluation.scorer import Distances, Ranker, Scorer
from hashdb.evaluation.stream import ReplayRound
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.settings import Rank, Settings

FROZEN, BLEND = "-frozen", "-blend"


class Entry(NamedTuple):
    method: str
    bits: int | None
    label_weight: float | None = None

    def __str__(self) -> str:
        name = self.method if self.bits is None else f"{self.method}, {self.bits} bits"
        return name if self.label_weight is None else f"{name}, weight {self.label_weight:g}"


COSINE, AS_GIVEN = Entry("cosine", None), Entry("cosine-as-given", None)
Rankers = dict[Entry, Ranker]


def settings_for(methods: Sequence[str], bits: Sequence[object], asked: Mapping[str, object]) -> list[Settings]:
    """Each method takes those of the `asked` settings that it has. No `bits` means its default."""
    if not methods:
        raise InputError("Give at least one method.")
    has = {method: set(resolve_settings({"method": method}).flat()) for method in methods}
    for method in has:
        has[method] -= {"keep_features"} if learner_for(method).has_detail_bits else {"keep_features", "detail_bits"}
    if unknown := asked.keys() - set().union(*has.values()):
        raise InputError(f"There is no setting {min(unknown)!r} to evaluate in {' or '.join(has)}.")
    return [
        resolve_settings({name: asked[name] for name in asked.keys() & names} | {"method": method, "bits": length})
        for method, names in has.items()
        for length in bits or [learner_for(method).default_bits]
    ]


def first_round(replays: Sequence[Replay], this: ReplayRound) -> Rankers:
    """A method and its never-retrained twin share this round's training."""
    rankers: Rankers = {}
    for replay in replays:
        entry = Entry(replay.settings.method, replay.settings.bits)
        rankers[entry] = trained = replay.after(this)
        rankers[entry._replace(method=entry.method + FROZEN)] = replace(trained, train="never")
    for bits, seed in sorted({(replay.settings.bits, replay.settings.seed) for replay in replays}):
        rankers[Entry("itq", bits)] = baselines.quantised(bits, seed).after(this)
    return rankers | {COSINE: baselines.cosine().after(this)}


def rankings(
    rankers: Rankers, rounds: list[ReplayRound], scorer: Scorer, rank: Rank
) -> Iterator[tuple[Entry, Distances, float]]:
    """Each row of a round's table, with its training time. Those that search by cosine are there only if asked for."""
    for entry, ranker in rankers.items():
        yield entry, partial(ranker.distances, scorer.modality), ranker.seconds
    if rank in ("cosine", "blend"):
        yield AS_GIVEN, scorer.by_cosine, 0.0
    for entry, ranker in rankers.items() if rank == "blend" and scorer.queries else ():
        if isinstance(ranker, Replay) and ranker.train == "always":
            blends = Blends(ranker, rounds, scorer.modality)
            for weight in blends.weights():
                yield Entry(entry.method + BLEND, entry.bits, weight), partial(blends.distances, weight), ranker.seconds
