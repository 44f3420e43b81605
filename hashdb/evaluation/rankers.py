"""What is compared: a store replayed in memory, and baselines that use no labels."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hashdb.bits import Codes, pack, unpack
from hashdb.evaluation.rounds import ReplayRound
from hashdb.hash_function import Floats, Version
from hashdb.hashing.linear import itq
from hashdb.hashing.rows import Arrays, Rows
from hashdb.hashing.training import run_round
from hashdb.index.weights import weigh_in_numpy
from hashdb.settings import Rank, Settings, Train

#: A baseline is fitted on at most this many numbers of a modality's first round.
SAMPLE_VALUES = 2**23

#: Centred vectors -> points whose inner product is their similarity.
Embed = Callable[[Floats], Floats]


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


@dataclass(frozen=True)
class Baseline:
    """Fitted in each modality's first round, and never again."""

    fit: Callable[[Floats], Embed]  # given a centred sample
    fitted: dict[str, tuple[Floats, Embed]] = field(default_factory=dict)  # modality -> its centre and map
    rounds: tuple[ReplayRound, ...] = ()
    seconds: float = 0.0

    def after(self, this: ReplayRound) -> "Baseline":
        fitted, seconds = dict(self.fitted), 0.0
        for name in this.chunk.widths.keys() - fitted.keys():
            start = time.perf_counter()
            sample = this.chunk.sample(SAMPLE_VALUES // sum(this.chunk.widths.values()), partial(_having, name))
            center = sample.vectors[name].mean(axis=0, dtype=np.float64).astype(np.float32)
            fitted[name] = center, self.fit(sample.vectors[name] - center)
            seconds += time.perf_counter() - start
        return replace(self, fitted=fitted, rounds=(*self.rounds, this), seconds=seconds)

    def distances(self, modality: str, queries: Floats) -> Iterator[Floats]:
        """An item that lacks the modality comes last."""
        center, embed = self.fitted[modality]
        opposite = -embed(queries - center)
        for this in self.rounds:
            for rows in this.batches():
                if modality in rows.vectors:
                    yield np.where(rows.present[modality], opposite @ embed(rows.vectors[modality] - center).T, np.inf)
                else:
                    yield np.full((len(queries), len(rows)), np.inf)


def cosine() -> Baseline:
    return Baseline(lambda sample: _unit)


def as_given(rounds: Sequence[ReplayRound], modality: str, queries: Floats) -> Iterator[Floats]:
    """1 - cosine with no centring, as a search by cosine has it, for each stored batch in turn."""
    plain = Baseline(lambda sample: _unit, {modality: (np.zeros(queries.shape[1], np.float32), _unit)}, tuple(rounds))
    return (1 + opposite for opposite in plain.distances(modality, queries))


def with_lengths(rank: Rank, rounds: Sequence[ReplayRound], modality: str, queries: Floats) -> Iterator[Floats]:
    """In the order of `l2` or `dot`, for each stored batch in turn."""
    for rows in (rows for this in rounds for rows in this.batches()):
        vectors = rows.vectors.get(modality, np.zeros((len(rows), queries.shape[1]))).astype(np.float64)
        distances = np.vecdot(vectors, vectors) / 2 * (rank == "l2") - queries @ vectors.T
        yield np.where(rows.present.get(modality, False), distances, np.inf)


def quantised(bits: int, seed: int) -> Baseline:
    """Iterative quantisation, on vectors of length one so that it follows the angle as the others do."""
    return Baseline(lambda sample: signs_along(itq(_unit(sample), bits, np.random.default_rng(seed))))


def signs_along(directions: Floats) -> Embed:
    """Codes of -1 and 1, whose inner product ranks as their Hamming distance does."""
    columns = directions.T.astype(np.float32)
    return lambda centred: np.where(centred @ columns > 0, np.float32(1), np.float32(-1))


def _unit(centred: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=np.float64))[:, None]
    return np.asarray(centred / np.where(lengths > 0, lengths, 1).astype(np.float32))


def _having(modality: str, rows: Rows) -> NDArray[np.bool_]:
    return rows.present[modality]
