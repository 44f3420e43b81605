"""How fast a round of oh-els is, as three ratios from one run on one thread.

    python benchmarks/oh_els_speed.py

The rows are synthetic and shaped like MIRFlickr's: 24 classes, about four a row, a 512-wide image and a 1,386-wide
text. A round is training and encoding; nothing is stored.
"""

import functools
import sys
import time
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from hashdb.hashing import likelihood as b_steps
from hashdb.hashing import oh_els
from hashdb.hashing.methods import resolve_settings
from hashdb.hashing.rows import Chunk, Rows, set_names
from hashdb.hashing.training import run_round

ROWS, BATCH, CLASSES, WIDTHS = 3000, 4096, 24, {"image": 512, "text": 1386}
SETTINGS = resolve_settings({"method": "oh-els"})


def draw(size: int, seed: int) -> Rows:
    random = np.random.default_rng(seed)
    labels = random.random((size, CLASSES)) < np.geomspace(0.5, 0.02, CLASSES)
    labels[~labels.any(1), 0] = True
    vectors = {}
    for name, width in WIDTHS.items():
        centres = np.random.default_rng(width).standard_normal((CLASSES, width), np.float32)
        vectors[name] = labels @ centres + 5 * random.standard_normal((size, width), np.float32)
    keys = random.integers(2**64, size=size, dtype=np.uint64)
    return Rows(keys, sparse.csr_array(labels.astype(float)), vectors, {name: np.ones(size, bool) for name in WIDTHS})


@dataclass(frozen=True)
class StoreState:
    rounds: int = 0
    state: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)


def one_round(past: StoreState, rows: Rows) -> tuple[float, np.ndarray, StoreState]:
    """Seconds, the codes, and what the next round starts from."""
    batches = [rows.take(np.arange(start, min(start + BATCH, len(rows)))) for start in range(0, len(rows), BATCH)]
    chunk = Chunk(
        past.rounds + 1,
        len(rows),
        WIDTHS,
        rows.labels.sum(0).astype(np.int64),
        CLASSES if past.rounds else 0,
        lambda summarise, combine: functools.reduce(combine, map(summarise, batches)),
    )
    start = time.process_time()
    outcome = run_round(SETTINGS, past.state, past.functions, chunk, "always")
    codes = np.concatenate([outcome.encode(batch) for batch in batches])
    return time.process_time() - start, codes, StoreState(chunk.round, outcome.state, outcome.version)


def best_of_three(past: StoreState, rows: Rows) -> float:
    return min(one_round(past, rows)[0] for _ in range(3))


def literal_sweep(codes, labels, anchors, likelihood, classifier=None):
    """Eq. 7-13 as printed: F is worked out afresh for every bit."""
    codes, similar = codes.copy(), b_steps.similarity(labels, anchors.labels)
    dense = labels.toarray()
    for bit in range(codes.shape[1]):
        theta = likelihood.slope * (codes @ anchors.codes.T) + likelihood.offset
        gradient = likelihood.slope * ((similar - 1 / (1 + np.exp(-theta))) @ anchors.codes[:, bit])
        hessian = -likelihood.curvature(*anchors.codes.shape)
        if classifier is not None:
            gradient -= 2 * (codes @ classifier.T - dense) @ classifier[:, bit]
            hessian -= 2
        codes[:, bit] = np.sign(gradient - hessian * codes[:, bit])
    return codes


def literal_round(past: StoreState, rows: Rows) -> tuple[float, np.ndarray, StoreState]:
    """The same round with the literal steps, which take every row rather than each distinct label set."""

    def every_row(labels):
        order = np.argsort(set_names(labels))
        return labels[order], np.argsort(order)

    with (
        patch.object(b_steps, "b_step", literal_sweep),
        patch.object(oh_els, "b_step", literal_sweep),
        patch.object(b_steps, "distinct", every_row),
        patch.object(oh_els, "distinct", every_row),
    ):
        return one_round(past, rows)


def main() -> int:
    _, _, first = one_round(StoreState(), draw(ROWS, 1))
    rows = draw(ROWS, 2)
    literal, literal_codes, _ = literal_round(first, rows)
    _, codes, past = one_round(first, rows)
    if not np.array_equal(codes, literal_codes):
        sys.exit(f"The literal round differs in {np.mean(codes != literal_codes):.4%} of the bits.")
    while past.rounds < 49:
        _, _, past = one_round(past, draw(ROWS // 30, past.rounds + 1))
    second, fiftieth = best_of_three(first, rows), best_of_three(past, rows)
    larger, _, _ = one_round(first, draw(10 * ROWS, 2))

    print(f"Round 2 of {ROWS:,} rows takes {second:.2f} s, and gives the literal version's codes.")
    checks = [
        ("literal / ours", literal / second, "at least 5", literal / second >= 5),
        ("ten times the rows", larger / second, "at most 12", larger / second <= 12),
        ("round 50 / round 2", fiftieth / second, "at most 1.2", fiftieth / second <= 1.2),
    ]
    for name, ratio, target, met in checks:
        print(f"{name:20}{ratio:6.2f}x  {target:12} {'met' if met else 'MISSED'}")
    return int(not all(met for *_, met in checks))


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
