"""One segment's tantivy index. In the index folder its files are packed into one checksummed part."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import tantivy
from numpy.typing import NDArray
from tantivy import Occur, Query

from hashdb.index.array_file import ArrayFile, Arrays, Damaged
from hashdb.index.keywords.terms import terms
from hashdb.index.parts import keywords_name
from hashdb.index.segment import Rows, Segment

#: A part that was made otherwise is made again.
LAYOUT = f"1 {tantivy.__version__}".encode()  # type: ignore[attr-defined]
#: Once the writer has used this many bytes, it writes out what it has.
WRITER_BYTES = 128_000_000

_builder = tantivy.SchemaBuilder()
_builder.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
_builder.add_integer_field("row", indexed=True, fast=True)
_SCHEMA = _builder.build()


class Postings:
    def __init__(self, index: tantivy.Index, lengths: NDArray[np.uint32]) -> None:
        index.config_reader("manual")  # which reads it now, and never again
        self._searcher = index.searcher()
        #: How many terms each row has.
        self.lengths = lengths

    def count(self, term: str, among: Query | None = None) -> int:
        """The rows that have this term."""
        if among is None:
            return self._searcher.doc_freq("terms", term)
        return int(self._searcher.search(_both(_term(term), among), 1, count=True).count)  # type: ignore[attr-defined]

    def best(self, boosts: dict[str, float], limit: int, among: Query | None) -> Rows:
        """By tantivy's BM25, with each term's score multiplied by its boost. No text is parsed as a query."""
        query = Query.boolean_query([(Occur.Should, Query.boost_query(_term(t), boost)) for t, boost in boosts.items()])
        hits = self._searcher.search(_both(query, among) if among else query, limit, count=False).hits
        return np.array(self._searcher.fast_field_values("row", [address for _, address in hits]), np.int64)


def of_rows(rows: Rows) -> Query:
    return Query.const_score_query(Query.term_set_query(_SCHEMA, "row", rows.tolist()), 0)


def text_fields(schema: pa.Schema) -> list[pa.Field]:
    """The metadata that holds strings, or lists of them."""
    fields = (field for field in schema if field.name not in ("id", "labels"))
    return [field for field in fields if _is_string(field.type) or _is_list_of_strings(field.type)]


def texts(columns: Sequence[pa.Array | pa.ChunkedArray]) -> Iterator[str]:
    """All of each row's text."""
    for cells in zip(*(column.to_pylist() for column in columns), strict=True):
        yield " ".join(cell if isinstance(cell, str) else " ".join(filter(None, cell)) for cell in cells if cell)


def postings_of(part: Segment, schema: pa.Schema) -> Postings:
    """From the segment's folder. If it is not there, it is made now, and left there unless the folder is locked."""
    with part.slot.lock:
        if part.slot.postings is None:
            part.slot.postings = _saved(part) or _made(part, schema)
        return part.slot.postings


def save_missing(segments: Iterable[Segment], schema: pa.Schema) -> None:
    """With their folder locked."""
    for part in segments:
        if (folder := part.slot.folder) and not folder.has(name := keywords_name(part.keys.name)):
            folder.save_as(name, _packed(part, schema))


def _saved(part: Segment) -> Postings | None:
    if part.slot.folder:
        with suppress(OSError, Damaged):
            file = part.slot.folder.open(keywords_name(part.keys.name)).verified()
            return _unpacked(file) if file["layout"].tobytes() == LAYOUT else None
    return None


def _made(part: Segment, schema: pa.Schema) -> Postings:
    if folder := part.slot.folder:
        with suppress(OSError):  # as where there is no temporary folder
            arrays = _packed(part, schema)
            with suppress(OSError), folder.locked():
                if folder.has(part.keys.name):  # or a write has dropped the segment, and perhaps erased its items
                    folder.save_as(keywords_name(part.keys.name), arrays)
            return _unpacked(arrays)
    return Postings(index := tantivy.Index(_SCHEMA), _fill(index, part, schema))


def _fill(index: tantivy.Index, part: Segment, schema: pa.Schema) -> NDArray[np.uint32]:
    # One thread keeps the rows in order, and so tantivy breaks ties by arrival.
    writer, lengths, fields = index.writer(WRITER_BYTES, 1), np.zeros(len(part), np.uint32), text_fields(schema)
    for batch, first in enumerate(part.columns.first_rows):
        for row, text in enumerate(texts([part.columns.column(batch, field) for field in fields]), first):
            if found := terms(text):
                lengths[row], document = len(found), tantivy.Document()
                document.add_text("terms", " ".join(found))
                document.add_integer("row", row)
                writer.add_document(document)
    writer.commit()
    writer.wait_merging_threads()
    return lengths


def _packed(part: Segment, schema: pa.Schema) -> Arrays:
    with TemporaryDirectory(prefix="hashdb-") as folder:
        lengths = _fill(tantivy.Index(_SCHEMA, folder), part, schema)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if not path.name.startswith(".")}
    packed = {"layout": LAYOUT, "file_names": "/".join(files).encode(), "files": b"".join(files.values())}
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in packed.items()}
    return {"lengths": lengths, "file_ends": np.cumsum([*map(len, files.values())]), **arrays}


def _unpacked(arrays: Arrays | ArrayFile) -> Postings:
    """tantivy writes a lock file even to read. It maps the others on opening, so they are unlinked at once."""
    with TemporaryDirectory(prefix="hashdb-") as folder:
        contents = np.split(arrays["files"], arrays["file_ends"][:-1])
        for name, content in zip(arrays["file_names"].tobytes().decode().split("/"), contents, strict=True):
            Path(folder, name).write_bytes(content.data)
        return Postings(tantivy.Index.open(folder), arrays["lengths"])


def _term(term: str) -> Query:
    return Query.term_query(_SCHEMA, "terms", term, "freq")


def _both(one: Query, other: Query) -> Query:
    return Query.boolean_query([(Occur.Must, one), (Occur.Must, other)])


def _is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_list_of_strings(kind: pa.DataType) -> bool:
    return bool((pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _is_string(kind.value_type))
