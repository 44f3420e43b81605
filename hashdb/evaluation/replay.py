"""A store without the file: the same learner, codes and query weights, held in memory."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from hashdb.bits import Codes, pack, unpack
from hashdb.evaluation.stream import ReplayRound
from hashdb.hash_function import Floats, Version
from hashdb.hashing.rows import Arrays
from hashdb.hashing.training import run_round
from hashdb.index.weights import weigh_in_numpy
from hashdb.settings import Rank, Settings, Train


@dataclass(frozen=True)
class Replay:
    """It never changes, so several futures can branch from one past."""

    settings: Settings
    train: Train = "always"
    last_k: int | None = None
    rank: Rank = "hamming"
    state: Arrays = field(default_factory=dict)
    versions: tuple[Version, ...] = ()
    codes: tuple[Codes, ...] = ()  # of each batch
    #: How long the last round trained for, and what its learner had to say.
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    def after(self, this: ReplayRound) -> "Replay":
        newest = {name: function for version in self.versions for name, function in version.items()}
        start = time.perf_counter()
        outcome = run_round(self.settings, self.state, newest, this.chunk, self.train)
        seconds = time.perf_counter() - start if outcome.version else 0.0
        return replace(
            self,
            state=outcome.state,
            versions=(*self.versions, outcome.version),
            codes=(*self.codes, *(pack(outcome.encode(rows)) for rows in this.batches())),
            seconds=seconds,
            notes=tuple(outcome.notes),
        )

    def distances(self, modality: str, queries: Floats) -> Iterator[Floats]:
        """A search's distances, less a constant for each query. They are whole numbers that float32 holds exactly."""
        functions = [version[modality] for version in self.versions if modality in version]
        weights = weigh_in_numpy(functions[-(self.last_k or functions[-1].last_k) :], queries, self.rank == "soft")
        costs = -weights.signed.astype(np.float32)
        for codes in self.codes:
            yield costs @ unpack(codes, self.settings.bits).T.astype(np.float32)
