"""Replaces a chunk's pictures and words with vectors."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb import embeddings
from hashdb.arrays import to_lists
from hashdb.embeddings.model import Model, Picture, opened_only
from hashdb.errors import InputError, Option
from hashdb.io.batches import CONTENT, ORIGINAL, THUMBNAIL, VECTOR, prefixed
from hashdb.io.column_values import VECTORS
from hashdb.io.roles import Schema
from hashdb.io.source import Source, normalize_name, progress, rebatched
from hashdb.limits import MAX_WIDTH
from hashdb.schema import Modality
from hashdb.write.encoders import EncoderOptions, resolve
from hashdb.write.originals import Sample, fingerprint, origin_column, picture_file

ENCODE_ROWS = 64
#: A user's function is given pictures at their full size, which for a photograph is tens of megabytes.
FULL_SIZE_ROWS = 8
ORIGINALS = pa.struct({"path": pa.string(), "fingerprint": pa.uint32()})


class Embedder:
    def __init__(
        self,
        source: Source,
        schema: Schema,
        stored: Mapping[str, Modality],
        asked: EncoderOptions,
        skip_unreadable: bool | None,
        dry_run: bool,
    ) -> None:
        """Refuses a mix of encoders at once. No model is loaded until there is a row for it, or it is attached."""
        self._source, self._schema, self._skip_unreadable = source, schema, skip_unreadable
        self._stored, self._own, self._dry_run = stored, asked.own, dry_run
        self.encoders = resolve(source.name, schema, stored, asked)
        self.skipped: list[str] = []
        self._models: dict[str, Model] = {}
        #: For each encoder that is attached: the column that it makes the vectors from, and whether it went unchecked.
        self._columns: dict[str, tuple[str | None, bool]] = {}
        self._widths = {name: modality.width for name, modality in stored.items()}
        self._cut, self._misread, self._notes = Counter[str](), Counter[str](), list[str]()

    def attach(self, widths: Mapping[str, int], samples: Callable[[str], Iterable[Sample]] = lambda _: ()) -> None:
        """Checks each encoder that is named for vectors that it did not make. `widths` are the chunk's."""
        self._widths |= {name: width for name, width in widths.items() if name not in self._schema.contents}
        for name in self.encoders.keys() & self._widths.keys():
            is_new = not self.encoders[name].revision
            if (is_new or name in self._own) and self._model(name).width() is None and is_new:
                title = self.encoders[name].name
                self._notes.append(f"{title} fails on hashdb's sample, so its width is checked only when it is used.")
            if is_new:
                found = (origin_column(name, self._model(name), rows, self._source.folder) for rows in samples(name))
                column = next((column for column in found if column is not None), None)
                self._columns[name] = column or None, column is None

    def modalities(self) -> dict[str, Modality]:
        """Those that have an encoder, as they are after the chunk, if it changes them."""
        found, titles = {}, {column: title for title, column in self._schema.metadata.items()}
        for name in self.encoders.keys() & self._widths.keys():
            old = self._stored.get(name) or Modality(self._widths[name])
            column, unchecked = self._columns.get(name, (old.column, old.unchecked))
            if name in self._schema.contents and name in self._models:
                column, unchecked = column or titles.get(self._schema.contents[name][0]), False
            elif name in self._schema.encoders and name not in self._stored:  # an export's
                chosen = normalize_name(self._schema.remembered.modalities.get(name, name))
                column = next((title for title in self._schema.metadata if normalize_name(title) == chosen), None)
            found[name] = old._replace(encoder=self.encoders[name], column=column, unchecked=unchecked)
        return {name: new for name, new in found.items() if new != self._stored.get(name)}

    def apply(self, batches: Iterable[pa.RecordBatch], rows: int) -> Iterable[pa.RecordBatch]:
        return self._encoded(batches, rows) if self._schema.contents else batches

    def notes(self) -> list[str]:
        notes = [*self._notes, *(f"Skipped {problem}." for problem in self.skipped[:10])]
        notes += [f"... and {len(self.skipped) - 10:,} more."] if len(self.skipped) > 10 else []
        for name, model in self._models.items():
            notes += [embeddings.flaw_note(name, model.flaw, model.encoder.recipe)] if model.flaw else []
            if count := self._misread[name]:
                notes.append(embeddings.flaw_note(name, f"it reads {count:,} of these deep pictures too dark"))
            if count := self._cut[name]:
                notes.append(
                    f"Texts of the modality {name!r} that were cut at the token limit of {model.encoder.name}: "
                    f"{count:,}. Their ends are stored, but do not count in their vectors."
                )
        return notes

    def _model(self, name: str) -> Model:
        if name not in self._models:
            model = embeddings.load(self.encoders[name], self._own.get(name))
            if not self.encoders[name].revision and (width := model.width()):
                self._check_width(name, width)
            self._models[name], self.encoders[name] = model, model.encoder
        return self._models[name]

    def _check_width(self, name: str, width: int) -> None:
        problem = f"{self.encoders[name].name} gives vectors of {width:,} values"
        if width > MAX_WIDTH:
            raise InputError(f"{problem}, and the limit is {MAX_WIDTH:,}.")
        if width != self._widths.setdefault(name, width):
            raise InputError(
                f"{problem}, but those of the modality {name!r} have {self._widths[name]:,}, so it did not make them."
            )

    def _encoded(self, batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
        full_size = any(name in self._own and kind == "pictures" for name, (_, kind) in self._schema.contents.items())
        for batch in progress(rebatched(batches, FULL_SIZE_ROWS if full_size else ENCODE_ROWS), "Embedding", rows):
            keep = np.ones(len(batch), np.bool_)
            for name, column in prefixed(batch.schema, CONTENT).items():
                inputs = batch[column].to_pylist()
                if self.encoders[name].content == "pictures":
                    opened = [self._picture(name, batch["id"][row].as_py(), cell) for row, cell in enumerate(inputs)]
                    keep &= [cell is None or picture is not None for cell, picture in zip(inputs, opened, strict=True)]
                    files = [
                        picture and picture_file(cell, self._source.folder)
                        for cell, picture in zip(inputs, opened, strict=True)
                    ]
                    originals = [
                        file and (str(file.absolute()) if isinstance(file, Path) else None, fingerprint(file))
                        for file in files
                    ]
                    batch = batch.append_column(ORIGINAL + name, pa.array(originals, ORIGINALS))
                    inputs = [picture and picture.prepared for picture in opened]
                    thumbnails = pa.array([picture and picture.thumbnail for picture in opened], pa.binary())
                    batch = batch.append_column(THUMBNAIL + name, thumbnails)
                batch = batch.drop_columns([column]).append_column(VECTOR + name, self._vectors(name, inputs))
            yield batch.filter(keep)

    def _vectors(self, name: str, inputs: list[Any]) -> pa.Array:
        if not (given := [value for value in inputs if value is not None]):
            return pa.nulls(len(inputs), VECTORS)
        present = np.array([value is not None for value in inputs])
        if self._dry_run:
            return to_lists(np.ones((len(given), self._widths.get(name, 1)), np.float32), present)
        vectors = (model := self._model(name)).encode(given)
        self._check_width(name, vectors.shape[1])
        if model.encoder.content == "text":
            self._cut[name] += model.count_cut(given)
        return to_lists(vectors, present)

    def _picture(self, name: str, item: object, cell: Any) -> Picture | None:
        if cell is None:
            return None
        read = opened_only if self._dry_run else self._model(name).open
        try:
            picture = read(picture_file(cell, self._source.folder))
        except InputError as error:
            problem = f"{self._source.name}, column {self._schema.contents[name][0]!r}, id {item!r}: {error}"
            if not self._skip_unreadable:
                cure = (" To go on without it, pass ", Option("skip_unreadable", True), ".")
                raise InputError(f"{problem}.", *cure * (self._skip_unreadable is False)) from error
            self.skipped.append(problem)
            return None
        self._misread[name] += picture.misread
        return picture
