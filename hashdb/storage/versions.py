"""Versions and the learner's state, to and from their tables."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_lists, to_matrix, to_numpy
from hashdb.hash_function import FeatureMap, HashFunction, Layer, Version
from hashdb.storage.transaction import Transaction, literal


class Functions:
    """Reads hash functions on demand. Those that share a feature map in the file share one object."""

    def __init__(self) -> None:
        self._lifts: dict[tuple[str, int], FeatureMap] = {}
        #: modality -> round -> the round of its lift, and its default K
        self._versions: dict[str, dict[int, tuple[int, int]]] = {}

    def refreshed(self, db: Transaction) -> "Functions":
        """Knows the versions that `db` sees, and shares what has been read so far."""
        new = Functions()
        new._lifts = self._lifts
        query = f"SELECT round, modality, lift_round, last_k FROM {db}.hashdb_versions ORDER BY round"
        for number, modality, *facts in db.run(query):
            new._versions.setdefault(modality, {})[number] = tuple(facts)
        return new

    def get(self, db: Transaction, modality: str, number: int) -> HashFunction:
        lift_round, last_k = self._versions[modality][number]
        if (modality, lift_round) not in self._lifts:
            [lift] = db.table(
                f"FROM {db}.hashdb_lifts WHERE modality = {literal(modality)} AND round = {lift_round}"
            ).to_pylist()
            hidden = _layer(db, modality, lift_round, "hidden")
            normalize = lift.get("normalize", False)  # format 1 has no such column
            self._lifts[modality, lift_round] = FeatureMap(
                np.array(lift["center"]), lift["root"], lift["unit"], hidden, normalize
            )
        names = ("projection", "scores", "decoder")
        layers: dict[str, Any] = {name: _layer(db, modality, number, name) for name in names}
        if layers["scores"] is None and (prototypes := _latest(db, modality, lift_round, number, "prototypes")):
            words = _latest(db, modality, lift_round, number, "codewords")
            layers["scores"] = prototypes
            layers["decoder"] = words and Layer(words.weights.T, np.zeros(words.weights.shape[1]))
        return HashFunction(self._lifts[modality, lift_round], last_k=last_k, **layers)

    def newest(self, db: Transaction) -> Version:
        return {name: self.get(db, name, max(rounds)) for name, rounds in self._versions.items()}

    def version(self, db: Transaction, number: int) -> Version:
        names = [name for name, rounds in self._versions.items() if number in rounds]
        return {name: self.get(db, name, number) for name in names}

    def save(self, db: Transaction, number: int, version: Version, before: Version) -> None:
        """`before` has each modality's newest function so far."""
        for modality, function in version.items():
            lift, layers = function.feature_map, _layers(function)
            lift_round = next(
                (at for (name, at), held in self._lifts.items() if held is lift and name == modality), number
            )
            if lift_round == number:
                flags = {"root": lift.root, "unit": lift.unit, "normalize": lift.normalize}
                db.insert("hashdb_lifts", round=number, modality=modality, center=lift.center.tolist(), **flags)
            else:
                layers.pop("hidden", None)
            db.insert("hashdb_versions", round=number, modality=modality, lift_round=lift_round, last_k=function.last_k)
            if by_class := _by_class(function):
                layers = {name: layers[name] for name in ("hidden", "projection") if name in layers} | by_class
            saved = _by_class(before[modality]) if lift_round < number else {}
            for name, layer in layers.items():
                if count := len(outputs := _changed(layer, saved.get(name))):
                    rows = {"round": [number] * count, "modality": [modality] * count, "layer": [name] * count}
                    weights = to_lists(layer.weights[outputs].astype(np.float32))
                    values = {"output": outputs, "bias": layer.bias[outputs], "weights": weights}
                    db.append("hashdb_weights", pa.table(rows | values))


def _by_class(function: HashFunction) -> dict[str, Layer]:
    """The scores and the decoder of a function with prototypes, each with a row for each class.

    Most such rows stay the same from round to round, so only those that change are saved.
    """
    if not (function.has_prototypes and function.scores and function.decoder):
        return {}
    words = function.decoder.weights.T
    return {"prototypes": function.scores, "codewords": Layer(words, np.zeros(len(words)))}


def _changed(layer: Layer, saved: Layer | None) -> NDArray[np.intp]:
    """The outputs that are not as they were saved."""
    differs = np.ones(len(layer.bias), np.bool_)
    if saved:
        old = slice(len(saved.bias))
        differs[old] = (layer.weights[old] != saved.weights).any(axis=1) | (layer.bias[old] != saved.bias)
    return np.flatnonzero(differs)


def checksum(version: Version) -> str:
    digest = hashlib.sha256()
    for modality, function in sorted(version.items()):
        lift = function.feature_map
        digest.update(f"{modality} {function.last_k} {lift.root:d} {lift.unit:d}".encode() + b" 1" * lift.normalize)
        digest.update(_stable_bytes(lift.center))
        for name, layer in _layers(function).items():
            digest.update(name.encode() + _stable_bytes(layer.weights) + _stable_bytes(layer.bias))
    return digest.hexdigest()


def _stable_bytes(values: NDArray[Any]) -> bytes:
    """Adding zero turns -0.0 into 0.0. DuckDB's compression may store either as the other."""
    return np.asarray(values.astype(np.float32) + np.float32(0), "<f4").tobytes()


def _layers(function: HashFunction) -> dict[str, Layer]:
    layers = {
        "hidden": function.feature_map.hidden,
        "projection": function.projection,
        "scores": function.scores,
        "decoder": function.decoder,
    }
    return {name: layer for name, layer in layers.items() if layer is not None and len(layer.bias)}


def _layer(db: Transaction, modality: str, number: int, name: str) -> Layer | None:
    return _read(db, f"{_rows_of(db, modality, name)} AND round = {number}")


def _latest(db: Transaction, modality: str, first: int, last: int, name: str) -> Layer | None:
    """Each output as the last of these rounds to save it left it."""
    rows = f"{_rows_of(db, modality, name)} AND round BETWEEN {first} AND {last}"
    return _read(db, f"{rows} AND (output, round) IN (SELECT (output, max(round)) FROM {rows} GROUP BY output)")


def _rows_of(db: Transaction, modality: str, name: str) -> str:
    return f"{db}.hashdb_weights WHERE modality = {literal(modality)} AND layer = '{name}'"


def _read(db: Transaction, source: str) -> Layer | None:
    rows = db.table(f"SELECT output, bias, weights FROM {source}")
    if not len(rows):
        return None
    order = np.argsort(to_numpy(rows["output"], np.int32))
    weights = to_matrix(rows["weights"], len(rows["weights"][0]))
    return Layer(weights[order], to_numpy(rows["bias"], np.float32)[order])


def load_state(db: Transaction, only: Sequence[str] | None = None) -> dict[str, NDArray[Any]]:
    """Or only the arrays whose names start with one of these."""
    wanted = "true" if only is None else " OR ".join(f"starts_with(name, {literal(start)})" for start in only)
    rows = db.run(f"SELECT name, npy FROM {db}.hashdb_state WHERE {wanted or 'false'}")
    return {name: np.load(io.BytesIO(npy), allow_pickle=False) for name, npy in rows}


def save_state(db: Transaction, old: Mapping[str, NDArray[Any]], new: Mapping[str, NDArray[Any]]) -> None:
    """The table is made anew if anything changed: DuckDB frees a dropped table's blocks, but not a deleted row's."""
    if old.keys() == new.keys() and all(old[name] is new[name] for name in new):
        return
    db.run(
        f"CREATE OR REPLACE TABLE {db}.hashdb_state (name VARCHAR NOT NULL, npy BLOB USING COMPRESSION uncompressed)"
    )
    for name, array in new.items():
        npy = io.BytesIO()
        np.save(npy, array, allow_pickle=False)
        db.insert("hashdb_state", name=name, npy=npy.getvalue())
