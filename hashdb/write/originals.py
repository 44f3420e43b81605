"""The words and pictures that vectors are made from: finding them, and telling whether a model made the vectors."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.embeddings.model import Model
from hashdb.errors import InputError, Option
from hashdb.index.cosine.sketches import unit_vectors

#: A model is tried on this many rows.
SAMPLE_ROWS = 24
#: Median cosines of what it gives with the vectors: from the first it made them, and from the second perhaps with
#: another prompt, or from more than this column. Another model's are as far from them as from any.
SAME, RELATED = 0.98, 0.7
#: A column holds what the vectors are of, whichever model made them, if their likenesses correlate by this much.
OF_THE_SAME_THINGS = 0.5


class Sample(NamedTuple):
    """Some rows' vectors, and their metadata."""

    vectors: NDArray[np.float32]
    metadata: pa.Table


def picture_file(cell: Any, folder: Path) -> bytes | Path:
    cell = (cell.get("bytes") or cell.get("path") or b"") if isinstance(cell, dict) else cell
    return cell if isinstance(cell, bytes) else folder / Path(cell)


def fingerprint(file: bytes | Path) -> int | None:
    """None for a file that cannot be read."""
    with suppress(OSError, ValueError):
        if isinstance(file, bytes) or file.is_file():
            return zlib.crc32(file if isinstance(file, bytes) else file.read_bytes())
    return None


def origin_column(modality: str, model: Model, sample: Sample, folder: Path) -> str | None:
    """The column that the model makes these vectors from; empty if it made them of more; None if none can tell."""
    likeness, suspects = {}, []
    for name in (field.name for field in sample.metadata.schema if field.type == pa.string()):
        inputs = dict(enumerate(_input(model, cell, folder) for cell in sample.metadata[name].to_pylist()))
        if not (inputs := {row: given for row, given in inputs.items() if given is not None}):
            continue
        own, stored = (
            unit_vectors(vectors)[0] for vectors in (model.encode([*inputs.values()]), sample.vectors[[*inputs]])
        )
        cosines, pairs = own @ stored.T, ~np.eye(len(own), dtype=np.bool_)
        likeness[name] = float(np.median(cosines.diagonal()))
        if len(own) >= SAMPLE_ROWS / 2 and (own @ own.T)[pairs].std() * (stored @ stored.T)[pairs].std() > 0:
            finds_own = np.mean(cosines.argmax(axis=1) == np.arange(len(own))) > 0.5
            correlation = np.corrcoef((own @ own.T)[pairs], (stored @ stored.T)[pairs])[0, 1]
            suspects += [name] * bool(correlation > OF_THE_SAME_THINGS and not finds_own)
        suspects += [name] * (name.lower() in (modality.lower(), "text", "image"))
    best = max(likeness, key=likeness.__getitem__, default="")
    if likeness.get(best, 0) >= RELATED:
        return best if likeness[best] >= SAME else ""
    if suspects:
        raise InputError(
            f"{model.encoder.name} did not make the vectors of {modality!r}: from the column {suspects[0]!r} it gives "
            f"others, at a cosine of {likeness[suspects[0]]:.2f}. Name the right model with ",
            Option("encoder", {modality: "MODEL"}),
            ", or move to this one with reembed.",
        )
    return None


def _input(model: Model, cell: str | None, folder: Path) -> Any:
    if not (cell and cell.strip()):
        return None
    if model.encoder.content == "text":
        return cell
    with suppress(InputError, ValueError):
        return model.open(folder / cell).prepared
    return None
