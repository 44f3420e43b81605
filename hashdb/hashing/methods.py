"""From a method's name to its learner, and from what a user asked for to a store's settings."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from numbers import Integral, Real
from typing import cast, get_args

from hashdb.checks import one_of
from hashdb.errors import InputError, Option
from hashdb.hashing.base import Learner
from hashdb.hashing.codebook import Codebook
from hashdb.hashing.cph import ConceptPreserving
from hashdb.hashing.oh_els import ExpandingLabelSpace
from hashdb.limits import MAX_BITS, MIN_BITS
from hashdb.settings import METHODS, CodeRank, Rank, Scalar, Settings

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
