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

#: The weights in a row of `hashdb_weights`. A checkpoint merges a table's newest rows into groups of up to 122,880,
#: however long they are, and writes each group again. Fewer make that spike smaller, and a query join more rows.
PIECE = 16


class Functions:
    """Reads hash functions on demand. Those that share a feature map in the file share one object."""

    def __init__(self) -> None:
        self._maps: dict[tuple[str, int], FeatureMap] = {}
        #: modality -> round -> the round of its feature map, and its default K
        self._versions: dict[str, dict[int, tuple[int, int]]] = {}

    def refreshed(self, db: Transaction) -> "Functions":
        """Knows the versions that `db` sees, and shares what has been read so far."""
        new = Functions()
        new._maps = self._maps
        query = f"SELECT round, modality, map_round, last_k FROM {db}.hashdb_versions ORDER BY round"
        for number, modality, *facts in db.run(query):
            new._versions.setdefault(modality, {})[number] = tuple(facts)
        return new

    def get(self, db: Transaction, modality: str, number: int) -> HashFunction:
        map_round, last_k = self._versions[modality][number]
        if (modality, map_round) not in self._maps:
            self._maps[modality, map_round] = _feature_map(db, modality, map_round)
        feature_map = self._maps[modality, map_round]
        if (projection := _layer(db, modality, number, "projection", feature_map.size)) is None:
            raise ValueError(f"round {number} has no projection")
        decoder = None
        if scores := _layer(db, modality, number, "scores", feature_map.size):
            decoder = _layer(db, modality, number, "decoder", len(scores.bias))
        elif scores := _latest(db, modality, map_round, number, "prototypes", len(feature_map.center)):
            words = _latest(db, modality, map_round, number, "codewords", bits := len(projection.bias))
            decoder = words and Layer(words.weights.T, np.zeros(bits))
        return HashFunction(feature_map, projection, last_k, scores, decoder)

    def newest(self, db: Transaction) -> Version:
        return {name: self.get(db, name, max(rounds)) for name, rounds in self._versions.items()}

    def version(self, db: Transaction, number: int) -> Version:
        names = [name for name, rounds in self._versions.items() if number in rounds]
        return {name: self.get(db, name, number) for name in names}

    def save(self, db: Transaction, number: int, version: Version, before: Version) -> None:
        """`before` has each modality's newest function so far."""
        for modality, function in version.items():
            own, layers = function.feature_map, _layers(function)
            map_round = next(
                (at for (name, at), held in self._maps.items() if held is own and name == modality), number
            )
            if map_round == number:
                flags = {"root": own.root, "unit": own.unit, "normalize": own.normalize}
                db.insert("hashdb_feature_maps", round=number, modality=modality, center=own.center.tolist(), **flags)
            else:
                layers.pop("hidden", None)
            db.insert("hashdb_versions", round=number, modality=modality, map_round=map_round, last_k=function.last_k)
            if by_class := _by_class(function):
                layers = {name: layers[name] for name in ("hidden", "projection") if name in layers} | by_class
            saved = _by_class(before[modality]) if map_round < number else {}
            for name, layer in layers.items():
                if count := len(rows := _pieces(layer, _changed(layer, saved.get(name)))):
                    for column, value in (("round", number), ("modality", modality), ("layer", name)):
                        rows = rows.append_column(column, pa.repeat(value, count))
                    db.append("hashdb_weights", rows)


def _pieces(layer: Layer, outputs: NDArray[np.intp]) -> pa.Table:
    """Each output's first piece has its bias. Its last pieces are left out if they are zeros, as a detail bit's are."""
    count = -(-layer.weights.shape[1] // PIECE)
    weights = np.zeros((len(outputs), count * PIECE), np.float32)
    weights[:, : layer.weights.shape[1]] = layer.weights[outputs]
    pieces = weights.reshape(len(outputs), count, PIECE)
    last = np.max(pieces.any(axis=2) * np.arange(count), axis=1)
    row, piece = np.nonzero(np.arange(count) <= last[:, None])
    bias = np.where(piece == 0, layer.bias[outputs[row]], 0)
    return pa.table({"output": outputs[row], "piece": piece, "bias": bias, "weights": to_lists(pieces[row, piece])})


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
        own = function.feature_map
        digest.update(f"{modality} {function.last_k} {own.root:d} {own.unit:d}".encode() + b" 1" * own.normalize)
        digest.update(_stable_bytes(own.center))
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


def _feature_map(db: Transaction, modality: str, number: int) -> FeatureMap:
    [(center, root, unit, normalize)] = db.run(
        f"SELECT center, root, unit, normalize FROM {db}.hashdb_feature_maps "
        f"WHERE modality = {literal(modality)} AND round = {number}"
    )
    return FeatureMap(np.array(center), root, unit, _layer(db, modality, number, "hidden", len(center)), normalize)


def _layer(db: Transaction, modality: str, number: int, name: str, inputs: int) -> Layer | None:
    return _read(db, f"{_rows_of(db, modality, name)} AND round = {number}", inputs)


def _latest(db: Transaction, modality: str, first: int, last: int, name: str, inputs: int) -> Layer | None:
    """Each output as the last of these rounds to save it left it."""
    rows = f"{_rows_of(db, modality, name)} AND round BETWEEN {first} AND {last}"
    newest = f"SELECT output, max(round) AS round FROM {rows} AND piece = 0 GROUP BY output"
    return _read(db, f"(FROM {rows}) SEMI JOIN ({newest}) USING (output, round)", inputs)


def _rows_of(db: Transaction, modality: str, name: str) -> str:
    return f"{db}.hashdb_weights WHERE modality = {literal(modality)} AND layer = '{name}'"


def _read(db: Transaction, source: str, inputs: int) -> Layer | None:
    rows = db.table(f"SELECT output, piece, bias, weights FROM {source}")
    if not len(rows):
        return None
    output, piece = to_numpy(rows["output"], np.int32), to_numpy(rows["piece"], np.int32)
    bias = np.bincount(output, to_numpy(rows["bias"], np.float32)).astype(np.float64)
    pieces = np.zeros((len(bias), -(-inputs // PIECE), PIECE), np.float32)
    pieces[output, piece] = to_matrix(rows["weights"], PIECE)
    return Layer(pieces.reshape(len(bias), -1)[:, :inputs], bias)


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
