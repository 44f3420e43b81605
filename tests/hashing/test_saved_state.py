"""Typed states under the names that stores hold, and what else a learner promises the rest of hashdb."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from feeding import Feed, World

from hashdb import hashing
from hashdb.hashing.base import flatten, restore
from hashdb.hashing.methods import LEARNERS, learner_for, resolve_settings
from hashdb.settings import METHODS


@dataclass
class Sums:
    gram: np.ndarray
    rows: int
    cross: np.ndarray | None = None


@dataclass
class State:
    ready: bool
    overall: Sums | None
    pairs: dict[str, Sums]


def test_an_array_is_saved_under_its_path_and_then_its_modality():
    gram = np.eye(2)
    arrays = flatten(State(True, None, {"a.b": Sums(gram, 3)}))
    assert sorted(arrays) == ["pairs.gram.a.b", "pairs.rows.a.b", "ready"]
    state = restore(State, arrays)
    assert state.ready is True and state.overall is None and list(state.pairs) == ["a.b"]
    assert state.pairs["a.b"].gram is gram and state.pairs["a.b"].rows == 3 and state.pairs["a.b"].cross is None


def test_a_new_store_has_an_empty_state():
    assert restore(State, {}) == State(False, None, {})


@pytest.mark.parametrize("method", METHODS)
def test_a_round_that_changes_nothing_returns_the_same_arrays(method):
    world, feed = World(), Feed({"method": method})
    before = feed.ingest(world.draw(range(4))).state
    after = feed.ingest(world.draw(range(4)).unlabelled(), "never").state
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] is not before[name]} <= {"rows.arrived.image"}


@pytest.mark.parametrize(("method", "expected"), [("codebook", 24), ("cph", 48), ("oh-els", 48)])
def test_a_learner_declares_the_bits_that_a_class_shares(method, expected):
    assert learner_for(method).class_bits(resolve_settings({"method": method, "bits": 48})) == range(expected)


def test_every_method_has_a_learner_and_no_learner_imports_from_another():
    assert tuple(LEARNERS) == METHODS
    learners = {method.replace("-", "_") for method in METHODS}
    for file in (folder := Path(hashing.__file__).parent).rglob("*.py"):
        if (own := file.relative_to(folder).parts[0].removesuffix(".py")) != "methods":
            assert set(re.findall(r"hashdb\.hashing(?:\.| import )(\w+)", file.read_text())) & learners <= {own}
