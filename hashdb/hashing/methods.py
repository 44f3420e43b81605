"""The way in to every learner: a store's settings from what a user asked for, and one round of learning."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import cast, get_args

import numpy as np

from hashdb.bits import Bits
from hashdb.checks import one_of
from hashdb.errors import InputError, Option
from hashdb.hash_function import HashFunction, Version
from hashdb.hashing.base import Learner, flatten
from hashdb.hashing.codebook import Codebook
from hashdb.hashing.cph import ConceptPreserving
from hashdb.hashing.drift import DriftMonitor
from hashdb.hashing.oh_els import ExpandingLabelSpace
from hashdb.hashing.rows import Arrays, Chunk, Rows
from hashdb.limits import MAX_BITS, MIN_BITS
from hashdb.settings import METHODS, CodeRank, Rank, Scalar, Settings, Train

LEARNERS: dict[str, type[Learner]] = {"codebook": Codebook, "cph": ConceptPreserving, "oh-els": ExpandingLabelSpace}


def learner_for(method: str) -> type[Learner]:
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose one of {', '.join(METHODS)}.")
    return LEARNERS[method]


def resolve_settings(asked: Mapping[str, object], saved: Settings | None = None) -> Settings:
    """A new store's settings, or the saved ones once `asked` is known to agree with them."""
    method = saved.method if saved else str(asked.get("method", METHODS[0]))
    learner = learner_for(method)
    own = asdict(learner.Options())
    current = (saved or Settings(method, learner.default_bits, own=own)).flat()
    chosen = {}
    for name in sorted(asked, key=lambda name: name != "method"):
        if name not in current:
            raise InputError(f"The method {method} has no setting {name!r}. It has {', '.join(current)}.")
        chosen[name] = _like(current[name], name, asked[name])
        if saved and chosen[name] != current[name] and name != "rank":
            raise InputError(
                f"This store has {name}={current[name]}, not {chosen[name]}. "
                "Leave the setting out, or use rebuild to make a new store with it."
            )
    values = current | chosen
    if rank := cast(Rank, values["rank"]):
        one_of("rank", rank, Rank)
        if not (values["keep_features"] or rank in get_args(CodeRank)):
            raise InputError(
                Option("rank", rank), " needs kept features, and this store has ", Option("keep_features", False), "."
            )
    if saved:
        return replace(saved, rank=rank)

    bits, seed = int(values["bits"]), int(values["seed"])
    detail_bits = int(chosen.get("detail_bits", bits // 2 if learner.has_detail_bits else 0))
    if not MIN_BITS <= bits <= MAX_BITS:
        raise InputError(f"bits must be from {MIN_BITS} to {MAX_BITS}, not {bits}.")
    if detail_bits and not learner.has_detail_bits:
        raise InputError(f"The method {method} has no detail bits. Leave detail_bits out, or use {METHODS[0]}.")
    if not 0 <= detail_bits <= bits:
        raise InputError(f"detail_bits must be from 0 to bits ({bits}), not {detail_bits}.")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}.")
    options = learner.Options(**{name: values[name] for name in own})
    return Settings(method, bits, detail_bits, seed, bool(values["keep_features"]), asdict(options), rank)


def _like(default: Scalar, name: str, value: object) -> Scalar:
    """`value`, which may be text from the command line, as the type of the setting's default."""
    text = str(value).lower()
    try:
        if isinstance(default, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text]
        if isinstance(default, int) and isinstance(value, Integral | str):
            return int(text)
        if isinstance(default, float) and isinstance(value, Real | str) and math.isfinite(float(text)):
            return float(text)
        if isinstance(default, str):
            return str(value)
    except (KeyError, ValueError):
        pass
    kind = {bool: "true or false", int: "a whole number", float: "a finite number"}[type(default)]
    raise InputError(f"{name} must be {kind}, not {value!r}.")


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
    """Scores the old version, decides whether to train, and fits.

    `state` and `functions` (each modality's newest) are what earlier rounds left. Neither is changed.
    """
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
