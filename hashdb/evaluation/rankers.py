"""What is compared: a store replayed in memory, baselines that use no labels, and the ranks by the vectors."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hashdb.bits import Codes, pack, unpack
from hashdb.evaluation.rounds import ReplayRound, stored_batches
from hashdb.hash_function import Floats, Version
from hashdb.hashing.linear import itq
from hashdb.hashing.methods import run_round
from hashdb.hashing.rows import Arrays, Chunk
from hashdb.index.cosine.blend import Penalties
from hashdb.index.cosine.calibration import calibrated
from hashdb.index.cosine.class_model import ClassModel
from hashdb.index.cosine.nearest import CosineSegment
from hashdb.index.cosine.row_labels import Labels, LabelSets, build_label_sets
from hashdb.index.cosine.sketch_builder import build_sketches
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.weights import weigh_in_numpy
from hashdb.scale import lengths_of
from hashdb.schema import Calibration
from hashdb.settings import Rank, Settings, Train

#: A baseline is fitted on at most this many numbers of a modality's first round.
SAMPLE_VALUES = 2**23
#: The blend's weights that are shown, as multiples of the default, or where that is 0 of `FALLBACK`.
MULTIPLES, FALLBACK = (0.1, 0.3, 1, 3, 10), 0.03

#: Centred vectors -> points whose inner product is their similarity.
Embed = Callable[[Floats], Floats]
#: Queries -> (queries, items) for each stored batch in turn. Smaller is nearer.
Distances = Callable[[Floats], Iterator[Floats]]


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
        new, start = this.chunk.widths.keys() - self.fitted.keys(), time.perf_counter()
        fitted = self.fitted | {name: self._fit(this.chunk, name) for name in new}
        seconds = time.perf_counter() - start if new else 0.0
        return replace(self, fitted=fitted, rounds=(*self.rounds, this), seconds=seconds)

    def distances(self, modality: str, queries: Floats) -> Iterator[Floats]:
        center, embed = self.fitted[modality]
        opposite = -embed(queries - center)
        return _measured(self.rounds, modality, queries, lambda vectors: opposite @ embed(vectors - center).T)

    def _fit(self, chunk: Chunk, name: str) -> tuple[Floats, Embed]:
        sample = chunk.sample(SAMPLE_VALUES // sum(chunk.widths.values()), lambda rows: rows.present[name])
        center = sample.vectors[name].mean(axis=0, dtype=np.float64).astype(np.float32)
        return center, self.fit(sample.vectors[name] - center)


def cosine() -> Baseline:
    return Baseline(lambda sample: _unit)


def quantised(bits: int, seed: int) -> Baseline:
    """Iterative quantisation, on vectors of length one so that it follows the angle as the others do."""
    return Baseline(lambda sample: signs_along(itq(_unit(sample), bits, np.random.default_rng(seed))))


def signs_along(directions: Floats) -> Embed:
    """Codes of -1 and 1, whose inner product ranks as their Hamming distance does."""
    columns = directions.T.astype(np.float32)
    return lambda centred: np.where(centred @ columns > 0, np.float32(1), np.float32(-1))


def exact(rank: Rank, rounds: Sequence[ReplayRound], modality: str, queries: Floats) -> Iterator[Floats]:
    """In the order of a search by `cosine`, `dot` or `l2`, none of which centres the vectors."""
    asked: Floats = _unit(queries) if rank == "cosine" else queries.astype(np.float64)

    def measure(vectors: Floats) -> Floats:
        if rank == "cosine":
            return 1 - asked @ _unit(vectors).T
        vectors = vectors.astype(np.float64)
        if rank == "dot":
            return -asked @ vectors.T
        # The query's own square changes no order, but without it float32 would lose the distances of long vectors.
        return np.asarray(np.vecdot(asked, asked)[:, None] + np.vecdot(vectors, vectors) - 2 * asked @ vectors.T)

    return _measured(rounds, modality, queries, measure)


def blends(rounds: Sequence[ReplayRound], modality: str) -> dict[float, Distances]:
    """By weight: a store's penalties on exact cosine distances. Only labelled items are ranked, so none is guessed."""
    labels, segments, done = [], [], 0
    for rows in stored_batches(rounds):
        labels.append(Labels(rows.labels.indptr, rows.labels.indices))
        if len(present := np.flatnonzero(rows.present.get(modality, False))):
            batch = (done + present).astype(np.uint32), rows.vectors[modality][present]
            sketches = Sketches.in_memory(build_sketches(batch[0], np.zeros(batch[1].shape[1]), [batch]))
            sets = LabelSets.in_memory(build_label_sets(sketches, labels[-1].take(present)))
            segments.append(CosineSegment(sketches, None, sets))
        done += len(rows)
    model = ClassModel(segments, calibrated(ClassModel(segments, Calibration.usual(False, 0))))
    if not model.calibration.classes:  # no labelled item has the modality
        return {}

    def distances(weight: float, queries: Floats) -> Iterator[Floats]:
        each = [Penalties(own, model.calibration) for own in model.regressions(queries)]
        for cosines, part in zip(exact("cosine", rounds, modality, queries), labels, strict=True):
            yield cosines + weight * np.array([own.of_labels(part) for own in each])

    weights = (float(f"{multiple * (model.calibration.label_weight or FALLBACK):.2g}") for multiple in MULTIPLES)
    return {weight: partial(distances, weight) for weight in weights}


def _measured(
    rounds: Sequence[ReplayRound], modality: str, queries: Floats, measure: Callable[[Floats], Floats]
) -> Iterator[Floats]:
    """`measure` takes a stored batch's vectors. An item that lacks the modality comes last."""
    for rows in stored_batches(rounds):
        if modality in rows.vectors:
            yield np.where(rows.present[modality], measure(rows.vectors[modality]), np.inf)
        else:
            yield np.full((len(queries), len(rows)), np.inf)


def _unit(vectors: Floats) -> Floats:
    lengths = lengths_of(vectors.astype(np.float32, copy=False))[:, None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1).astype(np.float32))
