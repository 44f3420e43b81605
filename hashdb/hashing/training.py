"""One round of learning, whatever the method: score the old version, decide whether to train, and fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from hashdb.bits import Bits
from hashdb.hash_function import HashFunction, Version
from hashdb.hashing.base import Learner
from hashdb.hashing.drift import DriftMonitor
from hashdb.hashing.methods import learner_for
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.hashing.saved_state import flatten
from hashdb.settings import Settings, Train


@dataclass(frozen=True)
class Outcome:
    version: Version  # empty if the round did not train
    state: Arrays
    #: How well the previous version did on this round's labelled rows, from 0 to 1. None if it cannot be scored.
    score: float | None
    notes: list[str]
    #: Gives the round's rows their codes. It can be pickled.
    encode: Callable[[Rows], Bits]
    #: It started again from `Chunk.kept`.
    forgot: bool = False


def run_round(
    settings: Settings, state: Arrays, functions: Mapping[str, HashFunction], chunk: Chunk, train: Train
) -> Outcome:
    """`state` and `functions` (each modality's newest) are what earlier rounds left. Neither is changed."""
    monitor = DriftMonitor(state, functions, chunk, settings.bits)
    novel = len(chunk.class_rows) > chunk.known or not chunk.widths.keys() <= functions.keys()
    wanted = train == "always" or (train == "auto" and (novel or monitor.dropped()))

    learner = learner_for(settings.method)(settings, state, functions)
    version = learner.partial_fit(chunk, wanted)
    learner.functions |= version
    new_state = flatten(learner.state) | monitor.state_after(version, learner.encode, novel, train == "auto")
    for name, old in state.items():
        if name in new_state and np.array_equal(old, new_state[name]):
            new_state[name] = old  # storage tells an unchanged array by its identity
    notes = [*monitor.warnings(), *learner.notes]
    return Outcome(version, new_state, monitor.score, notes, learner.encode, wanted and chunk.kept is not None)


def refit(settings: Settings, state: Arrays, chunk: Chunk, name: str) -> Outcome:
    """For a modality that has moved to another model. No row gets a code."""
    learner = learner_for(settings.method)(settings, state, {})
    version = {name: learner.refit(chunk, name)}
    return Outcome(version, _with_drift(learner, state), None, [], learner.encode)


def renamed(settings: Settings, state: Arrays, names: Mapping[str, str | None]) -> Arrays:
    """The state, with each of these modalities in turn under its new name, or without it."""
    learner = learner_for(settings.method)(settings, state, {})
    for old, new in names.items():
        learner.rename(old, new)
    return _with_drift(learner, state)


def _with_drift(learner: Learner, state: Arrays) -> Arrays:
    """Only what is of the codes, and of no modality."""
    return flatten(learner.state) | {
        name: array for name, array in state.items() if name.startswith("drift.references")
    }
