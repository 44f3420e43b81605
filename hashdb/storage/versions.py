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
from hashdb.storage.session import Session, literal


class Functions:
    """Reads hash functions on demand. Those that share a feature map in the file share one object."""

    def __init__(self) -> None:
        self._lifts: dict[tuple[str, int], FeatureMap] = {}
        #: modality -> round -> the round of its lift, and its default K
        self._versions: dict[str, dict[int, tuple[int, int]]] = {}

    def refreshed(self, db: Session) -> "Functions":
        """Knows the versions that `db` sees, and shares what has been read so far."""
        new = Functions()
        new._lifts = self._lifts
        query = f"SELECT round, modality, lift_round, last_k FROM {db}.hashdb_versions ORDER BY round"
        for number, modality, *facts in db.run(query):
            new._versions.setdefault(modality, {})[number] = tuple(facts)
        return new

    def get(self, db: Session, modality: str, number: int) -> HashFunction:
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
        return HashFunction(self._lifts[modality, lift_round], last_k=last_k, **layers)

    def newest(self, db: Session) -> Version:
        return {name: self.get(db, name, max(rounds)) for name, rounds in self._versions.items()}

    def version(self, db: Session, number: int) -> Version:
        names = [name for name, rounds in self._versions.items() if number in rounds]
        return {name: self.get(db, name, number) for name in names}

    def save(self, db: Session, number: int, version: Version) -> None:
        for modality, function in version.items():
            lift, layers = function.lift, _layers(function)
            lift_round = next(
                (at for (name, at), held in self._lifts.items() if held is lift and name == modality), number
            )
            if lift_round == number:
                flags = {"root": lift.root, "unit": lift.unit, "normalize": lift.normalize}
                db.insert("hashdb_lifts", round=number, modality=modality, center=lift.center.tolist(), **flags)
            else:
                layers.pop("hidden", None)
            db.insert("hashdb_versions", round=number, modality=modality, lift_round=lift_round, last_k=function.last_k)
            for name, layer in layers.items():
                outputs = len(layer.bias)
                rows = {"round": [number] * outputs, "modality": [modality] * outputs, "layer": [name] * outputs}
                values = {"bias": layer.bias, "weights": to_lists(layer.weights.astype(np.float32))}
                db.append("hashdb_weights", pa.table(rows | {"output": np.arange(outputs)} | values))


def checksum(version: Version) -> str:
    digest = hashlib.sha256()
    for modality, function in sorted(version.items()):
        lift = function.lift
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
        "hidden": function.lift.hidden,
        "projection": function.projection,
        "scores": function.scores,
        "decoder": function.decoder,
    }
    return {name: layer for name, layer in layers.items() if layer is not None and len(layer.bias)}


def _layer(db: Session, modality: str, number: int, name: str) -> Layer | None:
    rows = db.table(
        f"SELECT output, bias, weights FROM {db}.hashdb_weights "
        f"WHERE round = {number} AND modality = {literal(modality)} AND layer = '{name}'",
    )
    if not len(rows):
        return None
    order = np.argsort(to_numpy(rows["output"], np.int32))
    weights = to_matrix(rows["weights"], len(rows["weights"][0]))
    return Layer(weights[order], to_numpy(rows["bias"], np.float32)[order])


def load_state(db: Session, only: Sequence[str] | None = None) -> dict[str, NDArray[Any]]:
    """Or only the arrays whose names start with one of these."""
    wanted = "true" if only is None else " OR ".join(f"starts_with(name, {literal(start)})" for start in only)
    rows = db.run(f"SELECT name, npy FROM {db}.hashdb_state WHERE {wanted or 'false'}")
    return {name: np.load(io.BytesIO(npy), allow_pickle=False) for name, npy in rows}


def save_state(db: Session, old: Mapping[str, NDArray[Any]], new: Mapping[str, NDArray[Any]]) -> None:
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
