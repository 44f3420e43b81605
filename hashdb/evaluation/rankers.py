"""Who is compared: each method at each length, and the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hashdb.errors import InputError
from hashdb.evaluation import baselines
from hashdb.evaluation.replay import Replay
from hashdb.evaluation.scorer import Ranker
from hashdb.evaluation.stream import ReplayRound
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.settings import Settings

FROZEN = "-frozen"


class Entry(NamedTuple):
    method: str
    bits: int | None

    def __str__(self) -> str:
        return self.method if self.bits is None else f"{self.method}, {self.bits} bits"


COSINE = Entry("cosine", None)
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
