"""One round of learning, whatever the method: score the old version, decide whether to train, and fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from hashdb.bits import Bits
from hashdb.hash_function import HashFunction, Version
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
    return Outcome(version, new_state, monitor.score, [*monitor.warnings(), *learner.notes], learner.encode)
