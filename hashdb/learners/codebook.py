"""The default learner: concept bits from a codeword for each class, then detail bits from ITQ."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hashdb.bits import Bits
from hashdb.learners.base import Learner
from hashdb.learners.itq import itq
from hashdb.learners.rows import Arrays, Chunk, Rows
from hashdb.version import Floats, HashFunction, Layer, Lift, Version


@dataclass(frozen=True)
class Options:
    hidden: int = 1024


def _sums(name: str, lift: Lift, codewords: Floats, rows: Rows) -> Arrays:
    rows = rows.take(rows.present[name] & rows.labelled)
    features = np.column_stack([lift(rows.vectors[name]), np.ones(len(rows))])
    return {"gram": features.T @ features, "cross": features.T @ np.sign(rows.labels @ codewords)}


class Codebook(Learner):
    Options = Options
    default_bits = 128
    has_detail_bits = True

    def advance(self, chunk: Chunk, train: bool) -> Version:
        concept = self.settings.bits - self.settings.detail_bits
        self.state["codewords"] = np.sign(self.random(0).standard_normal((len(chunk.class_rows), concept)))
        return {name: self._train(name, chunk) for name in chunk.widths if train or name not in self.functions}

    def _train(self, name: str, chunk: Chunk) -> HashFunction:
        if name in self.functions:
            lift = self.functions[name].lift
        else:
            sample = chunk.sample(5000, lambda rows: rows.present[name]).vectors[name]
            hidden = self.random(1).standard_normal((self.settings.own["hidden"], sample.shape[1])) / 32  # type: ignore[arg-type]
            lift = Lift(sample.mean(0), unit=True, hidden=Layer(hidden, np.zeros(len(hidden))))
            centred = Lift(lift.center, unit=True)(sample)
            self.state[f"{name}.detail"] = itq(centred, self.settings.detail_bits, self.random(2))
        for key, value in chunk.total(partial(_sums, name, lift, self.state["codewords"])).items():
            self.state[f"{name}.{key}"] = self.state.get(f"{name}.{key}", 0) + value
        gram = self.state[f"{name}.gram"]
        solved = np.linalg.solve(gram + np.eye(len(gram)), self.state[f"{name}.cross"]).T
        detail = self.state[f"{name}.detail"]
        weights = np.vstack([solved, np.pad(detail, ((0, 0), (0, len(gram) - detail.shape[1])))])
        return HashFunction(lift, Layer(weights[:, :-1], weights[:, -1]))

    def encode(self, rows: Rows) -> Bits:
        bits, codewords = super().encode(rows), self.state["codewords"]
        bits[rows.labelled, : codewords.shape[1]] = rows.labels[rows.labelled] @ codewords > 0
        return bits


LEARNER = Codebook
