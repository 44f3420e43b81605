"""All pairs of unit vectors within a cosine distance, by locality-sensitive hashing (Charikar, 2002).

Each vector gets a signature: its side of many random planes. Two vectors differ in a bit with a chance that is their
angle over pi. A *table* groups the vectors that agree in a few randomly chosen bits, and only those are compared. The
radius says how many tables find nearly every pair, and a sample of the data how many bits make that cheapest.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Rows = NDArray[np.intp]
Points = NDArray[np.float32]
Words = NDArray[np.uint64]
#: The two rows of each pair, the lower first, and their distances.
Pairs = tuple[Rows, Rows, Points]

BITS = 512  # of a signature: more let fewer far pairs through to be measured, and take more memory for each vector
#: The chance of missing a pair at the very edge of the radius, in the tables and again in the test of signatures.
MISSED = 0.003
#: Signatures are taken about the mean, where two near vectors make a wider angle the nearer to it they are. The tables
#: allow for all but this share of the vectors.
CENTRAL = 0.02
SAMPLE_ROWS, MOST_TABLES = 2048, 4096
#: Nanoseconds, roughly: for a row in a table, for a pair that shares a group, and for a value of a pair that is
#: measured alone or in a block. Only their ratios count.
ROW_COST, PAIR_COST, MEASURE_COST, BLOCK_COST = 40, 60, 10, 0.03
#: Values and pairs handled at a time, which bounds memory.
BATCH_VALUES, BATCH_PAIRS = 2**20, 2**15


class Plan(NamedTuple):
    cost: float
    tables: int
    key_bits: int
    #: A pair whose signatures differ in more bits is not measured.
    most_differing: int


def near_pairs(count: int, vectors: Callable[[Rows], Points], radius: float) -> Iterator[Pairs]:
    """Each pair once. `vectors` gives any of the `count` rows, so that they are never all in memory."""
    if count < 2:
        return
    random = np.random.default_rng(0)
    sample = vectors(np.sort(random.choice(count, min(count, SAMPLE_ROWS), replace=False)))
    mean, width = sample.mean(axis=0), sample.shape[1]
    blocks = np.array_split(np.arange(count), -(-count * max(width, BITS) // BATCH_VALUES))
    planes = random.standard_normal((width, BITS), np.float32)

    def signatures(points: Points) -> Words:
        return np.packbits((points - mean) @ planes > 0, axis=1).view(np.uint64)

    plan = _plan(count, sample - mean, signatures(sample), radius)
    if plan is None or plan.cost > BLOCK_COST * width * count**2 / 2:
        yield from _every_pair(blocks, lambda rows: vectors(rows) - mean, radius)
        return
    signed = np.empty((count, BITS // 64), np.uint64)
    for rows in blocks:
        signed[rows] = signatures(vectors(rows))
    for first, second in _candidates(signed, plan, random):
        for start in range(0, len(first), step := max(1, BATCH_VALUES // width)):
            some = slice(start, start + step)
            yield _within(first[some], second[some], vectors(first[some]) - vectors(second[some]), radius)


def _within(first: Rows, second: Rows, differences: Points, radius: float) -> Pairs:
    """Half the squared distance of unit vectors is 1 - cosine."""
    distances = np.vecdot(differences, differences) / 2
    near = distances <= radius
    return first[near], second[near], distances[near]


def _every_pair(blocks: list[Rows], centred: Callable[[Rows], Points], radius: float) -> Iterator[Pairs]:
    for number, rows in enumerate(blocks):
        own = centred(rows)
        for later in blocks[number:]:
            others = own if later is rows else centred(later)
            closeness = own @ others.T
            closeness -= np.vecdot(others, others) / 2
            # With a margin for rounding, which the second look does not need.
            least = np.vecdot(own, own) * np.float32(0.5 - 1e-5) - np.float32(radius)
            first, second = np.divmod(np.flatnonzero(closeness >= least[:, None]), len(others))
            ordered = rows[first] < later[second]
            first, second = first[ordered], second[ordered]
            for start in range(0, len(first), step := max(1, BATCH_VALUES // own.shape[1])):
                a, b = first[start : start + step], second[start : start + step]
                yield _within(rows[a], later[b], own[a] - others[b], radius)


def _plan(count: int, centred: Points, signed: Words, radius: float) -> Plan | None:
    """The cheapest, from a sample of the vectors and their signatures. None if the radius is too wide for any."""
    nearest_to_mean = float(np.quantile(np.linalg.norm(centred, axis=1), CENTRAL))
    if (half_chord := math.sqrt(radius / 2)) >= nearest_to_mean:
        return None
    differing = np.arange(BITS + 1)
    at_most = special.bdtr(differing, BITS, 2 * math.asin(half_chord / nearest_to_mean) / math.pi)
    at_the_edge, most_differing = np.diff(at_most, prepend=0), int(at_most.searchsorted(1 - MISSED))

    apart = np.zeros((len(signed), len(signed)), np.uint16)
    for word in signed.T:
        apart += np.bitwise_count(word[:, None] ^ word)
    pairs = np.bincount(apart[np.tri(len(signed), k=-1, dtype=bool)], minlength=BITS + 1).astype(float)
    pairs *= count**2 / len(signed) ** 2
    measuring = MEASURE_COST * centred.shape[1] * pairs[: most_differing + 1].sum()

    plans, agreeing = [], np.ones(BITS + 1)
    counts = np.unique(np.geomspace(1, MOST_TABLES, 128).astype(int))
    for key_bits in range(1, 129):
        agreeing *= np.maximum(1 - differing / (BITS - key_bits + 1), 0)  # the chance of sharing a group
        if (enough := (1 - agreeing) ** counts[:, None] @ at_the_edge <= MISSED).any():
            tables = int(counts[enough.argmax()])
            cost = tables * (ROW_COST * count + PAIR_COST * pairs @ agreeing) + measuring
            plans.append(Plan(cost, tables, key_bits, most_differing))
    return min(plans, default=None)


def _candidates(signed: Words, plan: Plan, random: np.random.Generator) -> Iterator[tuple[Rows, Rows]]:
    """The pairs that share a group and have like signatures, each from the first table in which they do."""
    chosen = np.tile(np.arange(BITS) < plan.key_bits, (plan.tables, 1))
    masks = np.ascontiguousarray(np.packbits(random.permuted(chosen, axis=1), axis=1)).view(np.uint64)
    multipliers = np.asarray(random.integers(2**64, size=signed.shape[1], dtype=np.uint64) | 1)
    for number, mask in enumerate(masks):
        passed = []
        for first, second in _grouped(_keys(signed, mask, multipliers)):
            differences = signed.take(first, axis=0) ^ signed.take(second, axis=0)
            alike = np.flatnonzero(np.einsum("ij->i", np.bitwise_count(differences), dtype="u2") <= plan.most_differing)
            alike = alike[_agree(differences[alike], mask)]  # two groups can have one key
            for earlier in masks[:number]:
                if len(alike := alike[~_agree(differences[alike], earlier)]) == 0:
                    break
            passed.append((first[alike], second[alike]))
            if sum(len(rows) for rows, _ in passed) >= BATCH_PAIRS:
                yield _joined(passed)
                passed = []
        if passed:
            yield _joined(passed)


def _joined(parts: list[tuple[Rows, Rows]]) -> tuple[Rows, Rows]:
    first, second = zip(*parts, strict=True)
    return np.concatenate(first), np.concatenate(second)


def _agree(differences: Words, mask: Words) -> NDArray[np.bool_]:
    return np.asarray(~(differences & mask).any(axis=1))


def _keys(signed: Words, mask: Words, multipliers: Words) -> Words:
    """Sorted. Each has a hash of the chosen bits in its upper half, and its row in the lower."""
    keys = np.empty(len(signed), np.uint64)
    for start in range(0, len(signed), step := 4096):  # few enough to stay in the cache
        masked = signed[start : start + step] & mask
        masked ^= masked >> 32  # a product carries bits upward only, so the highest would hardly count
        keys[start : start + step] = masked @ multipliers
    keys &= np.uint64(0xFFFFFFFF << 32)
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    return keys


def _grouped(keys: Words) -> Iterator[tuple[Rows, Rows]]:
    """Every pair of rows with the same hash, a batch at a time."""
    hashes, rows = keys >> 32, (keys & 0xFFFFFFFF).view(np.intp)
    followed = np.flatnonzero(hashes[1:] == hashes[:-1])
    # For each place that is not the last of its group, how many come after it there.
    lasts = np.flatnonzero(np.diff(followed, append=-1) != 1)
    later = np.repeat(lasts, np.diff(lasts, prepend=-1)) - np.arange(len(followed)) + 1
    cuts = np.flatnonzero(np.diff(np.cumsum(later) // BATCH_PAIRS)) + 1
    for places, counts in zip(np.split(followed, cuts), np.split(later, cuts), strict=True):
        partners = np.repeat(places + 1 - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        yield np.repeat(rows[places], counts), rows[partners]
