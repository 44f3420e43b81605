"""Replaces a chunk's pictures and words with vectors, keeping each modality to the one encoder it began with."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb import embeddings
from hashdb.arrays import to_lists
from hashdb.errors import InputError, Option
from hashdb.io.batches import CONTENT, THUMBNAIL, VECTOR, prefixed
from hashdb.io.progress import progress
from hashdb.io.roles import Schema
from hashdb.io.source import Source, rebatched
from hashdb.io.vector_column import VECTORS
from hashdb.schema import DEFAULT_ENCODERS, Encoder, Modality

ENCODE_ROWS = 64


class Embedder:
    def __init__(
        self,
        source: Source,
        schema: Schema,
        stored: Mapping[str, Modality],
        asked: Mapping[str, str],
        skip_unreadable: bool,
    ) -> None:
        """Refuses a mix of encoders at once. No model is loaded until there is a row for it."""
        self._source, self._schema, self._skip_unreadable = source, schema, skip_unreadable
        self.skipped: list[str] = []
        self.encoders = dict(schema.encoders)
        if unused := sorted(asked.keys() - schema.contents.keys()):
            problem = f"{source.name} has no pictures or words for the modality {unused[0]!r}, and nothing to encode."
            raise InputError(f"{problem} Name their column with ", Option("modality", {unused[0]: "COLUMN"}), ".")
        for name, (_, content) in schema.contents.items():
            old = stored[name].encoder if name in stored else None
            model = (
                embeddings.full_name(asked[name]) if name in asked else old.name if old else DEFAULT_ENCODERS[content]
            )
            self.encoders[name] = Encoder(content, model, old.revision if old and old.name == model else "")
        for name, encoder in self.encoders.items():
            if name in stored and (old := stored[name].encoder) != encoder:
                problem = f"the modality {name!r} holds {_made_by(old)}, so it cannot take {_made_by(encoder)}"
                other = Option("modality", {"NAME": "COLUMN"})
                raise InputError(f"{source.name}: {problem}. Use another store, or another name with ", other, ".")

    def apply(self, batches: Iterable[pa.RecordBatch], rows: int) -> Iterable[pa.RecordBatch]:
        return self._encoded(batches, rows) if self._schema.contents else batches

    def notes(self) -> list[str]:
        more = [f"... and {len(self.skipped) - 10:,} more."] if len(self.skipped) > 10 else []
        return [f"Skipped {problem}." for problem in self.skipped[:10]] + more

    def _encoded(self, batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
        for batch in progress(rebatched(batches, ENCODE_ROWS), "Embedding", rows):
            keep = np.ones(len(batch), np.bool_)
            for name, column in prefixed(batch.schema, CONTENT).items():
                model = embeddings.load(self.encoders[name])
                self.encoders[name] = model.encoder
                inputs = batch[column].to_pylist()
                if model.encoder.content == "pictures":
                    opened = [
                        self._picture(model, name, batch["id"][row].as_py(), cell) for row, cell in enumerate(inputs)
                    ]
                    keep &= [cell is None or picture is not None for cell, picture in zip(inputs, opened, strict=True)]
                    inputs = [picture and picture.prepared for picture in opened]
                    thumbnails = pa.array([picture and picture.thumbnail for picture in opened], pa.binary())
                    batch = batch.append_column(THUMBNAIL + name, thumbnails)
                present = np.array([value is not None for value in inputs])
                given = [value for value in inputs if value is not None]
                vectors = to_lists(model.encode(given), present) if given else pa.nulls(len(batch), VECTORS)
                batch = batch.drop_columns([column]).append_column(VECTOR + name, vectors)
            yield batch.filter(keep)

    def _picture(self, model: Any, name: str, item: object, cell: Any) -> Any:
        if cell is None:
            return None
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path") or b""
        try:
            return model.open(cell if isinstance(cell, bytes) else self._source.folder / Path(cell))
        except InputError as error:
            problem = f"{self._source.name}, column {self._schema.contents[name][0]!r}, id {item!r}: {error}"
            if not self._skip_unreadable:
                raise InputError(
                    f"{problem}. To go on without it, pass ", Option("skip_unreadable", True), "."
                ) from error
            self.skipped.append(problem)
            return None


def _made_by(encoder: Encoder | None) -> str:
    if encoder is None:
        return "vectors that were given ready-made"
    return f"{encoder.content} encoded by {encoder.name}" + (
        f" at revision {encoder.revision}" if encoder.revision else ""
    )
