"""What an index holds but for its tail, to and from the folder. `extension/src/folder.c` reads the same outline."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hashdb.arrays import in_local_zone
from hashdb.index.array_file import ArrayFile, as_array
from hashdb.index.codes import CodeBlocks
from hashdb.index.columns import Columns
from hashdb.index.cosine.class_model import TUNING
from hashdb.index.cosine.row_labels import LabelSets
from hashdb.index.cosine.sketches import Sketches
from hashdb.index.folder import MANIFEST, TAIL, Folder, new_name
from hashdb.index.layers import Features, Functions, Layers
from hashdb.index.segment import Keys, Removed, Segment, Terms
from hashdb.scale import NARROWEST, Lengths
from hashdb.schema import Calibration, Catalog, Commit, Counts, Encoder, Modality, RoundRecord
from hashdb.settings import Settings

_KINDS = {kind.KIND: kind for kind in (Keys, CodeBlocks, Columns, Terms, Removed, Sketches, LabelSets)}


@dataclass(frozen=True, eq=False)
class Manifest:
    #: Of the commit that it was made at.
    catalog: Catalog
    #: Of the columns that a search can return.
    schema: pa.Schema
    segments: list[Segment]
    #: By modality, the versions that a search sums over by default.
    functions: Mapping[str, Functions]
    #: The labels, by class number.
    classes: list[str]
    #: Whether every segment has its `terms`.
    keywords: bool
    #: By which a tail names it.
    name: str = field(default_factory=lambda: new_name(MANIFEST))

    def parts(self) -> Iterator[ArrayFile]:
        yield from (layers for functions in self.functions.values() for pair in functions.pairs for layers in pair)
        yield from (part for segment in self.segments for part in roles(segment, self.catalog).values())

    def file_names(self) -> set[str]:
        return {MANIFEST, TAIL, *(part.name for part in self.parts())}

    def write(self, folder: Folder) -> None:
        fields = {name: getattr(self, name) for name in ("classes", "keywords")}
        text = json.dumps(fields | {"catalog": asdict(self.catalog)}, default=datetime.isoformat)
        outline = "".join(f"{entry}\0" for entry in self._outline())
        contents = {"json": text, "schema": self.schema.serialize(), "outline": outline}
        arrays = {name: as_array(content) for name, content in contents.items()}
        models = [(*self.calibration(name), *TUNING) for name in self.functions if self.catalog.settings.keep_features]
        lengths = [self._lengths(name) for name in self.functions]
        folder.write_manifest(
            [*arrays.items(), ("models", np.array(models, np.float64)), ("lengths", np.array(lengths))]
        )

    def _lengths(self, modality: str) -> tuple[float, float]:
        """Between which a query must be, for the codes."""
        usual, width = self.catalog.lengths.get(modality), self.catalog.modalities[modality].width
        matters = width >= NARROWEST and not self.functions[modality].normalize
        return Lengths(*usual).bounds if usual and matters else (0.0, np.inf)

    def calibration(self, modality: str) -> Calibration:
        return self.catalog.calibrations.get(modality) or Calibration.usual(False, len(self.classes))

    def _outline(self) -> Iterator[object]:
        """The parts, for a reader without JSON too. Each list comes after its length."""
        yield from (self.name, self.catalog.settings.bits, len(self.functions))
        for modality, functions in self.functions.items():
            yield from (modality, len(functions.pairs), *(layers.name for pair in functions.pairs for layers in pair))
        yield len(self.segments)
        for segment in self.segments:
            named = {role: part.name for role, part in roles(segment, self.catalog).items()}
            yield from (segment.since, segment.rows, len(named), *chain.from_iterable(named.items()))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        """Raises `OSError` or `Damaged` if it, or a part, is missing or not as it was written."""
        file = folder.manifest()
        fields, text = json.loads(file.text("json")), iter(file.text("outline").split("\0")).__next__
        stored = _catalog(**fields.pop("catalog"))

        def listed(read: Callable[[], Any]) -> list[Any]:
            return [read() for _ in range(int(text()))]

        def pair() -> tuple[Features, Layers]:
            return folder.open(Features, text()), folder.open(Layers, text())

        def segment() -> Segment:
            since, rows, names = int(text()), int(text()), dict(listed(lambda: (text(), text())))
            return from_roles(since, rows, names, folder.open, stored)

        name, _, functions = text(), text(), dict(listed(lambda: (text(), Functions(listed(pair)))))
        schema = in_local_zone(pa.ipc.read_schema(pa.py_buffer(file["schema"])), stored.metadata)
        return cls(stored, schema, listed(segment), functions, name=name, **fields)


def roles(segment: Segment, stored: Catalog) -> dict[str, ArrayFile]:
    """Each part by its kind, which for a modality's is followed by a space and the modality's number."""
    whole = segment.keys, segment.codes, segment.columns, segment.terms, segment.removed
    found: dict[str, ArrayFile] = {part.KIND: part for part in whole if part is not None}
    for number, name in enumerate(stored.modalities):
        found |= {f"{own[name].KIND} {number}": own[name] for own in (segment.sketches, segment.sets) if name in own}
    return found


def from_roles(
    since: int, rows: int, sources: Mapping[str, Any], open_part: Callable[[Any, Any], Any], stored: Catalog
) -> Segment:
    """The inverse of `roles`. Each part is opened from its kind and its source."""
    parts: dict[str, Any] = {Sketches.KIND: {}, LabelSets.KIND: {}}
    for role, source in sources.items():
        kind, _, number = role.partition(" ")
        if number:
            parts[kind][[*stored.modalities][int(number)]] = open_part(_KINDS[kind], source)
        else:
            parts[kind] = open_part(_KINDS[kind], source)
    return Segment(since, rows, **parts)


def _catalog(
    commit: Any, settings: Any, modalities: Any, last: Any, counts: Any, calibrations: Any, **plain: Any
) -> Catalog:
    return Catalog(
        commit=Commit(*commit),
        settings=Settings(**settings),
        modalities={
            name: Modality(width, made and Encoder(*made), *rest) for name, (width, made, *rest) in modalities.items()
        },
        last=RoundRecord(last[0], datetime.fromisoformat(last[1]), *last[2:]),
        counts=Counts(*counts),
        calibrations={name: Calibration(*fields) for name, fields in calibrations.items()},
        **plain,
    )
