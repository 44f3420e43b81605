"""One segment's tantivy index. Its files are written and read in the index folder, and nowhere else."""

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import tantivy
from numpy.typing import NDArray
from tantivy import Occur, Query

from hashdb.errors import Damaged
from hashdb.index.array_file import Arrays, as_array
from hashdb.index.folder import Folder, Parts, new_name
from hashdb.index.keywords.terms import terms
from hashdb.index.segment import Rows, Segment, Terms

#: A part that was made otherwise is made again.
LAYOUT = f"1 {tantivy.__version__}"  # type: ignore[attr-defined]
#: Once the writer has used this many bytes, it writes out what it has.
WRITER_BYTES = 128_000_000

_builder = tantivy.SchemaBuilder()
_builder.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
_builder.add_integer_field("row", indexed=True, fast=True)
_SCHEMA = _builder.build()


class Postings:
    def __init__(self, index: tantivy.Index) -> None:
        index.config_reader("manual")  # which reads it now, and never again
        self._searcher = index.searcher()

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


def build_terms(part: Segment, schema: pa.Schema, parts: Parts) -> Terms:
    """The part has how many terms each row has, and a checksum of tantivy's files."""
    if not isinstance(parts, Folder):
        made = parts.save(Terms, {"lengths": _fill(index := tantivy.Index(_SCHEMA), part, schema)})
        made.postings = Postings(index)
        return made
    (directory := parts.directory(name := new_name(Terms.KIND))).mkdir(0o700)
    try:
        lengths = _fill(tantivy.Index(_SCHEMA, str(directory)), part, schema)
    except ValueError as error:  # tantivy's only kind of error, here for a disk that is full
        raise OSError(f"Cannot write {directory}: {error}") from error
    arrays: Arrays = {"lengths": lengths, "checksum": as_array(_checksum(directory))}
    made = parts.save(Terms, arrays, name)
    made.directory = directory
    return made


def opened(part: Terms) -> Postings:
    if part.postings is None and part.directory:
        try:
            if _checksum(part.directory) != part.text("checksum"):
                raise Damaged("a keyword index does not match its checksum")
            part.postings = _opened(part.directory)
        except (OSError, ValueError) as error:
            raise Damaged(f"a keyword index cannot be opened: {error}") from error
    found: Postings = part.postings
    return found


def _opened(directory: Path) -> Postings:
    """tantivy writes a lock file even to read. Where it may not, it gets a folder of links to the files."""
    if os.access(directory, os.W_OK):
        return Postings(tantivy.Index.open(str(directory)))
    with TemporaryDirectory(prefix="hashdb-") as links:
        for file in _files(directory):
            Path(links, file.name).symlink_to(file)
        return Postings(tantivy.Index.open(links))


def _files(directory: Path) -> list[Path]:
    return sorted(file for file in directory.iterdir() if not file.name.startswith("."))


def _checksum(directory: Path) -> str:
    return " ".join([LAYOUT, *(f"{file.name} {zlib.crc32(file.read_bytes())}" for file in _files(directory))])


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


def _term(term: str) -> Query:
    return Query.term_query(_SCHEMA, "terms", term, "freq")


def _both(one: Query, other: Query) -> Query:
    return Query.boolean_query([(Occur.Must, one), (Occur.Must, other)])


def _is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_list_of_strings(kind: pa.DataType) -> bool:
    return bool((pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _is_string(kind.value_type))
