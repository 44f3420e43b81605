"""The column `hashdb_code`. `encode` adds it to any rows, and `search` scans it a partition at a time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql.functions import lit, struct
from pyspark.sql.pandas.functions import arrow_udf
from pyspark.sql.pandas.types import to_arrow_schema

from hashdb.arrays import to_lists
from hashdb.bits import Codes, words_for
from hashdb.errors import InputError, Option
from hashdb.index import scan
from hashdb.index.codes import in_memory
from hashdb.index.folder import Memory
from hashdb.index.weights import Weights
from hashdb.io.hints import ColumnOptions
from hashdb.io.source import rebatched
from hashdb.search.query_vectors import check_scale, query_vectors
from hashdb.search.request import Request
from hashdb.settings import DEFAULT_K, CodeRank
from hashdb.spark import dataframes
from hashdb.storage import changes
from hashdb.store import Store
from hashdb.write import snapshots
from hashdb.write.fit import Lesson, check_vectors, untrained_coder
from hashdb.write.stats import ChunkStats

#: A task scans this many codes at a time.
SCAN_ROWS = 2**18
CODE = "hashdb_code"
#: As Spark reads an export: a byte an element, lowest bits first. It has no unsigned types, so they take 16 bits.
TYPE = "array<smallint>"


def encode(
    store: Store,
    dataframe: DataFrame,
    *,
    id_column: str | None = None,
    label_column: str | None = None,
    multi_hot: bool = False,
    modality: Mapping[str, str] | None = None,
) -> DataFrame:
    """The DataFrame with `hashdb_code` added: the codes that an ingest with `train="never"` would store.

    The store is not changed, so a label that it does not know is ignored. The result is lazy, and keeps the hash
    functions that the store has now.
    """
    state = store.writer.state()
    modalities = state.require_store().modalities
    with dataframes.explained():
        first = dataframes.first_rows(dataframe)
    if not len(first):
        return dataframe.withColumn(CODE, lit(None).cast(TYPE))
    checker = dataframes.checker(
        first, ColumnOptions.of(id_column, label_column, multi_hot, modality, ()), state.context
    )
    given = checker.schema.vectors
    if not (vectors := {name: columns for name, columns in given.items() if name in modalities}):
        raise InputError(
            f"The {dataframes.NAME} has none of the store's modalities ({', '.join(modalities)}). "
            f"Name the column, as in modality={{{next(iter(modalities))!r}: COLUMN}}."
        )
    checker.schema = replace(checker.schema, vectors=vectors, metadata={})
    widths = {name: modalities[name].width for name in vectors}
    stats = ChunkStats()
    coder = untrained_coder(state, widths, stats.count(checker(first, 0), modalities))
    check_vectors(state, f"The {dataframes.NAME}", stats, state.all_learned.newest, Lesson())

    def code(rows: pa.Array) -> pa.Array:
        batch = dataframes.known_labels(checker.check(pa.RecordBatch.from_struct_array(rows)), coder.rows.classes)
        return to_lists(np.packbits(coder.encode(coder.rows(batch)), axis=1, bitorder="little").astype(np.int16))

    coded = arrow_udf(code, TYPE)  # type: ignore[call-overload]
    return dataframe.withColumn(CODE, coded(struct(dataframes.inputs(dataframe, checker.columns))))


def search(
    store: Store,
    codes: DataFrame | str | os.PathLike[str],
    modality: str,
    vectors: Any,
    k: int = DEFAULT_K,
    *,
    last_k: int | None = None,
    radius: float | None = None,
    rank: CodeRank = "hamming",
    id_column: str = "id",
    columns: str | Sequence[str] = (),
) -> pa.Table:
    """The k nearest rows of `codes` to each query: `query`, `id`, `distance`, and any further `columns`.

    `codes` is a folder of Parquet files or a DataFrame, with ids and `hashdb_code`. The store gives only its hash
    functions. Ties go by file and then by row, which in an export is the order of arrival; or else by id.
    """
    request = Request(modality=modality, vectors=vectors, k=k, last_k=last_k, radius=radius, rank=rank, columns=columns)
    if request.by_cosine:
        raise InputError(
            Option("rank", rank),
            " needs the items' vectors, and Spark's search has only their codes. Use ",
            Option("rank", "hamming"),
            " or ",
            Option("rank", "soft"),
            ", or Store.search.",
        )
    weights = _weights(store, request)
    extra = [name for name in dict.fromkeys(request.columns) if name not in ("query", "id", "distance")]
    with dataframes.explained():
        frame = _opened(codes, [CODE, id_column, *extra])
        order = _order(frame, id_column)
        wanted = [dataframes.column(frame, name) for name in [id_column, *extra]]
        given = [dataframes.column(frame, CODE).cast(TYPE), *order, *wanted]
        frame = frame.select([column.alias(f"_{place}") for place, column in enumerate(given)])
        ties, shown = frame.columns[1 : 1 + len(order)], frame.columns[1 + len(order) :]
        hits = _nearest(frame, weights, request.k, request.code_radius, ties)
    return hits.select(["query", shown[0], "distance", *shown[1:]]).rename_columns(["query", "id", "distance", *extra])


def _weights(store: Store, request: Request) -> Weights:
    """It reads the hash functions alone, since the store's own items may be too many for its driver to index."""
    with store.searcher.database.reading() as (db, stored):
        stored.modality(name := str(request.modality))
        functions = snapshots.functions(
            db, changes.versions(db, stored, name, request.last_k, None), name, (), Memory()
        )
    vectors = query_vectors(request.vectors, name, stored, store.searcher.encoders)
    if not functions.normalize:
        check_scale(stored, name, vectors)
    return functions.weigh(vectors, request.rank == "soft")


def _opened(codes: DataFrame | str | os.PathLike[str], needed: list[str]) -> DataFrame:
    if isinstance(codes, str | os.PathLike):
        codes = SparkSession.active().read.parquet(os.fspath(codes))
    if not isinstance(codes, DataFrame):
        raise InputError(f"codes must be a folder of Parquet files or a Spark DataFrame, not a {type(codes).__name__}.")
    if missing := [name for name in needed if name not in codes.columns]:
        raise InputError(f"The codes have no column {missing[0]!r}. The columns are {', '.join(codes.columns[:12])}.")
    return codes


def _order(frame: DataFrame, id_column: str) -> list[Column]:
    """What breaks ties. Neither depends on how Spark cuts the rows into partitions."""
    try:
        place = frame.metadataColumn("_metadata")
        order = [place["file_path"], place["row_index"]]
        frame.select(order)
    except AnalysisException:  # the rows are not those of Parquet files
        return [dataframes.column(frame, id_column)]
    return order


def _nearest(frame: DataFrame, weights: Weights, k: int, radius: int | None, ties: list[str]) -> pa.Table:
    """The first column of `frame` has the codes. A hit has the other columns, `query` and `distance`."""

    def scanned(rows: pa.RecordBatch) -> pa.Table:
        order = pc.sort_indices(rows, [(name, "ascending") for name in ties]).to_numpy()
        codes = _from_column(rows.column(0), weights.signed.shape[1])[order]
        hits, _ = scan.nearest((in_memory(codes),) if len(codes) else (), weights, k, radius)
        found = pa.table(rows.remove_column(0).take(order[hits.arrivals]))
        return found.append_column("query", [hits.queries]).append_column("distance", [hits.distances])

    def best(a: pa.Table, b: pa.Table) -> pa.Table:
        hits = pa.concat_tables([a, b]).sort_by([(name, "ascending") for name in ["query", "distance", *ties]])
        queries = hits["query"].to_numpy()
        return hits.filter(np.arange(len(hits)) - np.searchsorted(queries, queries) < k)

    hits = dataframes.folded(frame, lambda batches: map(scanned, rebatched(batches, SCAN_ROWS)), best)
    if hits is None:
        return scanned(pa.RecordBatch.from_pylist([], to_arrow_schema(frame.schema, timezone="UTC")))
    return hits


def _from_column(column: pa.Array, bits: int) -> Codes:
    size = -(-bits // 8)
    values = column.flatten().to_numpy(zero_copy_only=False)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (lengths != size).any() or not ((values >= 0) & (values <= 255)).all():
        raise InputError(
            f"The column {CODE!r} must have {size} values from 0 to 255 in every row, since this store's codes have "
            f"{bits} bits. Search the codes with the store that made them."
        )
    codes = np.zeros((len(column), 8 * words_for(bits)), np.uint8)
    codes[:, :size] = values.reshape(-1, size)
    return codes.view(np.uint64)
